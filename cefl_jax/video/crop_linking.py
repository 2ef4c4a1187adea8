"""The last steps of `cefl track` and `cefl people`: adapt, embed, link and write."""

import dataclasses
import datetime
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cefl_jax.adaptation import MIN_ADAPTATION_IMAGES
from cefl_jax.adaptation.near_duplicates import assign_missing_tracks
from cefl_jax.data import loading, result_crops
from cefl_jax.data.discovery.crop_sources import Source, Sources, to_source_list
from cefl_jax.data.records import JUNK, LOCATION_COLUMNS, Crops
from cefl_jax.data.result_directory import ResultDirectory, Track, is_result_directory
from cefl_jax.embedder import Embedder
from cefl_jax.executable_cache import ExecutableCache
from cefl_jax.linking import CameraCalibration, ClockPriors, crop_tracks, greyscale, link_tracks
from cefl_jax.linking.crop_tracks import GreyscaleEmbeddings
from cefl_jax.linking.neighbours import Embeddings
from cefl_jax.linking.tracks import Mask
from cefl_jax.models.model import MODEL_DIRECTORY, Model
from cefl_jax.results import link_files
from cefl_jax.results.corrections import collect_corrections, warn_if_sources_changed
from cefl_jax.results.crop_relocation import locate_crops
from cefl_jax.results.known_people import KnownPeople, name_people, read_known_people
from cefl_jax.results.writer import regenerate_report, write_results
from cefl_jax.weights.model_loading import get_default_model_name, read_model
from reid_core import files, log, table_output
from reid_core.derived_outputs import record_derived_output
from reid_core.errors import InputError, require
from reid_core.people_table import get_camera_key, match_camera_name
from reid_core.text import format_count, format_list
from reid_core.workdir import Workdir

_CROPS_PER_CACHE_FILE = 20_000  # An interruption loses at most this many embeddings.
_MAX_CROPS_PER_TRACK = 16  # Embedded for linking. More do not improve it.


@dataclasses.dataclass(frozen=True)
class LinkOptions:
    """What the user knows about the cameras."""

    clock_offsets: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By camera name, the seconds that are added to its times to give the common clock's."""
    calibration: CameraCalibration | None = None

    def describe(self) -> dict[str, Any]:
        """Returns the entries of `config.json` for the options that are set."""
        config: dict[str, Any] = {}
        if self.clock_offsets:
            config["clock_offsets"] = [f"{x}={y!r}" for x, y in sorted(self.clock_offsets.items())]
        if self.calibration:
            content = json.dumps(self.calibration.to_json()).encode()
            config["calibration_checksum"] = loading.compute_checksum(content)
        return config


def read_link_options(
    clock_offsets: Mapping[str, float] | None, calibration: Source, camera_names: Iterable[str]
) -> LinkOptions:
    """Validates the clock offsets, under any spelling of `camera_names`, and reads the calibration.

    Raises:
        InputError: If an offset is not finite or is for an unknown camera, or if the calibration is
            unreadable or has none of the cameras.
    """
    names = {get_camera_key(name): name for name in camera_names}
    offsets: dict[str, float] = {}
    for camera, seconds in (clock_offsets or {}).items():
        name = match_camera_name(str(camera), names.values(), "--clock-offset")
        require(
            name not in offsets and math.isfinite(seconds),
            f"--clock-offset needs finite seconds, at most once for each camera, got "
            f"{camera}={seconds}.",
        )
        offsets[name] = float(seconds)
    if not calibration:
        return LinkOptions(offsets)
    stored = link_files.read_calibration(files.make_absolute(calibration))
    stored = stored.rename_cameras(lambda name: names.get(get_camera_key(name), name))
    require(
        not set(stored.clocks).isdisjoint(names.values()),
        f"calibration {calibration} has the cameras {format_list(stored.clocks)}, but these are "
        f"{format_list(names.values())}. Give each camera the same name on every day.",
    )
    return LinkOptions(offsets, stored)


