"""The speed of `topo_gait` and its baselines, on synthetic walks."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import topo_gait
from benchmarks.speed.networks import create_launch_benchmark
from benchmarks.speed.timing import (
    BenchmarkRow,
    CommandBenchmark,
    PythonBenchmark,
    Workload,
    run_in_subprocess,
)

_FRAMES_PER_STRIDE = 24
_SIGNATURE_DIM = 768


def generate_frames(person: int, frame_count: int = 2 * _FRAMES_PER_STRIDE) -> np.ndarray:
    return topo_gait.generate_walk(person, strides=frame_count / _FRAMES_PER_STRIDE)


def write_walk(directory: Path, frame_count: int) -> Path:
    path = directory / f"{frame_count} frames.npy"
    np.save(path, generate_frames(0, frame_count))
    return path


def prepare_barcodes(method: str, walk_count: int, frame_count: int) -> Workload:
    """Every method runs in one thread, and its time includes building the complex.

    Several different walks are used, so that the branch predictor cannot memorise one.
    """
    walks = (generate_frames(person, frame_count) for person in range(walk_count))
    volumes = [topo_gait.leg_volume(walk) for walk in walks]
    if method == "topo_gait":
        compute_barcodes = topo_gait.barcodes
    else:
        from benchmarks.gait import gudhi_baseline

        compute_barcodes = {
            "simplex": gudhi_baseline.compute_simplex_tree_barcodes,
            "cubical": gudhi_baseline.compute_cubical_barcodes,
        }[method]
    return lambda: partial(describe_barcodes, [compute_barcodes(volume) for volume in volumes])


def describe_barcodes(walks: list[list[tuple[np.ndarray, np.ndarray]]]) -> str:
    bars = np.concatenate([bars for planes in walks for plane in planes for bars in plane])
    return f"{len(bars):,} bars, {np.diff(bars).clip(max=1).sum():,.3f} long"


def prepare_signature(path: Path) -> Workload:
    return partial(topo_gait.signature, np.load(path))


def build_topology_rows(directory: Path) -> Iterator[BenchmarkRow]:
    for method, *size in [("simplex", 6, 48), ("simplex", 1, 480), ("cubical", 1, 24)]:
        benchmark = PythonBenchmark(prepare_barcodes, "topo_gait", *size)
        baseline = PythonBenchmark(
            prepare_barcodes, method, *size, name=f"GUDHI {method}", max_repeated_seconds=3
        )
        yield BenchmarkRow("Barcodes", "{} x {} frames".format(*size), benchmark, baseline)
    for frame_count in 48, 480:
        path = run_in_subprocess(write_walk, directory, frame_count)
        for benchmark in (
            PythonBenchmark(prepare_signature, path),
            CommandBenchmark("topo-gait", "signature", path),
        ):
            yield BenchmarkRow("Signature", f"{frame_count} frames", benchmark)


def prepare_lda(solver: str, sample_count: int) -> Workload:
    rng = np.random.default_rng(0)
    labels = np.arange(sample_count) // 4
    class_means = rng.normal(size=(sample_count // 4, _SIGNATURE_DIM))
    x = class_means[labels] + rng.normal(size=(sample_count, _SIGNATURE_DIM))
    if solver == "topo_gait":
        return partial(topo_gait.LDA(200).fit, x, labels)

    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.pipeline import make_pipeline

    baseline = make_pipeline(PCA(200, svd_solver=solver), LinearDiscriminantAnalysis())
    return partial(baseline.fit, x, labels)


def build_lda_rows(_: Path) -> Iterator[BenchmarkRow]:
    for sample_count in 492, 4920:
        baselines = [
            PythonBenchmark(prepare_lda, solver, sample_count, name="scikit-learn")
            for solver in ("full", "covariance_eigh")
        ]
        fastest = min(baselines, key=lambda baseline: baseline.measurement.warm_seconds)
        benchmark = PythonBenchmark(prepare_lda, "topo_gait", sample_count)
        yield BenchmarkRow("PCA + LDA", f"{sample_count:,} x {_SIGNATURE_DIM}", benchmark, fastest)


def write_side_view_dataset(directory: Path, person_count: int) -> Path:
    from topo_gait.data.synthetic import write_dataset

    root = directory / f"{person_count} people"
    write_dataset(root, person_count)
    return root


def prepare_enrolment(root: Path) -> Workload:
    paths = sorted(root.glob("*/*/*.npy"))
    return partial(topo_gait.Recognizer().fit, paths, [path.parts[-3] for path in paths])


def write_multi_view_dataset(directory: Path, person_count: int, view_count: int) -> Path:
    root = directory / f"{person_count} people in {view_count} views"
    views = np.linspace(18, 162, view_count)
    for person, take, view in itertools.product(range(person_count), range(2), views):
        path = root / f"{person:03}/nm-0{take + 1}/{view:03.0f}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, topo_gait.generate_walk(person, take, view=view))
    return root


def prepare_metric_fit(root: Path) -> Workload:
    paths = sorted(root.glob("*/*/*.npy"))
    people = [path.parts[-3] for path in paths]
    views = [path.stem for path in paths]
    return partial(topo_gait.ViewMetric().fit, paths, people, views)


def build_fitting_rows(
    directory: Path, sizes: Sequence[tuple[int, int]] = ((6, 2), (15, 4))
) -> Iterator[BenchmarkRow]:
    for person_count, view_count in sizes:
        root = run_in_subprocess(write_multi_view_dataset, directory, person_count, view_count)
        size = f"{2 * person_count * view_count} walks, {view_count} views"
        for benchmark in (
            PythonBenchmark(prepare_metric_fit, root, max_repeated_seconds=8),
            CommandBenchmark("topo-gait", "fit", "views.metric", root),
        ):
            yield BenchmarkRow("Fitting a metric", size, benchmark)


def write_random_gallery(directory: Path, person_count: int, has_metric: bool) -> Path:
    """Enrols noisy mixtures of a few walks' features, which suit timing but not accuracy."""
    from topo_gait.preprocessing.direction import preprocess_walk
    from topo_gait.recognition.enrolment import Enrolment
    from topo_gait.recognition.gallery_file import write_gallery

    empty = Enrolment(encoder=fit_full_size_metric().encoder_ if has_metric else None)
    seeds = range(12)
    features = [empty.extract_features(preprocess_walk(generate_frames(seed))) for seed in seeds]
    basis = empty.add_walks(features, seeds)
    rng = np.random.default_rng(0)
    weights = rng.dirichlet([1] * len(seeds), person_count).astype(np.float32)
    descriptors = np.tensordot(weights, basis.descriptors, 1)
    descriptors += 0.01 * rng.random(descriptors.shape, np.float32)
    embeddings = np.tensordot(weights, basis.walk_embeddings, 1).astype(np.float16)
    labels = tuple(range(person_count))
    enrolment = Enrolment(descriptors.astype(np.float16), labels, empty.encoder, embeddings)
    path = directory / f"{person_count} {has_metric}.gallery"
    write_gallery(path, enrolment, topo_gait.Recognizer.shrinkage)
    return path


