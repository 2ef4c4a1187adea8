"""Results are independent of the number of devices, hosts and threads."""

import socket

import numpy as np
import pytest

from cefl_jax.retrieval import clustering, features, jaccard
from cefl_jax.retrieval.knn import cpu
from cefl_jax.retrieval.metrics import evaluate
from cefl_jax.retrieval.rerank import reranked_distances
from reid_core import threads

SEARCH_SCRIPT = """
import sys
import numpy as np
from cefl_jax import parallel
from cefl_jax.retrieval.knn import accelerator, cpu
from cefl_jax.retrieval.clustering import cluster
from cefl_jax.retrieval.neighbours import top_k, top_k_by_camera

output_path, *hosts = sys.argv[1:]
if hosts:
    parallel.initialize_distributed(hosts[0], 2, int(hosts[1]))
parallel._MAX_GATHER_BYTES = 20_000
accelerator.MAX_TILE_SIZE = 1024
rng = np.random.default_rng(0)
points = rng.normal(size=(100, 24))[rng.integers(100, size=700)] + rng.normal(0, 0.3, (700, 24))
points = points[rng.integers(700, size=2300)]  # Duplicates give ties.
cameras = np.arange(2300) % 3
results = {}
for backend, module in ("cpu", cpu), ("accelerator", accelerator):
    parallel.is_cpu_backend = lambda: backend == "cpu"
    search = module.search_gallery
    counts = []
    module.search_gallery = lambda batch, *rest: counts.append(len(batch)) or search(batch, *rest)
    neighbours = top_k(points, points, 9, across_hosts=True)
    results[f"{backend} distances"], results[f"{backend} rows"] = neighbours
    assert counts == [1280 if hosts else 2300]
    arrays = points, cameras, points, cameras
    for same in True, False:
        neighbours = top_k_by_camera(*arrays, 9, same=same, across_hosts=True)
        results[f"{backend} {same}"] = neighbours.indices
    results[f"{backend} labels"] = cluster(points, cameras, across_hosts=True).labels
    if parallel.is_last_host():  # The other host is not waited for.
        assert (top_k(points, points, 9).indices == results[f"{backend} rows"]).all()
np.savez(output_path, **results)
"""


@pytest.mark.long
def test_search_is_identical_on_one_device_eight_devices_and_two_hosts(python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    outputs = [tmp_path / f"{name}.npz" for name in ("one", "eight", "first", "second")]
    for devices, calls in (
        (1, [outputs[:1]]),
        (8, [outputs[1:2]]),
        (2, [(output_path, address, host) for host, output_path in enumerate(outputs[2:])]),
    ):
        for process in [python("-c", SEARCH_SCRIPT, *call, devices=devices) for call in calls]:
            output = process.communicate(timeout=300)[0]
            assert process.returncode == 0, output
    expected, *sharded_results = map(np.load, outputs)
    assert expected["cpu labels"].max() > 50
    for actual in sharded_results:
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def test_results_are_independent_of_the_thread_count(rng, monkeypatch):
    points = rng.normal(size=(40, 16))[rng.integers(40, size=400)] + rng.normal(0, 0.4, (400, 16))
    points = points.astype(np.float32)
    cameras = np.arange(400) % 3
    results = []
    monkeypatch.setattr(features, "_MIN_VALUES_PER_THREAD", 500)
    monkeypatch.setattr(jaccard, "_MIN_ROWS_PER_THREAD", 50)
    monkeypatch.setattr(cpu, "_MIN_ITEMS_PER_THREAD", 50)
    for count in 1, 5:
        for module in threads, cpu:
            monkeypatch.setattr(module, "get_thread_count", lambda count=count: count)
        centred = features.centre_by_camera(points, cameras)
        graph = jaccard.jaccard_graph(centred, cameras)
        (reranked,) = reranked_distances(points[:50], points[50:])
        labels = clustering.cluster(centred, cameras).labels
        scores = evaluate(centred[:50], labels[:50], None, centred[50:], labels[50:] % 9, None)
        results.append([graph.data, graph.indices, graph.indptr, reranked, labels, scores])
    np.testing.assert_equal(*results)
