"""The data sources of a run: a directory, synthetic images or TFDS records."""

from cefl_jax.config import Data
from cefl_jax.data import synthetic
from cefl_jax.data.discovery import public_datasets
from cefl_jax.data.records import Dataset
from reid_core.settings import Settings


class DataSource(Settings):
    """The base class of data sources.

    A resumed run compares images by content, so their paths may change.
    """

    def read(self, data: Data, seed: int) -> Dataset:
        """Reads the dataset.

        Args:
            data: The `data` section of the config, with settings such as `data.root`.
            seed: The run's random seed.

        Returns:
            The training, query and gallery splits.
        """
        raise NotImplementedError


class DirectorySource(DataSource):
    """Reads the dataset `data.name` from the directory `data.root`."""

    def read(self, data: Data, seed: int) -> Dataset:
        return public_datasets.read_dataset(public_datasets.locate_dataset(data.root, data.name))


class SyntheticSource(DataSource):
    """Generates a synthetic dataset with `data.people` training identities."""

    def read(self, data: Data, seed: int) -> Dataset:
        return synthetic.generate(data.people, seed=seed)


class TfdsSource(DataSource):
    """Reads the dataset `data.name` from the TFDS records in `data.root`."""

    def read(self, data: Data, seed: int) -> Dataset:
        from cefl_jax.data import tfds  # Slow to import, and not always installed.

        return tfds.read_dataset(data.root, data.name)
