"""Candidate links between tracklets, and the features by which the link model scores them.

A link continues the tail of one tracklet with the head of a later one. Lengths are in body heights
and times in seconds, so no feature depends on the resolution. Features of the two ends enter as
their minimum and maximum, so none depends on the direction of time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cefl_jax.video import boxes as box_ops
from cefl_jax.video.association.observations import Observations
from cefl_jax.video.association.tracklets import EndStates, Tracklets, compute_state_scales
from cefl_jax.video.config import LinkRound, TrackerConfig

Features = dict[str, np.ndarray]

_PAIRS_PER_BLOCK = 200_000
_LINKS_PER_BLOCK = 4000
_PATH_FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)  # Where the path across a gap is sampled.
_EXIT_HORIZON = 0.5  # Seconds of extrapolation that show whether an end leaves the image.


class Links(NamedTuple):
    """Candidate links, as the indices of the earlier and of the later tracklet."""

    sources: np.ndarray
    targets: np.ndarray

    def select(self, indices: np.ndarray) -> "Links":
        """Returns some of the links."""
        return Links(self.sources[indices], self.targets[indices])


def propose_links(
    observations: Observations, tracklets: Tracklets, link_round: LinkRound, config: TrackerConfig
) -> Links:
    """Returns the links that the motion model allows.

    Args:
        observations: The detections.
        tracklets: Their current tracklets.
        link_round: The longest gap, and the shortest tracklet.
        config: The motion model and its gate.
    """
    head_rows = tracklets.heads.rows
    tail_rows = tracklets.tails.rows
    max_gap = link_round.max_gap
    is_eligible = tracklets.support >= link_round.min_support
    order = np.flatnonzero(is_eligible)[np.argsort(head_rows[is_eligible])]
    keys = observations.keys
    seconds = observations.seconds
    keyframe_seconds = observations.timeline.seconds[observations.timeline.keyframes]
    next_seconds = keyframe_seconds[np.minimum(keys[tail_rows] + 1, len(keyframe_seconds) - 1)]
    latest = np.minimum(next_seconds + max_gap, seconds[tail_rows] + config.max_gap)
    # A duplicate box can start a second tracklet before the first has ended.
    overlap = min(max_gap, config.max_overlap)
    earliest = np.maximum(seconds[tail_rows] - overlap, seconds[head_rows])
    lows = np.searchsorted(seconds[head_rows[order]], earliest, "right")
    highs = np.searchsorted(seconds[head_rows[order]], latest, "right")
    is_leaving = [
        _measure_exit(observations, ends, direction) > config.exit_fraction
        for ends, direction in ((tracklets.tails, 1), (tracklets.heads, -1))
    ]
    blocks = [np.empty((3, 0))]
    for sources, positions in expand_ranges(lows, highs * is_eligible):
        links = Links(sources, order[positions])
        links = links.select(_is_within_reach(observations, tracklets, links, is_leaving, config))
        scores = _score_cheaply(observations, tracklets, links, config)
        is_candidate = _is_among_best(links, scores, config.candidates_per_end)
        blocks.append(np.stack([*links, scores])[:, is_candidate])
    *indices, scores = np.concatenate(blocks, axis=1)
    links = Links(*np.array(indices, int))
    return links.select(_is_among_best(links, scores, config.candidates_per_end))


def _is_within_reach(
    observations: Observations,
    tracklets: Tracklets,
    links: Links,
    is_leaving: list[np.ndarray],
    config: TrackerConfig,
) -> np.ndarray:
    """Returns whether the target ends after the source, and starts where a runner could be.

    A person who leaves the image and returns starts a new track.
    """
    sources, targets = links
    tails = tracklets.tails
    heads = tracklets.heads
    tail_seconds = observations.seconds[tails.rows]
    gaps = observations.seconds[heads.rows][targets] - tail_seconds[sources]
    offsets = [heads.position[targets, axis] - tails.position[sources, axis] for axis in (0, 1)]
    heights = np.maximum(heads.heights[targets], tails.heights[sources])
    reach = heights * (config.gate_distance + config.gate_speed * np.abs(gaps))
    is_later = tail_seconds[targets] > tail_seconds[sources]
    is_return = (gaps > config.max_absence) & (is_leaving[0][sources] | is_leaving[1][targets])
    return np.asarray(is_later & ~is_return & (offsets[0] ** 2 + offsets[1] ** 2 < reach**2))


def _score_cheaply(
    observations: Observations, tracklets: Tracklets, links: Links, config: TrackerConfig
) -> np.ndarray:
    """Ranks links by a heavy-tailed motion likelihood and by appearance. Implausible is `-inf`."""
    tails = tracklets.tails.select(links.sources)
    heads = tracklets.heads.select(links.targets)
    gaps = observations.seconds[heads.rows] - observations.seconds[tails.rows]
    distances, determinants = _compare_states(tails, heads, gaps, config)
    distance = distances @ config.gate_weights
    scores = -4 * np.log1p(distance / 4) - np.log(determinants[:, 0])
    is_plausible = distance < config.gate_mahalanobis
    embeddings = tracklets.embeddings
    similarity = compute_dot_products(embeddings, embeddings, links.select(is_plausible))
    scores[is_plausible] += config.gate_appearance_weight * similarity
    return np.where(is_plausible, scores, -np.inf)


def _is_among_best(links: Links, scores: np.ndarray, count: int) -> np.ndarray:
    """Marks the `count` best plausible links of each tail, and those of each head."""
    by_score = np.flatnonzero(np.isfinite(scores))
    by_score = by_score[np.argsort(-scores[by_score])]
    mask = np.zeros(len(scores), bool)
    for owners in links:
        order = by_score[np.argsort(owners[by_score], kind="stable")]
        ranks = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
        mask[order[ranks < count]] = True
    return mask


def expand_ranges(lows: np.ndarray, highs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields all pairs `(i, j)` with `lows[i] <= j < highs[i]`, in blocks of bounded size."""
    counts = np.maximum(highs - lows, 0)
    totals = np.cumsum(counts)
    for start in range(0, counts.sum(), _PAIRS_PER_BLOCK):
        pairs = np.arange(start, min(start + _PAIRS_PER_BLOCK, totals[-1]))
        owners = np.searchsorted(totals, pairs, "right")
        yield owners, lows[owners] + pairs - (totals - counts)[owners]


