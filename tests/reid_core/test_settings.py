import dataclasses
import subprocess
import sys

import pytest

from reid_core.errors import InputError, require
from reid_core.settings import Settings, apply_overrides, at_least, between, flatten_config, one_of


class Inner(Settings):
    fraction: float = between(0, 1, 0.5)
    count: int = at_least(1, 3)
    sizes: tuple = (1, 2)

    def check(self):
        require(self.count != 13, "Not 13.")


class Outer(Settings):
    kind: str = one_of("a", "b")
    flip: bool = True
    inner: Inner = Inner(count=4)


def test_settings_round_trip_through_a_config():
    config = Outer().to_config()
    config.inner.fraction = 0.25
    assert Outer.from_dict(config.to_dict()) == Outer(inner=Inner(0.25, 4))
    assert Outer.from_dict({"inner": {"fraction": 0.25}}) == Outer(inner=Inner(0.25, 4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        Outer().kind = "b"
    with pytest.raises(AttributeError):
        config.inner.fractio = 0.25


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kind": "c"}, "kind is 'c', and must be one of 'a', 'b'"),
        ({"inner": {"fraction": float("nan")}}, "inner.fraction is nan, and must be from 0 to 1"),
        ({"inner": {"fraction": "1"}}, "inner.fraction is '1'"),
        ({"inner": {"count": float("inf")}}, "inner.count is inf, and must be at least 1"),
        ({"inner": {"count": 13}}, "Not 13"),
        ({"inner": {"fractio": 1}}, "no setting inner.fractio. Did you mean inner.fraction"),
    ],
)
def test_invalid_value_error_names_the_setting(values, message):
    with pytest.raises(InputError, match=message):
        Outer.from_dict(values)


def test_direct_construction_is_validated():
    with pytest.raises(InputError, match="count is 0"):
        dataclasses.replace(Inner(), count=0)


def test_subclass_overrides_a_default_without_annotation_and_int_becomes_float():
    class Other(Inner):
        count = 7

    assert Other().count == 7 and type(Other(fraction=1).fraction) is float


def test_overrides_are_parsed_with_the_setting_type():
    config = Outer().to_config()
    arguments = "--config.flip=False --config.inner.fraction 1 --config.inner.sizes=3,x,true"
    apply_overrides(config, arguments.split())
    assert flatten_config(config) == {
        "kind": "a",
        "flip": False,
        "inner.fraction": 1.0,
        "inner.count": 4,
        "inner.sizes": (3, "x", True),
    }


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.inner.count=1.5", "must be an integer"),
        ("--config.flip=maybe", "true or false"),
        ("--config.flip", "needs a value"),
        ("--config.inner.cont=1", "Did you mean inner.count"),
        ("--flip", "Unknown argument"),
    ],
)
def test_invalid_override_error_names_the_cause(argument, message):
    with pytest.raises(InputError, match=message):
        apply_overrides(Outer().to_config(), [argument])


def test_import_loads_no_third_party_library():
    code = "import sys, reid_core.settings; assert not {'numpy', 'ml_collections'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_explicit_key_replaces_the_field_name_in_configs_and_messages():
    class Section(Settings):
        new_name: int = at_least(1, 3, key="old", free=True)

    class Root(Settings):
        section: Section = Section()

    assert Root().to_dict() == {"section": {"old": 3}}
    assert Root.from_dict({"section": {"old": 5}}).section.new_name == 5
    assert Root().list_free_keys() == list(Root().get_defaults()) == ["section.old"]
    with pytest.raises(InputError, match=r"section\.old is 0"):
        Root.from_dict({"section": {"old": 0}})
