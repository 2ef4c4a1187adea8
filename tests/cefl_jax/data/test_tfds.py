import sys

import pytest

from cefl_jax import InputError
from cefl_jax.data import loading, tfds
from cefl_jax.data.discovery import public_datasets


def test_records_preserve_images_labels_and_order(market, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="has no market1501"):
        tfds.read_dataset(tmp_path, "market")
    monkeypatch.setenv("HOME", str(tmp_path))
    tfds.prepare("market", market.parent, "~")
    stored = tfds.read_dataset(tmp_path, "market")
    source = public_datasets.read_dataset(market)
    for actual, expected in zip(stored.splits().values(), source.splits().values(), strict=True):
        assert loading.validate_images(actual).digest == loading.validate_images(expected).digest
    assert stored.name == source.name
    assert (tmp_path / "market1501").stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="already contains records"):
        tfds.prepare("market", market.parent, tmp_path)
    assert "tensorflow" not in sys.modules
