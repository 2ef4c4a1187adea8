"""The built-in backbones, one per module. Importing them does not import Flax."""