def people(
    images: Sources,
    out: Source,
    model: Source = "",
    minutes: float = 0.0,
    pattern: str = "",
    *,
    clock_offsets: Mapping[str, float] | None = None,
    calibration: Source = "",
    known: Sources = (),
    cache: ExecutableCache | None = None,
) -> dict[str, Any]:
    """Links the crops or tracks of another tool into people.

    It writes `out/people.csv`, with a row for each track, and `out/report.html`. On a finished
    directory, the same call only regenerates the report from the table, and so does
    `people(out, out)`. If the images have moved, pass their new location.

    Args:
        images: Image files, directories, manifests or result directories. A crop without a track
            is its own track. Frames, times and boxes are used where they are given. The names and
            corrections in a result directory are kept.
        out: The result directory.
        model: The appearance model. By default, OSNet trained on MSMT17.
        minutes: The time for adapting the model to the crops first.
        pattern: Where the paths hold `{camera}` and `{track}`. By default this is inferred.
        clock_offsets: By camera, the seconds to add to its times to give a common clock. Other
            offsets are estimated.
        calibration: An earlier result directory of the same cameras, or its `calibration.json`.
        known: Earlier result directories. Their people keep their names and IDs if they return.
        cache: The command line's cache of compiled networks.

    Returns:
        The contents of `metrics.json`, with the count of `people`.

    >>> people("data/query", "who", "model")["tracks"]
    8
    """
    require(0 <= minutes < math.inf, f"minutes must be finite and >= 0, got {minutes!r}.")
    result = ResultDirectory(out)
    sources = list(map(files.make_absolute, to_source_list(images)))
    known_people = read_known_people(known, result)
    if sources == [result.path] and is_result_directory(result.path):
        require(
            not (minutes or clock_offsets or calibration),
            f"To link {result.path} again with --minutes, --clock-offset or --calibration, choose "
            "another --out.",
        )
        with result.acquire_lock():
            return regenerate_report(result)
    result.check_work_directory()
    model = model or get_default_model_name()
    initial_model = read_model(model, cache=cache)
    crops = Embedder(initial_model, cache=cache).find_crops(images, pattern)
    crops, skipped_paths, _, checksums = loading.validate_images(crops)
    _check_crops(crops, minutes, has_clock_offsets=bool(clock_offsets))
    options = read_link_options(clock_offsets, calibration, _list_recordings(crops))
    workdir = Workdir(out, {"task": "people", "minutes": minutes} | options.describe())
    with workdir.acquire_lock(_describe_inputs(result, initial_model, crops, checksums)):
        directories = result_crops.find_result_directories(crops.paths, crops.tables)
        record_derived_output(set(directories) - {str(result.path)}, "result", result.path)
        if result.has_tables():
            result.write_stored_crops(locate_crops(result, crops))
            warn_if_sources_changed(result, [table.directory for table in crops.tables])
            log.info(f"{result.path} is finished, so its report is regenerated from its table.")
            return regenerate_report(result)
        result.check_table_paths()
        log.info(crops.describe())
        remarks = []
        if skipped_paths:
            remarks.append(f"Skipped {format_count(len(skipped_paths), 'unreadable image')}.")
        return link_and_write(
            workdir,
            crops,
            None,
            model,
            initial_model,
            minutes=minutes,
            adaptation_source=(images, pattern),
            options=options,
            known=known_people,
            cache=cache,
            metrics={"unreadable": skipped_paths, "remarks": remarks},
        )


