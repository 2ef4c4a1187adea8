import numpy as np
import pytest

from cefl_jax import Crops, Dataset, Record
from cefl_jax.reports import clusters
from cefl_jax.reports.run_report import build_rank_lists


@pytest.mark.parametrize(
    ("query_camera", "cameras", "expected"),
    [
        ("1", ["cam01", "cam01", "cam02", "cam01", "cam02"], ["ana", "bo"]),
        ("1", ["", "", "2", "1", "2"], ["ana", "bo"]),
        ("1", ["1"] * 5, ["ana", "ana", "bo"]),
        ("", [""] * 5, ["ana", "ana", "bo"]),
    ],
)
def test_rank_lists_exclude_what_the_evaluation_protocol_excludes(query_camera, cameras, expected):
    people = ["ana", "ana", "ana", "bo", "-1"]
    embeddings = np.array([[0.5, 0.1 * row] for row in range(5)], np.float32)
    queries = Crops.of([Record("0.jpg", query_camera, "ana")])
    items = Crops.of(map(Record, (f"{row}.jpg" for row in range(5)), cameras, people))
    dataset = Dataset("five", items, queries, items)
    (cells,) = build_rank_lists(
        dataset, embeddings[:1], embeddings, [queries.cameras, items.cameras]
    )
    assert [cell.title.split()[1].rstrip(",") for cell in cells[1:]] == expected


def test_contact_sheet_lists_every_cluster_within_the_thumbnail_limit(dataset, monkeypatch):
    monkeypatch.setattr(clusters, "_MAX_THUMBNAILS", 100)
    sizes = [3] * 40 + [20, 30]
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(-1, 42), [70, *sizes]))
    (rows,) = clusters.build_contact_sheets(dataset.train, labels).values()
    assert [row[0].caption.split()[2] for row in rows] == ["30", "20", *"3" * 40]
    label_by_path = dict(zip(dataset.train.paths, labels, strict=True))
    labels_by_row = [{label_by_path[cell.title] for cell in row[1:]} for row in rows]
    assert labels_by_row[:4] == [{41}, {40}, {0}, {1}] and sum(len(row) - 1 for row in rows) == 100
    assert "42 groups" in clusters.describe_clusters(
        labels
    ) and "groups: 70 images" in clusters.describe_clusters(labels)
