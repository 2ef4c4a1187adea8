"""The ResNets of fast-reid (BoT, SBS and AGW), and of LUPerson's fork of it."""

from collections.abc import Mapping
from typing import Any

from cefl_jax.models.backbone import Tensors, get_numbered_tensors
from cefl_jax.weights.toolkits import (
    Checkpoint,
    ImportedWeights,
    pop_gem_power,
    rename_tensors,
    to_pixel_statistics,
)
from reid_core.errors import require

_RENAMES = {r"^backbone\.": "", r"^heads\.(weight|classifier\..*)$": ""}
_POOLING_BY_LAYER_NAME = {
    **dict.fromkeys(["GlobalAvgPool", "FastGlobalAvgPool", "avgpool", "fastavgpool"], "average"),
    **dict.fromkeys(["GeneralizedMeanPooling", "gempool"], "gem"),
    **dict.fromkeys(["GeneralizedMeanPoolingP", "gempoolP"], "gem"),
}
_BOT_SIZE = (256, 128)  # Input size of the BoT and AGW configs, in pixels.
_SBS_SIZE = (384, 128)  # Input size of the SBS configs, the only ones with a learnt GeM exponent.


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports a fast-reid checkpoint. Returns `None` for any other."""
    modules = {name.partition(".")[0] for name in checkpoint.tensors}
    if "backbone" not in modules or modules.isdisjoint({"heads", "b1_head"}):
        return None
    require(
        "backbone.conv1.weight" in checkpoint.tensors and "heads" in modules,
        "the weights are fast-reid's, of whose models only BoT, SBS and AGW are supported.",
    )
    tensors = _rename_head(rename_tensors(checkpoint.tensors, _RENAMES))
    non_local = [
        [len(kernel) for kernel in get_numbered_tensors(tensors, f"NL_{stage}.{{}}.g.weight")]
        for stage in range(1, 5)
    ]
    fields = pop_gem_power(tensors, "heads.pool_layer.p")
    options = {"non_local": non_local, "stem_pooling": _infer_stem_pooling(checkpoint)}
    size = _SBS_SIZE if fields else _BOT_SIZE
    config = checkpoint.configs.get("config.yaml", {})
    require(config is not None, "the config.yaml beside the weights cannot be parsed.")
    if "META_ARCHITECTURE" in (model_config := config.get("MODEL", {})):
        fields |= _read_architecture_fields(model_config)
        options |= to_pixel_statistics(model_config["PIXEL_MEAN"], model_config["PIXEL_STD"], 255)
        size = (config["INPUT"]["SIZE_TEST"][0], config["INPUT"]["SIZE_TEST"][-1])
    if "pixel_mean" in tensors:
        mean = tensors.pop("pixel_mean").ravel()
        std = tensors.pop("pixel_std").ravel()
        options |= to_pixel_statistics(mean, std, 255)
    require(
        fields or checkpoint.options.pooling or not any(non_local),
        "this fast-reid model's pooling is not stored. Put its run's config.yaml beside it, or",
        "  append ,pooling=gem (for AGW) or ,pooling=average to the model's name.",
    )
    return ImportedWeights("fast-reid", tensors, fields, options, size, origin="reid")


def _rename_head(tensors: Tensors) -> Tensors:
    """The head is a BNNeck, optionally after a 1x1 convolution."""
    kernel = tensors.get("heads.bottleneck.0.weight")
    if kernel is not None and kernel.ndim == 4:
        tensors["global_head.linear.weight"] = tensors.pop("heads.bottleneck.0.weight")[:, :, 0, 0]
    return rename_tensors(tensors, {r"^heads\.(bnneck|bottleneck\.\d)\.": "global_head.norm."})


def _infer_stem_pooling(checkpoint: Checkpoint) -> str:
    """fast-reid changed it in November 2020, between two changes of its tensor names."""
    if "heads.bnneck.weight" in checkpoint.tensors:
        return "padded"
    is_ambiguous = "pixel_mean" in checkpoint.tensors and "heads.weight" not in checkpoint.tensors
    require(
        not is_ambiguous or checkpoint.options.stem_pooling,
        "the stem's pooling is not stored. Append one of these to the model's name:",
        "  ,stem_pooling=padded  for LUPerson's, and for fast-reid before November 2020",
        "  ,stem_pooling=ceil  for later ones; current fast-reid runs every file this way",
    )
    return "ceil"


def _read_architecture_fields(model_config: Mapping[str, Any]) -> dict[str, Any]:
    pool_layer = model_config["HEADS"]["POOL_LAYER"]
    last_stride = model_config["BACKBONE"]["LAST_STRIDE"]
    require(
        pool_layer in _POOLING_BY_LAYER_NAME,
        f"POOL_LAYER in config.yaml must be one of {', '.join(_POOLING_BY_LAYER_NAME)}, "
        f"got {pool_layer}.",
    )
    require(last_stride in (1, 2), f"LAST_STRIDE in config.yaml must be 1 or 2, got {last_stride}.")
    return {"pooling": _POOLING_BY_LAYER_NAME[pool_layer], "last_stride": last_stride}
