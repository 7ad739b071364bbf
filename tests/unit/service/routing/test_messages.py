"""`MessagesRoute`, and the scoring of a chat whose last message has more than a question."""

import pytest

from foreknow.protocol.chat_request import ChatRequest
from foreknow.protocol.schemas import Source
from tests.support.fake_backend import make_fake_probe

QUESTION = "Who directed Sint?"
DOCUMENT = "Sint was directed by Dick Maas in 2010."
MESSAGES = ("system", DOCUMENT), ("user", QUESTION)
LONG_MESSAGE = f"{'The shop is very old. ' * 15}\n\n{QUESTION}"


@pytest.fixture
def gate(create_gate, backend):
    """A gate with a `grounded` and a `scope` probe, on which the question scores below the threshold."""
    backend.scores = {"knows": 0.1}
    return create_gate("knows", "grounded", make_fake_probe("scope", threshold=0.2))


def script_answers(backend, reply, extracted_answer="Dick Maas"):
    """Script the model's texts. The `grounded` probe rejects those that name another director."""
    backend.answer = lambda text: extracted_answer if text.startswith("Passage") else reply
    scores = backend.scores
    backend.scores = lambda text: scores | {"is_supported": 0.1 if "Verhoeven" in text else 0.9}


def get_reply_requests(backend):
    """Return the requests that generate on the caller's messages. All others have a scorer."""
    return [request for request in backend.requests if request.scorer is None]


def get_attempts(result):
    return [(attempt.route, attempt.outcome) for attempt in result.attempts]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "extracted_answer", "expected"),
    [
        ("It was Dick Maas, in 2010.", "Dick Maas", "It was Dick Maas, in 2010."),
        ("It was Dick Maas.", "Unknown", "It was Dick Maas."),
        ("It was Paul Verhoeven.", "Dick Maas", "Dick Maas"),
        ("Not Dick Maas, but Verhoeven.", "Dick Maas", "Dick Maas"),
        ("It was Dick Maas, in 1999.", "Dick Maas", "Dick Maas"),
        ("Sorry, I can't tell.", "Dick Maas", "Dick Maas"),
    ],
    ids=["agrees", "grounded without extraction", "contradicts", "negates", "invents a number", "apologizes"],
)
def test_supported_reply_is_preferred_to_the_extracted_answer(
    gate, backend, run_chat, reply, extracted_answer, expected, stream
):
    script_answers(backend, reply, extracted_answer)
    result = run_chat(gate, *MESSAGES, stream=stream)
    assert (result.action, result.answer, result.sources) == ("answered", expected, [Source(text=DOCUMENT)])
    assert get_attempts(result) == [("messages", "answered")]
    (reply_request,) = get_reply_requests(backend)
    assert result.usage.prompt_tokens == len(reply_request.prompt.token_ids)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("score", "expected"), [(0.9, "It was Paul Verhoeven."), (0.1, None)])
def test_unsupported_reply_is_gated_and_generated_only_once(gate, backend, run_chat, score, expected, stream):
    backend.scores = {"knows": score}
    script_answers(backend, "It was Paul Verhoeven.", "Unknown")
    result = run_chat(gate, *MESSAGES, stream=stream)
    assert (result.answer, result.sources, get_attempts(result)) == (expected, [], [("messages", "no_answer")])
    assert len(get_reply_requests(backend)) == 1


@pytest.mark.parametrize(("support", "expected"), [(0.16, "Dick Maas"), (0.14, None)])
def test_grounded_threshold_is_scaled_down_for_messages(gate, backend, run_chat, support, expected):
    backend.answer, backend.scores = "Dick Maas", {"knows": 0.1, "grounded": support}
    result = run_chat(gate, *MESSAGES)
    assert (result.answer, result.attempts[0].support) == (expected, pytest.approx(support))
    assert len(get_reply_requests(backend)) == (1 if expected else 0)


def test_stop_and_max_tokens_cut_the_extracted_answer(gate, backend, run_chat):
    script_answers(backend, "Paul Verhoeven")
    first_word_count = len(backend.tokenizer.encode_answer("Dick"))
    results = [run_chat(gate, *MESSAGES, **fields) for fields in ({"stop": " Ma"}, {"max_tokens": first_word_count})]
    assert [(result.answer, result.finish_reason) for result in results] == [("Dick", "stop"), ("Dick", "length")]


def test_later_of_two_equally_relevant_messages_is_read_first(gate, backend, run_chat):
    correction = "Sint was directed by Ann Lee in 2010."
    backend.answer = lambda text: "Dick Maas" if "Dick Maas" in text else "Ann Lee"
    result = run_chat(gate, ("user", DOCUMENT), ("assistant", "OK."), ("system", correction), ("user", QUESTION))
    assert (result.answer, result.sources) == ("Ann Lee", [Source(text=correction)])


@pytest.mark.parametrize(
    ("messages", "fields", "scores", "expected_action"),
    [
        ([("system", "Jaws was directed by Steven Spielberg."), ("user", QUESTION)], {}, {}, "abstained"),
        ([("user", "Hi?"), ("assistant", DOCUMENT), ("user", QUESTION)], {}, {}, "abstained"),
        (MESSAGES, {"on_unsure": "answer"}, {}, "answered"),
        (MESSAGES, {}, {"scope": 0.1}, "answered"),
    ],
    ids=["other subject", "assistant message", "not gated", "out of scope"],
)
def test_messages_are_not_read_if_irrelevant_or_not_gated(
    gate, backend, run_chat, messages, fields, scores, expected_action
):
    backend.scores |= scores
    result = run_chat(gate, *messages, **fields)
    assert (result.action, result.attempts, result.sources) == (expected_action, [], [])


def test_rejected_reply_releases_its_reservation(gate, backend):
    body = {"messages": [{"role": "system", "content": "so " * 300}, {"role": "user", "content": QUESTION}]}
    service, backend.seconds_per_token = gate.service, 1
    state = service.input_processor.process_chat_request(ChatRequest.from_dict(body))
    token_count = state.reply_request.prompt.suffix_length
    backend.reserve_request(state.reply_request)
    assert backend.estimate_wait(token_count) == token_count
    decision_event, _ = service.event_loop.iterate_blocking(service.generate_events(state))
    assert (decision_event.decision.action, backend.estimate_wait(token_count)) == ("abstained", 0)


@pytest.mark.parametrize(
    ("message", "scope_score", "expected_action"),
    [(LONG_MESSAGE, 0.6, "abstained"), (LONG_MESSAGE, 0.4, "answered"), (QUESTION, 0.4, "abstained")],
    ids=["clear question", "task on the text", "no inline context"],
)
def test_unclear_request_with_a_text_is_a_task_without_a_chat_scope_probe(
    gate, backend, run_chat, message, scope_score, expected_action
):
    backend.scores = lambda text: {"knows": 0.1, "scope": scope_score} if text == QUESTION else {}
    result = run_chat(gate, ("user", message))
    assert (result.action, result.in_scope) == (expected_action, expected_action == "abstained")
    assert result.score == pytest.approx(0.1)
