"""Imported checkpoints reproduce each toolkit's own embeddings.

The toolkits that are not on PyPI are skipped, unless CEFL_TOOLKITS is a directory of their clones.
"""

import argparse
import collections.abc
import importlib
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

import cefl_jax
from benchmarks.speed.baseline_imports import load_torchreid_module
from tests.cefl_jax.oracles import (
    HALF_STATISTICS,
    IMAGENET_STATISTICS,
    assert_same_embeddings,
    generate_images,
    import_toolkit,
    simulate_training,
    standardize_images,
)

pytestmark = pytest.mark.long
SMALL_SIZE = (66, 36)
REID_SIZE = (256, 128)
SMALL_SIZE_OPTIONS = ",height={},width={}".format(*SMALL_SIZE)


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    # Older toolkits import this module of PyTorch 1.
    torch_six = types.SimpleNamespace(container_abcs=collections.abc)
    sys.modules["torch._six"] = torch_six
    yield torch
    del sys.modules["torch._six"]


def import_from_clone(name, *without):
    directory = Path(os.environ.get("CEFL_TOOLKITS", ""), name)
    if not directory.is_dir():
        pytest.skip(f"CEFL_TOOLKITS has no clone of {name}")
    return import_toolkit(
        directory, ("torchvision", "faiss", "mmcv", "mmcv_custom", "timm", *without)
    )


def patch_depth(module, name, depth=2):
    """Patches a toolkit's ViT class to build only `depth` blocks."""
    original = getattr(module, name)
    return mock.patch.object(module, name, lambda **x: original(**x | {"depth": depth}))


def build_fast_reid_model(*changes):
    from fastreid.config import get_cfg
    from fastreid.modeling.meta_arch import build_model

    config = get_cfg()
    common = "MODEL.DEVICE", "cpu", "MODEL.BACKBONE.PRETRAIN", False, "MODEL.HEADS.NUM_CLASSES", 7
    config.merge_from_list([*common, "MODEL.HEADS.WITH_BNNECK", True, *changes])
    return config, build_model(config)


R18 = "MODEL.BACKBONE.DEPTH", "18x", "MODEL.BACKBONE.FEAT_DIM", 512
SBS = "MODEL.BACKBONE.WITH_NL", True, "MODEL.BACKBONE.WITH_IBN", True
CUSTOM_CONFIG = [
    *("MODEL.PIXEL_MEAN", [90.0, 79.0, 80.0], "MODEL.PIXEL_STD", [64.0, 65.0, 63.0]),
    *("MODEL.HEADS.POOL_LAYER", "GeneralizedMeanPooling", "MODEL.HEADS.EMBEDDING_DIM", 32),
    *("MODEL.BACKBONE.LAST_STRIDE", 2, "INPUT.SIZE_TEST", [64, 32]),
]


@pytest.mark.parametrize(
    ("changes", "has_config"),
    [
        (R18, False),
        ((*SBS, "MODEL.HEADS.POOL_LAYER", "GeneralizedMeanPoolingP"), False),
        ((*R18, *CUSTOM_CONFIG), True),
    ],
    ids=["bot", "sbs", "custom config"],
)
def test_fast_reid_embeddings_match(torch, tmp_path, changes, has_config):
    images = generate_images((64, 32) if has_config else SMALL_SIZE)
    with import_toolkit(without=("torchvision", "tabulate", "faiss", "gdown"), forget=["fastreid"]):
        config, network = build_fast_reid_model(*changes)
    simulate_training(network, standardize_images(images, 0, 1 / 255))
    torch.save({"model": network.state_dict(), "epoch": 59}, tmp_path / "model_final.pth")
    if has_config:
        (tmp_path / "config.yaml").write_text(config.dump())
    embedder = cefl_jax.load(f"{tmp_path}{'' if has_config else SMALL_SIZE_OPTIONS}")
    assert_same_embeddings(embedder, images, network(standardize_images(images, 0, 1 / 255)))


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch16_224.dino"])
def test_timm_embeddings_match_by_hub_name(torch, name):
    with import_toolkit():
        network = importlib.import_module("timm").create_model(name, True, num_classes=0).eval()
    embedder = cefl_jax.load(f"timm/{name}" + (",last_stride=2" if "resnet" in name else ""))
    images = generate_images(embedder.size, 2)
    config = network.pretrained_cfg
    assert_same_embeddings(
        embedder, images, network(standardize_images(images, config["mean"], config["std"]))
    )


def test_unsupported_timm_architecture_with_matching_tensors_is_rejected(torch, tmp_path):
    with import_toolkit():
        timm = importlib.import_module("timm")
        timm.models._hub.save_for_hf(timm.create_model("resnetaa50"), tmp_path)
    with pytest.raises(cefl_jax.InputError, match="timm's resnetaa50"):
        cefl_jax.load(tmp_path)


