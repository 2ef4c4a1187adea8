"""Benchmarks of detection, tracking and linking."""
