"""The supervised ViTs of TransReID, and of TransReID-SSL's and PASS's forks of it."""

import numpy as np

from cefl_jax.models.backbone import NORM_EPSILON, Tensors, get_numbered_tensors
from cefl_jax.weights.toolkits import Checkpoint, ImportedWeights, rename_tensors, timm
from cefl_jax.weights.weight_options import PIXEL_STATISTICS
from reid_core.errors import require

TOOLKIT_NAME = "TransReID"
_PATCH_STRIDES = (16, 12, 11)  # Pixels: the values in its configs.
_SIE_COEFFICIENT = 3.0  # Weight of the side information embedding: SIE_COE in all its configs.


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports a TransReID checkpoint. Returns `None` for any other."""
    if "base.cls_token" not in checkpoint.tensors:
        return None
    renames = {r"^(classifier|bottleneck).*": "", r"^base\.": ""}
    tensors = rename_tensors(checkpoint.tensors, renames)
    tensors = _fold_camera_embedding(tensors, checkpoint.options.camera)
    classifier = checkpoint.tensors.get("classifier.weight")
    readout = {} if classifier is None else timm.infer_part_readout(tensors, classifier.shape[1])
    has_jigsaw = "b1.0.norm1.weight" in tensors
    if has_jigsaw:
        tensors = _rename_jigsaw_branch(tensors)
        readout = {"readout": "jigsaw"}
    strides = [checkpoint.options.stride] if checkpoint.options.stride else _PATCH_STRIDES
    weights = timm.import_reid_vit(TOOLKIT_NAME, tensors, checkpoint.options, strides)
    require(
        not (has_jigsaw and weights.size == (256, 256)),
        "TransReID's jigsaw branch for vehicles, at 256x256, is not supported.",
    )
    neck = {} if readout or "part_token1" in tensors else _create_identity_neck(checkpoint.tensors)
    weights = weights.with_backbone_options(**readout, **PIXEL_STATISTICS["half"])
    return weights._replace(tensors=weights.tensors | neck, origin="reid")


def _fold_camera_embedding(tensors: Tensors, camera: int) -> Tensors:
    """Adds one camera's side information embedding (SIE) to every position embedding."""
    embeddings = tensors.pop("sie_embed", None)
    if embeddings is None:
        require(
            camera < 0,
            f"camera={camera} needs a TransReID model with camera embeddings, and this has none.",
        )
        return tensors
    require(
        0 <= camera < len(embeddings),
        f"this TransReID model needs one of its {len(embeddings)} training cameras for all images. "
        f"Append one to the model's name: from ,camera=0 to ,camera={len(embeddings) - 1}.",
    )
    return tensors | {"pos_embed": tensors["pos_embed"] + _SIE_COEFFICIENT * embeddings[camera]}


def _rename_jigsaw_branch(tensors: Tensors) -> Tensors:
    """Two trained copies, global and jigsaw, replace the last block and the final LayerNorm."""
    last_index = len(get_numbered_tensors(tensors, "blocks.{}.norm1.weight")) - 1
    renames = {
        rf"^(blocks\.{last_index}|norm)\..*": "",
        r"^b1\.0\.": f"blocks.{last_index}.",
        r"^b1\.1\.": "norm.",
        r"^b2\.0\.": "jigsaw.",
        r"^b2\.1\.": "jigsaw_norm.",
    }
    return rename_tensors(tensors, renames)


def _create_identity_neck(tensors: Tensors) -> Tensors:
    """Keeps the BNNeck's running statistics, with a weight and bias that cancel them.

    TransReID's configs evaluate the features before the neck.
    """
    if "bottleneck.running_mean" not in tensors:
        return {}
    mean = tensors["bottleneck.running_mean"].astype(np.float32)
    variance = tensors["bottleneck.running_var"].astype(np.float32)
    return {
        "global_head.norm.running_mean": mean,
        "global_head.norm.running_var": variance,
        "global_head.norm.bias": mean,
        "global_head.norm.weight": np.sqrt(variance + NORM_EPSILON),
    }
