"""Finds images and their labels in directory layouts and manifests."""
