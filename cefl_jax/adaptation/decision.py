"""Decides between the adapted and the initial model, and explains the decision."""

from typing import Literal, TypedDict

from cefl_jax.adaptation.gain_estimation import UNKNOWN_GAIN, ZERO_GAIN, Gain

_SIGNIFICANT_STANDARD_ERRORS = 2.0
_MIN_UNLABELLED_GAIN = 0.01  # mAP, as a fraction. A smaller gain may be the estimator's bias.

_Outcome = Literal["helped", "too_little_time", "did_not_help", "no_clear_change"]
_HEADLINES: dict[_Outcome, str] = {
    "helped": "Adaptation helped",
    "too_little_time": "Too little time",
    "did_not_help": "Adaptation did not help",
    "no_clear_change": "No clear change",
}


class Decision(TypedDict):
    """Entries of `metrics.json`, under their stored keys. See docs/reference/formats.md."""

    kept: Literal["adapted", "starting"]
    outcome: _Outcome
    gain: dict[str, float | str] | None
    verdict: str


def make_decision(
    gain: Gain, is_labelled: bool, is_undertrained: bool, has_predicted_labels: bool = False
) -> Decision:
    """Returns which model to publish, and the evidence for that.

    Args:
        gain: The adapted model's gain over the initial model.
        is_labelled: Whether the gain was measured on labelled images.
        is_undertrained: Whether training had too few steps for a lack of gain to be informative.
        has_predicted_labels: Whether the labels come from a table that nobody has corrected.
    """
    is_known = gain.standard_error < UNKNOWN_GAIN.standard_error
    is_selected = is_known and gain.mean_ap > (0 if is_labelled else _MIN_UNLABELLED_GAIN)
    margin = _SIGNIFICANT_STANDARD_ERRORS * gain.standard_error
    is_significant = abs(gain.mean_ap) > margin and not has_predicted_labels
    outcome: _Outcome
    if is_selected and is_significant:
        outcome = "helped"
    elif is_undertrained:
        outcome = "too_little_time"
    elif is_significant and gain.mean_ap < 0:
        outcome = "did_not_help"
    else:
        outcome = "no_clear_change"

    basis = "measured on the labelled people" if is_labelled else "estimated without labels"
    if has_predicted_labels:
        basis = "in agreement with a table that nobody has corrected, which is not accuracy"
    evidence = f"{gain.describe()}, {basis}" if is_known else gain.describe()
    sentences = [f"{_HEADLINES[outcome]}: {evidence}."]
    if not is_selected:
        sentences.append("The starting model was kept; the adapted one is in adapted/.")
    elif not is_significant:
        sentences.append("The adapted model was kept, as it is more likely the better one.")
    if is_undertrained:
        sentences.append("There was too little time to train: give more --minutes to continue.")
    elif outcome == "no_clear_change" and not is_labelled:
        sentences.append("A few labelled people can decide: see --labelled.")
    if has_predicted_labels:
        sentences.append("Correct people.csv, and it can decide.")
    elif is_labelled and gain == ZERO_GAIN:
        sentences.append("These people are too easy to tell the models apart: label more.")

    stored_gain: dict[str, float | str] | None = None
    if is_known:
        stored_gain = {"mean_ap": gain.mean_ap, "error": gain.standard_error, "basis": basis}
    return {
        "kept": "adapted" if is_selected else "starting",
        "outcome": outcome,
        "gain": stored_gain,
        "verdict": " ".join(sentences),
    }
