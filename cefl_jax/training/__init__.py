"""The training loop that all recipes use, with its input pipeline, checkpoints and time budget."""
