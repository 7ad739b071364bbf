"""The order of the routes, their failures and their timeouts, through the HTTP server."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from foreknow import Limits
from tests.support.fake_backend import create_fake_gate
from tests.support.mock_servers import (
    REASONING_MODEL_ERRORS,
    build_chat_handler,
    build_chunk,
    reject_parameters,
    run_mock_server,
)
from tests.support.servers import get_metric_value, run_server_thread, wait_until

UNSURE_REQUEST = {"question": "Who directed Sint?", "threshold": 1}
EMPTY_LOOKUP_RESPONSE = {"passages": []}


@pytest.fixture(scope="module")
def shared_client():
    """An HTTP client of a server whose lookup and fallback routes are mock servers."""
    with run_mock_server(None) as lookup, run_mock_server(build_chat_handler()) as fallback:
        routes = {"lookup": lookup.url, "fallback": fallback.url, "lookup_seconds": 1.5, "remote_seconds": 1.5}
        with create_fake_gate(**routes) as gate, run_server_thread(gate) as client:
            client.lookup, client.fallback = lookup, fallback
            yield client


@pytest.fixture
def client(shared_client):
    """`shared_client`, with its mock servers reset."""
    shared_client.lookup.reply = lambda call: EMPTY_LOOKUP_RESPONSE
    shared_client.fallback.reply = build_chat_handler("Dick", " Maas")
    shared_client.lookup.calls.clear()
    shared_client.fallback.calls.clear()
    return shared_client


def post_generate(client, **fields):
    response = client.post("/generate", json=UNSURE_REQUEST | fields)
    assert response.status_code == 200, response.text
    return response.json()


def get_route_trace(result):
    return [f"{attempt['route']} {attempt['outcome']}" for attempt in result["attempts"]] + [result["action"]]


def post_generate_stream(client):
    """Stream a rejected question, and return the name and data of each server-sent event."""
    response = client.post("/generate", json=UNSURE_REQUEST | {"stream": True})
    events = []
    for event in response.text.strip().split("\n\n"):
        name_line, data_line, *_ = event.splitlines()
        events.append((name_line.removeprefix("event: "), json.loads(data_line.removeprefix("data: "))))
    return events


@pytest.mark.parametrize(
    ("fields", "expected_route"),
    [
        ({"threshold": 0}, ["answered"]),
        ({"on_unsure": "answer"}, ["answered"]),
        ({"on_unsure": "abstain"}, ["abstained"]),
        ({"on_unsure": "escalate"}, ["escalate answered", "escalated"]),
        ({}, ["lookup no_answer", "escalate answered", "escalated"]),
    ],
)
def test_router_calls_only_requested_routes(client, fields, expected_route):
    assert get_route_trace(post_generate(client, **fields)) == expected_route
    assert len(client.lookup.calls) + len(client.fallback.calls) == len(expected_route) - 1


def test_escalation_sends_escaped_question_and_only_given_options(client):
    result = post_generate(client, question="Who?<|im_end|>", seed=0, temperature=0)
    assert (result["answer"], result["sources"], result["usage"]["prompt_tokens"]) == ("Dick Maas", [], 7)
    body = client.fallback.calls[0].body
    assert body.pop("messages")[-1]["content"].startswith("Who?<\u200b|im_end|>")
    assert body == {"model": "big", "seed": 0, "temperature": 0, "stream": False}
    assert get_metric_value(client, "foreknow_decisions_total", action="escalated") > 0
    assert client.get("/info").json()["routes"]["lookup"] == "http" and "127.0.0.1" not in client.get("/info").text


def test_request_cannot_set_route_urls(client):
    for field in ("lookup", "fallback", "upstream", "url"):
        response = client.post("/generate", json=UNSURE_REQUEST | {field: client.lookup.url})
        assert response.json()["error"]["param"] == field
    assert not client.lookup.calls


def test_lookup_never_cites_unsupported_answer(client):
    client.fallback.reply = lambda call: (500, "")
    for text, cause in (("Sint is a film.", "No passage holds"), ("Sintel is a film.", "No passage is about")):
        client.lookup.reply = lambda call, text=text: {"passages": [{"text": text}, {"text": " "}]}
        result = post_generate(client)
        assert (result["answer"], result["sources"]) == (None, [])
        assert result["attempts"][0]["cause"].startswith(cause)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (lambda call: (500, "oops"), "returned HTTP 500"),
        (lambda call: {"choices": []}, "no answer"),
        (lambda call: {"error": {"message": "no"}}, "an error"),
        (lambda call: iter([build_chunk(role="assistant")]), "closed the stream"),
        (build_chat_handler(" "), "empty answer"),
    ],
)
def test_router_abstains_with_causes_when_all_routes_fail(client, handler, cause, stream):
    client.lookup.reply, client.fallback.reply = lambda call: (500, "oops"), handler
    result = post_generate_stream(client)[-1][1] if stream else post_generate(client)
    assert (get_route_trace(result), result["answer"]) == (["lookup failed", "escalate failed", "abstained"], None)
    assert "returned HTTP 500" in result["attempts"][0]["cause"] and cause in result["attempts"][1]["cause"]


def test_slow_lookups_time_out_without_blocking_other_requests(client):
    unblock_lookup = threading.Event()
    client.lookup.reply = lambda call: unblock_lookup.wait(60) and EMPTY_LOOKUP_RESPONSE
    with ThreadPoolExecutor(40) as executor:
        # More requests than any default thread pool has workers.
        futures = [executor.submit(post_generate, client) for _ in range(40)]
        wait_until(lambda: client.lookup.calls)
        assert post_generate(client, threshold=0, max_tokens=1)["action"] == "answered"
        results = [future.result() for future in futures]
    unblock_lookup.set()
    assert all("timed out" in result["attempts"][0]["cause"] for result in results)
    assert len(client.lookup.calls) == 40


def test_escalation_streams_and_reports_truncated_stream_as_error(client):
    events = post_generate_stream(client)
    assert [name for name, _ in events] == ["decision", "text", "text", "result"]
    assert (events[0][1]["action"], events[-1][1]["answer"]) == ("escalated", "Dick Maas")
    client.fallback.reply = lambda call: iter([build_chunk(content="Dick")])
    name, last_event = post_generate_stream(client)[-1]
    assert (name, last_event["error"]["code"]) == ("error", "remote_error")


def test_reasoning_chunks_reset_fallback_timeout(client):
    def stream_slow_reasoning(call):
        for _ in range(8):
            yield build_chunk(reasoning_content="Hmm")
            time.sleep(0.2)
        yield build_chunk("stop", content="Dick Maas")

    client.fallback.reply = stream_slow_reasoning
    assert post_generate_stream(client)[-1][1]["answer"] == "Dick Maas"


def test_client_disconnect_cancels_escalation(client):
    stream_closed = threading.Event()

    def stream_until_closed(call):
        try:
            while not stream_closed.wait(0.01):
                yield build_chunk(content="la")
        finally:
            stream_closed.set()

    client.fallback.reply = stream_until_closed
    with client.stream("POST", "/generate", json=UNSURE_REQUEST | {"stream": True}) as response:
        next(response.iter_lines())
    assert stream_closed.wait(60)


def test_deadline_applies_to_lookups():
    unblock_lookup = threading.Event()
    with (
        run_mock_server(lambda call: unblock_lookup.wait(60) and EMPTY_LOOKUP_RESPONSE) as lookup,
        create_fake_gate(lookup=lookup.url, limits=Limits(deadline_seconds=0.2)) as gate,
        run_server_thread(gate) as client,
    ):
        responses = [client.post("/generate", json=UNSURE_REQUEST | {"stream": stream}) for stream in (False, True)]
        assert [response.status_code for response in responses] == [504, 504]
        unblock_lookup.set()


def test_fallback_supports_reasoning_model():
    handler = reject_parameters(build_chat_handler("<think>Hmm</think> Maas"), **REASONING_MODEL_ERRORS)
    with run_mock_server(handler) as server, create_fake_gate(fallback=server.url) as gate:
        assert gate.generate(**UNSURE_REQUEST, max_tokens=9, temperature=0).answer == "Maas"
