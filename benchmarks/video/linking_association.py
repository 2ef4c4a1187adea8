"""Scores the tracker's association and the linker together, on WILDTRACK's boxes without tracks.

python -m benchmarks.video.linking_association MODEL --wildtrack CROPS CSV --cache DIR
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.video import linking_data as data
from cefl_jax.linking import link_tracks
from cefl_jax.video.association.tracker import track_scan
from cefl_jax.video.config import TrackerConfig
from cefl_jax.video.detections import NO_TRACK, Detections
from cefl_jax.video.scan import Scan

_FRAME_SIZE = (720, 1280)
_FRAME_COUNT = 400
_FPS = 2


def associate_boxes(boxes: pd.DataFrame) -> pd.DataFrame:
    """Replaces the true tracks of one camera's `boxes` by the tracker's."""
    boxes = boxes.sort_values("frame", kind="stable")
    scan = Scan(
        seconds=np.arange(_FRAME_COUNT) / _FPS,
        camera_motion=np.zeros((_FRAME_COUNT, 3)),
        is_keyframe=np.ones(_FRAME_COUNT, bool),
        detections=Detections.from_columns(boxes.frame, boxes[["x", "y", "w", "h"]]),
        has_crop=np.ones(len(boxes), bool),
        embeddings=np.stack(boxes.embedding).astype(np.float16),
        is_greyscale=np.zeros(len(boxes), bool),
        speeds=np.empty(0),
    )
    return boxes.assign(track=track_scan(scan, _FRAME_SIZE, TrackerConfig()).detection_tracks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--wildtrack", type=Path, nargs=2, metavar=("CROPS", "CSV"), required=True)
    parser.add_argument("--cache", type=Path, required=True)
    options = parser.parse_args()
    boxes = data.read_wildtrack(*options.wildtrack)
    boxes = data.add_embeddings(boxes, options.model, options.cache, None)
    tracked = pd.concat(associate_boxes(rows) for _, rows in boxes.groupby("camera"))
    tracked = tracked[tracked.track != NO_TRACK]
    track_indices = tracked.groupby(["camera", "track"]).ngroup().to_numpy()
    identities = link_tracks(data.build_site(tracked).table).identities
    for name, labels in ("No linking", track_indices), ("Linked", identities[track_indices]):
        scores = data.score_identities(tracked.person.to_numpy(), labels, np.ones_like(labels))
        # Boxes that are in no track count as missed.
        idf1 = 2 * scores.idf1 * len(tracked) / (len(tracked) + len(boxes))
        print(
            f"{name}: IDF1 {idf1:.1f}, {scores.identity_count} of {boxes.person.nunique()} people"
        )


if __name__ == "__main__":
    main()
