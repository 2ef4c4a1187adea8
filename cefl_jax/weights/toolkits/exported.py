"""This package's `.pth` export: torchreid's tensor names, and `model.json` as a byte tensor."""

import json

import numpy as np

from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.models.backbone import Tensors
from cefl_jax.models.model import (
    FORMAT_VERSION,
    Model,
    deserialize_model,
    serialize_description,
    serialize_tensors,
)
from cefl_jax.weights.toolkits import rename_tensors, torchreid
from reid_core import files

DESCRIPTION_TENSOR = "cefl_jax.description"


def to_state_dict(model: Model, head_as_fc: bool) -> Tensors:
    """Returns the export's tensors. With `head_as_fc`, the global head is torchreid's `fc`."""
    description = json.dumps(serialize_description(model)).encode()
    tensors = rename_tensors(serialize_tensors(model), torchreid.HEAD_NAMES if head_as_fc else {})
    return tensors | {DESCRIPTION_TENSOR: np.frombuffer(description, np.uint8)}


def from_state_dict(tensors: Tensors, cache: ExecutableCache | None = None) -> Model:
    """Returns the model that `to_state_dict` serialised."""
    tensors = rename_tensors(tensors, torchreid.RENAMES)
    description = json.loads(tensors.pop(DESCRIPTION_TENSOR).astype(np.uint8).tobytes())
    files.check_format_version("the export", description["format"], FORMAT_VERSION)
    return deserialize_model(description, tensors, cache)
