"""The service with `--upstream`: which requests reach the upstream server, and which of its errors reach callers."""

import json

import pytest

from foreknow import Client
from foreknow.errors import InvalidRequestError, OverloadedError
from tests.support.fake_backend import MODEL_NAME
from tests.support.mock_servers import build_chat_handler, build_error_response, run_mock_server
from tests.support.servers import run_server_thread


@pytest.fixture
def upstream():
    with run_mock_server(build_chat_handler("Par", "is", models=[MODEL_NAME])) as server:
        yield server


def test_chat_is_scored_locally_and_generated_upstream(create_gate, backend, run_chat, upstream, tmp_path):
    log_path = tmp_path / "log.jsonl"
    gate = create_gate(upstream=upstream.url, log=log_path)
    upstream.calls.clear()
    results = [
        run_chat(gate, ("user", "Where?"), **fields) for fields in ({"stream": True}, {"stop": "x"}, {"threshold": 1})
    ]
    assert [result.answer for result in results] == ["Paris", "Paris", None]
    assert [request.sampling_params for request in backend.requests] == [()] * 3
    assert [call.body["messages"] for call in upstream.calls] == [[{"role": "user", "content": "Where?"}]] * 2
    # The server does not report whether a stop string cut its answer.
    assert [json.loads(line)["from_memory"] for line in log_path.read_text().splitlines()] == [True, False, False]


def test_upstream_reply_is_routed_by_scope_and_has_no_claims(create_gate, backend, run_chat, upstream):
    gate = create_gate("knows", "claim", "chat-scope", upstream=upstream.url)
    upstream.calls.clear()
    backend.scores = {"knows": 0.1}
    assert (run_chat(gate, ("user", "Where?")).action, upstream.calls) == ("abstained", [])
    backend.scores["chat-scope"] = 0.1
    result = run_chat(gate, ("user", "Explain."))
    assert (result.answer, result.claims, result.claim_threshold) == ("Paris", None, None)
    with pytest.raises(InvalidRequestError, match="claim_threshold: claims can't be checked"):
        run_chat(gate, ("user", "Explain."), claim_threshold=0.5)


def test_upstream_errors_pass_through(create_gate, upstream):
    with run_server_thread(create_gate(upstream=upstream.url)) as client, Client(client.url) as python_client:

        def post_generate(stream=False):
            return client.post("/generate", json={"question": "Who?", "stream": stream})

        upstream.reply = lambda call: (500, "")
        assert [post_generate(stream).status_code for stream in (False, True)] == [502, 502]

        upstream.reply = lambda call: build_error_response(
            f"The maximum context length at {upstream.url} is 8", "messages"
        )
        for response in map(post_generate, (False, True)):
            assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")
            assert "context length" in response.text and upstream.url not in response.text
        with pytest.raises(InvalidRequestError, match="returned HTTP 400"):
            python_client.generate("Who?")

        upstream.reply, call_count = lambda call: (429, "", {"Retry-After": "900"}), len(upstream.calls)
        assert post_generate().headers["Retry-After"] == "900"
        with pytest.raises(OverloadedError, match="requested a backoff") as error_info:
            list(python_client.stream("Who?"))
    assert 1 < error_info.value.retry_after <= 900 and len(upstream.calls) == call_count + 1
