"""Loads parts of the baseline libraries that benchmarks and oracle tests compare with."""

import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock


@cache
def load_torchreid_module(path: str) -> ModuleType:
    """Loads one torchreid source file, bypassing the package, whose import needs torchvision."""
    package = importlib.util.find_spec("torchreid")
    assert package and package.origin, "install it with: pip install --no-deps torchreid"
    spec = importlib.util.spec_from_file_location("baseline", Path(package.origin).parent / path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, torchreid=None), warnings.catch_warnings(action="ignore"):
        spec.loader.exec_module(module)
    return module


@cache
def build_cython_evaluator() -> Callable[..., Any]:
    """Compiles FastReID's copy of torchreid's Cython evaluation, which torchreid's wheel omits."""
    import numpy as np
    import pyximport

    source = importlib.metadata.distribution("fastreid").locate_file("fastreid/evaluation")
    sys.path.append(f"{source}/rank_cylib")
    pyximport.install(build_dir="build", setup_args={"include_dirs": np.get_include()})
    return importlib.import_module("rank_cy").evaluate_cy
