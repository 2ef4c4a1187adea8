"""Finds the crops of a result directory after the user has moved or renamed their files."""

from collections import defaultdict

from cefl_jax.data.crop_identity import CropChecksums, read_checksums
from cefl_jax.data.records import Crops
from cefl_jax.data.result_directory import ResultDirectory, StoredCrop
from reid_core.errors import InputError


def locate_crops(result: ResultDirectory, images: Crops) -> list[StoredCrop]:
    """Returns the rows of `crops.csv`, each with the path of its file among the `images`.

    Args:
        result: A directory that `cefl people` made, whose inputs have been compared to `images`.
        images: The readable images that the command was given.

    Raises:
        InputError: If a remaining crop is not among the `images`.
    """
    stored_crops = result.read_stored_crops()
    tombstones = result.read_tombstones()
    paths = images.paths.tolist()
    if not tombstones.count_entries("track") and len(paths) == len(stored_crops):
        # The run's input checksum covers the content and the order of all the images.
        return [
            crop if crop.record.path == path else _move_crop(crop, path)
            for crop, path in zip(stored_crops, paths, strict=True)
        ]
    given_paths = set(paths)
    new_paths: defaultdict[CropChecksums, list[str]] = defaultdict(list)
    for path in sorted(given_paths - {crop.record.path for crop in stored_crops}, reverse=True):
        new_paths[read_checksums(path)].append(path)
    located_crops = []
    for crop in stored_crops:
        if crop.record.path in given_paths or result.is_deleted_crop(crop, tombstones):
            located_crops.append(crop)
        elif candidates := new_paths[crop.checksums]:
            located_crops.append(_move_crop(crop, candidates.pop()))
        else:
            raise InputError(
                f"{result.path} holds a run on other images: {crop.record.path} is not among these."
            )
    return located_crops


def _move_crop(crop: StoredCrop, path: str) -> StoredCrop:
    return StoredCrop(crop.record._replace(path=path), read_checksums(path))
