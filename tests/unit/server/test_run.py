"""Startup of the server: the bind address and uvicorn's configuration."""

import pytest
import uvicorn

from foreknow.server.middleware.authentication import AccessPolicy
from foreknow.server.run import run_server
from tests.support.fake_backend import create_fake_gate


@pytest.mark.parametrize(
    ("host", "access"),
    [("localhost", AccessPolicy()), ("0.0.0.0", AccessPolicy("key")), ("0.0.0.0", AccessPolicy(without_key=True))],
)
def test_host_is_accepted_if_loopback_or_access_allows_it(host, access):
    class ServiceFactoryCalled(Exception):
        pass

    def abort_startup():
        raise ServiceFactoryCalled  # The socket is already bound, but never listens.

    with pytest.raises(ServiceFactoryCalled):
        run_server(abort_startup, host, 0, access)


def test_keep_alive_timeout_exceeds_proxy_idle_timeout(monkeypatch):
    configs = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: configs.append(server.config))
    monkeypatch.setattr("gc.freeze", lambda: None)
    run_server(lambda: create_fake_gate().service, "127.0.0.1", 0, AccessPolicy())
    assert configs[0].timeout_keep_alive > 90
