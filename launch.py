"""Runs the experiment that a config describes: python launch.py --config configs/cefl_duke.py"""

import sys

from cefl_jax.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