def link_and_write(
    workdir: Workdir,
    crops: Crops,
    tracks: Sequence[Track] | None,
    model_source: Source,
    model: Model,
    *,
    minutes: float = 0.0,
    adaptation_source: tuple[Sources, str] | None = None,
    embeddings: Embeddings | None = None,
    options: LinkOptions | None = None,
    known: KnownPeople | None = None,
    start_times: Mapping[str, datetime.datetime | None] | None = None,
    metrics: Mapping[str, Any] | None = None,
    cache: ExecutableCache | None = None,
) -> dict[str, Any]:
    """Adapts the model, links the tracks, and writes the tables and the report.

    Args:
        workdir: The locked result directory.
        crops: The crops to store.
        tracks: Their tracks, if the caller made those and wrote their box files to `workdir`.
            With None, the tracks are derived from `crops`.
        model_source: The name or path of `model`.
        model: The appearance model.
        minutes: The time for adapting it.
        adaptation_source: The images and the pattern to adapt on. By default, `crops`.
        embeddings: The embeddings of `crops` by `model`, if the caller has them.
        options: The user's clock offsets and calibration.
        known: The people to recognise.
        start_times: By camera, the start of the recording that its file states.
        metrics: Further entries of `metrics.json`, with the report's `remarks`.
        cache: The command line's cache of compiled networks.

    Returns:
        The contents of `metrics.json`.
    """
    result = ResultDirectory(workdir.path)
    link_files.check_link_paths(result)
    options = options or LinkOptions()
    remarks = list((metrics or {}).get("remarks", []))
    source_directories = [table.directory for table in crops.tables]
    directories = source_directories if tracks is None else [str(result.path)]

    if minutes and len(crops) < MIN_ADAPTATION_IMAGES:
        remarks.append(f"The model was not adapted: that takes {MIN_ADAPTATION_IMAGES} crops.")
        log.warn(remarks[-1])
    elif minutes:
        from cefl_jax.adaptation.pipeline import adapt  # Imports the training code, in seconds.

        images, pattern = adaptation_source or (_write_manifest(crops, result.work_directory), "")
        adapted = adapt(images, result.adaptation_directory, model_source, minutes, pattern)
        remarks.append(adapted["verdict"])
        model = read_model(result.adaptation_directory / MODEL_DIRECTORY)
        embeddings = None

    embedder = Embedder(model, cache=cache)
    is_embedded = np.ones(len(crops), bool)
    if embeddings is None:
        is_embedded = _select_crops(crops)
        embeddings = _embed_with_cache(
            embedder, crops[is_embedded], result.work_directory, "colour"
        )
    if tracks is None:
        crops = assign_missing_tracks(crops, embeddings[crops.tracks[is_embedded] == ""])
        tracks = result_crops.list_tracks(crops)
    sample = dataclasses.replace(crops[is_embedded], unsampled=crops)
    greyscale_embeddings = _embed_greyscale(embedder, sample, embeddings, result.work_directory)

    person_indices = crop_tracks.get_track_indices(crops[crops.identities != JUNK], tracks)
    person_indices = np.unique(person_indices[person_indices >= 0])
    person_tracks = [tracks[index] for index in person_indices]
    table = crop_tracks.build_track_table(
        sample, embeddings, person_tracks, directories, greyscale_embeddings
    )
    clocks = _build_clock_priors(options.clock_offsets, start_times or {}, table.camera_names)
    corrections = collect_corrections(source_directories, person_tracks)
    constraints = corrections.to_constraints()
    linked = link_tracks(
        table, constraints=constraints, clocks=clocks, calibration=options.calibration
    )
    named = name_people(result, person_tracks, table, linked, corrections, known, embedder)

    labels = np.full(len(tracks), -1)
    labels[person_indices] = named.labels
    link_files.write_link_files(workdir, person_tracks, linked)
    run_metrics = {"model": model.fingerprint(), **(metrics or {}), "remarks": remarks}
    return write_results(workdir, crops, tracks, labels, run_metrics, named.names, named.first_id)


def _check_crops(crops: Crops, minutes: float, has_clock_offsets: bool) -> None:
    require(crops, "None of the images can be read.")
    require(
        not minutes or len(crops) >= MIN_ADAPTATION_IMAGES,
        f"--minutes needs {MIN_ADAPTATION_IMAGES} or more readable images, got {len(crops)}.",
    )
    has_seconds = crops.sightings is not None and not np.isnan(crops.sightings[:, 1]).all()
    require(
        has_seconds or not has_clock_offsets,
        "--clock-offset needs crops with times: give a manifest with a seconds column.",
    )
    for path in crops.paths:
        try:
            path.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{path} cannot be put in a table: rename it in UTF-8.") from error


