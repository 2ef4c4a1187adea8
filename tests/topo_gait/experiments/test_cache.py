import dataclasses

import pytest

from topo_gait import SignatureSettings
from topo_gait.experiments.cache import format_signature_key


@pytest.mark.parametrize("field", dataclasses.fields(SignatureSettings), ids=lambda x: x.name)
def test_signature_key_includes_every_setting(field):
    settings = SignatureSettings(counting="authors")
    assert f"{field.name}={getattr(settings, field.name)!r}" in format_signature_key(settings)