def compute_link_features(
    observations: Observations,
    tracklets: Tracklets,
    links: Links,
    link_round: LinkRound,
    config: TrackerConfig,
) -> Features:
    """Returns a `(links,)` array for each named feature."""
    tails = tracklets.tails.select(links.sources)
    heads = tracklets.heads.select(links.targets)
    gaps = observations.seconds[heads.rows] - observations.seconds[tails.rows]
    key_steps = observations.keys[heads.rows] - observations.keys[tails.rows]
    is_established = tracklets.support[tracklets.labels] >= config.established_support
    features = {
        "gap": np.log(np.abs(gaps) + 0.05),
        "missed_keyframes": np.log(np.maximum(key_steps, 1)),
        "is_adjacent": key_steps == 1,
        "is_overlapping": key_steps <= 0,
        "round_gap": np.full(len(gaps), np.log(link_round.max_gap + 0.1)),
        "round_support": np.full(len(gaps), link_round.min_support),
    }
    features |= _describe_motion(observations, tails, heads, gaps, config)
    features |= _describe_boxes(observations, tails, heads)
    features |= _describe_path(observations, tails, heads, is_established)
    features |= _describe_appearance(tracklets, links)
    at_tails = _describe_ends(observations, tracklets, tracklets.tails, direction=1)
    at_heads = _describe_ends(observations, tracklets, tracklets.heads, direction=-1)
    for name in at_tails:
        features |= _sort_pair(name, at_tails[name][links.sources], at_heads[name][links.targets])
    # Products, which a small network does not learn from a few hundred people.
    duration = np.log1p(np.abs(gaps))
    features["unoccluded_gap"] = np.log1p(np.abs(gaps) * (1 - features["path_coverage"]))
    features["similarity_by_gap"] = duration * features["similarity_evidence"]
    for name in "min_border_proximity", "max_border_proximity", "max_exit_fraction", "max_speed":
        features[f"{name}_by_gap"] = duration * features[name]
    return features


