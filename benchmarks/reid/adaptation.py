"""Runs `cefl adapt` on many kinds of target domain, and checks each outcome against the true mAP.

    python -m benchmarks.reid.adaptation MARKET CUHK03/labeled WEIGHTS MARKET_WEIGHTS OUT

Each scenario is scored on other people in its own cameras: 150 of Market-1501's test people, or
CUHK03's `val`. With --development they are a validation split of a fifth of the training people.
The same command resumes. It exits with 1 if a guarantee of docs/guides/adaptation.md is violated.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from benchmarks.reid import adaptation_scenarios
from benchmarks.reid.adaptation_scenarios import Crop
from cefl_jax import runtime
from reid_core import files, log, table_output

_MAX_LOSS = 0.5  # Points of mAP by which the published model may be worse than the initial one.
_MIN_PUBLISHED_GAIN = 3.0  # Points of mAP. A model that gains this much must be published.


def compute_true_map(model: Path, crops: list[Crop]) -> float:
    """Returns the mAP in percent, with every image as a query among the others."""
    import cefl_jax

    paths, cameras, identities, _ = zip(*crops, strict=True)
    split = cefl_jax.load(model).embed(paths), identities, cameras
    return 100 * cefl_jax.evaluate(*split, *split).mean_ap


def find_violation(outcome: str, start: float, adapted: float, returned: float) -> str:
    """Describes the violated guarantee, if any. The scores are mAP in percent."""
    if returned < start - _MAX_LOSS:
        return "worse than the initial model"
    if outcome == "helped" and returned <= start:
        return "a false claim"
    return "a gain was dropped" if returned < start + _MIN_PUBLISHED_GAIN <= adapted else ""


def run_scenario(
    scenario: adaptation_scenarios.Scenario, directory: Path, options: argparse.Namespace
) -> dict[str, Any]:
    import cefl_jax

    weights = options.market_weights if scenario.is_source_domain else options.weights
    rows = [("path", "camera", "track"), *((x.path, x.camera, x.track) for x in scenario.crops)]
    files.write_bytes(manifest := directory / "crops.csv", table_output.format_csv(rows).encode())
    minutes = options.minutes * (4 if len(scenario.crops) > 5000 else 1)
    metrics = cefl_jax.adapt(manifest, directory / "run", weights, minutes, seed=options.seed)
    start, adapted = (
        compute_true_map(x, scenario.test_crops) for x in (weights, directory / "run/adapted")
    )
    published_fingerprint = cefl_jax.load(directory / "run/model").model.fingerprint()
    is_start = published_fingerprint == cefl_jax.load(weights).model.fingerprint()
    scores = {"start": start, "adapted": adapted, "returned": start if is_start else adapted}
    return {"metrics": metrics, "scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "market", "cuhk03", "weights", "market_weights", "out":
        parser.add_argument(name, type=files.make_absolute)
    parser.add_argument("--minutes", type=float, default=2.5, help="times 4 for a whole data set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="SITE")
    options = parser.parse_args()
    runtime.prepare_process()
    runtime.use_cores_as_devices()
    log.show()
    market = adaptation_scenarios.read_market(options.market, options.development)
    cuhk03 = adaptation_scenarios.read_cuhk03(options.cuhk03, options.development)
    scenarios = adaptation_scenarios.build_scenarios(
        market, cuhk03, options.seed, options.out / "frames"
    )
    violations = []
    print("| Site | Crops | Seconds | Steps | Start | Adapted | Returned | Verdict |")
    for name in options.only or scenarios:
        path = options.out / name / "result.json"
        if not path.exists():
            files.write_json(path, run_scenario(scenarios[name], path.parent, options))
        metrics, scores = map(files.read_json(path).get, ("metrics", "scores"))
        violations.append(find_violation(metrics["outcome"], **scores))
        counts = (f"{metrics[key]:,.0f}" for key in ("images", "seconds", "steps"))
        cells = name, *counts, *(f"{x:.1f}" for x in scores.values()), metrics["verdict"]
        print(f"| {' | '.join(cells)} | {violations[-1]}", flush=True)
    sys.exit(any(violations))


if __name__ == "__main__":
    main()
