"""The `topo-gait` commands. Results go to standard output, and the log to standard error."""

import itertools
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path

from reid_core import log
from reid_core.errors import require
from reid_core.people_table import PEOPLE_FILE, TrackKey
from reid_core.text import escape_control_characters, fold_name, format_count, format_list
from topo_gait.cli.output_formats import print_identifications, print_people, print_signature
from topo_gait.cross_view.encoder import Encoder
from topo_gait.cross_view.metric import ViewMetric
from topo_gait.cross_view.metric_file import METRIC_FORMAT, read_metric
from topo_gait.data.layout import ENROLMENT_HELP, find_enrolment_records, find_multi_view_records
from topo_gait.data.parallel_loading import log_dropped_frames, map_walks
from topo_gait.data.result_directory import ResultDirectory, read_result_directory
from topo_gait.data.sources import WalkSource, read_source
from topo_gait.data.walks import add_error_location, decode_walk, find_single_walk
from topo_gait.errors import UnusableWalk
from topo_gait.preprocessing.direction import preprocess_walk
from topo_gait.preprocessing.person_extraction import SilhouetteSequence
from topo_gait.recognition.descriptors import GaitFeatures
from topo_gait.recognition.enrolment import Enrolment
from topo_gait.recognition.gallery_file import (
    lock_gallery,
    read_enrolment,
    read_labels,
    read_ranker,
    write_gallery,
)
from topo_gait.recognition.open_set import check_false_match_rate
from topo_gait.recognition.result_directory_labels import merge_result_directory
from topo_gait.recognition.score_fusion import DEFAULT_SHRINKAGE
from topo_gait.settings import SignatureSettings, parse_list
from topo_gait.topology.signatures import compute_sequence_signature


def fit_metric(metric: Path, root: Path, first: int | None, exclude: str) -> None:
    METRIC_FORMAT.check_output_path(metric)
    records = find_multi_view_records(root, first, parse_list(exclude))
    view_metric = ViewMetric().fit_records(records)
    view_metric.save(metric)
    encoder = view_metric.encoder_
    views = f"{len(encoder.views)} views: {format_list(encoder.views, max_count=12)}"
    print(escape_control_characters(f"Fitted on {encoder.person_count} people in {views}."))
    print(
        f"Cross-validated cross-view rank-1, among {encoder.held_out.gallery_size} people: "
        f"{100 * encoder.held_out.rank_one:.1f}%."
    )


def enrol_walks(gallery: Path, walks: list[Path], name: str | None, metric: Path | None) -> None:
    name_by_source, directories = _find_enrolment_inputs(walks, name)
    directory_tracks = [_find_labelled_walks(directory) for directory in directories]
    sources = list(dict.fromkeys(itertools.chain(name_by_source, *directory_tracks)))
    require(
        sources or gallery.exists(), f"{PEOPLE_FILE} assigns no walk to a person; nothing to enrol"
    )

    # Opening the gallery and the metric first reports a wrong file before any footage is read.
    encoder = _load_enrolment(gallery, read_metric(metric) if metric else None)[0].encoder
    empty = Enrolment(encoder=encoder)
    features = (
        _extract_features(sources, empty.extract_features, skip_rejected=True) if sources else {}
    )
    named_walks = [features[source] for source in name_by_source if source in features]
    names = [name_by_source[source] for source in name_by_source if source in features]
    added = empty.add_walks(named_walks, names)
    people = format_list(map(str, added.people))
    require(
        not added.has_duplicate_identities(),
        f"the directories {people} show the same people, so each cannot be one person.",
        ENROLMENT_HELP,
    )

    with lock_gallery(gallery):
        before, shrinkage = _load_enrolment(gallery, encoder)
        require(
            encoder or not before.encoder,
            f"another process has added a metric to {gallery}: run enrol again",
        )
        after = before.add_walks(named_walks, names)
        for directory, tracks in zip(directories, directory_tracks, strict=True):
            pairs = [(tracks[source], features[source]) for source in tracks if source in features]
            after = merge_result_directory(after, directory, pairs)
        write_gallery(gallery, after, shrinkage)
    if directories:
        from reid_core.derived_outputs import record_derived_output  # Slow to import.

        record_derived_output([x.path for x in directories], "gait_gallery", gallery)

    _print_changes(before, after, features.values())
    if encoder and (missing_count := (~after.has_embedding).sum()):
        log.warn(
            f"{missing_count} walks were enrolled before the metric, and match only their own "
            "view. Enrol them again for cross-view matching."
        )
    require(len(features) == len(sources), "some walks could not be enrolled")


def remove_people(gallery: Path, names: list[str]) -> None:
    read_labels(gallery)  # Reports an invalid gallery before a lock file is created.
    with lock_gallery(gallery):
        enrolment, shrinkage = read_enrolment(gallery)
        for name in {fold_name(name): name for name in map(_normalize_name, names)}.values():
            enrolment = enrolment.remove_person(name)
        write_gallery(gallery, enrolment, shrinkage)
    _print_gallery_size(enrolment)


def list_people(gallery: Path, output_format: str) -> None:
    print_people(output_format, read_labels(gallery))


