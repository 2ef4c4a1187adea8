"""Adapts a model to WILDTRACK's frames 1-200, and scores it on the people who come later.

    python -m benchmarks.video.linking_adaptation MODEL --wildtrack CROPS CSV --out DIR

The score is the rank-1 of a track among the other cameras' tracks of frames 201-400, by appearance
alone. The adaptation is `cefl people --minutes 10`, so it needs an otherwise idle machine.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.video import linking_data as data
from cefl_jax.data.result_directory import ResultDirectory
from cefl_jax.models.model import MODEL_DIRECTORY
from cefl_jax.retrieval.features import centre_by_camera, normalise, sums_by_label

_CROPS_PER_TRACK = 6


def score_later_people(boxes: pd.DataFrame, model: str, cache: Path) -> str:
    earlier_people = boxes.person[boxes.frame <= data.TUNING_FRAMES]
    later = boxes[boxes.frame > data.TUNING_FRAMES]
    later = data.add_embeddings(later, model, cache, _CROPS_PER_TRACK)
    table, people, _ = data.build_site(later)
    means = normalise(sums_by_label(table.crops.embeddings, table.crops.tracks, len(table)))
    embeddings = centre_by_camera(means, table.cameras)
    is_gallery = table.cameras[:, None] != table.cameras
    is_right = people[np.where(is_gallery, embeddings @ embeddings.T, -1).argmax(1)] == people
    is_query = (is_gallery & (people[:, None] == people)).any(1)
    is_new = ~later.groupby(["camera", "track"]).person.first().isin(earlier_people).to_numpy()
    return (
        f"rank-1 {100 * is_right[is_query & is_new].mean():.1f} of {(is_query & is_new).sum()} "
        f"new people's tracks, {100 * is_right[is_query].mean():.1f} of all {is_query.sum()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--wildtrack", type=Path, nargs=2, metavar=("CROPS", "CSV"), required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    boxes = data.read_wildtrack(*options.wildtrack)
    options.out.mkdir(0o700, parents=True, exist_ok=True)
    print("Unadapted:", score_later_people(boxes, options.model, options.out), flush=True)

    manifest = options.out / "crops.csv"
    boxes[boxes.frame <= data.TUNING_FRAMES].drop(columns="person").to_csv(manifest, index=False)
    result = ResultDirectory(options.out / "run")
    arguments = [manifest, "--out", result.path, "--model", options.model, "--minutes", "10"]
    subprocess.run([sys.executable, "-m", "cefl_jax", "people", *map(str, arguments)], check=True)
    model = result.adaptation_directory / MODEL_DIRECTORY
    print("Adapted:", score_later_people(boxes, str(model), options.out))


if __name__ == "__main__":
    main()
