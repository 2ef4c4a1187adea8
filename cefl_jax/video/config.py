"""The tuned constants of detection and association."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from reid_core.errors import require

_MIN_DETECTOR_SIZE = 64  # Pixels.
_MAX_DETECTOR_SIZE = 3840  # Pixels.


class LinkRound(NamedTuple):
    """One round of linking tracklets.

    Attributes:
        max_gap: The longest time, after the next keyframe, that a link may bridge.
        min_probability: The marginal probability above which a link is accepted.
        min_support: The shortest tracklet that takes part, in seconds of confident detection.
    """

    max_gap: float
    min_probability: float
    min_support: float = 0.0


class SplitPass(NamedTuple):
    """Where one refinement pass splits tracks.

    Attributes:
        min_contrast: The cosine distance between two parts of a track above which it is split.
        max_iou: A box whose IoU with another track's box is higher is detached.
    """

    min_contrast: float
    max_iou: float = 1.0


@dataclasses.dataclass(frozen=True)
class TrackerConfig:
    """The tracker's settings. Lengths are in body heights and times in seconds, unless stated.

    The learned models were fitted with these defaults, so large changes to the appearance and
    motion settings need a new fit.

    >>> TrackerConfig(min_confidence=0.7).get_overrides()
    {'min_confidence': 0.7}
    """

    min_confidence: float = 0.42
    """The lowest confidence of a track that is reported."""

    # Detection.
    detector_size: int | None = None
    """The long side of the detector's input, in pixels. `None` chooses it from the footage."""
    target_person_height: float = 64.0
    """The automatic size scales the lower quartile of people's heights to this many pixels."""
    presence_confidence: float = 0.4
    """The lowest confidence of a detection that affects the input size and the keyframe rate."""
    sizing_window: int = 10
    """The number of recent keyframes whose people determine the automatic size."""
    empty_scene_size: int = 512
    """The automatic size while nobody is in view, in pixels."""
    max_detector_size: int = 1280
    """The largest automatic size in pixels, unless two thirds of the frame is larger."""
    min_detection_confidence: float = 0.1
    """An ONNX detector's boxes below this confidence are discarded."""
    nms_iou: float = 0.6
    """The IoU threshold of an ONNX detector's non-maximum suppression (NMS)."""
    min_top_confidence: float = 0.7
    """Confidences are relative to the scan's best, or to this if the scan has only weak clutter."""
    duplicate_iou: float = 0.75
    """The IoU threshold of the NMS that is applied to detections from every source."""
    part_containment: float = 0.85
    """The smallest fraction of an upper-body box that lies inside its whole-body box."""
    part_width_ratio: float = 0.65
    """The smallest width of an upper-body box, relative to its whole-body box."""
    part_top_offset: float = 0.1
    """The largest distance between the tops of those two boxes."""
    whole_confidence_ratio: float = 0.8
    """The whole-body box is retained from this fraction of the upper-body box's confidence."""

    # Keyframes and crops.
    keyframe_step: float = 0.11
    """The distance that walkers may cover between keyframes."""
    initial_keyframe_interval: float = 0.1
    """The time between keyframes until the walkers' speed is known."""
    max_keyframe_interval: float = 0.3
    """The longest time between keyframes while people are in view."""
    idle_keyframe_interval: float = 0.5
    """The time between keyframes in empty or still footage."""
    change_contrast: int = 12
    """The difference in grey levels above which a pixel has changed."""
    min_changed_pixels: int = 10
    """With fewer changed pixels, at a width of 480, a keyframe reuses the previous detections."""
    min_crop_confidence: float = 0.25
    """A detection is cropped and embedded from this fraction of the highest recent confidence."""

    # Time and camera motion.
    walking_speed: float = 0.85
    """A walker's usual speed, in body heights a second."""
    running_speed: float = 1.6
    """If people move faster than this, the frame rate is taken to be wrong."""
    static_camera_speed: float = 1.5
    """Background corners slower than this are static, in pixels a second at a width of 480."""
    zoom_memory_frames: float = 300.0
    """The number of frames after which a zoom is no longer compensated."""

    # Appearance.
    embedding_components: int = 96
    """The number of principal components of the embeddings that association uses."""
    whitening_shrinkage: float = 0.15
    """Added to the relative within-tracklet variances before whitening."""
    appearance_memory: float = 1.0
    """The time over which crops count towards the appearance at a tracklet's end."""

    # The motion model. A triple is for x, y and the logarithm of the height.
    motion_window: float = 3.0
    """The longest part of a tracklet that its end state is fitted to."""
    height_memory: float = 0.5
    """The time constant of the mean height at a tracklet's end."""
    box_error: tuple[float, float, float] = (0.05, 0.04, 0.06)
    """The standard deviation of an unoccluded detection."""
    box_error_correlation_time: float = 0.1
    """Detections within this time count as one measurement."""
    occlusion_error_factor: float = 1.5
    """The relative variance that complete occlusion adds to a detection."""
    velocity_prior: tuple[float, float, float] = (0.7, 0.25, 0.1)
    """The standard deviation of people's velocities, a second."""
    acceleration_noise: tuple[float, float, float] = (0.08, 0.02, 0.008)
    """The variance that one second adds to a velocity."""

    # Candidate links.
    max_gap: float = 9.5
    """The longest occlusion through which a person keeps their track."""
    max_unoccluded_gap: float = 3.5
    """The longest part of a gap that occlusion by other people does not explain."""
    max_overlap: float = 1.0
    """The longest time for which duplicate boxes may make two linked tracklets coexist."""
    max_absence: float = 1.0
    """A person who leaves the image for longer than this starts a new track."""
    exit_fraction: float = 0.5
    """A tracklet leaves the image if extrapolation takes this fraction of its box outside."""
    gate_distance: float = 0.6
    """The longest link across a gap of no time."""
    gate_speed: float = 3.0
    """What each second of a gap adds to `gate_distance`."""
    gate_weights: tuple[float, float, float] = (1.0, 0.5, 0.25)
    """The weights of the squared Mahalanobis distances. A partial box has only the right x."""
    gate_mahalanobis: float = 40.0
    """The largest weighted sum of those distances."""
    gate_appearance_weight: float = 8.0
    """The weight of cosine similarity against motion log-likelihood, in ranking candidates."""
    candidates_per_end: int = 5
    """The number of links that are scored for each end of a tracklet."""

    # Linking.
    seed_iou: float = 0.6
    """The lowest IoU at which boxes of adjacent keyframes are linked without the model."""
    seed_iou_margin: float = 0.3
    """The amount by which that IoU must exceed every competitor's."""
    max_seed_interval: float = 0.45
    """The longest time between such boxes."""
    link_bias: float = 0.7
    """Added to every link's log odds, because a right link also recovers the boxes in its gap."""
    duplicate_similarity: float = 0.7
    """Coexisting tracklets with a higher cosine similarity are probably duplicates."""
    duplicate_bias: float = 3.0
    """Added to the log odds of a link between such tracklets."""
    max_duplicate_support: float = 2.0
    """Duplicate tracks are detected together for less than this, in confident seconds."""
    min_duplicate_iou: float = 0.15
    """The lowest mean IoU of duplicate tracks, while both exist."""
    min_duplicate_similarity: float = 0.55
    """Their lowest cosine similarity, which is low because one may have few crops."""
    min_duplicate_score: float = 0.93
    """The lowest sum of that IoU and that similarity."""
    established_support: float = 0.3
    """A tracklet with less support, in seconds of confident detection, is a fragment."""
    absorption_iou: float = 0.45
    """The mean IoU with the path across a track's gaps above which a fragment joins that track."""
    link_rounds: tuple[LinkRound, ...] = (
        LinkRound(0.0, 0.9),
        LinkRound(0.25, 0.8),
        LinkRound(0.7, 0.9, 0.1),
        LinkRound(0.7, 0.7, 0.1),
        LinkRound(2.0, 0.8, 0.3),
        LinkRound(2.0, 0.6, 0.2),
    )
    """The rounds that build the first tracks."""
    split_passes: tuple[SplitPass, ...] = (SplitPass(0.35), SplitPass(0.4), SplitPass(1.0, 0.35))
    """The refinement passes, each of which splits the tracks and links them again."""
    split_gap: float = 0.5
    """Each pass also splits tracks at gaps longer than this."""
    split_margin: float = 0.3
    """Boxes within this time of an appearance change are detached from both parts."""
    relink_rounds: tuple[LinkRound, ...] = (
        LinkRound(1.0, 0.9, 0.3),
        LinkRound(2.0, 0.8, 0.3),
        LinkRound(9.5, 0.8, 0.5),
        LinkRound(9.5, 0.6, 0.3),
    )
    """The rounds that follow each split."""
    final_rounds: tuple[LinkRound, ...] = (
        LinkRound(9.5, 0.45, 0.3),
        LinkRound(4.0, 0.45, 0.1),
        LinkRound(1.0, 0.4, 0.001),
    )
    """The rounds that accept the remaining links, down to single boxes."""

    # Smoothing.
    horizontal_smoothing: float = 0.2
    """The time constant for a box's x."""
    vertical_smoothing: float = 0.4
    """The time constant for a box's y."""
    size_smoothing: float = 0.7
    """The time constant for a box's width and height."""
    min_smoothing_weight: float = 0.1
    """The weight of a hidden or unconfident box. A clear, confident one has 1 more."""
    small_box_weight: float = 0.6
    """The relative weight, for the width, of a box that is smaller than the fit."""
    short_box_weight: float = 0.3
    """The relative weight, for the height, of a box that is shorter, as partial boxes are."""
    outlier_distance: float = 0.1
    """The residual at which a box's weight halves."""

    def __post_init__(self) -> None:
        for name, value in self.get_overrides().items():
            values = np.asarray(value)
            is_valid = values.dtype.kind in "iuf" and ((values >= 0) & (values < math.inf)).all()
            require(is_valid, f"{name} must be finite and >= 0, got {value!r}.")
        require(
            self.min_confidence <= 1,
            f"min_confidence must be from 0 to 1, got {self.min_confidence!r}.",
        )
        size = self.detector_size
        require(
            size is None or _MIN_DETECTOR_SIZE <= size <= _MAX_DETECTOR_SIZE,
            f"detector_size must be from {_MIN_DETECTOR_SIZE} to {_MAX_DETECTOR_SIZE} pixels, "
            f"got {size!r}.",
        )

    def get_overrides(self) -> dict[str, Any]:
        """Returns the fields that differ from their defaults."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        }
