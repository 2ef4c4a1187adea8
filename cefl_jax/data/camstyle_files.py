"""File names of CamStyle images (Zhong et al., 2018): training images in other cameras' styles."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from etils import epath
from jaxtyping import Int

from cefl_jax.data.records import Crops, Record
from reid_core import files, images
from reid_core.errors import InputError
from reid_core.workdir import METRICS_FILE

CAMSTYLE_DIRECTORY = "bounding_box_train_camstyle"
_FILE_NAME = re.compile(r"(?P<stem>.*)_fake_(?:\d+to)?(?P<target_camera>\d+)\.[^_]*")


def build_file_namer(train: Crops) -> Callable[[int, int], str]:
    """Builds the function that names CamStyle files.

    Args:
        train: The original images.

    Returns:
        A function from an image index and a target camera index to a file name.

    Raises:
        InputError: If two originals have the same file name.
    """
    stems = [_strip_image_suffixes(path) for path in train.paths]
    if len(set(stems)) < len(stems):
        raise InputError(
            "CamStyle names its images after the originals, so their file names must be unique, "
            f"got {len(set(stems)):,} names for {len(stems):,} images."
        )
    source_ids = _get_camera_ids(train)
    target_ids = source_ids[np.unique(train.camera_numbers(), return_index=True)[1]]

    def format_file_name(image_index: int, camera_index: int) -> str:
        cameras = f"{source_ids[image_index]}to{target_ids[camera_index]}"
        return f"{stems[image_index]}_fake_{cameras}.jpg"

    return format_file_name


def find_camstyle_images(directory: epath.Path, train: Crops) -> Crops:
    """Finds the CamStyle images of a training set.

    Args:
        directory: Where they are stored.
        train: The original images.

    Returns:
        Crops whose camera is the target camera, and whose track is the index of the original.

    Raises:
        InputError: If there are none.
    """
    index_by_stem = {_strip_image_suffixes(path): index for index, path in enumerate(train.paths)}
    camera_ids = _get_camera_ids(train)
    names = sorted(path.name for path in directory.iterdir()) if directory.is_dir() else []
    records = []
    for name in names:
        match = _FILE_NAME.fullmatch(name)
        if not match or not name.lower().endswith(images.IMAGE_SUFFIXES):
            continue
        index = index_by_stem.get(_strip_image_suffixes(match["stem"]))
        if index is not None and int(match["target_camera"]) != camera_ids[index]:
            records.append(Record(f"{directory}/{name}", match["target_camera"], track=str(index)))
    if not records:
        stem = _strip_image_suffixes(train.paths[0])
        raise InputError(
            f"{directory} has no CamStyle images of this training set. They are named like "
            f"{stem}_fake_1to2.jpg or {stem}_fake_2.jpg."
        )
    return Crops.of(records, lambda path: epath.Path(path).read_bytes())


def is_recipe_output(directory: epath.Path) -> bool:
    """Returns whether `directory` is inside a finished run of our StarGAN recipe, `camstyle`."""
    metrics_path = directory.parent / METRICS_FILE
    return metrics_path.exists() and "identity_kept" in files.read_json(metrics_path)


def _strip_image_suffixes(path: str) -> str:
    """Market-1501 has names that end in `.jpg.jpg`, and generators strip one suffix or both."""
    name = Path(path).name
    while name.lower().endswith(images.IMAGE_SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def _get_camera_ids(train: Crops) -> Int[np.ndarray, " n"]:
    """Returns each image's camera name if all are numeric, or else its camera index plus 1."""
    if all(name.isdecimal() for name in train.camera_names()):
        return train.cameras.astype(int)
    return np.asarray(train.camera_numbers() + 1)
