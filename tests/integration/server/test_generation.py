"""Scoring, sampling and streaming through the server, on a tiny model."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foreknow import Decision, GenerateResult
from tests.support.clients.openai_chat import (
    MESSAGES,
    create_openai_client,
    get_content,
    join_deltas,
    send_chat_request,
)
from tests.support.servers import get_metric_value, run_server_thread


@pytest.fixture(scope="module")
def client(gate):
    with run_server_thread(gate) as client:
        yield client


@pytest.fixture(scope="module")
def send_chat(client):
    with create_openai_client(client.url) as openai_client:
        yield partial(send_chat_request, openai_client)


def test_score_batch_preserves_order_and_matches_generate(client):
    questions = ["Why " * 80, "Who?", "Where is Peru?"]
    results = client.post("/score", json={"questions": questions, "probe": "early"}).json()["results"]
    generate_results = [
        client.post("/generate", json={"question": question, "probe": "early"}).json() for question in questions
    ]
    expected_scores = [result["score"] for result in generate_results]
    assert [result["score"] for result in results] == pytest.approx(expected_scores, abs=1e-3)


def test_system_prompt_changes_response_but_not_score(send_chat, gate):
    responses = [send_chat()]
    responses += [send_chat([{"role": role, "content": "Be rude."}, *MESSAGES]) for role in ("system", "developer")]
    assert [response.foreknow["score"] for response in responses] == pytest.approx(
        [gate.score("Who directed Sint?").score] * 3
    )
    assert get_content(responses[0]) != get_content(responses[1]) == get_content(responses[2])


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(0, 20), st.integers(1, 3))
def test_streamed_response_equals_non_streamed_response(send_chat, seed, stop_offset, length):
    """The tiny model generates random bytes, so characters that span several tokens are frequent."""
    options = {"temperature": 1.5, "seed": seed}
    full_text = get_content(send_chat(**options))
    stop = full_text.replace("\ufffd", "")[stop_offset : stop_offset + length] or "none"
    for stop_options in ({}, {"stop": stop}):
        response = send_chat(**options, **stop_options)
        chunks = list(send_chat(**options, **stop_options, stream=True, stream_options={"include_usage": True}))
        expected_text = full_text.partition(stop)[0] if stop_options else full_text
        assert join_deltas(chunks) == get_content(response) == expected_text
        assert (chunks[-1].choices, chunks[-1].usage) == ([], response.usage)
        assert chunks[-2].choices[0].finish_reason == response.choices[0].finish_reason
    assert stop not in full_text or response.choices[0].finish_reason == "stop"


def test_top_p_zero_equals_greedy_decoding(send_chat):
    greedy_text = get_content(send_chat())
    assert get_content(send_chat(temperature=2, seed=1, top_p=0)) == greedy_text
    assert get_content(send_chat(temperature=2, seed=1)) != greedy_text


@pytest.mark.usefixtures("deterministic_reply_ids")
def test_gate_stream_matches_generate(gate):
    decision, *text_deltas, result = gate.stream("Who?", threshold=0)
    assert type(decision) is Decision
    assert result == gate.generate("Who?", threshold=0)
    assert len(text_deltas) > 1
    assert "".join(text_deltas) == result.answer
    assert [type(event) for event in gate.stream("Who?", threshold=1)] == [Decision, GenerateResult]


@given(st.text(), st.floats(0, 2), st.floats(0, 1), st.integers())
def test_fuzzed_sampling_options_never_cause_server_error(client, question, temperature, top_p, seed):
    """The other fuzz tests use the fake backend, which ignores the sampling options."""
    options = {"threshold": 0, "max_tokens": 2, "temperature": temperature, "seed": seed}
    chat_fields = {"messages": [{"role": "user", "content": question}], "top_p": top_p}
    for path, fields in (("/generate", {"question": question}), ("/v1/chat/completions", chat_fields)):
        assert client.post(path, json=options | fields).status_code in (200, 422)


def test_metrics_count_engine_steps_and_generated_tokens(client, gate):
    def read_counters():
        metric_names = "foreknow_batch_rows_count", "foreknow_generated_tokens_total"
        return gate.service.backend.get_stats().step_count, *(get_metric_value(client, name) for name in metric_names)

    for threshold, expected_increments in ((0, [5, 5, 5]), (1, [1, 1, 0])):
        initial_values = read_counters()
        client.post("/generate", json={"question": "Who?", "threshold": threshold, "max_tokens": 5})
        increments = [value - initial for value, initial in zip(read_counters(), initial_values, strict=True)]
        assert increments == expected_increments
