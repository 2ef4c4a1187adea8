"""Exact k-nearest-neighbour search, with one implementation for each backend."""
