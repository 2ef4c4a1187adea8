"""timm's ResNets and ViTs. DINO, TransReID and their forks use its ViT tensor names too."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from cefl_jax.models.backbone import Size, Tensors, get_numbered_tensors
from cefl_jax.models.backbones.vit import ViT
from cefl_jax.weights.toolkits import (
    Checkpoint,
    ImportedWeights,
    rename_tensors,
    to_pixel_statistics,
    torchreid,
)
from cefl_jax.weights.weight_options import WeightOptions
from reid_core.errors import InputError, require

# Other architectures, such as resnetaa50, have the same tensors but compute a different function.
_SUPPORTED_ARCHITECTURE = re.compile(
    r"resnet(18|34|50|101|152)|(vit|deit)_(tiny|small|base|large)_patch\d+_(\d+|dinov2)"
)
_VIT_RENAMES = {
    r"^((head|fc)\..*|mask_token)$": "",
    r"^patch_embed\.proj\.": "patches.",
    r"^patch_embed\.conv\.": "stem.",
    r"\.attn\.proj\.": ".mix.",
    r"\.ls(\d)\.gamma": r".scale\1",
}
_REID_INPUT_SIZES = ((256, 128), (384, 128), (256, 256))  # Pixels, in the order they are tried.


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports weights that come with timm's config.json. Returns `None` for any others."""
    config = checkpoint.configs.get("config.json", {})
    if not isinstance(name := config.get("architecture"), str):
        return None
    is_resnet = name.startswith("resnet")
    pooling = "avg" if is_resnet else "token"
    is_modified = config.get("model_args") or config.get("global_pool", pooling) != pooling
    require(
        _SUPPORTED_ARCHITECTURE.fullmatch(name) and not is_modified,
        f"the network is timm's {name}{' with changes' if is_modified else ''}, which is not "
        "supported.",
        "timm's plain ResNets and ViTs are. docs/guides/extending.md shows how to add a backbone.",
    )
    if is_resnet:
        weights = torchreid.import_weights(checkpoint)
    else:
        weights = import_square_vit("timm", checkpoint.tensors)
    input_config = config.get("pretrained_cfg", config)
    if "mean" not in input_config and not is_resnet:
        checkpoint.options.require_pixel_statistics(
            half="Google's weights", imagenet="DINO's and DeiT's"
        )
    statistics = to_pixel_statistics(input_config.get("mean", ()), input_config.get("std", ()))
    return weights.with_backbone_options(**statistics)._replace(toolkit="timm", origin="pretrained")


def import_square_vit(toolkit: str, tensors: Tensors) -> ImportedWeights:
    """Imports a ViT at its training size, since toolkits interpolate positions differently."""
    side = math.isqrt(count_patches(tensors)) * _get_patch_size(tensors)
    return _import_vit(toolkit, tensors, [((side, side), 0)])


def import_reid_vit(
    toolkit: str, tensors: Tensors, options: WeightOptions, strides: Iterable[int] = ()
) -> ImportedWeights:
    """Imports a ViT at the first input size and patch stride that give its patch count.

    Args:
        toolkit: The toolkit's name, for the log.
        tensors: The tensors, under timm's names.
        options: Their `height` and `width` are tried before the usual re-ID sizes.
        strides: The patch strides to try, in pixels. Defaults to the patch size.
    """
    sizes = [(options.height or 256, options.width or 128), *_REID_INPUT_SIZES]
    overlaps = [_get_patch_size(tensors) - stride for stride in strides] or [0]
    return _import_vit(toolkit, tensors, [(size, x) for size in sizes for x in overlaps])


def count_patches(tensors: Tensors) -> int:
    """Returns the number of patch positions. PASS stores its tokens' positions separately."""
    return int(tensors["pos_embed"].shape[1]) - ("cls_pos" not in tensors)


def infer_part_readout(tensors: Tensors, embedding_dim: int) -> dict[str, str]:
    """Returns the backbone option for how PASS fuses its tokens; none for other ViTs."""
    if "part_token1" not in tensors:
        return {}
    is_concatenated = embedding_dim > tensors["part_token1"].size
    return {"readout": "token_and_parts" if is_concatenated else "token_plus_parts"}


def _get_patch_size(tensors: Tensors) -> int:
    stem_stride = 2 if "patch_embed.conv.0.weight" in tensors else 1
    return int(tensors["patch_embed.proj.weight"].shape[-1]) * stem_stride


def _import_vit(
    toolkit: str, tensors: Tensors, sizes_and_overlaps: list[tuple[Size, int]]
) -> ImportedWeights:
    patch_count = count_patches(tensors)
    patch_size = _get_patch_size(tensors)
    for size, overlap in sizes_and_overlaps:
        grid = ViT(patch=patch_size, overlap=overlap).compute_patch_grid(size)
        if math.prod(grid) == patch_count:
            readout = "token_and_parts" if "part_token1" in tensors else "token"
            options = {"epsilon": 1e-6, "readout": readout, "overlap": overlap}
            tensors = _concatenate_tokens(rename_tensors(tensors, _VIT_RENAMES))
            tensors, attention_options = _split_qkv(tensors)
            return ImportedWeights(toolkit, tensors, {}, options | attention_options, size)
    raise InputError(
        f"no usual input size gives this ViT's {patch_count} patches. Append its training size to "
        "the model's name, such as ,height=320,width=160 and, for TransReID, ,stride=14."
    )


def _concatenate_tokens(tensors: Tensors) -> Tensors:
    parts = range(1, 4) if "part_token1" in tensors else ()
    token_positions = ["cls_pos", *(f"part{part}_pos" for part in parts)] if parts else []
    sources = {
        "class_token": ["cls_token", *(f"part_token{part}" for part in parts)],
        "positions": [*token_positions, "pos_embed"],
    }
    for name, source_names in sources.items():
        tensors[name] = np.concatenate([tensors.pop(source) for source in source_names], axis=1)
    return tensors


def _split_qkv(tensors: Tensors) -> tuple[Tensors, dict[str, Any]]:
    """Splits each fused projection into query, key and value. Also returns backbone options.

    timm's original "small" ViT has heads of dimension 96, but scales their logits as for 768.
    """
    kernels = get_numbered_tensors(tensors, "blocks.{}.attn.qkv.weight")
    is_original_small = [kernel.shape[1] for kernel in kernels] == [768] * 8
    is_original_small &= "blocks.0.attn.qkv.bias" not in tensors
    scales = {"query": math.sqrt(96 / 768) if is_original_small else 1, "key": 1, "value": 1}
    for name in [name for name in tensors if name.endswith(".attn.qkv.weight")]:
        block = name.removesuffix(".attn.qkv.weight")
        kernel = tensors.pop(name)
        bias = tensors.pop(f"{block}.attn.qkv.bias", np.zeros(len(kernel)))
        for parameter, fused in ("weight", kernel), ("bias", bias):
            parts = np.split(fused.astype(np.float32), 3)
            for (projection, scale), part in zip(scales.items(), parts, strict=True):
                tensors[f"{block}.{projection}.{parameter}"] = part * scale
    return tensors, {"features_a_head": 96} if is_original_small else {}
