"""Imported PyTorch checkpoints reproduce PyTorch's embeddings."""

import numpy as np
import pytest

import cefl_jax
from benchmarks.speed.baseline_imports import load_torchreid_module
from cefl_jax.weights.model_loading import read_model
from cefl_jax.weights.torch_files import read_checkpoint
from tests.cefl_jax.oracles import build_legacy_checkpoint, standardize_images

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def assert_embeddings_match(torch, model, images, features):
    expected = torch.nn.functional.normalize(features).detach().numpy()
    np.testing.assert_allclose(cefl_jax.Embedder(model).embed(images), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("module", "name", "legacy"),
    [
        ("resnet", "resnet18", True),
        ("resnet", "resnet34", False),
        ("resnet", "resnet50", False),
        ("resnet", "resnet50_fc512", True),
        ("resnet_ibn_a", "resnet50_ibn_a", False),
        ("osnet", "osnet_x0_25", True),
        ("osnet", "osnet_x0_5", False),
        ("osnet", "osnet_x0_75", False),
        ("osnet", "osnet_x1_0", False),
        ("osnet", "osnet_ibn_x1_0", False),
        ("osnet_ain", "osnet_ain_x1_0", True),
        ("osnet_ain", "osnet_ain_x0_25", False),
    ],
)
def test_torchreid_checkpoint_reproduces_its_embeddings(torch, rng, tmp_path, module, name, legacy):
    network = getattr(load_torchreid_module(f"reid/models/{module}.py"), name)(7, pretrained=False)
    images = rng.integers(256, size=(3, 256, 128, 3), dtype=np.uint8)
    with torch.no_grad():
        for vector in (x for x in network.parameters() if x.ndim == 1):
            vector += 0.1 * torch.randn_like(vector)
        network(standardize_images(images))  # Moves the running statistics off 0 and 1.
    optimiser = torch.optim.Adam(network.parameters())
    optimiser.state[next(network.parameters())] = {"step": torch.ones(())}
    saved = {
        "state_dict": torch.nn.DataParallel(network).state_dict(),
        "rank1": np.float32(0.5),
        "optimizer": optimiser,
        "labels": {np.int64(5): 0},
    }
    torch.save(saved, tmp_path / "model.pth.tar-60", _use_new_zipfile_serialization=not legacy)
    features = network.eval()(standardize_images(images))
    assert_embeddings_match(torch, read_model(tmp_path), images, features)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_transformers_weights_reproduce_their_embeddings(torch, rng, name):
    from transformers import AutoModel

    network = AutoModel.from_pretrained(name).eval()
    images = rng.integers(256, size=(1, 256, 128, 3), dtype=np.uint8)
    statistics = (0.5, 0.5) if "vit" in name else ()
    pixels = standardize_images(images, *statistics)
    tokens = network(pixels, interpolate_pos_encoding=True).last_hidden_state
    model = read_model(name)
    assert_embeddings_match(
        torch, model, images, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    )


def test_pickled_module_raises_an_error_that_suggests_state_dict(torch, tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "w.pt")
    with pytest.raises(cefl_jax.InputError, match="state_dict"):
        read_model(tmp_path / "w.pt")


def test_tar_checkpoint_matches_torch_load(torch, tmp_path):
    (tmp_path / "w.pth").write_bytes(build_legacy_checkpoint())
    expected = torch.load(tmp_path / "w.pth", weights_only=False)
    actual = read_checkpoint(build_legacy_checkpoint())
    assert {k: x.tolist() for k, x in actual.items()} == {
        k: x.tolist() for k, x in expected.items()
    }
