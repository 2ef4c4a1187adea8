"""Labelled tracks of WILDTRACK, PETS and Market-1501 as data frames, and their scores.

A data frame has one row for each box, with the columns camera, track, person, frame and seconds;
x, y, w and h where they are known; and `embedding`, which is None where no crop was embedded.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix, pair_confusion_matrix

from cefl_jax.linking import CropEmbeddings, TrackBoxes, TrackTable

TUNING_FRAMES = 200  # WILDTRACK's frames that settings may be chosen on.
_VISIT_GAP_FRAMES = 300  # A longer gap between a person's Market crops starts a new visit.
_MARKET_FPS = 25
_PETS_FPS = 7
_PETS_CROPS_PER_TRACK = 16
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


class LabelledSite(NamedTuple):
    table: TrackTable
    people: np.ndarray
    """Each track's true person, from 0."""
    box_counts: np.ndarray


class Scores(NamedTuple):
    idf1: float
    """In percent, over the boxes."""
    pairwise_f: float
    precision: float
    identity_count: int
    person_count: int

    def __str__(self) -> str:
        return (
            f"{self.idf1:.1f} | {self.pairwise_f:.3f} | {self.precision:.3f} | "
            f"{self.identity_count} of {self.person_count}"
        )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--market", type=Path, required=True, help="the data set's directory")
    parser.add_argument("--wildtrack", type=Path, nargs=2, metavar=("CROPS", "CSV"), required=True)
    parser.add_argument("--pets", type=Path, nargs=2, metavar=("VIDEOS", "CSV"), required=True)
    parser.add_argument("--cache", type=Path, required=True, help="for crops and embeddings")


def embed_images(model: str, paths: list[Path], cache: Path, greyscale: bool = False) -> np.ndarray:
    """Returns L2-normalised embeddings, and computes only those that `cache` lacks."""
    cache_file = cache / f"{Path(model).stem}{'-greyscale' * greyscale}.npz"
    embeddings = {}
    if cache_file.exists():
        stored = np.load(cache_file)
        embeddings = dict(zip(stored["keys"].tolist(), stored["embeddings"], strict=True))
    keys = ["/".join(path.parts[-2:]) for path in paths]
    if missing := {key: x for key, x in zip(keys, paths, strict=True) if key not in embeddings}:
        mode = "L" if greyscale else "RGB"
        images = [np.asarray(Image.open(x).convert(mode).convert("RGB")) for x in missing.values()]
        embeddings |= zip(missing, _run_model(model, images), strict=True)
        cache.mkdir(0o700, parents=True, exist_ok=True)
        np.savez(cache_file, keys=list(embeddings), embeddings=list(embeddings.values()))
    return np.array([embeddings[key] for key in keys])


def _run_model(model: str, images: list[np.ndarray]) -> np.ndarray:
    if not model.endswith(".onnx"):
        import cefl_jax

        return cefl_jax.load(model).embed(images)
    from reid_core.onnx_runtime import import_onnxruntime

    session = import_onnxruntime().InferenceSession(model)
    outputs = []
    for image in images:
        resized = np.asarray(Image.fromarray(image).resize((128, 256), Image.Resampling.BILINEAR))
        batch = ((resized / 255 - _IMAGENET_MEAN) / _IMAGENET_STD).transpose(2, 0, 1)[None]
        inputs = {session.get_inputs()[0].name: batch.astype(np.float32)}
        outputs.append(session.run(None, inputs)[0][0])
    return outputs / np.linalg.norm(outputs, axis=1, keepdims=True)


def select_crops(boxes: pd.DataFrame, count: int) -> pd.DataFrame:
    """Returns up to `count` evenly spaced rows of each track."""
    fractions = (np.arange(count) + 0.5) / count
    groups = boxes.groupby(["camera", "track"]).indices.values()
    positions = [rows[(fractions * len(rows)).astype(int)] for rows in groups]
    return boxes.iloc[np.unique(np.concatenate(positions))]


def add_embeddings(
    boxes: pd.DataFrame, model: str, cache: Path, crop_count: int | None, greyscale: bool = False
) -> pd.DataFrame:
    """Embeds `crop_count` crops of each track, or all."""
    crops = boxes[boxes.path.notna()]
    crops = select_crops(crops, crop_count) if crop_count else crops
    embeddings = embed_images(model, list(crops.path), cache, greyscale)
    return boxes.assign(embedding=pd.Series(list(embeddings), crops.index))


def read_wildtrack(crops_directory: Path, csv_path: Path) -> pd.DataFrame:
    boxes = pd.read_csv(csv_path)
    return boxes.assign(path=[crops_directory / path for path in boxes.path])


