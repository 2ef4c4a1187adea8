"""The modules that depend on Flax, imported on first attribute access.

Loading weights and running a cached executable need no Flax. Code on that path refers to layers and
networks through these proxies, so that only tracing pays for the import.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["layers", "network"]


class _LazyModule:
    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self._module_name), name)


if TYPE_CHECKING:
    from cefl_jax.models import layers, network
else:
    layers = _LazyModule("cefl_jax.models.layers")
    network = _LazyModule("cefl_jax.models.network")
