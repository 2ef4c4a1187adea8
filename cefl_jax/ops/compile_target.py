"""The compile target, which selects among mathematically equivalent implementations."""

from typing import Literal, NamedTuple

from cefl_jax import parallel, runtime


class CompileTarget(NamedTuple):
    """The hardware that an operation is traced for."""

    backend: Literal["cpu", "accelerator", "portable"]
    """`portable` selects standard XLA operations, for a graph that another runtime will execute."""
    min_output_channels: int = 0
    """The output channel count below which the CPU's matrix kernels leave SIMD lanes unused."""
    use_winograd: bool = False
    """Whether a portable graph uses Winograd convolutions, whose weights are four times larger."""


ACCELERATOR = CompileTarget("accelerator")
PORTABLE = CompileTarget("portable")
ONNXRUNTIME = CompileTarget("portable", use_winograd=True)


def detect_compile_target() -> CompileTarget:
    """Returns the target of JAX's default backend."""
    if not parallel.is_cpu_backend():
        return ACCELERATOR
    has_avx512 = "avx512f" in runtime.read_cpu_info()
    return CompileTarget("cpu", min_output_channels=64 if has_avx512 else 32)
