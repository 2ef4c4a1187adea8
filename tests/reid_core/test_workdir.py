import json

import pytest

from reid_core.errors import InputError
from reid_core.settings import Settings, define_setting
from reid_core.workdir import Workdir

CONFIG = {"task": "t", "seed": 0, "data": {"root": "a", "sizes": (1, 2)}}


def start_run(path, config=CONFIG, inputs=None):
    with Workdir(path, config).acquire_lock(inputs):
        pass


def test_changed_config_is_rejected_with_the_difference(tmp_path):
    start_run(tmp_path)
    Workdir(tmp_path, CONFIG)
    Workdir(tmp_path, CONFIG | {"data": {"root": "b"}}, free=["data.root"])
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        Workdir(tmp_path, CONFIG | {"seed": 1}, free=["data.root"])


def test_foreign_files_and_changed_inputs_are_rejected(tmp_path):
    start_run(tmp_path / "run", inputs={"model": "x"})
    with pytest.raises(InputError, match="model was 'x' and is now 'y'"):
        start_run(tmp_path / "run", inputs={"model": "y"})
    with pytest.raises(InputError, match="other files"):
        Workdir(tmp_path, CONFIG)
    with pytest.raises(InputError, match="is a file"):
        Workdir(tmp_path / "run" / "run.json", CONFIG)


def test_lock_is_exclusive(tmp_path):
    with Workdir(tmp_path, CONFIG).acquire_lock(), pytest.raises(InputError, match="Another run"):
        start_run(tmp_path)
    start_run(tmp_path)


def test_metadata_and_elapsed_time_survive_a_resume(tmp_path):
    first = Workdir(tmp_path, CONFIG)
    with first.acquire_lock():
        assert (
            first.get_or_compute("outer", lambda: first.get_or_compute("inner", lambda: 1) + 1) == 2
        )
        first.set_metadata("seconds", 500.0)
    second = Workdir(tmp_path, CONFIG)
    with second.acquire_lock():
        assert [second.get_or_compute(name, pytest.fail) for name in ("inner", "outer")] == [1, 2]
        assert second.get_elapsed_seconds() >= 500


class NewerSettings(Settings):
    task: str = "t"
    seed: int = define_setting(7, was=0)
    added: int = 1
    added_and_on: bool = define_setting(True, was=False)


def test_resumed_run_keeps_its_original_defaults(tmp_path):
    start_run(tmp_path, {"task": "t", "seed": 0})
    for _ in range(2):
        workdir = Workdir(
            tmp_path, NewerSettings().to_dict(), defaults=NewerSettings().get_defaults()
        )
        assert workdir.retained_defaults == {"seed": 0, "added_and_on": False}
        with workdir.acquire_lock():
            assert json.loads((tmp_path / "config.json").read_text())["seed"] == 0


def test_explicit_earlier_default_is_not_treated_as_a_default(tmp_path):
    with Workdir(
        tmp_path, NewerSettings(seed=0).to_dict(), defaults=NewerSettings().get_defaults()
    ).acquire_lock():
        pass
    with pytest.raises(InputError, match="seed was 0 and is now 7"):
        Workdir(tmp_path, NewerSettings().to_dict(), defaults=NewerSettings().get_defaults())


@pytest.mark.parametrize(
    ("seed", "settings"),
    [(3, NewerSettings()), (0, NewerSettings(seed=3)), (0, NewerSettings(added=2))],
    ids=str,
)
def test_explicit_value_is_not_treated_as_a_default(tmp_path, seed, settings):
    start_run(tmp_path, {"task": "t", "seed": seed})
    with pytest.raises(InputError, match="another experiment"):
        Workdir(tmp_path, settings.to_dict(), defaults=NewerSettings().get_defaults())
