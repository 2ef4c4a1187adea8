"""The ResNets of reid-strong-baseline."""

from cefl_jax.weights.toolkits import Checkpoint, ImportedWeights, rename_tensors

_RENAMES = {
    r"^(classifier|base\.fc)\..*": "",
    r"^base\.": "",
    r"^bottleneck\.": "global_head.norm.",
}


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports a reid-strong-baseline checkpoint. Returns `None` for any other."""
    if "base.conv1.weight" not in checkpoint.tensors:
        return None
    tensors = rename_tensors(checkpoint.tensors, _RENAMES)
    # Its only config without the BNNeck is also the only one with last stride 2.
    fields = {"last_stride": 1 if "global_head.norm.weight" in tensors else 2}
    # Its own ResNet has no ReLU after the stem. The IBN-a that it vendors has one.
    options = {"stem_relu": "layer1.0.bn1.IN.weight" in tensors}
    return ImportedWeights("reid-strong-baseline", tensors, fields, options, origin="reid")
