"""Flax networks and their weights."""
