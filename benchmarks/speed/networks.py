"""CPU benchmarks of embedding, training steps and whole runs, against PyTorch, on synthetic data.

JAX and PyTorch are imported inside each workload, so that neither counts in the other's memory.
PyTorch always gets the commands' allocator settings, which speed it up.
"""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed import runtime_scripts
from benchmarks.speed.step_config import StepConfig
from benchmarks.speed.timing import (
    BenchmarkRow,
    CommandBenchmark,
    PythonBenchmark,
    Workload,
    run_in_subprocess,
)
from cefl_jax import runtime

OSNET = StepConfig("embed", "osnet_x0_25", 256, 0)
RESNET = StepConfig("embed", "resnet50", 256, 0)
STEP_CONFIGS = (
    StepConfig("cluster", "osnet_x0_25", 192, 32, frozen_stages=2),
    StepConfig("cluster", "osnet_x0_25", 256, 32),
    StepConfig("cefl", "resnet50", 256, 16),
)
SMALL_IMAGE_COUNT = 300
LARGE_IMAGE_COUNT = 6000
_RESNET_IMAGE_COUNT = 200
_SINGLE_RUN_SECONDS = 8  # An embedding call that takes longer is not repeated.
_CAMERA_COUNT = 4
_VIEW_COUNT = 3  # Images of each person in each camera.


def write_crops(directory: Path, count: int) -> Path:
    from cefl_jax.data import synthetic

    directory /= f"{count} crops"
    if not directory.exists():
        directory.mkdir()
        person_count = math.ceil(count / (_CAMERA_COUNT * _VIEW_COUNT))
        crops = synthetic.generate(person_count, _CAMERA_COUNT, _VIEW_COUNT, seed=1).train
        for path in crops.paths[:count]:
            (directory / Path(path).name).write_bytes(crops.read(path))
    return directory


def write_model(directory: Path, case: StepConfig) -> Path:
    from benchmarks.speed.jax_steps import create_random_model

    create_random_model(case).save(directory / case.backbone)
    return directory / case.backbone


def write_export(model: Path) -> Path:
    import cefl_jax

    path = model.with_suffix(".onnx")
    if not path.exists():
        cefl_jax.export_model(cefl_jax.load(model), path, "opencv")
    return path


def prepare_embedding(model: Path, crops: Path) -> Workload:
    import cefl_jax

    embedder = cefl_jax.load(model)
    paths = sorted(crops.iterdir())
    embedder.embed(paths[:1])  # Compiles it. The baselines' set-up is not timed either.
    return lambda: embedder.embed(paths)


def prepare_torch_embedding(case: StepConfig, crops: Path) -> Workload:
    runtime.prepare_process()

    from benchmarks.speed import torch_images, torch_steps

    network = torch_steps.Network(case).eval()
    paths = sorted(crops.iterdir())
    return lambda: torch_images.embed_files(lambda images: network(images)[0], paths)


def generate_embedding_rows(directory: Path) -> Iterator[BenchmarkRow]:
    for case, count in (
        (OSNET, SMALL_IMAGE_COUNT),
        (OSNET, LARGE_IMAGE_COUNT),
        (RESNET, _RESNET_IMAGE_COUNT),
    ):
        model = run_in_subprocess(write_model, directory, case)
        crops = run_in_subprocess(write_crops, directory, count)
        command = CommandBenchmark(
            "cefl", "embed", crops, "--model", model, "--out", "features.npz"
        )
        export = run_in_subprocess(write_export, model)
        scripts = {
            "PyTorch": (prepare_torch_embedding, case),
            "onnxruntime": (runtime_scripts.prepare_onnxruntime_embedding, export),
            "OpenVINO": (runtime_scripts.prepare_openvino_embedding, export),
        }
        baselines = [
            PythonBenchmark(*script, crops, name=name, max_repeated_seconds=_SINGLE_RUN_SECONDS)
            for name, script in scripts.items()
        ]
        call = PythonBenchmark(
            prepare_embedding, model, crops, max_repeated_seconds=_SINGLE_RUN_SECONDS
        )
        for benchmark in call, command:
            for baseline in baselines:
                yield BenchmarkRow(
                    f"Embedding, {case.backbone}", f"{count:,} JPEGs", benchmark, baseline
                )


