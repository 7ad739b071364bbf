"""A server on the fake backend, shared by the tests that need no special configuration."""

import pytest

from foreknow import Limits
from tests.support.fake_backend import create_fake_gate, make_fake_probe
from tests.support.servers import run_server_thread


@pytest.fixture(scope="package")
def shared_client():
    probes = ["knows", make_fake_probe(name="strict", threshold=0.9)]
    with (
        create_fake_gate(probes=probes, limits=Limits(max_questions=8, max_prompt_tokens=1024)) as gate,
        run_server_thread(gate) as client,
    ):
        yield client


@pytest.fixture
def client(shared_client, backend):
    return shared_client


@pytest.fixture
def backend(shared_client):
    """Yield the server's `FakeBackend` with no recorded requests, and restore its script afterward."""
    backend = shared_client.gate.service.backend
    backend.requests.clear()
    initial_script = backend.answer, backend.scores, backend.seconds_per_token
    yield backend
    backend.answer, backend.scores, backend.seconds_per_token = initial_script
    backend.is_running.set()
