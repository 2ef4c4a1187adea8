"""Transit times as evidence in the clustering of crops without tracks."""

import dataclasses

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from cefl_jax import InputError
from cefl_jax.data.records import CropLocation, Crops, Record
from cefl_jax.retrieval.features import normalise
from cefl_jax.training.pseudo_labels import assign_pseudo_labels, read_crop_times

PERSON_COUNT = 120


@pytest.fixture
def site(rng):
    """Each person passes three cameras, whose clocks are unrelated, and has four crops in each."""
    people, cameras, _ = np.indices((PERSON_COUNT, 3, 4)).reshape(3, -1)
    arrivals = rng.uniform(0, 100_000, PERSON_COUNT)
    frames = arrivals[people] + 7000 * cameras + rng.uniform(0, 200, len(people))
    embeddings = rng.normal(size=(PERSON_COUNT, 32))[people] + rng.normal(0, 1.1, (len(people), 32))
    crops = Crops.of(
        Record(f"{index}.jpg", str(camera), sighting=CropLocation(frame))
        for index, (camera, frame) in enumerate(zip(cameras, frames, strict=True))
    )
    return people, normalise(embeddings.astype(np.float32)), crops


def compute_ari(people, clustering):
    singletons = -1 - np.arange(len(people))
    labels = np.where(clustering.labels < 0, singletons, clustering.labels)
    return adjusted_rand_score(people, labels)


def test_transit_times_improve_the_clusters(site):
    people, embeddings, crops = site
    appearance = assign_pseudo_labels(embeddings, crops)
    with_times = assign_pseudo_labels(embeddings, crops, times=read_crop_times(crops))
    assert compute_ari(people, with_times) > compute_ari(people, appearance) + 0.1


def test_times_that_predict_nothing_leave_the_clusters_unchanged(site, rng):
    _, embeddings, crops = site
    shuffled = dataclasses.replace(crops, sightings=rng.permutation(crops.sightings))
    with_times = assign_pseudo_labels(embeddings, crops, times=read_crop_times(shuffled))
    np.testing.assert_array_equal(with_times.labels, assign_pseudo_labels(embeddings, crops).labels)


def test_each_sequence_in_benchmark_file_names_has_its_own_clock():
    names = [
        ("a/0002_c1s1_000451_03.jpg", "1"),
        ("a/0007_c1s1_070000_01.jpg", "1"),
        ("a/0002_c1s2_000076_01.jpg", "1"),
        ("a/0001_c2_f0046182.jpg", "2"),
        ("a/0001_c2_7.jpg", "2"),
    ]
    recordings, times = read_crop_times(Crops.of(Record(*name) for name in names))
    assert recordings.tolist() == [0, 0, 1, 2, 2]
    np.testing.assert_array_equal(times, [451, 70_000, 76, 46_182, np.nan])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (Record("a.jpg", "gate"), "none of the 1 training images has one"),
        (Record("a.jpg", "gate", track="3", sighting=CropLocation(5)), "crops without tracks"),
    ],
)
def test_unusable_times_are_rejected(record, message):
    with pytest.raises(InputError, match=message):
        read_crop_times(Crops.of([record]))