def fit_full_size_metric() -> "topo_gait.ViewMetric":
    """Uses enough walks and views that the parameters have the same shapes as for CASIA-B."""
    people, views = np.mgrid[:12, :181:18].reshape(2, -1).tolist()
    walks = [topo_gait.generate_walk(x, view=view) for x, view in zip(people, views, strict=True)]
    return topo_gait.ViewMetric().fit(walks, people, views)


def prepare_identification(gallery: Path, probe: Path) -> Workload:
    return partial(topo_gait.Recognizer.load(gallery).identify, np.load(probe))


def build_recognition_rows(directory: Path) -> Iterator[BenchmarkRow]:
    for person_count in 6, 60:
        root = run_in_subprocess(write_side_view_dataset, directory, person_count)
        size = f"{10 * person_count} walks"
        for benchmark in (
            PythonBenchmark(prepare_enrolment, root),
            CommandBenchmark("topo-gait", "enrol", "gallery", root),
        ):
            yield BenchmarkRow("Enrolling", size, benchmark)
        settings = {"data.root": root, "data.exclude": "", "methods": "paper"}
        for benchmark in (
            CommandBenchmark("topo-gait", "evaluate", root, "--methods", "paper"),
            create_launch_benchmark("gait_casia_b", settings),
        ):
            yield BenchmarkRow("The gait paper's experiments", size, benchmark)
    probe = run_in_subprocess(write_walk, directory, 100)
    for person_count, has_metric in (100, False), (10_000, False), (10_000, True):
        gallery = run_in_subprocess(write_random_gallery, directory, person_count, has_metric)
        size = f"{person_count:,} people" + (", with a metric" if has_metric else "")
        for benchmark in (
            PythonBenchmark(prepare_identification, gallery, probe),
            CommandBenchmark("topo-gait", "identify", gallery, probe),
        ):
            yield BenchmarkRow("Identifying 100 frames", size, benchmark)
