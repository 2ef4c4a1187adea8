"""Evaluates the paper's method, the baselines and the recogniser, from a config to tables."""
