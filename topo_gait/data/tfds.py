"""A TensorFlow Datasets builder for a local copy of CASIA-B. It does not need TensorFlow.

Each record stores one walk's files unchanged, so TFDS and directories give identical results.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reid_core.dependencies import require_module
from reid_core.errors import require
from reid_core.files import make_private_directory
from topo_gait.data.layout import Record, find_records
from topo_gait.data.sources import group_into_batches, read_batch

require_module("tensorflow_datasets", "Reading or writing TFDS records")

import tensorflow_datasets as tfds

Examples = Iterator[tuple[str, dict[str, Any]]]


class CasiaB(tfds.core.GeneratorBasedBuilder):  # type: ignore[misc]  # TFDS is untyped.
    """CASIA-B (Yu, Tan and Tan, 2006)."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Pass the directory of your copy of CASIA-B as manual_dir."

    def _info(self) -> tfds.core.DatasetInfo:
        features = {name: tfds.features.Text() for name in ("person", "walk", "view")}
        features |= {
            name: tfds.features.Sequence(tfds.features.Text()) for name in ("files", "contents")
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Examples]:
        return {"walks": self._generate_examples(find_records(Path(dl_manager.manual_dir)))}

    def _generate_examples(self, records: list[Record]) -> Examples:
        record_by_source = {record.source: record for record in records}
        for batch in group_into_batches(record_by_source):
            for source, contents in read_batch(batch):
                record = record_by_source[source]
                example = {
                    "person": record.person,
                    "walk": record.walk,
                    "view": record.view,
                    "files": [Path(file).name for file in source.files],
                    "contents": contents,
                }
                yield source.location, example


def prepare(copy: str | os.PathLike[str], data_dir: str | os.PathLike[str]) -> Path:
    """Converts a copy of CASIA-B to TFDS records.

    Args:
        copy: The dataset's directory, with the layout PERSON/WALK/VIEW.
        data_dir: The TFDS data directory to write to.

    Returns:
        The records' directory, which is accepted wherever a dataset root is.
    """
    builder = CasiaB(data_dir=os.fspath(Path(data_dir).expanduser()), file_format="array_record")
    # TFDS would silently reuse the existing records.
    require(
        not builder.is_prepared(), f"{builder.data_dir} already contains records: delete it first"
    )
    make_private_directory(
        Path(builder.data_dir).parent
    )  # Owner-only, because walks are biometric data.
    config = tfds.download.DownloadConfig(manual_dir=os.fspath(copy), try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return Path(builder.data_dir)
