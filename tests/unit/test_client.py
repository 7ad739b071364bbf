"""`Client` and `AsyncClient`, against a server on the fake backend."""

import asyncio

import pytest

from foreknow import AsyncClient, Client, Limits
from foreknow.core.request import SamplingParams
from foreknow.errors import InvalidRequestError, PromptTooLongError, RemoteError
from tests.support.fake_backend import MODEL_NAME, FakeBackend, create_fake_gate
from tests.support.mock_servers import run_mock_server
from tests.support.servers import run_server_thread

# More questions than the server's `max_questions`, so that a client must split them into several requests.
SCORES = {"Who?": 0.1, "Why?": 0.3, "When?": 0.5, "Where?": 0.7, "How?": 0.9}
GENERATE_OPTIONS = {"threshold": 0, "temperature": 1, "seed": 0, "max_tokens": 5}
OVERLONG_QUESTION = "why " * 9000


@pytest.fixture(scope="module")
def server():
    backend = FakeBackend(answer="0123456789", scores=lambda question: {"knows": SCORES.get(question, 0.5)})
    with create_fake_gate(backend, limits=Limits(max_questions=2)) as gate, run_server_thread(gate) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(f"{server.url}/v1/") as client:  # An OpenAI base URL is accepted too.
        yield client


def assert_results_match_gate(gate, score_result, batch_results, generate_result, events):
    """Compare a client's results with those of `gate`. The client's last two calls must be the generations."""
    for request in gate.service.backend.requests[-2:]:
        assert request.sampling_params == (SamplingParams(temperature=1, seed=0),)
    assert score_result == gate.score("Who?")
    assert batch_results == gate.score(list(SCORES))
    assert [result.score for result in batch_results] == pytest.approx(list(SCORES.values()))
    assert generate_result == gate.generate("Who?", **GENERATE_OPTIONS)
    assert generate_result.answer == "01234"
    assert events == list(gate.stream("Who?", **GENERATE_OPTIONS))


@pytest.mark.usefixtures("deterministic_reply_ids")
def test_client_results_match_gate(server, client):
    assert_results_match_gate(
        server.gate,
        client.score("Who?"),
        client.score(list(SCORES)),
        client.generate("Who?", **GENERATE_OPTIONS),
        list(client.stream("Who?", **GENERATE_OPTIONS)),
    )
    assert client.score([]) == []
    assert client.info()["model"] == MODEL_NAME


@pytest.mark.usefixtures("deterministic_reply_ids")
def test_async_client_results_and_errors_match_gate(server):
    async def call_client():
        async with AsyncClient(server.url) as client:
            with pytest.raises(PromptTooLongError):
                await anext(client.stream(OVERLONG_QUESTION))
            with pytest.raises(InvalidRequestError, match="`truth`"):
                await client.verify("It is.")
            return (
                await client.score("Who?"),
                await client.score(list(SCORES)),
                await client.generate("Who?", **GENERATE_OPTIONS),
                [event async for event in client.stream("Who?", **GENERATE_OPTIONS)],
            )

    assert_results_match_gate(server.gate, *asyncio.run(call_client()))


def test_client_raises_the_same_errors_as_gate(client):
    with pytest.raises(PromptTooLongError) as exc_info:
        list(client.stream(OVERLONG_QUESTION))
    assert exc_info.value.param == "question"
    with pytest.raises(InvalidRequestError, match="treshold: no such field"):
        client.score("Who?", treshold=1)
    with pytest.raises(InvalidRequestError, match="call `stream`"):
        client.generate("Who?", stream=True)


def test_client_reports_incompatible_server():
    with run_mock_server(lambda call: (502, "<html>")) as mock_server, Client(mock_server.url, api_key="k") as client:
        with pytest.raises(RemoteError, match="HTTP 502 response does not match foreknow's API"):
            client.score("Who?")
        assert mock_server.calls[0].headers["Authorization"] == "Bearer k"
        mock_server.reply = lambda call: iter([])
        with pytest.raises(RemoteError, match="closed the stream"):
            list(client.stream("Who?"))
