"""Runs other toolkits' own code as oracles for the long tests."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import io
import pickle
import struct
import sys
import tarfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

# `make test-long` installs the toolkits here, without their dependencies, which pin other releases.
TOOLKITS_DIRECTORY = Path(sys.prefix, "peers")
IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF_STATISTICS = 0.5, 0.5  # The mean and standard deviation that map pixels to [-1, 1].


class MockImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Mocks the packages that a toolkit imports but its forward pass does not use."""

    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="1.0")

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def import_toolkit(directory=TOOLKITS_DIRECTORY, without=("torchvision",), forget=()):
    """Makes a directory's packages importable, and then unloads them: toolkits share names."""
    with (
        mock.patch.object(sys, "path", [str(directory), str(TOOLKITS_DIRECTORY), *sys.path]),
        mock.patch.object(sys, "meta_path", [MockImporter(without), *sys.meta_path]),
        warnings.catch_warnings(action="ignore"),
    ):
        loaded_modules = set(sys.modules)
        try:
            yield
        finally:
            for name in set(sys.modules) - loaded_modules:
                package = name.partition(".")[0]
                is_toolkit_module = (Path(directory) / package).exists() or Path(
                    directory, f"{package}.py"
                ).exists()
                if package in (*without, *forget) or is_toolkit_module:
                    del sys.modules[name]


def build_legacy_checkpoint():
    """Returns a PyTorch 0.1 checkpoint: a view of a storage, plain and in a Parameter."""
    storage = b"(I1\nVcpu\nctorch\nFloatStorage\nt." + struct.pack("<q7f", 7, *range(7))
    tensor = b"(I3\nI2\nctorch\nFloatTensor\nt." + struct.pack("<i4x5q", 2, 2, 2, 1, 3, 1)
    parameter = b"ctorch.nn.parameter\nParameter\n)\x81(P3\nNNI01\nI00\ntb"
    members = {
        "storages": pickle.dumps(1, 2) + storage + pickle.dumps([(2, 1, 1, 6)], 2),
        "tensors": pickle.dumps(1, 2) + tensor,
        "pickle": b"(dVplain\nP3\nsVparameter\n" + parameter + b"s.",
    }
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def standardize_images(images, mean=IMAGENET_STATISTICS[0], std=IMAGENET_STATISTICS[1]):
    import torch

    return torch.tensor((images / 255 - mean) / std).float().permute(0, 3, 1, 2).contiguous()


def simulate_training(network, *inputs, **keyword_inputs):
    """Perturbs the parameters and running statistics, and returns `network` in eval mode."""
    import torch

    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if (
                parameter.ndim == 1 or parameter.ndim == 3
            ):  # Norms, biases, GeM powers, tokens, positions.
                parameter += 0.1 * torch.randn_like(parameter)
            elif (
                parameter.ndim == 2
            ):  # Otherwise attention is nearly uniform, and hides a wrong scale.
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            if name.endswith(("bn3.weight", "W.1.weight")):  # Limits rounding error growth.
                parameter *= 0.3
        network.eval()
        for layer in network.modules():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                layer.train().momentum = 0.9
        network(*inputs, **keyword_inputs)
    return network.eval().requires_grad_(False)


def generate_images(size, count=4):
    """Returns blocky, mutually different uint8 images, whose embeddings differ."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(200, size=(count, 4, 2, 3))
    rows = np.arange(size[0]) * 4 // size[0]
    columns = np.arange(size[1]) * 2 // size[1]
    return (blocks[:, rows][:, :, columns] + rng.integers(56, size=(count, *size, 3))).astype("u1")


def assert_same_embeddings(embedder, images, features):
    features = np.asarray(features.detach(), np.float64)
    expected = features / np.linalg.norm(features, axis=1, keepdims=True)
    assert np.linalg.norm(expected[0] - expected[1]) > 0.02, "the embeddings are too similar"
    difference = np.abs(embedder.embed(images) - expected).max()
    print(f"Largest difference: {difference:.1e}")
    assert difference < 1e-4
