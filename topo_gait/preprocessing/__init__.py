"""Converts masks in any encoding to one person's cleaned, left-facing and aligned silhouettes."""
