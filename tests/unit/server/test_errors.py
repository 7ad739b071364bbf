"""Validation of request bodies, and the format of error responses."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.errors import PromptTooLongError
from tests.support.servers import parse_error

JSON_VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.text(), max_size=3)
FIELD_NAMES = st.sampled_from(["question", "questions", "threshold", "probe", "on_unsure", "temperature", "seed"])


@pytest.mark.parametrize("path", ["/score", "/generate"])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"{}", "question"),
        (b'{"question": ""}', "question"),
        (b'{"question": " \\n"}', "question"),
        (b'{"question": 7}', "question"),
        (b'{"question": "%s"}' % (b"why " * 2000), "question"),
        (b'{"qestion": "a"}', "qestion"),
        (b'{"question": "a", "treshold": 0.9}', "treshold"),
        (b'{"question": "a", "threshold": true}', "threshold"),
        (b'{"question": "a", "threshold": "0.5"}', "threshold"),
        (b'{"question": "a", "threshold": 1.1}', "threshold"),
        (b'{"question": "a", "threshold": NaN}', "threshold"),
        (b'{"question": "a", "threshold": 1e999}', "threshold"),
        (b'{"question": "a", "probe": "nope"}', "probe"),
        (b'{"question": "\\ud83d"}', "question"),
        (b'{"question": "a", "\\ud83d": 1}', None),
        (b'{"question": "caf\xe9"}', None),
        (b'{"question": "a"', None),
        (b"[" * 100_000, None),
        (b"[]", None),
        (b"", None),
    ],
    ids=lambda value: str(value)[:45],
)
def test_invalid_body_returns_422_with_param_and_server_recovers(client, path, body, param):
    assert parse_error(client.post(path, content=body)) == (422, param)
    assert client.post(path, json={"question": "Who?"}).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/score", {"question": "a", "questions": ["b"]}, "question"),
        ("/score", {"questions": ["a", " "]}, "questions[1]"),
        ("/score", {"questions": ["a", "why " * 2000]}, "questions[1]"),
        ("/score", {"questions": ["a"] * 9}, "questions"),
        ("/score", {"questions": ["a"] * 100_000}, "questions"),
        ("/score", {"question": "a"} | {f"f{index}": 1 for index in range(9999)}, None),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{}] * 9999}]}, "messages"),
        ("/generate", {"question": "a", "max_tokens": 0}, "max_tokens"),
        ("/generate", {"question": "a", "max_tokens": 10**30}, "max_tokens"),
        ("/generate", {"question": "a", "temperature": -1}, "temperature"),
        ("/generate", {"question": "a", "on_unsure": "lookup"}, "on_unsure"),
    ],
)
def test_invalid_option_returns_422_with_param(client, path, body, param):
    assert parse_error(client.post(path, json=body)) == (422, param)


@given(st.sampled_from(["/score", "/generate"]), st.text(), st.dictionaries(FIELD_NAMES, JSON_VALUES, max_size=2))
def test_fuzzed_body_never_causes_server_error(shared_client, path, question, fields):
    response = shared_client.post(path, content=json.dumps({"question": question} | fields))
    assert response.status_code in (200, 422)


def test_other_4xx_responses_use_the_same_error_format(client):
    oversized_body = b" " * (2 * 1024 * 1024 + 1)
    assert parse_error(client.post("/score", content=oversized_body)) == (413, None)
    chunked_body = iter([oversized_body])  # sent without Content-Length
    assert parse_error(client.post("/score", content=chunked_body)) == (413, None)
    assert parse_error(client.get("/nowhere")) == (404, None)
    assert parse_error(client.get("/score")) == (405, None)
    form_headers = {"Origin": "https://example.com", "Content-Type": "text/plain"}
    assert parse_error(client.post("/score", content=b'{"question": "a"}', headers=form_headers)) == (415, None)


@pytest.mark.parametrize("path", ["/score", "/v1/chat/completions"])
def test_oversized_prompt_is_rejected_before_half_is_tokenized(client, backend, monkeypatch, path):
    tokenizer, encoded_lengths = backend.tokenizer, []

    def record_lengths(method_name, get_length):
        method = getattr(tokenizer, method_name)

        def record_and_call(value, *arguments):
            encoded_lengths.append(get_length(value))
            return method(value, *arguments)

        monkeypatch.setattr(tokenizer, method_name, record_and_call)

    record_lengths("encode_answer", len)
    record_lengths("is_common_word", len)
    record_lengths("encode_chat", lambda messages: sum(len(message.content) for message in messages))
    text = "z" * (1024 * tokenizer.max_token_length - 300)  # just short enough to pass the check on characters
    body = {"question": text} if path == "/score" else {"messages": [{"role": "user", "content": text}]}
    error = client.post(path, json=body).json()["error"]
    assert error["code"] == PromptTooLongError.code
    assert "the limit is 1024 tokens" in error["message"]
    assert 0 < sum(encoded_lengths) < len(text) / 2