def identify_walks(
    gallery: Path, walks: list[Path], top: int, false_match_rate: float, output_format: str
) -> None:
    check_false_match_rate(false_match_rate)
    ranker = read_ranker(gallery)
    path_by_source = {find_single_walk(path): str(path) for path in walks}
    features = _extract_features(list(path_by_source), ranker.extract_features, skip_rejected=False)
    results = ranker.identify_walks([*features.values()], top, false_match_rate)
    result_by_path = {
        path_by_source[source]: result for source, result in zip(features, results, strict=True)
    }
    print_identifications(output_format, result_by_path, false_match_rate)
    require(len(result_by_path) == len(path_by_source), "some walks could not be identified")


def show_signature(walk: Path, output_format: str) -> None:
    source = find_single_walk(walk)
    contents = read_source(source)
    with add_error_location(source):
        sequence = preprocess_walk(decode_walk(source, contents))
        counts = compute_sequence_signature(sequence, SignatureSettings()).tolist()
    log_dropped_frames(len(sequence.masks), sequence.dropped_frame_count)
    print_signature(output_format, counts)


def evaluate_methods(workdir: Path, **options: str) -> None:
    # These import matplotlib and SciPy, which the other commands do not need.
    from topo_gait.experiments.config import default_config
    from topo_gait.experiments.evaluation import run_experiment
    from topo_gait.reports.tables import format_results

    config = default_config()
    for name, value in options.items():
        section = config.data if name in config.data else config
        section[name] = value
    print(format_results(run_experiment(config, workdir)))
    print(escape_control_characters(f"Report: {workdir / 'report.html'}"))


COMMANDS: dict[str, Callable[..., None]] = {
    "fit": fit_metric,
    "enrol": enrol_walks,
    "identify": identify_walks,
    "remove": remove_people,
    "people": list_people,
    "signature": show_signature,
    "evaluate": evaluate_methods,
}


def _find_enrolment_inputs(
    paths: list[Path], name: str | None
) -> tuple[dict[WalkSource, str], list[ResultDirectory]]:
    """Returns the walks that are labelled by `name` or by layout, and the result directories."""
    if name is not None:
        return dict.fromkeys(map(find_single_walk, paths), _normalize_name(name)), []
    directory_by_path = {path: read_result_directory(path) for path in paths}
    name_by_source = {
        record.source: _normalize_name(record.person)
        for path, directory in directory_by_path.items()
        if directory is None
        for record in find_enrolment_records(path)
    }
    return name_by_source, [directory for directory in directory_by_path.values() if directory]


def _find_labelled_walks(directory: ResultDirectory) -> dict[WalkSource, TrackKey]:
    tracks = directory.find_walks()
    labelled = {source: track for source, track in tracks.items() if track in directory.people}
    if skipped_count := len(tracks) - len(labelled):
        table = directory.path / PEOPLE_FILE
        log.info(f"Skipped {format_count(skipped_count, 'walk')} with no person in {table}.")
    return labelled


def _load_enrolment(gallery: Path, encoder: Encoder | None) -> tuple[Enrolment, float]:
    """Returns the gallery's enrolment, or an empty one, with `encoder`; and its shrinkage."""
    if not gallery.exists():
        return Enrolment(encoder=encoder), DEFAULT_SHRINKAGE
    enrolment, shrinkage = read_enrolment(gallery)
    return enrolment.attach_encoder(encoder), shrinkage


def _extract_features(
    sources: list[WalkSource],
    extract: Callable[[SilhouetteSequence], GaitFeatures],
    skip_rejected: bool,
) -> dict[WalkSource, GaitFeatures]:
    """Returns features in the order of `sources`. Unusable walks are logged and omitted."""

    def process_walk(_: WalkSource, sequence: SilhouetteSequence) -> GaitFeatures:
        features = extract(sequence)
        if skip_rejected and features.rejection_reason:
            raise UnusableWalk(features.rejection_reason)
        return features

    results = dict(map_walks(sources, process_walk))
    return {source: results[source] for source in sources if source in results}


def _normalize_name(name: str) -> str:
    """Converts to NFC, because macOS stores accents in file names in decomposed form."""
    require(name.strip(), "a name must not be empty")
    return unicodedata.normalize("NFC", name.strip())


def _print_changes(before: Enrolment, after: Enrolment, walks: Collection[GaitFeatures]) -> None:
    old_labels = dict(zip((x.tobytes() for x in before.descriptors), before.labels, strict=True))
    new_labels = dict(zip((x.tobytes() for x in after.descriptors), after.labels, strict=True))
    keys = [walk.descriptor.tobytes() for walk in walks]
    if people := dict.fromkeys(str(new_labels[key]) for key in keys if key in new_labels):
        print(escape_control_characters(f"Walks of {format_list(people)}."))
    added_count = len(new_labels.keys() - old_labels.keys())
    print(f"New walks: {added_count}; already enrolled: {len(walks) - added_count}.")
    removed_count = len(old_labels.keys() - new_labels.keys())
    relabelled_count = sum(new_labels.get(key, x) != x for key, x in old_labels.items())
    if removed_count or relabelled_count:
        print(
            f"From {PEOPLE_FILE}, walks relabelled: {relabelled_count}; removed: {removed_count}."
        )
    _print_gallery_size(after)


def _print_gallery_size(enrolment: Enrolment) -> None:
    print(f"People in the gallery: {len(enrolment.people)}; walks: {len(enrolment.labels)}.")
