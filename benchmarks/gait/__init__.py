"""Accuracy benchmarks for gait recognition, and the GUDHI baseline."""
