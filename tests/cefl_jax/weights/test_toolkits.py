"""Each importer's inferred architecture. test_against_toolkits.py compares the embeddings."""

import json

import numpy as np
import pytest
import safetensors.numpy

from cefl_jax import Architecture, InputError
from cefl_jax.models.tensor_conversion import get_tensor_shapes
from cefl_jax.weights.model_loading import read_model
from cefl_jax.weights.toolkits import rename_tensors
from cefl_jax.weights.weight_options import PIXEL_STATISTICS

TINY = Architecture("resnet_tiny")
NON_LOCAL = TINY.with_options(non_local=((), (1,), (), ()))
BACKBONE_PREFIX = r"^(?!global_head)"
FAST_REID = {BACKBONE_PREFIX: "backbone.", "global_head.norm": "heads.bottleneck.0"}
FAST_REID_2020 = {
    "heads.classifier.weight": np.ones((7, 128)),
    "pixel_mean": np.full((1, 3, 1, 1), 127.5),
    "pixel_std": np.full((1, 3, 1, 1), 127.5),
}
CLUSTER_CONTRAST = {
    **{f"^layer{stage}": f"module.base.{stage + 3}" for stage in range(1, 5)},
    "^conv1": "module.base.0",
    "^bn1": "module.base.1",
    r"global_head\.norm(.*)": r"module.feat_bn.BN_T\1",
}
MOCO = {"^global_head.*": "", "^(?=.)": "module.encoder_q."}


@pytest.fixture
def read_architecture(tmp_path):
    def save_and_read(tensors, settings="", name="w.safetensors"):
        safetensors.numpy.save_file(tensors, tmp_path / name)
        return read_model(f"{tmp_path / name}{settings}").architecture

    return save_and_read


def create_tensors(architecture, renames):
    shapes = get_tensor_shapes(architecture)
    return rename_tensors({name: np.ones(x, np.float16) for name, x in shapes.items()}, renames)


def create_vit_tensors(positions, prefix="", **extra_shapes):
    """Returns a ViT with one block, under timm's tensor names."""
    block = {"norm1": (192,), "attn.qkv": (576, 192), "attn.proj": (192, 192), "norm2": (192,)}
    block |= {"mlp.fc1": (768, 192), "mlp.fc2": (192, 768)}
    layers = {f"blocks.0.{name}": shape for name, shape in block.items()}
    shapes = {"cls_token": (1, 1, 192), "pos_embed": (1, positions, 192), **extra_shapes}
    for name, shape in (layers | {"patch_embed.proj": (192, 3, 16, 16), "norm": (192,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {prefix + name: np.ones(shape, np.float16) for name, shape in shapes.items()}


def test_fast_reid_has_ceil_mode_pooling_and_a_learnt_gem_power(read_architecture):
    tensors = create_tensors(NON_LOCAL, FAST_REID) | {"heads.pool_layer.p": np.float32([2.5])}
    expected = Architecture(
        "resnet_tiny", 384, pooling="gem", gem_power=2.5, options=NON_LOCAL.options
    )
    assert read_architecture(tensors) == expected.with_options(stem_pooling="ceil")


def test_fast_reid_requires_options_missing_from_checkpoint_and_config(read_architecture, tmp_path):
    with pytest.raises(InputError, match=",stem_pooling=padded"):
        read_architecture(tensors_2020 := create_tensors(TINY, FAST_REID) | FAST_REID_2020)
    assert read_architecture(tensors_2020, ",stem_pooling=padded") == TINY.with_options(
        **PIXEL_STATISTICS["half"]
    )
    with pytest.raises(InputError, match=",pooling=gem"):
        read_architecture(agw := create_tensors(NON_LOCAL, FAST_REID))
    model = {"META_ARCHITECTURE": "Baseline", "PIXEL_MEAN": [51] * 3, "PIXEL_STD": [102] * 3}
    model |= {"HEADS": {"POOL_LAYER": "GeneralizedMeanPooling"}, "BACKBONE": {"LAST_STRIDE": 2}}
    (tmp_path / "config.yaml").write_text(
        json.dumps({"MODEL": model, "INPUT": {"SIZE_TEST": [96, 48]}})
    )
    actual = read_architecture(agw)
    assert (actual.size, actual.pooling, actual.last_stride) == ((96, 48), "gem", 2)
    assert actual.definition.std == (0.4, 0.4, 0.4)


def test_strong_baseline_has_no_stem_relu(read_architecture):
    tensors = create_tensors(TINY, {BACKBONE_PREFIX: "base.", "global_head.norm": "bottleneck"})
    assert read_architecture(tensors) == TINY.with_options(stem_relu=False)


def test_importer_sets_the_origin(tmp_path):
    def read_origin(tensors, settings=""):
        safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
        return read_model(f"{tmp_path}{settings}").origin

    assert read_origin(create_tensors(TINY, FAST_REID)) == "reid"
    assert read_origin(create_vit_tensors(129, "base.")) == "reid"
    assert read_origin(create_tensors(TINY, MOCO), ",statistics=luperson") == "pretrained"
    assert read_origin(create_tensors(TINY, {})) == "unknown"


def test_spcl_uses_target_domain_batch_norm(read_architecture):
    source = {"module.feat_bn.BN_S.weight": np.full(128, np.nan)}
    assert read_architecture(create_tensors(TINY, CLUSTER_CONTRAST) | source) == TINY


def test_pretrained_weights_require_pixel_statistics(read_architecture):
    with pytest.raises(InputError, match=",statistics=luperson"):
        read_architecture(create_tensors(TINY, MOCO))
    assert (
        read_architecture(create_tensors(TINY, MOCO), ",statistics=luperson").definition.mean[0]
        == 0.3525
    )
    with pytest.raises(InputError, match=",statistics=imagenet"):
        read_architecture(create_vit_tensors(197))
    assert read_architecture(create_vit_tensors(197), ",statistics=imagenet").size == (224, 224)


def test_reid_vit_input_size_is_inferred_from_its_patch_count(read_architecture):
    pretrained = read_architecture(create_vit_tensors(129))
    assert pretrained.size == (256, 128) and pretrained.definition.mean[0] == 0.485
    trained = read_architecture(create_vit_tensors(311, "base."))
    assert (trained.size, trained.definition.overlap) == ((384, 128), 4)
    assert trained.definition.mean[0] == 0.5
    with pytest.raises(InputError, match="200 patches"):
        read_architecture(create_vit_tensors(201, "base."))
    assert read_architecture(create_vit_tensors(201, "base."), ",height=320,width=160").size == (
        320,
        160,
    )


def test_transreid_with_camera_embeddings_requires_a_camera(read_architecture):
    tensors = create_vit_tensors(129, "base.", sie_embed=(6, 1, 192))
    for settings in "", ",camera=6":
        with pytest.raises(InputError, match="to ,camera=5"):
            read_architecture(tensors, settings)
    with pytest.raises(InputError, match="only for TransReID"):
        read_architecture(create_vit_tensors(129), ",camera=0")


def test_config_json_applies_only_to_the_standard_file_name(read_architecture, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetaa50"}))
    assert read_architecture(create_tensors(TINY, {})) == TINY
    with pytest.raises(InputError, match="resnetaa50"):
        read_architecture(create_tensors(TINY, {}), name="model.safetensors")
