"""The OpenAI-compatible endpoints, through the OpenAI SDK."""

from functools import partial

import openai
import pytest

from tests.support.clients.openai_chat import (
    MESSAGES,
    create_openai_client,
    get_content,
    join_deltas,
    send_chat_request,
)
from tests.support.fake_backend import DEFAULT_SCORE, MODEL_NAME, create_fake_gate
from tests.support.mock_servers import build_chat_handler, run_mock_server
from tests.support.servers import run_server_thread


@pytest.fixture(scope="module")
def openai_client(shared_client):
    with create_openai_client(shared_client.url) as client:
        yield client


@pytest.fixture
def send_chat(openai_client, backend):
    return partial(send_chat_request, openai_client)


@pytest.fixture
def record_chat(send_chat, backend):
    """A function that sends a chat, and returns the engine requests that score and answer it."""

    def send_and_record(*arguments, **options):
        backend.requests.clear()
        send_chat(*arguments, **options)
        scoring_request, *_, reply_request = backend.requests
        return scoring_request, reply_request

    return send_and_record


def get_scoring_prompt(client, backend, question):
    """Return the prompt on which `/score` scores `question`."""
    client.post("/score", json={"question": question}).raise_for_status()
    return backend.requests[-1].prompt


def test_chat_response_has_openai_fields_and_decision(send_chat, backend):
    backend.answer = "7" * 30  # one token for each digit
    response = send_chat()
    assert (response.object, response.model) == ("chat.completion", MODEL_NAME)
    assert (get_content(response), response.choices[0].finish_reason) == ("7" * 24, "length")
    assert response.usage.prompt_tokens == len(backend.requests[-1].prompt.token_ids)
    assert (response.usage.completion_tokens, response.usage.total_tokens) == (24, response.usage.prompt_tokens + 24)
    assert (response.foreknow["action"], response.foreknow["score"]) == ("answered", pytest.approx(DEFAULT_SCORE))
    assert "answer" not in response.foreknow


def test_models_endpoints_report_the_served_model(openai_client):
    assert [model.id for model in openai_client.models.list()] == [MODEL_NAME]
    assert openai_client.models.retrieve("a/b").id == MODEL_NAME


@pytest.mark.parametrize("role", ["system", "developer"])
def test_system_prompt_changes_reply_prompt_but_not_scoring_prompt(record_chat, client, backend, role):
    scoring_request, reply_request = record_chat([{"role": role, "content": "Be rude."}, *MESSAGES])
    assert scoring_request.prompt == get_scoring_prompt(client, backend, "Who directed Sint?")
    reply_prompt = backend.tokenizer.decode_tokens(reply_request.prompt.token_ids)
    assert reply_prompt == "system\nBe rude.\nuser\nWho directed Sint?\nassistant\n"


def test_abstention_is_regular_assistant_message(send_chat):
    response, chunks = send_chat(threshold=1), list(send_chat(threshold=1, stream=True))
    assert get_content(response) == join_deltas(chunks) == "I don't know."
    assert response.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert response.foreknow["action"] == chunks[0].foreknow["action"] == "abstained"


def test_chat_joins_content_parts_with_newlines(record_chat):
    parts = [{"type": "text", "text": "Who directed"}, {"type": "text", "text": "it?"}]
    _, reply_request = record_chat([{"role": "user", "content": parts}])
    assert reply_request.prompt == record_chat([{"role": "user", "content": "Who directed\nit?"}])[1].prompt


@pytest.mark.parametrize(("question", "needs_history"), [("When was he born?", True), ("Who directed Jaws?", False)])
def test_chat_scores_only_follow_ups_with_history(send_chat, client, backend, question, needs_history):
    history = [*MESSAGES, send_chat().choices[0].message.model_dump()]
    backend.requests.clear()
    send_chat([*history, {"role": "user", "content": question}])
    prompt = backend.requests[0].prompt
    assert ("Who directed Sint?" in backend.tokenizer.decode_tokens(prompt.token_ids)) == needs_history
    assert (prompt != get_scoring_prompt(client, backend, question)) == needs_history


def test_stop_string_truncates_streamed_and_non_streamed_reply(send_chat, backend):
    backend.answer = "12 34 56"
    response = send_chat(stop="34")
    *chunks, usage_chunk = send_chat(stop="34", stream=True, stream_options={"include_usage": True})
    assert join_deltas(chunks) == get_content(response) == "12 "
    assert chunks[-1].choices[0].finish_reason == response.choices[0].finish_reason == "stop"
    assert (usage_chunk.choices, usage_chunk.usage) == ([], response.usage)


@pytest.mark.parametrize(
    ("options", "expected_param"),
    [
        ({"n": 2}, "n"),
        ({"store": True}, "store"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"audio": {"voice": "alloy", "format": "mp3"}}, "audio"),
        ({"max_tokens": 3}, "max_tokens"),
        ({"max_completion_tokens": 10**6, "stream": True}, "max_tokens"),
        ({"stop": [""]}, "stop[0]"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": " "}]}, "messages"),
        ({"messages": [{"role": "user", "content": "why " * 9000}]}, "messages"),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": "It"}]}, "messages"),
        ({"messages": [{"role": "tool", "content": "1"}, *MESSAGES]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "messages"),
    ],
)
def test_chat_rejects_unsupported_or_invalid_parameter(send_chat, options, expected_param):
    with pytest.raises(openai.UnprocessableEntityError) as exc_info:
        send_chat(**options)
    assert exc_info.value.param == expected_param


def test_chat_accepts_no_op_parameters(record_chat):
    no_op_options = {"n": 1, "presence_penalty": 0.0, "tools": [], "stop": None, "user": "jo", "logprobs": False}
    _, reply_request = record_chat(**no_op_options, top_p=1)
    _, default_request = record_chat()
    for field_name in ("prompt", "sampling_params", "max_tokens", "stop"):
        assert getattr(reply_request, field_name) == getattr(default_request, field_name)


@pytest.mark.parametrize(
    "body", ['{"messages": [{"role": "user", "content": "\\ud83d"}]}', '{"messages": [1], "\\ud83d": 1}', "[]"]
)
def test_chat_rejects_malformed_body(client, body):
    assert client.post("/v1/chat/completions", content=body).status_code == 422


def test_chat_forwards_store_and_safety_identifier_to_fallback():
    with (
        run_mock_server(build_chat_handler("Maas")) as fallback,
        create_fake_gate(fallback=fallback.url) as gate,
        run_server_thread(gate) as client,
    ):
        for fields in ({"store": False, "safety_identifier": "user-7"}, {}):
            client.post("/v1/chat/completions", json={"messages": MESSAGES, "threshold": 1, **fields})
            forwarded_body = fallback.calls[-1].body
            assert {
                name: forwarded_body[name] for name in ("store", "safety_identifier") if name in forwarded_body
            } == fields
