"""Validation of requests, and their conversion to engine requests."""

import pytest

from foreknow import Limits
from foreknow.core.request import SamplingParams
from foreknow.errors import InvalidRequestError, PromptTooLongError


@pytest.mark.parametrize(
    ("question", "options", "param"),
    [(" ", {}, "question"), ("\ud83d", {}, "question"), (7, {}, "question"), ("a", {"threshold": True}, "threshold")],
)
def test_invalid_argument_error_names_the_parameter(gate, question, options, param):
    for method in (gate.score, gate.generate):
        with pytest.raises(InvalidRequestError) as error_info:
            method(question, **options)
        assert error_info.value.param == param


def test_generate_scores_and_answers_in_one_engine_request(gate, backend):
    gate.generate("who is it", threshold=0.7, temperature=0.5, seed=3, max_tokens=9)
    (request,) = backend.requests
    assert (request.min_score, request.max_tokens, request.sampling_params) == (0.7, 9, (SamplingParams(0.5, 3),))
    assert request.messages[-1].content == "Who is it?"


def test_chat_scores_the_probe_prompt_and_answers_the_caller_messages(gate, backend, run_chat):
    run_chat(gate, ("system", "Be brief."), ("user", "who?"), top_p=0.5, stop="x")
    gate.score("who?")
    scoring_request, reply_request, expected_request = backend.requests
    assert (scoring_request.prompt, scoring_request.sampling_params) == (expected_request.prompt, ())
    assert [message.content for message in reply_request.messages] == ["Be brief.", "who?"]
    assert (reply_request.sampling_params, reply_request.stop) == ((SamplingParams(top_p=0.5),), ("x",))


def test_max_answer_tokens_lowers_the_default_and_rejects_higher_values(create_gate, backend):
    gate = create_gate(limits=Limits(max_answer_tokens=5))
    gate.generate("Who?")
    assert backend.requests[-1].max_tokens == 5
    with pytest.raises(InvalidRequestError, match=r"max_tokens: at most 5 .* got 6"):
        gate.generate("Who?", max_tokens=6)


def test_long_prompt_error_names_its_field_and_nothing_runs(create_gate, backend, run_chat):
    gate, long_text = create_gate(limits=Limits(max_prompt_tokens=400)), "so " * 400
    for send_request, expected_param in (
        (lambda: gate.generate(long_text), "question"),
        (lambda: gate.score(["Who?", long_text]), "questions[1]"),
        (lambda: run_chat(gate, ("user", long_text)), "messages"),
    ):
        with pytest.raises(PromptTooLongError) as error_info:
            send_request()
        assert error_info.value.param == expected_param
    assert not backend.requests
