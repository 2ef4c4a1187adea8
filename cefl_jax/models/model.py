"""A network with its weights, and the model directory that stores it."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from etils import epath

from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.models.architecture import Architecture, UnknownPluginError
from cefl_jax.models.backbone import ERASED_HEAD, GLOBAL_HEAD, Tensors
from cefl_jax.models.calibration import UNKNOWN_CAMERA, Calibration
from cefl_jax.models.tensor_conversion import (
    Variables,
    initialize_tensors,
    to_tensors,
    to_variables,
)
from reid_core import files
from reid_core.errors import InputError
from reid_core.people_table import get_camera_key

FORMAT_VERSION = 1  # Of the description file.
DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"

# The subdirectories in which a run saves models.
MODEL_DIRECTORY = "model"  # The run's result.
ADAPTED_MODEL_DIRECTORY = "adapted"  # The adapted candidate of `cefl adapt`, even if not selected.
TRAINED_MODEL_DIRECTORY = "trained"  # Its trained weights, before interpolation and calibration.

type Origin = Literal["unknown", "random", "pretrained", "reid"]


@dataclasses.dataclass(frozen=True)
class Model:
    """A network's architecture and weights, with an optional camera calibration."""

    architecture: Architecture
    variables: Variables
    """The Flax variables that `Network.apply` takes."""
    calibration: Calibration | None = None
    """A linear correction that is applied to the network's embeddings."""
    cameras: tuple[str, ...] = ()
    """The names of the calibration's cameras."""
    origin: Origin = "unknown"
    """How the weights were trained: `reid`, `pretrained` (for another task, such as ImageNet),
    `random` or `unknown`. It is stored with the model, and is not part of the fingerprint."""
    imported_from: str = ""
    """The absolute path of the weights file that was imported, if any. It is not stored."""

    @classmethod
    def from_tensors(cls, architecture: Architecture, tensors: Tensors) -> "Model":
        """Creates a model from a state dict.

        Args:
            architecture: The network's hyperparameters.
            tensors: NumPy arrays in PyTorch's layout, under the names of `weights.safetensors`.
                A missing, unused, misshapen or non-finite tensor raises `InputError`.
        """
        return cls(architecture, to_variables(architecture, tensors))

    @classmethod
    def random(cls, architecture: Architecture, seed: int = 0) -> "Model":
        """Creates a randomly initialised model.

        Args:
            architecture: The network's hyperparameters.
            seed: The random seed.

        >>> Model.random(Architecture("resnet_tiny", 64, 32)).width
        128
        """
        variables = to_variables(architecture, initialize_tensors(architecture, seed))
        return cls(architecture, variables, origin="random")

    @classmethod
    def read(cls, folder: epath.PathLike, *, cache: ExecutableCache | None = None) -> "Model":
        """Reads a model that `save` wrote. No code from the directory is executed.

        Args:
            folder: The model directory.
            cache: The command line's cache of traced networks.
        """
        directory = epath.Path(folder)
        description, tensors = read_model_files(directory)
        try:
            return deserialize_model(description, tensors, cache)
        except UnknownPluginError as error:
            raise error.add_prefix(f"Cannot open the model in {directory}. ") from None
        except (KeyError, TypeError, InputError) as error:
            raise InputError(f"The model in {directory} is damaged: {error}") from error

    def save(self, folder: epath.PathLike) -> None:
        """Writes `weights.safetensors` and then `model.json`, whose presence marks completion.

        Args:
            folder: The model directory. It is created if necessary.
        """
        directory = epath.Path(folder)
        files.make_private_directory(directory)
        files.write_bytes(directory / WEIGHTS_FILE, safetensors.numpy.save(serialize_tensors(self)))
        files.write_json(directory / DESCRIPTION_FILE, serialize_description(self))

    def fingerprint(self) -> str:
        """Returns a 16-digit hash. Models with equal fingerprints give equal embeddings."""
        digest = hashlib.sha256(repr((self.architecture.identity(), self.cameras)).encode())
        for _, tensor in sorted(serialize_tensors(self).items()):
            digest.update(tensor.tobytes())
        return digest.hexdigest()[:16]

    @property
    def width(self) -> int:
        """The embedding dimension."""
        if self.calibration:
            return int(self.calibration.projection.shape[1])
        params = self.variables["params"]
        heads = [params[name] for name in (GLOBAL_HEAD, ERASED_HEAD) if name in params]
        return sum(len(head["norm"]["weight"]) for head in heads)

    @property
    def is_reid_trained(self) -> bool:
        """Whether the weights were trained for re-ID.

        An `unknown` origin is inferred from the head: ImageNet weights have neither a linear layer
        nor trained BatchNorm statistics there.
        """
        if self.origin != "unknown":
            return self.origin == "reid"
        running_mean = self.variables["stats"][GLOBAL_HEAD]["norm"]["running_mean"]
        return self.architecture.head_width > 0 or bool(np.any(running_mean))

    def camera_numbers(self, names: Iterable[str]) -> np.ndarray:
        """Maps camera names to indices into `cameras`. Spellings such as `1` and `cam01` match.

        Args:
            names: `n` camera names.

        Returns:
            `(n,)` int32 indices, with -1 for a camera that the calibration does not have.
        """
        index_by_name = {name: index for index, name in enumerate(self.cameras) if name}
        index_by_key = {get_camera_key(name): index for name, index in index_by_name.items()}

        @functools.cache
        def find_index(name: str) -> int:
            return index_by_name.get(name, index_by_key.get(get_camera_key(name), UNKNOWN_CAMERA))

        return np.array([find_index(name) for name in names], np.int32)

    def uncalibrated(self) -> "Model":
        """Returns the model without its calibration."""
        return Model(self.architecture, self.variables, origin=self.origin)

    def rebuilt(self, **changes: Any) -> "Model":
        """Returns an uncalibrated model with the same weights and a modified architecture.

        Args:
            changes: `Architecture` fields: the input size, stride or pooling, or
                `erased_head="copy"`. That head starts as a copy of the global head, so every
                similarity is unchanged.
        """
        architecture = dataclasses.replace(self.architecture, **changes)
        tensors = to_tensors(self.variables)
        if self.architecture.erased_head == "none" and architecture.erased_head == "copy":
            for name in [name for name in tensors if name.startswith(f"{GLOBAL_HEAD}.")]:
                tensors[name.replace(GLOBAL_HEAD, ERASED_HEAD, 1)] = tensors[name]
        backbone = architecture.definition
        tensors = backbone.resized(tensors, self.architecture.size, architecture.size)
        return Model(architecture, to_variables(architecture, tensors), origin=self.origin)

    def with_new_heads(self, seed: int, **changes: Any) -> "Model":
        """Returns a model with the same backbone and random heads, for supervised training.

        Args:
            seed: The random seed of the heads.
            changes: `Architecture` fields, such as `head_width` and `erased_head`.
        """
        architecture = dataclasses.replace(self.architecture, **changes)
        tensors = initialize_tensors(architecture, seed)
        for name, tensor in to_tensors(self.variables).items():
            if not name.startswith((f"{GLOBAL_HEAD}.", f"{ERASED_HEAD}.")):
                tensors[name] = tensor
        return Model.from_tensors(architecture, tensors)


