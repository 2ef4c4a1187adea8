"""Times evaluation, re-ranking, clustering and search against baselines, on synthetic features."""

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.speed.baseline_imports import build_cython_evaluator, load_torchreid_module
from benchmarks.speed.timing import (
    BenchmarkRow,
    CommandBenchmark,
    DescribeResult,
    PythonBenchmark,
    Workload,
    run_in_subprocess,
)

CAMERA_COUNT = 6
CROPS_PER_IDENTITY = 17
NEIGHBOUR_COUNT = 10


class ProblemSize(NamedTuple):
    queries: int
    gallery: int
    embedding_dim: int = 512

    def __str__(self) -> str:
        count = f"{self.queries:,} x {self.gallery:,}" if self.queries else f"{self.gallery:,}"
        return count if self.embedding_dim == 512 else f"{count}, {self.embedding_dim} dimensions"


SMALL = ProblemSize(300, 1500)
MARKET = ProblemSize(3368, 15_913)
MSMT17 = ProblemSize(11_659, 82_161)


class SyntheticSplit(NamedTuple):
    features: np.ndarray
    ids: np.ndarray
    cameras: np.ndarray


def generate_splits(
    size: ProblemSize, noise: float = 1.15
) -> tuple[SyntheticSplit, SyntheticSplit]:
    """Returns queries and a gallery. Identities span 64 dimensions, as real embeddings do."""
    rng = np.random.default_rng(0)
    count = size.queries + size.gallery
    identity_count = size.gallery // CROPS_PER_IDENTITY
    ids = rng.integers(identity_count, size=count)
    cameras = rng.integers(CAMERA_COUNT, size=count)
    identity_centres = rng.standard_normal((identity_count, 64), np.float32)
    basis = np.linalg.qr(rng.standard_normal((size.embedding_dim, 64), np.float32))[0].T
    features = np.empty((count, size.embedding_dim), np.float32)
    for start in range(0, count, 8192):
        part = identity_centres[ids[start : start + 8192]]
        part = (part + noise * rng.standard_normal(part.shape, np.float32)) @ basis
        features[start : start + 8192] = part / np.linalg.norm(part, axis=1, keepdims=True)
    arrays = features, ids, cameras
    return SyntheticSplit(*(a[: size.queries] for a in arrays)), SyntheticSplit(
        *(a[size.queries :] for a in arrays)
    )


def compute_dense_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(2 - 2 * (first @ second.T), 0))


def rerank_with_torchreid(query: np.ndarray, gallery: np.ndarray, **settings: float) -> np.ndarray:
    pairs = (query, gallery), (query, query), (gallery, gallery)
    rerank = load_torchreid_module("reid/utils/rerank.py").re_ranking
    return rerank(*(compute_dense_distances(*pair) for pair in pairs), **settings)


def format_mean_ap(mean_ap: float) -> str:
    return f"mAP {100 * mean_ap:.2f}"


def score_with_torchreid(
    distances: np.ndarray, query: SyntheticSplit, gallery: SyntheticSplit
) -> str:
    score = load_torchreid_module("reid/metrics/rank.py").eval_market1501
    return format_mean_ap(
        score(distances, query.ids, gallery.ids, query.cameras, gallery.cameras, 50)[1]
    )


def prepare_evaluation(size: ProblemSize, rerank: bool = False) -> Workload:
    from cefl_jax.retrieval.metrics import evaluate

    query, gallery = generate_splits(size)
    return lambda: partial(format_mean_ap, evaluate(*query, *gallery, rerank).mean_ap)


def prepare_torchreid_evaluation(size: ProblemSize) -> Workload:
    query, gallery = generate_splits(size)
    pair = query.features, gallery.features
    return lambda: partial(
        str, score_with_torchreid(compute_dense_distances(*pair), query, gallery)
    )


def score_with_fastreid(
    distances: np.ndarray, query: SyntheticSplit, gallery: SyntheticSplit
) -> str:
    labels = query.ids, gallery.ids, query.cameras, gallery.cameras
    return format_mean_ap(build_cython_evaluator()(distances, *labels, 50)[1].mean())


def prepare_fastreid_evaluation(size: ProblemSize) -> Workload:
    build_cython_evaluator()  # Building it is not timed.
    query, gallery = generate_splits(size)
    pair = query.features, gallery.features
    return lambda: partial(str, score_with_fastreid(compute_dense_distances(*pair), query, gallery))


def prepare_torchreid_reranking(size: ProblemSize) -> Workload:
    """Only the re-ranking is timed, although the cefl-jax time includes the scoring too."""
    query, gallery = generate_splits(size)
    pair = query.features, gallery.features
    return lambda: partial(score_with_fastreid, rerank_with_torchreid(*pair), query, gallery)


def format_ari(ids: np.ndarray, labels: np.ndarray) -> str:
    from sklearn.metrics import adjusted_rand_score

    singleton_labels = np.where(labels < 0, -1 - np.arange(len(labels)), labels)
    return f"ARI {adjusted_rand_score(ids, singleton_labels):.2f}"


