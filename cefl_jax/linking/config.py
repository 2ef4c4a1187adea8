"""The linker's thresholds and the weights of its model."""

import dataclasses

from reid_core.errors import InputError


@dataclasses.dataclass(frozen=True)
class LinkWeights:
    """A logistic regression: the log odds that two groups of tracks are one person.

    Each field multiplies the feature of the same name, and `x_by_y` is the product of the features
    `x` and `y`. Distances are logarithms of cosine distances, and sizes are logarithms of numbers
    of tracks. A property of a group or a camera is averaged over the two groups.
    `python -m benchmarks.video.fit_linker` prints the values.
    """

    bias: float = 3.29
    similarity: float = 2.37
    """The cosine similarity of the groups' centroids."""
    distance: float = -1.22
    """The distance between the centroids."""
    knn3_distance: float = 1.48
    """The distance to the third nearest group."""
    track_knn20_distance: float = 2.1
    """The distance from a track to the twentieth nearest track."""
    camera_rank: float = -0.75
    """The log rank of the other group among the neighbours that share a camera with it."""
    camera_nearest_distance: float = -0.96
    """The camera's lower quartile of the distance from a track to its nearest."""
    crop_distance: float = 5.61
    """The camera's median distance between two crops of one track."""
    crop_distance_by_similarity: float = -6.27
    inverse_crop_count: float = 0.5
    """One over a group's number of crops."""
    same_camera: float = -2.74
    """The fraction of pairs of tracks that are from one camera."""
    same_camera_by_inverse_crop_count: float = 3.52
    mean_size: float = 2.96
    """The size of a group, up to 8 tracks."""
    same_camera_by_mean_size: float = -0.17
    smaller_size: float = -1.5
    """The size of the smaller group, up to 8 tracks."""
    track_count: float = -0.46
    """The logarithm of the number of tracks, up to 3,000."""
    mean_size_by_track_count: float = -0.39
    recurrence: float = 0.85
    """The size of the average identity in the camera, in the previous pass."""
    match_rate: float = 1.12
    """The log fraction of people who recur between two cameras, for the least connected pair."""
    person_count: float = -0.27
    """The logarithm of the number of people in the busier camera, up to 500."""
    person_count_by_recurrence: float = -0.21
    person_count_by_track_count: float = 0.11
    mean_transit: float = 0.69
    """The mean log likelihood ratio of the times of pairs of tracks."""
    max_transit: float = 0.25
    """The largest of those ratios."""
    geometry_support: float = 0.83
    """The L2 norm of the positive log likelihood ratios of concurrent tracks' positions."""
    geometry_conflict: float = -0.65
    """The L2 norm of the negative ones."""
    geometry_continuity: float = 0.78
    """The L2 norm of the positive log likelihood ratios of successive tracks' positions."""


@dataclasses.dataclass(frozen=True)
class LinkerConfig:
    """Settings of `link_tracks`.

    Raises:
        InputError: If a value is outside its range.
    """

    weights: LinkWeights = dataclasses.field(default_factory=LinkWeights)
    min_probability: float = 0.6
    """For a merge. It is above 0.5 because a wrong merge is worse than a missed one."""
    min_provisional_probability: float = 0.3
    """For a merge in the passes that only collect matches. The tests tolerate wrong ones."""
    runner_up_count: int = 3
    """The most probable rejected links that are returned for each identity."""
    use_time: bool = True
    """Whether relations between cameras are estimated. If not, only appearance is used."""
    use_geometry: bool = True
    """Whether overlaps are among those relations."""
    significance_level: float = 1e-4
    """The probability with which one test may accept a relation that does not exist."""
    min_match_count: int = 8
    """The fewest matches from which a new relation is estimated."""
    transit_outlier_rate: float = 0.05
    """The assumed fraction of people whose transit time is unlike anyone else's."""
    max_transfer_error: float = 0.2
    """Up to which a homography fits a match, in box heights."""
    max_overlap_outlier_rate: float = 0.4
    """The fraction of confident appearance matches that an accepted homography may contradict."""

    def __post_init__(self) -> None:
        for name in (
            "min_probability",
            "min_provisional_probability",
            "significance_level",
            "transit_outlier_rate",
            "max_transfer_error",
            "max_overlap_outlier_rate",
        ):
            if not 0 < (value := getattr(self, name)) < 1:
                raise InputError(f"{name} must be between 0 and 1, exclusive, got {value!r}.")
        for name, minimum in ("runner_up_count", 0), ("min_match_count", 4):
            if not isinstance(value := getattr(self, name), int) or value < minimum:
                raise InputError(f"{name} must be an integer >= {minimum}, got {value!r}.")
