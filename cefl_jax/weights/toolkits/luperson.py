"""Self-supervised ResNets: LUPerson's, and those of MoCo, whose code it uses.

LUPerson's fine-tuned models are in fast-reid's format.
"""

import re

from cefl_jax.weights.toolkits import Checkpoint, ImportedWeights, rename_tensors

_RENAMES = {r"^(encoder_k\..*|queue.*)$": "", r"^encoder_q\.": "", r"^fc\..*": ""}
_SUPERVISED_TENSOR = re.compile(r"(fc|fc\.1|classifier|global_head\.norm|.*\.IN)\.weight")


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports a MoCo checkpoint's query encoder, or a bare one. Returns `None` for any other."""
    names = checkpoint.tensors.keys()
    # A bare encoder has torchvision's names, and differs from ImageNet weights only in its lack of
    # a classifier.
    is_supervised = any(map(_SUPERVISED_TENSOR.fullmatch, names))
    is_bare_encoder = "layer1.0.conv3.weight" in names and not is_supervised
    if not (is_bare_encoder or "encoder_q.conv1.weight" in names):
        return None
    checkpoint.options.require_pixel_statistics(
        luperson="LUPerson's weights", imagenet="MoCo's, DINO's and others from ImageNet"
    )
    tensors = rename_tensors(checkpoint.tensors, _RENAMES)
    return ImportedWeights("LUPerson or MoCo", tensors, origin="pretrained")
