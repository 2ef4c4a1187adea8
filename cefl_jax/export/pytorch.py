"""Exports a PyTorch state dict with torchreid's tensor names, and the code that runs it."""

import io
import math
import pickle
import zipfile

import jinja2
import numpy as np

from cefl_jax.models.architecture import Architecture
from cefl_jax.models.backbone import Tensors
from cefl_jax.models.model import Model
from cefl_jax.weights.toolkits import exported
from reid_core.errors import require

_STORAGE_TYPES = {np.dtype(np.float32): b"FloatStorage", np.dtype(np.uint8): b"ByteStorage"}
_IBN_NETWORKS = {"resnet50": "resnet50_ibn_a", "osnet_x1_0": "osnet_ibn_x1_0"}
_FC_DIM = 512  # The output dimension of torchreid's `fc` head.


def serialize_checkpoint(model: Model) -> bytes:
    """Returns the bytes that `torch.save` would write for the model's state dict."""
    has_fc = _has_fc_head(_get_torchreid_name(model.architecture), model.architecture)
    return _serialize_state_dict(exported.to_state_dict(model, has_fc))


def render_usage(model: Model, path: str) -> str:
    """Returns Python code whose `embed` runs the export. `path` is a quoted string literal."""
    architecture = model.architecture
    name = _get_torchreid_name(architecture)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("pytorch.py.jinja").render(
        path=path,
        name=name,
        has_fc=_has_fc_head(name, architecture),
        architecture=architecture,
        backbone=architecture.definition,
        calibration=model.calibration,
    )


def _get_torchreid_name(architecture: Architecture) -> str:
    name = architecture.backbone
    is_torchreid_backbone = (
        not architecture.has_plugins
        and name.startswith(("osnet", "resnet"))
        and name != "resnet_tiny"
    )
    option_names = {option for option, _ in architecture.options or ()}
    require(
        is_torchreid_backbone
        and option_names <= {"mean", "std", "stem_relu", "stem_pooling"}
        and (name in _IBN_NETWORKS or not architecture.ibn),
        f"torchreid has no network like this {name}, so it could not load a .pth export.",
        "It has OSNets, and ResNets without non-local blocks. Export to .onnx instead.",
    )
    if architecture.ibn:
        return _IBN_NETWORKS[name]
    return "resnet50_fc512" if (name, architecture.head_width) == ("resnet50", _FC_DIM) else name


def _has_fc_head(network: str, architecture: Architecture) -> bool:
    network_has_fc = network.startswith("osnet") or network == "resnet50_fc512"
    return network_has_fc and architecture.head_width == _FC_DIM


def _serialize_state_dict(tensors: Tensors) -> bytes:
    """Returns a zip archive of the arrays, with a pickle that calls PyTorch to rebuild each."""
    content = io.BytesIO()
    entries = []
    with zipfile.ZipFile(content, "w") as archive:
        for key, (name, x) in enumerate(tensors.items()):
            archive.writestr(zipfile.ZipInfo(f"model/data/{key}"), x.tobytes())
            entries += [_serialize_value(name), _serialize_tensor(str(key), x)]
        state = pickle.EMPTY_DICT + pickle.MARK + b"".join(entries) + pickle.SETITEMS
        archive.writestr(
            zipfile.ZipInfo("model/data.pkl"), pickle.PROTO + b"\2" + state + pickle.STOP
        )
        archive.writestr(zipfile.ZipInfo("model/version"), "3\n")
    return content.getvalue()


def _serialize_tensor(key: str, x: np.ndarray) -> bytes:
    storage_type = pickle.GLOBAL + b"torch\n" + _STORAGE_TYPES[x.dtype] + b"\n"
    storage = _serialize_tuple(
        _serialize_value("storage"), storage_type, *map(_serialize_value, (key, "cpu", x.size))
    )
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    arguments = _serialize_tuple(
        storage + pickle.BINPERSID, *map(_serialize_value, (0, x.shape, strides, False, {}))
    )
    return pickle.GLOBAL + b"torch._utils\n_rebuild_tensor_v2\n" + arguments + pickle.REDUCE


def _serialize_tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _serialize_value(value: object) -> bytes:
    return pickle.dumps(value, 2)[2:-1]  # Without the PROTO header and the STOP opcode.