def read_model_files(directory: epath.PathLike) -> tuple[dict[str, Any], Tensors]:
    """Returns the content of `model.json` and of `weights.safetensors`, without comparing them."""
    directory = epath.Path(directory)
    description = files.read_versioned_json(directory / DESCRIPTION_FILE, FORMAT_VERSION)
    try:
        return description, safetensors.numpy.load((directory / WEIGHTS_FILE).read_bytes())
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"The model in {directory} is damaged: {error}") from error


def serialize_description(model: Model) -> dict[str, Any]:
    """Returns the content of `model.json`. An unknown origin is omitted."""
    description = {
        "format": FORMAT_VERSION,
        "architecture": model.architecture.to_json(),
        "cameras": model.cameras,
    }
    return description if model.origin == "unknown" else description | {"origin": model.origin}


def serialize_tensors(model: Model) -> Tensors:
    """Returns the content of `weights.safetensors`: the network's tensors and the calibration's."""
    calibration_tensors = model.calibration.to_tensors() if model.calibration else {}
    return to_tensors(model.variables) | calibration_tensors


def deserialize_model(
    description: dict[str, Any], tensors: Tensors, cache: ExecutableCache | None = None
) -> Model:
    """Returns the model for the outputs of `serialize_description` and `serialize_tensors`."""
    architecture = Architecture.from_json(dict(description["architecture"]))
    cameras = tuple(description["cameras"])
    tensors = dict(tensors)
    calibration = Calibration.pop_from_tensors(tensors) if cameras else None
    variables = to_variables(architecture, tensors, cache)
    origin = description.get("origin", "unknown")
    return Model(architecture, variables, calibration, cameras, origin)
