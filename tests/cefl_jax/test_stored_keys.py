"""The names under which training states are stored. Released checkpoints depend on them."""

from typing import NamedTuple

import jax
import pytest

from cefl_jax.memory import Bank
from cefl_jax.recipes.camstyle import GanState, NetworkState
from cefl_jax.recipes.cefl import CeflMemory
from cefl_jax.recipes.cluster import ProxyMemory
from cefl_jax.stored_keys import register_stored_keys
from cefl_jax.training.learner import State
from cefl_jax.training.metrics_log import History


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (State(*range(6)), "weights stats frozen average optimiser memory"),
        (CeflMemory(Bank(0), 1, 2), "bank_features neighbours cameras"),
        (ProxyMemory(Bank(0), 1, 2, 3, 4), "bank_features clusters cameras proxy_of trusted"),
        (GanState(NetworkState(0, 1), 2), "generator_weights generator_optimiser critic"),
    ],
)
def test_state_paths_match_the_released_checkpoint_keys(state, expected):
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    assert [jax.tree_util.keystr(x, simple=True, separator="_") for x in paths] == expected.split()
    assert jax.tree.map(lambda leaf: leaf, state) == state


def test_history_round_trips_through_the_released_checkpoint_keys():
    stored = {"rows": [{"epoch": 1}], "current": {"epoch": 2}, "sums": {"loss": 3.0}, "steps": 4}
    history = History.from_json(stored)
    assert (history.step_sums, history.step_count) == ({"loss": 3.0}, 4)
    assert history.to_json() == stored


def test_field_without_a_stored_key_is_rejected():
    class Renamed(NamedTuple):
        new_name: int

    with pytest.raises(TypeError, match="new_name"):
        register_stored_keys(old_name="old_name")(Renamed)
