"""Expands a sweep's `vary`, `points` and `seeds` into config overrides."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from reid_core.errors import require
from reid_core.settings import flatten_config, make_unknown_setting_error

LOSS_ABLATION = "losses"  # The name in `vary` of the CEFL paper's loss ablation.
_SETTING_ALIASES = {"t": "cefl.t", "k": "cefl.k"}
_MAX_RUNS = 10_000  # Per sweep, over all points and seeds.
_LOSS_WEIGHT_SETTINGS = ("cefl.global_weight", "cefl.erased_weight", "cefl.joint_weight")
# For each variant of the ablation, the factors of those three weights.
_ABLATION_MASKS = {"global": (1, 0, 0), "erased": (0, 1, 0), "both": (1, 1, 0), "all": (1, 1, 1)}


class Point(NamedTuple):
    """One combination of the swept values."""

    name: str
    values: dict[str, Any]
    """The values, by their names in `vary`."""
    overrides: dict[str, Any]
    """The config overrides, by dotted setting name."""


def expand_seeds(sweep: ConfigDict) -> dict[int, dict[str, int]]:
    """Returns the config overrides for each seed, counting up from the experiment's own.

    A pipeline is identified by its last stage's seed. Each stage counts up from its own seed.
    """
    require(
        type(sweep.seeds) is int and 1 <= sweep.seeds <= _MAX_RUNS,
        f"seeds is {sweep.seeds!r}, and must be a count from 1 to {_MAX_RUNS:,}.",
    )
    base = sweep.experiment
    names = [f"{stage}.seed" for stage in base.get("stages", ())] or ["seed"]
    return {
        base[names[-1]] + offset: {name: base[name] + offset for name in names}
        for offset in range(sweep.seeds)
    }


def resolve_setting_name(experiment: ConfigDict, name: str) -> str:
    """Returns the dotted setting name for a name in `vary`, with aliases expanded."""
    stage, setting = split_stage(experiment, name)
    setting = _SETTING_ALIASES.get(setting, setting)
    return f"{stage}.{setting}" if stage else setting


def split_stage(experiment: ConfigDict, name: str) -> tuple[str, str]:
    """Splits a dotted name into its pipeline stage, or "" if it has none, and the rest."""
    stage, _, setting = name.partition(".")
    return (stage, setting) if setting and stage in experiment.get("stages", ()) else ("", name)


def expand_grid(sweep: ConfigDict) -> list[Point]:
    """Returns the Cartesian product of the swept values. The last setting varies fastest."""
    names = [name.strip() for name in sweep.vary.split(",") if name.strip()]
    value_lists = [sweep.points] if len(names) == 1 else sweep.points
    require(
        len(value_lists) == len(names)
        and all(isinstance(values, tuple | list) for values in value_lists),
        "Each setting in vary needs its own points, as in --vary t=5,10 --vary k=15,25.",
    )
    axes = [
        _build_axis(sweep.experiment, name, values)
        for name, values in zip(names, value_lists, strict=True)
    ]
    settings = [setting for axis in axes for setting in axis[0].overrides]
    require(
        len(set(settings)) == len(settings), f"vary is {sweep.vary}, which sets one setting twice."
    )
    seed_overrides = list(expand_seeds(sweep).values())
    is_seed_varied = seed_overrides[0].keys() & settings
    require(not is_seed_varied or sweep.seeds == 1, "Set seeds, or vary the seed, but not both.")
    run_count = math.prod(map(len, axes)) * len(seed_overrides)
    require(
        run_count <= _MAX_RUNS, f"The sweep has {run_count:,} runs; the maximum is {_MAX_RUNS:,}."
    )
    return [_merge_points(points) for points in itertools.product(*axes)]


def _build_axis(experiment: ConfigDict, name: str, values: Sequence[Any]) -> list[Point]:
    if split_stage(experiment, name)[1] == LOSS_ABLATION:
        return _build_ablation_axis(experiment, name, values)
    setting = resolve_setting_name(experiment, name)
    known_settings = flatten_config(experiment)
    if setting not in known_settings:
        unstaged = _SETTING_ALIASES.get(name, name)
        staged = [key for key in known_settings if split_stage(experiment, key)[1] == unstaged]
        require(not staged, f"{name} needs its stage, as in {' or '.join(staged)}.")
        raise make_unknown_setting_error(setting, known_settings)
    values_by_label = {f"{name}={value}": value for value in values}
    require(
        len(values_by_label) == len(values) > 0,
        f"points must be different values of {setting}, as in --config.points=5,10,20; "
        f"got {values!r}.",
    )
    return [
        Point(label, {name: value}, {setting: value}) for label, value in values_by_label.items()
    ]


def _build_ablation_axis(experiment: ConfigDict, name: str, values: Sequence[Any]) -> list[Point]:
    """Each variant disables some losses. The others keep their weight, or get 1 if it was 0."""
    stage, _ = split_stage(experiment, name)
    require(
        "cefl" in (experiment[stage] if stage else experiment),
        "losses is the ablation of the recipe cefl. In a pipeline, it is STAGE.losses.",
    )
    variants = list(dict.fromkeys(x for x in values if isinstance(x, str)) or _ABLATION_MASKS)
    require(
        set(variants) <= _ABLATION_MASKS.keys(),
        f"The points of losses are {', '.join(_ABLATION_MASKS)}; got {', '.join(variants)}.",
    )
    settings = [name.removesuffix(LOSS_ABLATION) + setting for setting in _LOSS_WEIGHT_SETTINGS]
    configured = flatten_config(experiment)
    points = []
    for variant in variants:
        factors = zip(settings, _ABLATION_MASKS[variant], strict=True)
        overrides = {setting: (configured[setting] or 1.0) * factor for setting, factor in factors}
        points.append(Point(variant, {name: variant}, overrides))
    return points


def _merge_points(points: tuple[Point, ...]) -> Point:
    values = {name: value for point in points for name, value in point.values.items()}
    overrides = {name: value for point in points for name, value in point.overrides.items()}
    return Point(",".join(point.name for point in points), values, overrides)