def read_pets(video_directory: Path, csv_path: Path, cache: Path) -> pd.DataFrame:
    """Returns the true boxes of both views, and stores some crops of each track in `cache`."""
    import av

    boxes = pd.read_csv(csv_path)
    paths = {}
    for (camera, track), rows in boxes.groupby(["camera", "track"]):
        positions = np.linspace(0, len(rows) - 1, _PETS_CROPS_PER_TRACK + 2).astype(int)[1:-1]
        for index, frame in rows.frame.iloc[positions].items():
            paths[index] = cache / camera / f"{track}_{frame}.jpg"
    boxes = boxes.assign(path=pd.Series(paths), seconds=(boxes.frame - 1) / _PETS_FPS)
    for camera, crops in boxes.dropna().groupby("camera"):
        if all(path.exists() for path in crops.path):
            continue
        (cache / camera).mkdir(0o700, parents=True, exist_ok=True)
        with av.open(video_directory / f"{camera}.mp4") as video:
            for number, frame in enumerate(video.decode(video=0), start=1):
                for crop in crops[crops.frame == number].itertuples():
                    corners = [crop.x, crop.y, crop.x + crop.w, crop.y + crop.h]
                    corners = np.clip(corners, 0, [frame.width, frame.height] * 2)
                    frame.to_image().crop(tuple(corners)).save(crop.path, quality=92)
    return boxes


def read_market(directory: Path, split: str) -> pd.DataFrame:
    """Returns one split's crops as visits.

    Frame numbers restart in each of a camera's recordings, so those are laid end to end. A
    recording's length is taken as its last frame with a crop.
    """
    paths = sorted(directory.glob("bounding_box_t*/*.jpg"))
    paths = [path for path in paths if not path.name.startswith(("-1", "0000"))]
    numbers = np.array([re.findall(r"\d+", path.name)[:4] for path in paths], int)
    crops = pd.DataFrame(numbers, columns=["person", "camera", "recording", "frame"])
    crops["path"] = paths
    steps = np.diff(numbers, axis=0)
    crops["track"] = np.r_[0, np.cumsum(steps[:, :3].any(1) | (steps[:, 3] > _VISIT_GAP_FRAMES))]
    lengths = crops.groupby(["camera", "recording"]).frame.max()
    starts = (lengths.groupby("camera").cumsum() - lengths).rename("start")
    crops["frame"] += crops.join(starts, on=["camera", "recording"]).start
    crops["seconds"] = crops.frame / _MARKET_FPS
    is_in_split = [path.parent.name == f"bounding_box_{split}" for path in paths]
    return crops[is_in_split].reset_index(drop=True)


def build_site(boxes: pd.DataFrame, evidence: str = "boxes", crop_count: int = 16) -> LabelledSite:
    """Builds the linker's input, with `evidence` "boxes", "times" or "appearance".

    Tracks without an embedding are left out.
    """
    boxes = boxes[boxes.groupby(["camera", "track"]).embedding.transform("count") > 0]
    boxes = boxes.assign(index=boxes.groupby(["camera", "track"]).ngroup())
    tracks = boxes.groupby("index")
    names, cameras = np.unique(tracks.camera.first().to_numpy(str), return_inverse=True)
    crops = select_crops(boxes[boxes.embedding.notna()], crop_count)
    frames, seconds = (
        None if evidence == "appearance" else tracks[column].agg(["min", "max"]).to_numpy(float)
        for column in ("frame", "seconds")
    )
    track_boxes = None
    if evidence == "boxes" and "x" in boxes:
        rows = boxes[boxes.x.notna()]
        columns = rows["index"], rows.seconds, rows[["x", "y", "w", "h"]].astype(float)
        track_boxes = TrackBoxes(*(column.to_numpy() for column in columns))
    embeddings = CropEmbeddings(crops["index"].to_numpy(), np.stack(crops.embedding))
    table = TrackTable(tuple(names.tolist()), cameras, embeddings, frames, seconds, track_boxes)
    return LabelledSite(table, pd.factorize(tracks.person.first())[0], tracks.size().to_numpy())


def keep_single_visits(
    boxes: pd.DataFrame, rng: np.random.Generator, fraction: float = 1.0
) -> pd.DataFrame:
    """Leaves `fraction` of the people with one random track."""
    tracks = boxes[["person", "camera", "track"]].drop_duplicates().sample(frac=1, random_state=rng)
    people = tracks.person.unique()
    is_single = tracks.person.isin(people[rng.random(len(people)) < fraction])
    return boxes.merge(tracks[~(tracks.person.duplicated() & is_single)])


def combine_sites(*parts: pd.DataFrame) -> pd.DataFrame:
    """Returns one site whose parts share no camera and no person."""
    renamed = [
        part.assign(
            camera=f"{index}-" + part.camera.astype(str),
            person=f"{index}-" + part.person.astype(str),
        )
        for index, part in enumerate(parts)
    ]
    return pd.concat(renamed, ignore_index=True)


def score_identities(people: np.ndarray, identities: np.ndarray, box_counts: np.ndarray) -> Scores:
    overlaps = contingency_matrix(people.repeat(box_counts), identities.repeat(box_counts))
    matched_count = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
    (_, false_positives), (false_negatives, true_positives) = pair_confusion_matrix(
        people, identities
    )
    return Scores(
        100 * matched_count / box_counts.sum(),
        2 * true_positives / max(2 * true_positives + false_positives + false_negatives, 1),
        true_positives / max(true_positives + false_positives, 1),
        len(set(identities)),
        len(set(people)),
    )
