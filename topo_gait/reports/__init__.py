"""Formats experiment results as text tables and as an HTML report."""