def _list_recordings(crops: Crops) -> list[str]:
    keys = set(zip(crops.cameras.tolist(), crops.tracks.tolist(), strict=True))
    directories = [table.directory for table in crops.tables]
    return sorted(set(crop_tracks.name_recordings([Track(*key) for key in keys], directories)))


def _describe_inputs(
    result: ResultDirectory, model: Model, crops: Crops, checksums: np.ndarray
) -> dict[str, Any]:
    """Returns what must not change between calls. The images of deleted people may be gone."""
    if result.read_tombstones().count_entries("track"):
        return {"model": model.fingerprint()}
    labels = "\0".join([*crops.cameras.tolist(), *crops.tracks.tolist()]).encode()
    checksum = loading.compute_checksum(checksums.tobytes() + labels)
    return {"model": model.fingerprint(), "images": len(crops), "checksum": checksum}


def _write_manifest(crops: Crops, directory: Path) -> Path:
    rows = [(x.path, x.camera, x.track, *x.sighting) for x in crops.records()]
    text = table_output.format_csv([("path", "camera", "track", *LOCATION_COLUMNS), *rows])
    files.write_bytes(directory / "crops.csv", text.encode())
    return directory / "crops.csv"


def _select_crops(crops: Crops) -> Mask:
    """Selects evenly spaced crops of each track, and every crop that has no track."""
    track_indices = crops.track_numbers()
    order = np.argsort(track_indices, kind="stable")
    sorted_tracks = track_indices[order]
    starts = np.searchsorted(sorted_tracks, sorted_tracks)
    counts = np.searchsorted(sorted_tracks, sorted_tracks, "right") - starts
    ranks = np.arange(len(order)) - starts
    is_selected = np.empty(len(crops), bool)
    is_selected[order] = ranks * _MAX_CROPS_PER_TRACK % counts < _MAX_CROPS_PER_TRACK
    return np.logical_or(is_selected, track_indices < 0, out=is_selected)


def _embed_with_cache(embedder: Embedder, crops: Crops, directory: Path, name: str) -> Embeddings:
    """Embeds without camera IDs, as the other commands do. `directory` keeps the finished parts."""
    model = embedder.model
    parts = [np.empty((0, model.width), np.float32)]
    for start in range(0, len(crops), _CROPS_PER_CACHE_FILE):
        path = directory / f"{model.fingerprint()}-{name}-{start}.npy"
        if not path.exists():
            indices = np.arange(start, min(start + _CROPS_PER_CACHE_FILE, len(crops)))
            file = io.BytesIO()
            np.save(file, embedder.embed_crops(crops[indices].anonymous()))
            files.write_bytes(path, file.getvalue())
        parts.append(np.load(path))
    return np.concatenate(parts)


def _embed_greyscale(
    embedder: Embedder, crops: Crops, embeddings: Embeddings, directory: Path
) -> GreyscaleEmbeddings | None:
    """Returns None unless some tracks have colour and others have none."""
    has_colour = greyscale.detect_colour(crops)
    track_indices = crops.track_numbers()
    if not has_colour.any() or np.isin(track_indices, track_indices[has_colour]).all():
        return None
    converted = greyscale.convert_to_greyscale(crops[has_colour])
    embeddings = embeddings.copy()
    embeddings[has_colour] = _embed_with_cache(embedder, converted, directory, "greyscale")
    return GreyscaleEmbeddings(has_colour, embeddings)


def _build_clock_priors(
    clock_offsets: Mapping[str, float],
    start_times: Mapping[str, datetime.datetime | None],
    camera_names: Sequence[str],
) -> ClockPriors:
    """Leaves out cameras in which nobody was seen, and puts the files' times on the given clock."""
    given = {name: x for name, x in clock_offsets.items() if name in camera_names}
    stamps = {name: x.timestamp() for name, x in start_times.items() if x and name in camera_names}
    origins = [stamps[name] - given[name] for name in stamps if name in given]
    origin = origins[0] if origins else min(stamps.values(), default=0.0)
    return ClockPriors(given, {name: stamp - origin for name, stamp in stamps.items()})
