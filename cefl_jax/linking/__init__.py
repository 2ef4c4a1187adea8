"""Links single-camera tracks into people, by appearance, time and geometry.

`link_tracks` is the entry point. docs/methods/linking.md describes the method.
"""

from cefl_jax.linking.calibration import CameraCalibration
from cefl_jax.linking.config import LinkerConfig, LinkWeights
from cefl_jax.linking.linker import LinkConstraints, LinkResult, Links, link_tracks
from cefl_jax.linking.relations import ClockPriors
from cefl_jax.linking.tracks import CropEmbeddings, TrackBoxes, TrackTable

__all__ = [
    "CameraCalibration",
    "ClockPriors",
    "CropEmbeddings",
    "LinkConstraints",
    "LinkResult",
    "LinkWeights",
    "LinkerConfig",
    "Links",
    "TrackBoxes",
    "TrackTable",
    "link_tracks",
]
