import socket

import jax
import pytest

from cefl_jax import parallel


@pytest.mark.parametrize(
    ("coordinator", "resolved", "expected"),
    [
        ("node1:1234", "127.0.1.1", "[::]:1234"),
        ("node1:1234", "192.0.2.1", "node1:1234"),
        ("localhost:1234", "127.0.0.1", "localhost:1234"),
        ("127.0.0.1:1234", "127.0.0.1", "127.0.0.1:1234"),
    ],
)
def test_coordinator_binds_an_address_that_other_hosts_can_reach(
    coordinator, resolved, expected, monkeypatch
):
    """DNS and `jax.distributed` are mocked, so no socket is opened."""
    options = {}
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(2, 1, 6, "", (resolved, 1234))])
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **kwargs: options.update(kwargs))
    parallel.initialize_distributed(coordinator, 2, 0)
    assert options["coordinator_bind_address"] == expected
