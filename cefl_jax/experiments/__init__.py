"""Runs configs: from settings to an output directory with a model, its metrics and a report."""
