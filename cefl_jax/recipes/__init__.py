"""The built-in recipes. Each module holds one training method and its settings."""
