"""Pretrained ViTs with timm's tensor names and no config: DINO, TransReID-SSL and PASS."""

import math

from cefl_jax.weights.toolkits import Checkpoint, ImportedWeights, rename_tensors, timm
from cefl_jax.weights.weight_options import PIXEL_STATISTICS


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports a DINO training checkpoint, or a bare ViT. Returns `None` for any other."""
    has_dino_head = "backbone.cls_token" in checkpoint.tensors and any(
        name.startswith("head.last_layer") for name in checkpoint.tensors
    )
    if not (has_dino_head or "cls_token" in checkpoint.tensors):
        return None
    tensors = rename_tensors(checkpoint.tensors, {r"^head\..*": "", r"^backbone\.": ""})
    patch_count = timm.count_patches(tensors)
    if math.isqrt(patch_count) ** 2 != patch_count:
        weights = timm.import_reid_vit("DINO, TransReID-SSL or PASS", tensors, checkpoint.options)
    else:
        weights = timm.import_square_vit("DINO or timm", tensors)
        if not has_dino_head:
            checkpoint.options.require_pixel_statistics(
                imagenet="DINO's and DeiT's", half="Google's weights"
            )
    weights = weights.with_backbone_options(**PIXEL_STATISTICS["imagenet"])
    return weights._replace(origin="pretrained")
