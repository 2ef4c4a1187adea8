"""Signature settings and option values. `--help` imports this module, so it must load quickly."""

from reid_core.settings import Settings, between, one_of

DEFAULT_FALSE_MATCH_RATE = 0.01
DEFAULT_METHOD_GROUPS = ("paper", "departures", "recognizer")
METRIC_METHOD_GROUP = "metric"  # On its own, it runs `cross_view` without the baselines.
BASELINE_METHOD_GROUP = "baselines"  # Any group except the metric implies it.
METHOD_GROUPS = (*DEFAULT_METHOD_GROUPS, METRIC_METHOD_GROUP, BASELINE_METHOD_GROUP)
PROTOCOLS = ("fixed", "repeated", "unseen", "cross_view")


class SignatureSettings(Settings):
    """The parameters of the topological signature. The defaults follow the paper's text."""

    centre: str = one_of("legs", "body")
    """The region whose centroid aligns the frames horizontally: `legs` or `body`."""
    body_rows: int = between(16, 512, 128)
    """The height in pixels to which the silhouette is scaled before it is binarised."""
    planes: int = one_of(8, 16, 32)
    """The number of filtration planes: the paper's 8, or 16 or 32 with intermediate directions."""
    windows: int = between(1, 256, 24)
    """The number of windows per barcode (the paper's n). Each window gives two entries."""
    fixed_frame: bool = False
    """Positions the planes on the crop's borders, instead of the walk's bounding box."""
    root_of_rate: bool = False
    """Replaces each count by the square root of the count per frame."""
    counting: str = one_of("text", "authors")
    """`text` keeps the essential classes (infinite bars), and has no zero-length bars. `authors` is
    the closest match found to the authors' stored signatures: it omits the essential classes, and
    breaks ties in time order, which adds zero-length bars."""


IMPROVED_SIGNATURE = SignatureSettings(planes=32, fixed_frame=True, root_of_rate=True)
"""Every departure from the paper that improved accuracy on the development split."""


def parse_list(text: str) -> tuple[str, ...]:
    """Returns the distinct, non-empty entries of a comma-separated list, in order."""
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
