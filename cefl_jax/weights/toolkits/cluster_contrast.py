"""The ResNets of Cluster Contrast and SpCL, and the ViTs of TransReID-SSL's and PASS's forks."""

from cefl_jax.weights.toolkits import (
    Checkpoint,
    ImportedWeights,
    pop_gem_power,
    rename_tensors,
    timm,
)
from cefl_jax.weights.weight_options import PIXEL_STATISTICS
from reid_core.errors import require

_RENAMES = {
    # SpCL has one BatchNorm for the source domain, and one for the target, which inference uses.
    r"^(classifier\..*|.*\.BN_S\..*)$": "",
    r"\.BN_T\.": ".",
    r"^base\.0\.": "conv1.",
    r"^base\.1\.": "bn1.",
    **{rf"^base\.{stage + 3}\.": f"layer{stage}." for stage in range(1, 5)},
    r"^feat\.": "global_head.linear.",
    r"^feat_bn\.": "global_head.norm.",
}


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports a Cluster Contrast or SpCL checkpoint. Returns `None` for any other."""
    if {"cls_token", "bottleneck.weight"} <= checkpoint.tensors.keys():
        return _import_vit(checkpoint)
    if "base.0.weight" not in checkpoint.tensors:
        return None
    tensors = rename_tensors(checkpoint.tensors, _RENAMES)
    fields = pop_gem_power(tensors, "gap.p")
    return ImportedWeights("Cluster Contrast or SpCL", tensors, fields, origin="reid")


def _import_vit(checkpoint: Checkpoint) -> ImportedWeights:
    require(
        "bottleneck_pt1.weight" not in checkpoint.tensors,
        "PASS's Cluster Contrast models with a BNNeck for each part are not supported. Its "
        "pretrained and supervised models are.",
    )
    tensors = rename_tensors(checkpoint.tensors, {r"^bottleneck\.": "global_head.norm."})
    weights = timm.import_reid_vit("Cluster Contrast", tensors, checkpoint.options)
    readout = timm.infer_part_readout(tensors, len(tensors["global_head.norm.weight"]))
    weights = weights.with_backbone_options(**readout, **PIXEL_STATISTICS["half"])
    return weights._replace(origin="reid")