def test_transformers_directory_uses_its_preprocessor_statistics(torch, tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 192, "intermediate_size": 576, "num_attention_heads": 6}
    config = ViTConfig(num_hidden_layers=2, patch_size=8, image_size=32, **sizes)
    images = generate_images((64, 32))
    pixels = standardize_images(images)
    network = simulate_training(ViTModel(config), pixels, interpolate_pos_encoding=True)
    network.save_pretrained(tmp_path)
    statistics = dict(zip(("image_mean", "image_std"), IMAGENET_STATISTICS, strict=True))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(statistics))
    tokens = network(pixels, interpolate_pos_encoding=True).last_hidden_state
    features = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    assert_same_embeddings(cefl_jax.load(f"{tmp_path},height=64,width=32"), images, features)


@pytest.mark.parametrize(
    ("name", "stride", "neck"),
    [("resnet50", 1, "bnneck"), ("resnet50_ibn_a", 1, "bnneck"), ("resnet18", 2, "no")],
)
def test_strong_baseline_embeddings_match(torch, tmp_path, name, stride, neck):
    with import_from_clone("reid-strong-baseline"):
        baseline = importlib.import_module("modeling.baseline").Baseline
        network = baseline(7, stride, "", neck, "after", name, "self")
    pixels = standardize_images(images := generate_images(SMALL_SIZE))
    torch.save(simulate_training(network, pixels).state_dict(), tmp_path / "w.pth")
    assert_same_embeddings(
        cefl_jax.load(f"{tmp_path}{SMALL_SIZE_OPTIONS}"), images, network(pixels)
    )


def build_torchvision_resnet50(pretrained=False, num_classes=1000):
    """Returns torchreid's ResNet-50, with the classifier under torchvision's name."""
    network = load_torchreid_module("reid/models/resnet.py").resnet50(num_classes, pretrained=False)
    classifier = network.classifier
    del network.classifier
    network.fc = classifier
    return network


@pytest.mark.parametrize(
    ("repository", "package", "settings"),
    [
        ("cluster-contrast-reid", "clustercontrast", {"pooling_type": "gem"}),
        ("SpCL", "spcl", {"num_features": 32}),
    ],
)
def test_cluster_contrast_and_spcl_embeddings_match(torch, tmp_path, repository, package, settings):
    with import_from_clone(repository):
        importlib.import_module("torchvision").models.resnet50 = build_torchvision_resnet50
        network = importlib.import_module(f"{package}.models").create("resnet50", **settings)
        if package == "spcl":
            importlib.import_module("spcl.models.dsbn").convert_dsbn(network)
    pixels = standardize_images(images := generate_images(SMALL_SIZE))
    tensors = torch.nn.DataParallel(simulate_training(network, pixels)).state_dict()
    torch.save({"state_dict": tensors, "epoch": 50}, tmp_path / "model_best.pth.tar")
    assert_same_embeddings(
        cefl_jax.load(f"{tmp_path}{SMALL_SIZE_OPTIONS}"), images, network(pixels)
    )


def test_luperson_pretrained_embeddings_match(torch, tmp_path):
    with import_from_clone("LUPerson/lup_moco", "lmdb"):
        moco = importlib.import_module("libs.moco_builder").MoCo(
            build_torchvision_resnet50, mlp=True
        )
        statistics = importlib.import_module("libs.transform").STAT_DICT["lup"]
    pixels = standardize_images(images := generate_images(SMALL_SIZE), **statistics)
    encoder = simulate_training(moco.encoder_q, pixels)
    torch.save({"state_dict": torch.nn.DataParallel(moco).state_dict()}, tmp_path / "w.pth")
    embedder = cefl_jax.load(f"{tmp_path}{SMALL_SIZE_OPTIONS},statistics=luperson,last_stride=2")
    assert_same_embeddings(embedder, images, encoder.featuremaps(pixels).mean((2, 3)))


def test_luperson_fine_tuned_embeddings_match(torch, tmp_path):
    with import_from_clone("LUPerson/fast-reid", "tabulate", "gdown"):
        _, network = build_fast_reid_model("MODEL.BACKBONE.WITH_NL", True, *CUSTOM_CONFIG[:4])
        assert "LUPerson" in sys.modules["fastreid"].__file__
    images = generate_images(SMALL_SIZE)
    simulate_training(network, standardize_images(images, 0, 1 / 255))
    torch.save({"model": network.state_dict()}, tmp_path / "w.pth")
    embedder = cefl_jax.load(f"{tmp_path}{SMALL_SIZE_OPTIONS},stem_pooling=padded,pooling=average")
    assert_same_embeddings(embedder, images, network(standardize_images(images, 0, 1 / 255)))


DEIT_SMALL = "deit_small_patch16_224_TransReID"
VIT_SMALL = "vit_small_patch16_224_TransReID"
VIT_BASE = "vit_base_patch16_224_TransReID"
JIGSAW_AND_CAMERAS = "MODEL.JPM", True, "MODEL.SIE_CAMERA", True


