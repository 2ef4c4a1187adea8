import doctest

import pytest

import topo_gait


@pytest.mark.parametrize("name", [x for x in topo_gait.__all__ if callable(getattr(topo_gait, x))])
def test_public_name_has_docstring_with_passing_doctests(name):
    value = getattr(topo_gait, name)
    assert value.__doc__
    for example in doctest.DocTestFinder().find(value, name):
        assert not doctest.DocTestRunner().run(example).failed
