import runpy
import subprocess
import sys
import threading

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from topo_gait.experiments.fingerprints import compute_object_fingerprint

SOURCE = """
import dataclasses, functools, pathlib, re
import jax, numba
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import FunctionTransformer

SCALE = 101
TABLE = {"rows": np.array([102]), "names": {"a", "b", "c"}, "pattern": re.compile("103")}

def make_closure(offset):
    return lambda x: x + offset

@functools.cache
def cached(x=104):
    return x

@numba.njit
def compiled(x):
    return x + 105

@dataclasses.dataclass
class Options:
    size: int = 106

class Base:
    exponent = 107

    @staticmethod
    def shift(x):
        return x + 108

    @property
    def width(self):
        return 109

class Feature(Base, TransformerMixin, BaseEstimator):
    def __init__(self, steps):
        self.steps = steps

    def transform(self, walks):
        from fingerprint_helper import LIMIT
        np.load(pathlib.Path(WEIGHTS))
        return [np.sum(compiled(x) * SCALE * cached() * 110, TABLE, Options()) for x in walks]

estimator = Feature([
    make_closure(111),
    jax.jit(jax.vmap(lambda x: x + 112)),
    FunctionTransformer(functools.partial(np.round, decimals=113)),
])
"""


@pytest.fixture
def compute_fingerprint(tmp_path, monkeypatch):
    """Returns a function from the source of a config file to its estimator's fingerprint."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "fingerprint_helper.py").write_text("LIMIT = 1")
    (tmp_path / "weights.npy").write_text("")

    def load_and_hash(source):
        (tmp_path / "config.py").write_text(
            f"WEIGHTS = {str(tmp_path / 'weights.npy')!r}\n{source}"
        )
        fingerprint = compute_object_fingerprint(
            runpy.run_path(tmp_path / "config.py")["estimator"]
        )
        del sys.modules["fingerprint_helper"]
        assert fingerprint
        return fingerprint

    return load_and_hash


def test_every_reachable_edit_changes_fingerprint(compute_fingerprint, tmp_path):
    edits = [(str(number), "0") for number in range(101, 114)] + [("np.sum", "np.max")]
    fingerprints = [compute_fingerprint(SOURCE)]
    fingerprints += [compute_fingerprint(SOURCE.replace(*edit)) for edit in edits]
    for filename in "fingerprint_helper.py", "weights.npy":
        (tmp_path / filename).write_text("LIMIT = 22")
        fingerprints.append(compute_fingerprint(SOURCE))
    assert len(set(fingerprints)) == len(fingerprints)


def test_comments_and_unreachable_code_keep_fingerprint(compute_fingerprint):
    assert compute_fingerprint(f"# A comment.\nUNUSED = 1\n{SOURCE}") == compute_fingerprint(SOURCE)


@pytest.mark.long
def test_fingerprint_is_equal_in_another_process(compute_fingerprint, tmp_path):
    expected = compute_fingerprint(SOURCE)
    script = (
        f"import runpy, sys; sys.path.append({str(tmp_path)!r});"
        "from topo_gait.experiments.fingerprints import compute_object_fingerprint;"
        "print(compute_object_fingerprint(runpy.run_path(sys.argv[1])['estimator']))"
    )
    command = [sys.executable, "-c", script, tmp_path / "config.py"]
    assert subprocess.check_output(command, text=True).strip() == expected


def test_fitted_state_changes_fingerprint():
    scalers = [StandardScaler().fit(np.array([[0], [value]])) for value in (1, 1, 2)]
    first, same, other = map(compute_object_fingerprint, scalers)
    assert first == same != other


def test_opaque_state_has_no_fingerprint():
    assert compute_object_fingerprint([threading.Lock()]) is None