@pytest.mark.parametrize(
    ("repository", "model_type", "size", "changes"),
    [
        ("TransReID", DEIT_SMALL, (384, 128), ("MODEL.STRIDE_SIZE", [12, 12])),
        ("TransReID", VIT_BASE, REID_SIZE, ("MODEL.STRIDE_SIZE", [12, 12], *JIGSAW_AND_CAMERAS)),
        ("TransReID", VIT_SMALL, REID_SIZE, ()),
        ("TransReID-SSL/transreid_pytorch", VIT_SMALL, REID_SIZE, ("MODEL.STEM_CONV", True)),
        ("PASS-reID/PASS_transreid", VIT_SMALL, REID_SIZE, ("MODEL.FEAT_FUSION", "cat")),
        ("PASS-reID/PASS_transreid", VIT_SMALL, REID_SIZE, ("MODEL.FEAT_FUSION", "mean")),
    ],
    ids=["overlap", "jigsaw and cameras", "8 blocks of 8 heads", "stem", "parts", "parts added"],
)
def test_transreid_embeddings_match(torch, tmp_path, repository, model_type, size, changes):
    depth = 8 if (repository, model_type) == ("TransReID", VIT_SMALL) else 2
    with import_from_clone(repository):
        config = importlib.import_module("config").cfg
        config.merge_from_list(["MODEL.NAME", "transformer", "MODEL.TRANSFORMER_TYPE", model_type])
        config.merge_from_list(["MODEL.PRETRAIN_CHOICE", "none", "TEST.NECK_FEAT", "before"])
        config.merge_from_list(["INPUT.SIZE_TRAIN", list(size), *changes])
        with patch_depth(
            importlib.import_module("model.backbones.vit_pytorch"), "TransReID", depth
        ):
            network = importlib.import_module("model").make_model(config, 7, 6, 1)
    pixels = standardize_images(images := generate_images(size), *HALF_STATISTICS)
    cameras = torch.full((4,), 2)
    torch.save(
        simulate_training(network, pixels, cam_label=cameras).state_dict(), tmp_path / "w.pth"
    )
    embedder = cefl_jax.load(f"{tmp_path}{',camera=2' if config.MODEL.SIE_CAMERA else ''}")
    assert embedder.size == size
    assert_same_embeddings(embedder, images, network(pixels, cam_label=cameras))


@pytest.mark.parametrize(
    ("repository", "settings"),
    [
        ("TransReID-SSL/cluster-contrast-reid", {"conv_stem": True}),
        ("PASS-reID/PASS_cluster_contrast_reid", {"multi_neck": False}),
    ],
)
def test_cluster_contrast_vit_embeddings_match(torch, tmp_path, repository, settings):
    with import_from_clone(repository):
        module = importlib.import_module("clustercontrast.models.vision_transformer")
        with mock.patch.object(module.TransReID, "load_param"), patch_depth(module, "TransReID"):
            network = module.vit_small(**settings)
    pixels = standardize_images(images := generate_images(REID_SIZE), *HALF_STATISTICS)
    tensors = torch.nn.DataParallel(simulate_training(network, pixels)).state_dict()
    torch.save({"state_dict": tensors}, tmp_path / "w.pth")
    assert_same_embeddings(cefl_jax.load(tmp_path), images, network(pixels))


@pytest.mark.parametrize(
    ("repository", "file", "model_type", "size"),
    [
        ("dino", "vision_transformer", "vit_small", (224, 224)),
        ("TransReID-SSL/dino", "ours_vit", "ours_vit_small", REID_SIZE),
        ("PASS-reID/PASS", "vision_transformer", "vit_small", REID_SIZE),
    ],
)
def test_dino_and_fork_embeddings_match(torch, tmp_path, repository, file, model_type, size):
    with import_from_clone(repository):
        module = importlib.import_module(file)
        with patch_depth(module, "Ours_ViT" if "ours" in model_type else "VisionTransformer"):
            network = getattr(module, model_type)(img_size=size)
        head = importlib.import_module("vision_transformer").DINOHead(384, 8, hidden_dim=8)
        teacher = importlib.import_module("utils").MultiCropWrapper(network, head)
    inputs = [
        standardize_images(images := generate_images(size)),
        *([None] if "PASS" in repository else []),
    ]
    features = simulate_training(network, *inputs)(*inputs)
    saved = {
        "student": {},
        "teacher": teacher.state_dict(),
        "args": argparse.Namespace(arch=model_type),
    }
    torch.save(saved, tmp_path / "checkpoint.pth")
    if "PASS" in repository:  # Its pretraining code resamples the positions even at their own size.
        with import_from_clone("PASS-reID/PASS_transreid"):
            module = importlib.import_module("model.backbones.vit_pytorch")
            with patch_depth(module, "TransReID"):
                downstream_network = getattr(module, VIT_SMALL)().eval()
        with torch.serialization.safe_globals([argparse.Namespace]):
            downstream_network.load_param(tmp_path / "checkpoint.pth", hw_ratio=2)
        token, *parts = downstream_network(inputs[0])
        features = torch.cat([token, sum(parts) / 3], 1)
    assert_same_embeddings(embedder := cefl_jax.load(tmp_path), images, features)
    torch.save(network.state_dict(), bare := tmp_path / "bare.pth")
    name = f"{bare}{',statistics=imagenet' if repository == 'dino' else ''}"
    assert cefl_jax.load(name).model.fingerprint() == embedder.model.fingerprint()
