"""Fixtures for tests of the service on the fake backend."""

from contextlib import ExitStack

import pytest

from foreknow.protocol.chat_request import ChatRequest
from foreknow.service.events import collect_result
from tests.support.fake_backend import FakeBackend, create_fake_gate


@pytest.fixture
def backend():
    return FakeBackend()


@pytest.fixture
def create_gate(backend):
    """`create_fake_gate` on `backend`. The gates are closed after the test, and so is `backend`."""
    with ExitStack() as stack:
        yield lambda *probes, **options: stack.enter_context(create_fake_gate(backend, probes or ["knows"], **options))


@pytest.fixture
def gate(create_gate):
    """A gate with one `knows` probe, whose threshold is 0.5. It replaces the fixture that loads a model."""
    return create_gate()


@pytest.fixture
def run_chat():
    """A function that sends (role, content) pairs as a chat request, without HTTP, and returns the `GenerateResult`."""

    def run_chat(gate, *messages, **fields):
        body = {"messages": [{"role": role, "content": content} for role, content in messages], **fields}
        state = gate.service.input_processor.process_chat_request(ChatRequest.from_dict(body))
        return gate.service.event_loop.run_until_complete(collect_result(gate.service.generate_events(state)))

    return run_chat