def prepare_clustering(size: ProblemSize) -> Workload:
    from cefl_jax.retrieval.clustering import cluster

    crops = generate_splits(size, noise=0.9)[1]
    return lambda: partial(format_ari, crops.ids, cluster(crops.features, crops.cameras).labels)


def prepare_torchreid_clustering(size: ProblemSize) -> Workload:
    """A lower bound: Jaccard distances from one half of the crops to the other, and no DBSCAN."""
    halves = np.array_split(generate_splits(size, noise=0.9)[1].features, 2)

    def run_once() -> DescribeResult:
        rerank_with_torchreid(*halves, k1=30, lambda_value=0)
        return lambda: "distances only"

    return run_once


def format_checksum(rows: np.ndarray) -> str:
    return f"rows {zlib.crc32(np.sort(rows).astype(np.int64).tobytes()):08x}"


def prepare_search(size: ProblemSize) -> Workload:
    """Searches a stored index, so the time includes looking up the names."""
    from cefl_jax.retrieval import index

    query, gallery = generate_splits(size)
    names = [str(row) for row in range(size.gallery)]
    stored = index.add("index", gallery.features, names, fingerprint="model")

    def run_once() -> DescribeResult:
        results = stored.search(query.features, NEIGHBOUR_COUNT, fingerprint="model")
        return lambda: format_checksum(
            np.array([[int(hit.name) for hit in hits] for hits in results])
        )

    return run_once


def prepare_faiss_search(size: ProblemSize) -> Workload:
    import faiss

    query, gallery = generate_splits(size)
    flat = faiss.IndexFlatIP(size.embedding_dim)
    flat.add(gallery.features)
    return lambda: partial(format_checksum, flat.search(query.features, NEIGHBOUR_COUNT)[1])


def write_features(size: ProblemSize, directory: Path) -> list[str | Path]:
    """Writes feature files, and returns the `cefl evaluate` arguments for them."""
    arguments: list[str | Path] = []
    for name, (features, ids, cameras) in zip(
        ("query", "gallery"), generate_splits(size), strict=True
    ):
        path = directory / f"{name} {size}.npz"
        np.savez(path, features=features, identities=ids, cameras=cameras)
        arguments += [f"--{name}", path]
    return arguments


def iter_evaluation_rows(directory: Path) -> Iterator[BenchmarkRow]:
    for size in SMALL, MARKET, MARKET._replace(gallery=10 * MARKET.gallery):
        call = PythonBenchmark(prepare_evaluation, size)
        has_baseline = size in (SMALL, MARKET)
        baseline = (
            PythonBenchmark(prepare_torchreid_evaluation, size, name="torchreid")
            if has_baseline
            else None
        )
        yield BenchmarkRow("Evaluation", str(size), call, baseline)
        if size == MARKET:
            yield BenchmarkRow(
                "Evaluation",
                str(size),
                call,
                PythonBenchmark(prepare_fastreid_evaluation, size, name="FastReID"),
            )
        command = CommandBenchmark(
            "cefl", "evaluate", *run_in_subprocess(write_features, size, directory)
        )
        yield BenchmarkRow("Evaluation", str(size), command, baseline)


def iter_reranking_rows(directory: Path) -> Iterator[BenchmarkRow]:
    for size in SMALL, ProblemSize(2000, 10_000), MARKET:
        baseline = PythonBenchmark(prepare_torchreid_reranking, size, name="torchreid")
        yield BenchmarkRow(
            "Re-ranking", str(size), PythonBenchmark(prepare_evaluation, size, True), baseline
        )
    command = CommandBenchmark(
        "cefl", "evaluate", "--rerank", *run_in_subprocess(write_features, MARKET, directory)
    )
    yield BenchmarkRow("Re-ranking", str(MARKET), command, baseline)
    yield BenchmarkRow("Re-ranking", str(MSMT17), PythonBenchmark(prepare_evaluation, MSMT17, True))


def iter_clustering_rows(_: Path) -> Iterator[BenchmarkRow]:
    for size in ProblemSize(0, 1300), ProblemSize(0, 12_936), ProblemSize(0, 129_360, 64):
        baseline = (
            PythonBenchmark(prepare_torchreid_clustering, size, name="torchreid")
            if size.embedding_dim == 512
            else None
        )
        yield BenchmarkRow(
            "Pseudo-labels", str(size), PythonBenchmark(prepare_clustering, size), baseline
        )


def iter_search_rows(_: Path) -> Iterator[BenchmarkRow]:
    for size in ProblemSize(1, 10_000), ProblemSize(1, 1_000_000), ProblemSize(500, 1_000_000):
        baseline = PythonBenchmark(prepare_faiss_search, size, name="FAISS flat")
        yield BenchmarkRow(
            "Exact search", str(size), PythonBenchmark(prepare_search, size), baseline
        )
