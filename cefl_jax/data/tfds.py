"""TensorFlow Datasets builders for a user's own copy of each dataset, without TensorFlow.

A record stores a file's original bytes, so training from TFDS equals training from a directory.
"""

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from etils import epath

from cefl_jax.data.discovery import public_datasets
from cefl_jax.data.records import Crops, Dataset, Record
from reid_core import files
from reid_core.dependencies import require_module
from reid_core.errors import InputError

require_module("tensorflow_datasets", "Reading or writing TFDS records")

import tensorflow_datasets as tfds
from tensorflow_datasets.core.data_sources.array_record import ArrayRecordDataSource

Examples = Iterator[tuple[int, Mapping[str, object]]]
_TEXT_FEATURES = ("name", "camera", "identity")
_READ_BATCH_SIZE = 1024  # Records per read.


class _CropsBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg, misc]
    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Pass the directory of your own copy as manual_dir."

    def _info(self) -> tfds.core.DatasetInfo:
        # TFDS shuffles records as it writes them, and `index` restores their order.
        features = {"index": np.int64, "image": tfds.features.Image()}
        features |= {name: tfds.features.Text() for name in _TEXT_FEATURES}
        return tfds.core.DatasetInfo(
            builder=self,
            metadata=tfds.core.MetadataDict(),
            features=tfds.features.FeaturesDict(features),
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Examples]:
        dataset = public_datasets.read_dataset(Path(dl_manager.manual_dir))
        self.info.metadata["name"] = dataset.name  # Distinguishes MSMT17's two versions.
        return {name: self._generate_examples(crops) for name, crops in dataset.splits().items()}

    def _generate_examples(self, crops: Crops) -> Examples:
        for index, path in enumerate(crops.paths):
            example = {
                "index": index,
                "image": io.BytesIO(crops.read(path)),
                "name": Path(path).name,
                "camera": str(crops.cameras[index]),
                "identity": str(crops.identities[index]),
            }
            yield index, example


class Market1501(_CropsBuilder):
    """Market-1501 (Zheng et al., 2015)."""


class DukemtmcReid(_CropsBuilder):
    """DukeMTMC-reID (Ristani et al., 2016; Zheng et al., 2017)."""


class Msmt17(_CropsBuilder):
    """MSMT17 (Wei et al., 2018)."""


BUILDERS = {"market": Market1501, "duke": DukemtmcReid, "msmt": Msmt17}


def _create_builder(name: str, data_dir: epath.PathLike) -> tfds.core.DatasetBuilder:
    if name not in BUILDERS:
        raise InputError(
            f"With TFDS, data.name must be one of {', '.join(BUILDERS)}, got {name!r}."
        )
    return BUILDERS[name](
        data_dir=os.fspath(files.parse_path(data_dir)), file_format="array_record"
    )


def prepare(name: str, copy: str | Path, data_dir: epath.PathLike) -> None:
    """Converts a dataset to TFDS records.

    Args:
        name: `market`, `duke` or `msmt`.
        copy: The directory of your copy of the dataset, in its original layout.
        data_dir: The TFDS data directory to write to, local or in a bucket.

    Raises:
        InputError: If the copy is not found, or the records already exist.
    """
    source_directory = public_datasets.locate_dataset(str(copy), name)
    builder = _create_builder(name, data_dir)
    if builder.is_prepared():  # TFDS would silently keep the old records.
        raise InputError(f"{builder.data_dir} already contains records. Delete it to rebuild them.")
    files.make_private_directory(
        epath.Path(builder.data_dir).parent
    )  # Private, since it contains images.
    download_config = tfds.download.DownloadConfig(
        manual_dir=source_directory, try_download_gcs=False
    )
    builder.download_and_prepare(download_config=download_config)


def read_dataset(data_dir: epath.PathLike, name: str) -> Dataset:
    """Returns the prepared dataset `name`, whose images are read from `data_dir` on demand."""
    builder = _create_builder(name, data_dir)
    if not builder.is_prepared():
        raise InputError(
            f"{data_dir} has no {builder.name}. Build it from your copy with "
            f"cefl_jax.data.tfds.prepare({name!r}, COPY, {str(data_dir)!r})."
        )
    sources = builder.as_data_source(decoders={"image": tfds.decode.SkipDecoding()})
    train, query, gallery = (_read_split(sources[split]) for split in ("train", "query", "gallery"))
    return Dataset(builder.info.metadata["name"], train, query, gallery)


def _read_split(source: ArrayRecordDataSource) -> Crops:
    """Returns crops whose paths are `POSITION/FILE_NAME`, with the position in `source`."""
    records = {}
    for start in range(0, len(source), _READ_BATCH_SIZE):
        positions = range(start, min(start + _READ_BATCH_SIZE, len(source)))
        for position, example in zip(positions, source.__getitems__(positions), strict=True):
            name, camera, identity = (example[key].decode() for key in _TEXT_FEATURES)
            records[int(example["index"])] = Record(f"{position}/{name}", camera, identity)

    def read_image(path: str) -> bytes:
        return bytes(source[int(path.partition("/")[0])]["image"])

    return Crops.of((records[index] for index in sorted(records)), read_image)