def _sort_pair(name: str, first: np.ndarray, second: np.ndarray) -> Features:
    return {f"min_{name}": np.minimum(first, second), f"max_{name}": np.maximum(first, second)}


def _compress_magnitudes(values: np.ndarray, scale: float) -> np.ndarray:
    """Returns magnitudes on a scale that is linear below `scale`, and logarithmic above."""
    return np.log1p(np.abs(values) / scale)


def _compare_states(
    tails: EndStates, heads: EndStates, gaps: np.ndarray, config: TrackerConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each component's squared Mahalanobis distance, and its covariance's determinant."""
    gap = gaps[:, None]
    duration = np.abs(gap)
    squared_units = compute_state_scales(np.sqrt(tails.heights * heads.heights)) ** 2
    noise = config.acceleration_noise * squared_units
    position_error = heads.position - tails.position - gap * tails.velocity
    velocity_error = heads.velocity - tails.velocity
    position_variance = tails.position_variance + heads.position_variance + noise * duration**3 / 3
    position_variance += gap * (2 * tails.covariance + gap * tails.velocity_variance)
    covariance = tails.covariance + heads.covariance + gap * tails.velocity_variance
    covariance += noise * gap * duration / 2
    velocity_variance = tails.velocity_variance + heads.velocity_variance + noise * duration
    determinant = position_variance * velocity_variance - covariance**2
    distances = (
        velocity_variance * position_error**2
        - 2 * covariance * position_error * velocity_error
        + position_variance * velocity_error**2
    ) / determinant
    return distances, determinant / squared_units**2


def _describe_motion(
    observations: Observations,
    tails: EndStates,
    heads: EndStates,
    gaps: np.ndarray,
    config: TrackerConfig,
) -> Features:
    distances, determinants = _compare_states(tails, heads, gaps, config)
    heights = np.sqrt(tails.heights * heads.heights)
    units = compute_state_scales(heights)
    displacement = (heads.position - tails.position) / units
    forward_error = displacement - gaps[:, None] * tails.velocity / units
    backward_error = displacement - gaps[:, None] * heads.velocity / units
    velocity_change = (heads.velocity - tails.velocity) / units
    frame_indices = observations.detections.frame[[heads.rows, tails.rows]] - 1
    camera_travel = np.abs(np.subtract(*observations.timeline.camera_travel[frame_indices]))
    features = {
        "mahalanobis": np.log1p(distances.sum(1) / 4),
        "uncertainty": np.log(determinants[:, 0]),
        "camera_travel": _compress_magnitudes(camera_travel, 0.05),
        "height_ratio": _compress_magnitudes(np.log(heads.heights / tails.heights), 0.1),
    }
    for axis, name in enumerate(("x", "y", "scale")):
        features[f"mahalanobis_{name}"] = np.log1p(distances[:, axis])
        features[f"displacement_{name}"] = _compress_magnitudes(displacement[:, axis], 0.1)
        features[f"velocity_change_{name}"] = _compress_magnitudes(velocity_change[:, axis], 0.2)
        features[f"midpoint_error_{name}"] = _compress_magnitudes(
            (forward_error + backward_error)[:, axis] / 2, 0.1
        )
    return features | _sort_pair(
        "prediction_error",
        _compress_magnitudes(np.hypot(forward_error[:, 0], forward_error[:, 1]), 0.1),
        _compress_magnitudes(np.hypot(backward_error[:, 0], backward_error[:, 1]), 0.1),
    )


def _describe_boxes(observations: Observations, tails: EndStates, heads: EndStates) -> Features:
    before = observations.boxes[tails.rows]
    after = observations.boxes[heads.rows]
    heights = np.maximum(before[:, 3], after[:, 3])
    change = after - before
    return {
        "iou": box_ops.compute_iou(before, after),
        "top_shift": _compress_magnitudes(change[:, 1] / heights, 0.05),
        "bottom_shift": _compress_magnitudes((change[:, 1] + change[:, 3]) / heights, 0.05),
        "width_ratio": _compress_magnitudes(np.log(after[:, 2] / before[:, 2]), 0.2),
    }


def _describe_path(
    observations: Observations, tails: EndStates, heads: EndStates, is_established: np.ndarray
) -> Features:
    """Samples the straight path across each gap, at keyframes.

    A person who was missed was probably occluded. Fragments along the path support the link,
    whereas an established tracklet there is probably the true continuation.
    """
    first_keys = observations.keys[tails.rows]
    key_steps = observations.keys[heads.rows] - first_keys
    links = np.flatnonzero(key_steps > 1)
    steps = key_steps[links, None]
    sample_steps = np.clip(np.round(steps * np.array(_PATH_FRACTIONS)), 1, steps - 1).astype(int)
    before = observations.boxes[tails.rows[links], None]
    after = observations.boxes[heads.rows[links], None]
    path = (before + (sample_steps / steps)[..., None] * (after - before)).reshape(-1, 4)
    sample_keys = (first_keys[links, None] + sample_steps).ravel()
    timeline = observations.timeline
    in_image = timeline.project_boxes(path, timeline.keyframes[sample_keys])
    samples = {
        "path_outside": 1 - measure_inside_fraction(in_image, timeline.image_size),
        "path_coverage": np.zeros(len(path)),
        "path_track_iou": np.zeros(len(path)),
        "path_fragment_iou": np.zeros(len(path)),
    }
    for owners, rows in pair_with_detections(observations, path, sample_keys):
        own = path[owners]
        other = observations.boxes[rows]
        areas = box_ops.compute_areas(own)
        intersections = box_ops.compute_intersection_areas(own, other)
        iou = intersections / (areas + box_ops.compute_areas(other) - intersections)
        is_nearer = other[:, 1] + other[:, 3] > own[:, 1] + 0.95 * own[:, 3]
        covered = observations.confidence[rows] * is_nearer * intersections / areas
        np.add.at(samples["path_coverage"], owners, covered)
        np.maximum.at(samples["path_track_iou"], owners, iou**2 * is_established[rows])
        np.maximum.at(samples["path_fragment_iou"], owners, iou**2 * ~is_established[rows])
    features = {name: np.zeros(len(key_steps)) for name in samples}
    for name, values in samples.items():
        features[name][links] = values.clip(max=1).reshape(-1, len(_PATH_FRACTIONS)).mean(1)
    return features


def pair_with_detections(
    observations: Observations, boxes: np.ndarray, keys: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields blocks of index pairs: one of `boxes`, and a detection at its key that it touches."""
    lows = observations.boxes[:, :2].T.copy()
    highs = lows + observations.boxes[:, 2:].T
    box_lows = boxes[:, :2].T.copy()
    box_highs = box_lows + boxes[:, 2:].T
    for owners, rows in expand_ranges(*np.searchsorted(observations.keys, [keys, keys + 1])):
        for axis in 0, 1:
            intersects = lows[axis][rows] < box_highs[axis][owners]
            intersects &= highs[axis][rows] > box_lows[axis][owners]
            owners = owners[intersects]
            rows = rows[intersects]
        yield owners, rows


def measure_inside_fraction(boxes: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Returns the fraction of each `(b, 4)` box that lies inside the image."""
    image = np.array([0, 0, *image_size[::-1]])
    return np.asarray(
        box_ops.compute_intersection_areas(boxes, image) / box_ops.compute_areas(boxes)
    )


def _describe_appearance(tracklets: Tracklets, links: Links) -> Features:
    sources, targets = links
    similarity = compute_dot_products(tracklets.embeddings, tracklets.embeddings, links)
    weight = np.minimum(tracklets.appearance_weight[sources], tracklets.appearance_weight[targets])
    reliability = weight / (weight + 0.5)
    # The cosine similarity of a tracklet's mean embedding to its person's true one.
    consistency = tracklets.appearance_consistency.clip(0.02, 1)
    signal = consistency * tracklets.appearance_weight
    fidelity = np.sqrt(signal / (signal + 1 - consistency + 1e-6))
    expected = fidelity[sources] * fidelity[targets]
    margins = []
    for owners in links:
        best = np.zeros(len(tracklets.counts), np.float32)
        np.maximum.at(best, owners, similarity)
        margins.append(similarity - best[owners])
    return {
        "similarity": similarity,
        "weighted_similarity": (similarity - 0.4) * reliability,
        "expected_similarity": expected,
        "similarity_evidence": (similarity - 0.45 * expected) * expected,
        "similarity_deficit": np.maximum(0.6 * expected - similarity, 0) * expected,
        "end_similarity": compute_dot_products(
            tracklets.tail_embeddings, tracklets.head_embeddings, links
        ),
        "reliability": reliability,
        "has_embeddings": weight > 0,
        **_sort_pair("similarity_margin", *margins),
    }


def compute_dot_products(sources: np.ndarray, targets: np.ndarray, links: Links) -> np.ndarray:
    """Returns the dot product of each link's row of `sources` and its row of `targets`."""
    products = np.empty(len(links.sources), np.float32)
    for start in range(0, len(products), _LINKS_PER_BLOCK):
        block = slice(start, start + _LINKS_PER_BLOCK)
        products[block] = np.vecdot(sources[links.sources[block]], targets[links.targets[block]])
    return products


def _describe_ends(
    observations: Observations, tracklets: Tracklets, ends: EndStates, direction: int
) -> Features:
    """Describes each tracklet at one end. `direction` is 1 at tails, and -1 at heads."""
    timeline = observations.timeline
    boxes = observations.detections.boxes[ends.rows]
    margins = np.minimum(boxes[:, 0], timeline.image_size[1] - boxes[:, 0] - boxes[:, 2])
    seconds = observations.seconds
    durations = seconds[tracklets.tails.rows] - seconds[tracklets.heads.rows]
    return {
        "count": np.log(np.minimum(tracklets.counts, 30)),
        "duration": _compress_magnitudes(np.minimum(durations, 5), 0.2),
        "confidence": tracklets.confidence,
        "confidence_rank": tracklets.confidence_rank,
        "end_confidence": observations.confidence[ends.rows],
        "end_visibility": observations.visibility[ends.rows],
        "speed": _compress_magnitudes(np.hypot(*ends.velocity[:, :2].T) / ends.heights, 0.3),
        "border_proximity": np.exp(-np.maximum(margins, 0) / (0.2 * boxes[:, 3])),
        "exit_fraction": _measure_exit(observations, ends, direction),
        "appearance_weight": np.log1p(np.minimum(tracklets.appearance_weight, 10)),
        "appearance_consistency": tracklets.appearance_consistency,
    }


def _measure_exit(observations: Observations, ends: EndStates, direction: int) -> np.ndarray:
    """Returns the fraction of each end's box that extrapolation takes out of the image."""
    timeline = observations.timeline
    boxes = observations.detections.boxes[ends.rows]
    frame_indices = observations.detections.frame[ends.rows] - 1
    velocity = ends.velocity[:, :2] / timeline.scales[frame_indices, None]
    moved = np.c_[boxes[:, :2] + direction * _EXIT_HORIZON * velocity, boxes[:, 2:]]
    return np.asarray(1 - measure_inside_fraction(moved, timeline.image_size))
