"""The ViT, DINO and DINOv2 models of Hugging Face's transformers."""

from typing import Any

from cefl_jax.weights.toolkits import (
    Checkpoint,
    ImportedWeights,
    rename_tensors,
    to_pixel_statistics,
)
from reid_core.errors import require

_RENAMES = {
    r"^(vit\.|dinov2\.)": "",
    r"^((pooler|classifier)\..*|.*\.mask_token)$": "",
    r"^embeddings\.cls_token": "class_token",
    r"^embeddings\.position_embeddings": "positions",
    r"^embeddings\.patch_embeddings\.projection": "patches",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "",
    r"attention\.output\.dense": "mix",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"scale\1",
}


def import_weights(checkpoint: Checkpoint) -> ImportedWeights | None:
    """Imports a transformers ViT or DINOv2. Returns `None` for any other checkpoint."""
    if not any(name.endswith("embeddings.cls_token") for name in checkpoint.tensors):
        return None
    tensors = rename_tensors(checkpoint.tensors, _RENAMES)
    options = _read_backbone_options(checkpoint)
    is_dinov2 = "blocks.0.scale1" in tensors  # It always uses ImageNet's statistics.
    if "mean" not in options and not is_dinov2:
        checkpoint.options.require_pixel_statistics(half="Google's ViTs", imagenet="DINO")
    return ImportedWeights("transformers", tensors, {}, options, origin="pretrained")


def _read_backbone_options(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.configs.get("config.json", {})
    options = {}
    if model_type := config.get("model_type"):
        activation = config.get("hidden_act", "gelu")
        require(
            model_type in ("vit", "dinov2") and activation == "gelu",
            "config.json must have model_type vit or dinov2 and hidden_act gelu, got "
            f"{model_type} and {activation}.",
        )
        options["epsilon"] = float(config["layer_norm_eps"])
        options["features_a_head"] = config["hidden_size"] // config["num_attention_heads"]
    preprocessor = checkpoint.configs.get("preprocessor_config.json", {})
    if not preprocessor.get("do_normalize", True):
        return options | to_pixel_statistics((0, 0, 0), (1, 1, 1))
    mean = preprocessor.get("image_mean", ())
    std = preprocessor.get("image_std", ())
    return options | to_pixel_statistics(mean, std)
