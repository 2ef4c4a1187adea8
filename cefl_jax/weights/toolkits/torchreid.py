"""torchreid's ResNets and OSNets, and torchvision's ResNets, whose tensor names the models use."""

from cefl_jax.weights.toolkits import Checkpoint, ImportedWeights, rename_tensors

HEAD_NAMES = {"global_head.linear.": "fc.0.", "global_head.norm.": "fc.1."}
RENAMES = {
    **{f"^{fc_name}".replace(".", r"\."): head_name for head_name, fc_name in HEAD_NAMES.items()},
    r"^(classifier\..*|fc\.(weight|bias))$": "",
}


def import_weights(checkpoint: Checkpoint) -> ImportedWeights:
    """Imports any checkpoint, so it is tried last."""
    tensors = rename_tensors(checkpoint.tensors, RENAMES)
    has_linear_head = "global_head.linear.weight" in tensors
    # torchvision names its classifier `fc`.
    is_torchreid_resnet = {"conv1.weight", "classifier.weight"} <= checkpoint.tensors.keys()
    # torchreid trains its ResNets with last stride 2, except the one with a linear head.
    last_stride = 2 if is_torchreid_resnet and not has_linear_head else 1
    return ImportedWeights(
        "torchreid or torchvision",
        tensors,
        {"head_relu": has_linear_head, "last_stride": last_stride},
        # It also publishes ImageNet OSNets, with the same tensor names as its re-ID ones.
        origin="reid" if is_torchreid_resnet else "unknown",
    )