def prepare_jax_step(case: StepConfig) -> Workload:
    runtime.prepare_process()
    runtime.use_cores_as_devices()

    from benchmarks.speed.jax_steps import TrainingStep

    return TrainingStep(case, norm_group=8)


def prepare_torch_step(case: StepConfig) -> Workload:
    runtime.prepare_process()

    from benchmarks.speed.torch_steps import make_step

    return make_step(case)


def generate_step_rows(_: Path) -> Iterator[BenchmarkRow]:
    for case in STEP_CONFIGS:
        # The first several steps still map new memory, which is negligible in a real run.
        repetition = {
            "max_repeated_seconds": math.inf,
            "repeats": 3 if case.backbone == "resnet50" else 60,
        }
        benchmark = PythonBenchmark(prepare_jax_step, case, name="JAX", **repetition)
        yield BenchmarkRow(
            "Training step",
            str(case),
            benchmark,
            PythonBenchmark(prepare_torch_step, case, name="PyTorch", **repetition),
        )


def prepare_python_run(name: str, settings: dict[str, object]) -> Workload:
    import cefl_jax

    config = cefl_jax.load_config(name)
    config.update_from_flattened_dict(settings)
    return lambda: cefl_jax.run(config, tempfile.mkdtemp(dir="."))


def create_launch_benchmark(name: str, settings: dict[str, object]) -> CommandBenchmark:
    overrides = (f"--config.{setting}={value}" for setting, value in settings.items())
    return CommandBenchmark("launch.py", "--config", name, *overrides)


def generate_run_rows(directory: Path) -> Iterator[BenchmarkRow]:
    for people in 48, 480:
        settings = {"data.people": people, "train.epochs": 2, "train.checkpoint_steps": 500}
        for benchmark in (
            PythonBenchmark(prepare_python_run, "cefl_demo", settings),
            create_launch_benchmark("cefl_demo", settings),
        ):
            yield BenchmarkRow("`cefl_demo`, 2 epochs", f"{people} people", benchmark)
    model = run_in_subprocess(write_model, directory, OSNET)
    for count in SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT:
        arguments = (
            run_in_subprocess(write_crops, directory, count),
            "--init",
            model,
            "--out",
            "site",
        )
        command = CommandBenchmark("cefl", "adapt", *arguments, "--minutes", 0.75)
        yield BenchmarkRow("`adapt`, without training", f"{count:,} JPEGs", command)


def write_index(directory: Path, model: Path, count: int) -> Path:
    import cefl_jax
    from benchmarks.speed import retrieval
    from cefl_jax.retrieval import index

    features = retrieval.generate_splits(retrieval.ProblemSize(0, count))[1].features
    fingerprint = cefl_jax.load(model).model.fingerprint()
    return index.add(
        directory / f"{count}.index", features, range(count), fingerprint=fingerprint
    ).path


def prepare_python_search(model: Path, index: Path, query: Path) -> Workload:
    import cefl_jax

    gallery = cefl_jax.Gallery(index, cefl_jax.load(model))
    return lambda: gallery.search(query)


def generate_gallery_rows(directory: Path) -> Iterator[BenchmarkRow]:
    model = run_in_subprocess(write_model, directory, OSNET)
    for count in SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT:
        crops = run_in_subprocess(write_crops, directory, count)
        command = CommandBenchmark(
            "cefl", "index", crops, "--model", model, "--index", "site.index"
        )
        yield BenchmarkRow("Indexing", f"{count:,} JPEGs", command)
    query = min(crops.iterdir())
    for count in 10_000, 1_000_000:
        index = run_in_subprocess(write_index, directory, model, count)
        command = CommandBenchmark("cefl", "search", query, "--model", model, "--index", index)
        for benchmark in PythonBenchmark(prepare_python_search, model, index, query), command:
            yield BenchmarkRow("Search by image", f"1 x {count:,}", benchmark)
        index.unlink()
    command = CommandBenchmark("cefl", "export", "--model", model, "--out", "model.onnx")
    yield BenchmarkRow("Export to ONNX", OSNET.backbone, command)
