"""Per-device memory and FLOPs of a training step with a large memory bank, on simulated devices.

    python -m benchmarks.speed.pod_step [--recipe cefl] [--images 1000000] [--width 128]

The network is tiny, so the bank accounts for nearly all of both. `Scratch` and `MFLOPs` are XLA's
estimates for one device. The loss is that of the second step, which reads the first one's update.
"""

import argparse
import functools
from typing import Any
from unittest import mock

from benchmarks.speed.jax_steps import TrainingStep
from benchmarks.speed.pod_simulation import get_live_bytes, print_table
from benchmarks.speed.step_config import StepConfig
from cefl_jax import parallel


def measure_step(case: StepConfig) -> dict[str, Any]:
    with mock.patch.object(parallel, "pmap_step", parallel.pmap):
        step = TrainingStep(case, optimiser="sgd", norm_group=2)
    executable = step.compiled_step.lower(step.state, *step.inputs).compile()
    return {
        "Live, MB": get_live_bytes() // 10**6,
        "Scratch, MB": executable.memory_analysis().temp_size_in_bytes // 10**6,
        "MFLOPs": round(executable.cost_analysis()["flops"] / 1e6),
        "Loss": f"{step(2):.5f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipe", choices=("cefl", "cluster"), default="cefl")
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument(
        "--width", type=int, default=128, help="the embedding dimension of CEFL's bank"
    )
    options = parser.parse_args()
    case = StepConfig(options.recipe, "resnet_tiny", 32, 16, options.images, 4, options.width)
    print_table(functools.partial(measure_step, case))


if __name__ == "__main__":
    main()
