"""Exports a model to other runtimes, after verifying the export against `Embedder.embed`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from cefl_jax.data import synthetic
from cefl_jax.data.loading import Pixels
from cefl_jax.embedder import Embedder, compute_embeddings
from cefl_jax.export import pytorch
from cefl_jax.export.targets import TARGETS, ExportTarget
from cefl_jax.models.model import Model
from cefl_jax.ops.compile_target import PORTABLE
from cefl_jax.weights.toolkits import exported
from cefl_jax.weights.torch_files import read_checkpoint
from reid_core import files
from reid_core.dependencies import import_onnxruntime
from reid_core.errors import InputError, require

TOLERANCE = 1e-4  # The largest accepted absolute error in any element of an embedding.
SUFFIXES = (".onnx", ".stablehlo", ".pth")


class _Export(NamedTuple):
    content: bytes
    embed: Callable[[np.ndarray], np.ndarray]
    """Runs `content` on uint8 images at the model's input size."""


def export_model(embedder: Embedder, path: str | os.PathLike[str], target: str = "") -> float:
    """Exports a model to ONNX, StableHLO or a PyTorch state dict.

    The export is first run on synthetic images. If it differs from `embedder.embed` by more than
    1e-4, `InputError` is raised and no file is written.

    Args:
        embedder: The model.
        path: The output file. Its suffix selects the format: `.onnx`, `.stablehlo` or `.pth`.
        target: For ONNX, the program whose preprocessing the input must match: `boxmot`,
            `ultralytics`, `opencv` or `tensorrt`. By default the input is uint8 images of any size.

    Returns:
        The maximum absolute difference from `embedder.embed`.

    >>> from cefl_jax import Architecture, Model
    >>> embedder = Embedder(Model.random(Architecture("resnet_tiny", 64, 32)))
    >>> export_model(embedder, "model.onnx", target="boxmot") < 1e-4
    True
    """
    suffix = _validate_suffix(path, target)
    input_file = Path(embedder.model.imported_from)
    require(
        not (input_file.is_file() and Path(path).exists() and input_file.samefile(path)),
        f"{path} is the input model, which the export would overwrite. Choose another path.",
    )
    if suffix == ".onnx":
        export = _export_onnx(embedder.model, TARGETS.get(target))
    elif suffix == ".pth":
        export = _export_state_dict(embedder.model)
    else:
        export = _export_stablehlo(embedder.model)
    images = Pixels(synthetic.generate(people=4).query, embedder.size)[np.arange(4)]
    actual = np.concatenate([export.embed(images[:1]), export.embed(images[1:])])
    # In onnxruntime, the reference would share any fault of the translator.
    expected = Embedder(embedder.model, allow_onnxruntime=False).embed(images)
    difference = float(np.abs(actual - expected).max())
    if not difference <= TOLERANCE:  # Also true for NaN.
        raise InputError(
            f"The export differs from the model by {difference:.1e}, which exceeds "
            f"{TOLERANCE:.0e}, and was not saved."
        )
    files.write_bytes(path, export.content)
    return difference


def export_usage(embedder: Embedder, path: str | os.PathLike[str], target: str = "") -> str:
    """Returns the code or configuration that runs an export in its target program or in PyTorch.

    Args:
        embedder: The model.
        path: The exported file.
        target: The `target` that was passed to `export_model`.

    Returns:
        Python code or YAML; empty for StableHLO, and for ONNX without a target.

    >>> from cefl_jax import Architecture, Model
    >>> embedder = Embedder(Model.random(Architecture("resnet_tiny", 64, 32)))
    >>> export_usage(embedder, "model.onnx", "ultralytics").splitlines()[-2:]
    ['with_reid: True', 'model: "model.onnx"']
    """
    quoted_path = json.dumps(os.fspath(path), ensure_ascii=False)  # Valid in Python and in YAML.
    if _validate_suffix(path, target) == ".pth":
        return pytorch.render_usage(embedder.model, quoted_path)
    height, width = embedder.size
    template = TARGETS[target].usage_template if target else ""
    return template.format(
        path=quoted_path, height=height, width=width, embedding_dim=embedder.model.width
    )


def _validate_suffix(path: str | os.PathLike[str], target: str) -> str:
    """Returns the lower-case suffix of `path`, if `target` supports it."""
    suffix = Path(path).suffix.lower()
    require(suffix in SUFFIXES, f"path must end in {' or '.join(SUFFIXES)}, got {path}.")
    require(
        not target or target in TARGETS,
        f"target must be one of {', '.join(TARGETS)}, got {target!r}.",
    )
    require(not target or suffix == ".onnx", f"A file for {target} must end in .onnx, got {path}.")
    return suffix


def _build_portable_inference(model: Model) -> Callable[[Array], Array]:
    def embed_images(images: Array) -> Array:
        return compute_embeddings(
            model.architecture, model.variables, model.calibration, images, None, target=PORTABLE
        )

    return embed_images


def _create_symbolic_batch(*shape: int, dtype: type = np.uint8) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), dtype)


def _export_stablehlo(model: Model) -> _Export:
    inference = jax.jit(_build_portable_inference(model))
    export = jax.export.export(inference, platforms=("cpu", "cuda", "tpu"))
    content = export(_create_symbolic_batch(*model.architecture.size, 3)).serialize()
    restored = jax.export.deserialize(content)
    return _Export(bytes(content), lambda images: np.asarray(restored.call(images)))


def _export_state_dict(model: Model) -> _Export:
    """PyTorch may not be installed, so this package's reader verifies the file."""
    content = pytorch.serialize_checkpoint(model)
    restored = exported.from_state_dict(read_checkpoint(content))
    return _Export(content, Embedder(restored, allow_onnxruntime=False).embed)


def _export_onnx(model: Model, target: ExportTarget | None) -> _Export:
    onnxruntime = import_onnxruntime()
    try:
        from cefl_jax.onnx_translation import jaxpr_to_onnx
    except ImportError as error:
        raise InputError("ONNX export needs the onnx extra: pip install '.[onnx]'") from error
    inference = _build_portable_inference(model)
    size = model.architecture.size
    if target:
        example = _create_symbolic_batch(3, *size, dtype=np.float32)
        graph = jaxpr_to_onnx.to_onnx(lambda x: inference(target.invert_preprocessing(x)), example)
    else:
        graph = jaxpr_to_onnx.to_onnx_with_resize(inference, _create_symbolic_batch(*size, 3))
    content = graph.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class.
        raise InputError(
            f"onnxruntime rejects the translated model: {error}", "Export to .stablehlo instead."
        ) from error
    preprocess = target.preprocess_images if target else np.asarray
    return _Export(content, lambda images: session.run(None, {"images": preprocess(images)})[0])
