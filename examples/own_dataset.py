"""Reads a dataset in a custom format: a ZIP archive of images, described by `labels.json`.

cefl run --config examples/own_dataset.py --config.archive.path=people.zip

Without a path, it reads an archive of synthetic people.
"""

import io
import json
import zipfile

import cefl_jax
from cefl_jax.data import synthetic


class Archive(cefl_jax.DataSource):
    path: str = ""
    """The path of the ZIP archive."""

    def read(self, data, seed):
        archive = zipfile.ZipFile(self.path or generate_archive(data.people, seed))
        entries = json.loads(archive.read("labels.json"))

        def read_split(name):
            records = [
                cefl_jax.Record(entry["file"], camera=entry["camera"], identity=entry["person"])
                for entry in entries
                if entry["split"] == name
            ]
            # For files on disk, give their paths and omit `read`.
            return cefl_jax.Crops.of(records, read=archive.read)

        return cefl_jax.Dataset("an archive", *map(read_split, ("train", "query", "gallery")))


def generate_archive(identity_count, seed):
    buffer = io.BytesIO()
    entries = []
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, crops in synthetic.generate(identity_count, seed=seed).splits().items():
            for path, camera, person in zip(
                crops.paths, crops.cameras, crops.identities, strict=True
            ):
                entries.append({"file": path, "split": name, "camera": camera, "person": person})
                archive.writestr(path, crops.read(path))
        archive.writestr("labels.json", json.dumps(entries))
    return buffer


def get_config():
    config = cefl_jax.load_config("cluster_demo")
    return cefl_jax.plug_in(config, archive=Archive())
