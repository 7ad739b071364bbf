"""How the claim check and the `chat-scope` probe decide a request's route."""

import pytest

from foreknow.config import OMISSION_NOTICE
from foreknow.errors import InvalidRequestError
from tests.support.fake_backend import FakeReranker, make_fake_probe
from tests.support.mock_servers import build_chat_handler, run_mock_server

PROBES = "knows", "claim", "chat-scope"
OPEN_REQUEST = "user", "Tell me about Sint."
QUESTION = "user", "Who directed Sint?"
LATE_ERROR = "It is a Dutch film. It won in 1999. It is by Maas."
EARLY_ERROR = "It won in 1999. It is a Dutch film."


@pytest.fixture(autouse=True)
def script_backend(backend):
    """By default a request is open and scores low, and "1999" is the only unsure claim."""
    backend.answer, backend.span_scores = LATE_ERROR, {"1999": 0.2}
    backend.scores = {"knows": 0.1, "chat-scope": 0.1}


@pytest.fixture
def gate(create_gate):
    return create_gate(*PROBES)


@pytest.fixture
def fallback():
    with run_mock_server(build_chat_handler("From ", "afar")) as server:
        yield server


def list_claims(result):
    assert all(result.answer[claim.start : claim.end] == claim.text for claim in result.claims)
    return [claim.text for claim in result.claims]


@pytest.mark.parametrize("stream", [False, True])
def test_open_request_is_answered_without_its_unsure_sentence(gate, run_chat, stream):
    result = run_chat(gate, OPEN_REQUEST, stream=stream)
    assert result.answer == f"It is a Dutch film. It is by Maas.\n\n{OMISSION_NOTICE}"
    assert (result.action, result.in_scope, result.signals.scope) == ("answered", False, pytest.approx(0.1))
    assert (list_claims(result), result.withheld_claim_count, result.claim_threshold) == (["Dutch", "Maas"], 1, 0.5)
    assert "1999" not in result.model_dump_json(exclude={"score", "signals", "claims"})


@pytest.mark.parametrize("fields", [{"on_unsure": "answer"}, {"claim_threshold": 0}, {"claim_threshold": 0.19}])
def test_nothing_is_withheld_on_request_and_claims_are_still_scored(gate, run_chat, fields):
    result = run_chat(gate, OPEN_REQUEST, **fields)
    assert (result.answer, list_claims(result), result.withheld_claim_count) == (
        LATE_ERROR,
        ["Dutch", "1999", "Maas"],
        0,
    )
    assert result.claims[1].score == pytest.approx(0.2)


def test_shadow_mode_withholds_nothing(create_gate, run_chat, backend, tmp_path):
    backend.scores["unknown_subject"] = 0.9
    result = run_chat(create_gate(*PROBES, shadow=True, log=tmp_path / "log.jsonl"), OPEN_REQUEST)
    assert (result.answer, len(result.claims), result.reason) == (LATE_ERROR, 3, "unknown_subject")


def test_request_overrides_the_service_claim_threshold(create_gate, run_chat):
    gate = create_gate(*PROBES, claim_threshold=0.1, threshold=0.7)
    assert gate.info()["probes"]["claim"]["threshold"] == 0.1
    assert run_chat(gate, OPEN_REQUEST).withheld_claim_count == 0
    assert run_chat(gate, OPEN_REQUEST, claim_threshold=0.3).withheld_claim_count == 1


def test_span_that_is_no_claim_is_neither_withheld_nor_listed(gate, run_chat, backend):
    backend.span_scores = {"1999": {"claim": 0.1, "is_claim": 0.1}}
    result = run_chat(gate, OPEN_REQUEST)
    assert (result.answer, list_claims(result)) == (LATE_ERROR, ["Dutch", "Maas"])


@pytest.mark.parametrize(("one_fact_score", "expected_count"), [(0.1, 0), (0.9, 1)])
def test_names_and_dates_in_fiction_are_no_claims(gate, run_chat, backend, one_fact_score, expected_count):
    backend.scores = {"chat-scope": one_fact_score, "fiction": 0.9, "unknown_subject": 0.9}
    result = run_chat(gate, OPEN_REQUEST)
    assert (result.action, result.withheld_claim_count) == ("answered", expected_count)
    assert (result.claims == []) == (result.answer == LATE_ERROR) == (not expected_count)


def test_unmeasured_kind_of_span_is_reported_but_never_withheld(create_gate, run_chat):
    gate = create_gate("knows", "chat-scope", make_fake_probe("claim", span_kinds=("name",)))
    result = run_chat(gate, OPEN_REQUEST)
    assert (result.answer, list_claims(result)) == (LATE_ERROR, ["Dutch", "1999", "Maas"])


def test_confident_repetition_of_a_withheld_claim_is_withheld(gate, run_chat, backend):
    backend.answer, backend.span_scores = "It is Dutch. It won in 1999. In 1999 it was new.", {"1999.": 0.2}
    result = run_chat(gate, OPEN_REQUEST)
    assert (result.answer, result.withheld_claim_count) == (f"It is Dutch.\n\n{OMISSION_NOTICE}", 2)


@pytest.mark.parametrize("fields", [{"max_tokens": None}, {"stop": ". It is by"}, {"stop": "."}])
def test_unfinished_last_sentence_is_checked(gate, run_chat, backend, fields):
    backend.answer = "It won in 1999. It is by Maas."
    if "max_tokens" in fields:
        fields = {"max_tokens": len(backend.tokenizer.encode_answer("It won in 1999"))}
    result = run_chat(gate, OPEN_REQUEST, **fields)
    assert (result.action, result.answer, result.claims, result.withheld_claim_count) == ("abstained", None, [], 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("answer", [EARLY_ERROR, f"It is easy to say. {EARLY_ERROR}"])
@pytest.mark.parametrize("probes", [PROBES, ("knows", "claim")])
def test_request_for_a_fact_abstains_if_its_first_claim_is_withheld(
    create_gate, run_chat, backend, probes, answer, stream
):
    backend.answer, backend.scores = answer, {}
    result = run_chat(create_gate(*probes), QUESTION, stream=stream)
    assert (result.verdict, result.action, result.answer) == ("knows", "abstained", None)


@pytest.mark.parametrize(
    ("answer", "stream", "expected_action"),
    [(EARLY_ERROR, True, "escalated"), (LATE_ERROR, True, "answered"), (LATE_ERROR, False, "escalated")],
)
def test_fallback_gets_its_turn_until_text_is_sent(
    create_gate, run_chat, backend, fallback, answer, stream, expected_action
):
    backend.answer = answer
    result = run_chat(create_gate(*PROBES, fallback=f"{fallback.url}/v1"), OPEN_REQUEST, stream=stream)
    assert (result.action, result.withheld_claim_count) == (expected_action, 1)
    assert (result.answer == "From afar") == (result.claims is None) == (expected_action == "escalated")


@pytest.mark.parametrize("stream", [False, True])
def test_rest_of_reply_is_returned_if_the_fallback_fails(create_gate, run_chat, backend, fallback, stream):
    gate = create_gate(*PROBES, fallback=f"{fallback.url}/v1")
    backend.answer, fallback.reply = EARLY_ERROR, lambda call: (400, {})
    result = run_chat(gate, OPEN_REQUEST, stream=stream)
    assert (result.answer, result.attempts[0].outcome) == (f"It is a Dutch film.\n\n{OMISSION_NOTICE}", "failed")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("answer", "expected_action"), [(EARLY_ERROR, "looked_up"), (LATE_ERROR, "answered")])
def test_lookup_gets_its_turn_if_the_opening_is_withheld(
    create_gate, run_chat, backend, tmp_path, answer, expected_action, stream
):
    (tmp_path / "films.txt").write_text("Sint was directed by Dick Maas.")
    gate = create_gate(*PROBES, lookup=tmp_path, reranker=FakeReranker(lambda query, passage: 0.005))
    backend.answer = lambda text: "Dick Maas" if text.startswith("Passage") else answer
    assert run_chat(gate, OPEN_REQUEST, stream=stream).action == expected_action


@pytest.mark.parametrize(
    ("scores", "fields", "expected"),
    [
        ({"unknown_subject": 0.9, "knows": 0.9}, {}, ("abstained", "unknown_subject")),
        ({"unknown_subject": 0.9}, {"claim_threshold": 0}, ("answered", None)),
        ({"unknown_subject": 0.9, "chat-scope": 0.9, "knows": 0.9}, {}, ("answered", None)),
        ({"chat-scope": 0.9}, {}, ("abstained", None)),
    ],
    ids=["open and unknown", "check turned off", "known fact", "unknown fact"],
)
def test_type_of_request_decides_before_the_reply(gate, run_chat, backend, scores, fields, expected):
    backend.scores |= scores
    result = run_chat(gate, OPEN_REQUEST, **fields)
    assert (result.action, result.reason) == expected
    assert (result.claims is None) == (result.action == "abstained")


def test_question_is_the_part_that_the_probe_finds_to_ask_for_a_fact(gate, run_chat, backend):
    backend.scores = lambda text: {"chat-scope": 0.9, "knows": 0.1} if "Acme" in text else {"chat-scope": 0.1}
    result = run_chat(gate, ("user", "founding year of Acme Works"), ("user", "Can you help? Thanks in advance!"))
    assert (result.action, result.in_scope) == ("abstained", True)
    scored_prompt = backend.requests[-1].prompt
    question = backend.tokenizer.decode_answer([scored_prompt.token_ids[i] for i in scored_prompt.question_span])
    assert question.lower() == "founding year of acme works?"


def test_preamble_stays_a_document_if_no_sentence_is_a_question_on_its_own(create_gate, run_chat, backend):
    backend.answer = "Dick Maas"
    backend.scores = lambda text: {"knows": 0.1, "chat-scope": 0.9 if "Maas" in text and "Who" in text else 0.1}
    result = run_chat(create_gate(*PROBES, "grounded"), ("user", "Sint was directed by Dick Maas. Who directed Sint?"))
    assert (result.answer, result.sources[0].text) == ("Dick Maas", "Sint was directed by Dick Maas.")


@pytest.mark.parametrize(
    ("one_fact_score", "scope_score", "is_gated"),
    [(0.8, 0.1, True), (0.6, 0.9, True), (0.6, 0.1, False), (0.4, 0.9, False)],
)
def test_scope_probe_decides_an_unclear_request(create_gate, run_chat, backend, one_fact_score, scope_score, is_gated):
    backend.scores = {"knows": 0.1, "chat-scope": one_fact_score, "scope": scope_score}
    result = run_chat(create_gate("knows", "scope", make_fake_probe("chat-scope", threshold=0.7)), QUESTION)
    assert (result.in_scope, result.action) == (is_gated, "abstained" if is_gated else "answered")


def test_conversation_is_classified_in_the_prefill_of_its_reply(gate, run_chat, backend):
    run_chat(gate, ("system", "Be brief."), OPEN_REQUEST)
    reply_request, _ = backend.requests
    assert reply_request.scorer
    assert reply_request.messages[0].content == "Be brief."


def test_generate_withholds_claims_only_of_a_sampled_answer(gate, backend):
    backend.answer, backend.scores = "1999", {}
    greedy, sampled = gate.generate("When?"), gate.generate("When?", temperature=1)
    assert (greedy.answer, list_claims(greedy), greedy.withheld_claim_count) == ("1999", ["1999"], 0)
    assert (sampled.action, sampled.answer, sampled.withheld_claim_count) == ("abstained", None, 1)
    _, *texts, result = gate.stream("When?")
    assert ("".join(texts), result.claims) == ("1999", greedy.claims)
    assert len(texts) > 1  # A greedy answer isn't held back to the end of its sentence.
    assert all(texts)


def test_claims_are_null_and_a_threshold_is_refused_without_a_claim_probe(create_gate, run_chat):
    gate = create_gate("knows", "chat-scope")
    result = run_chat(gate, OPEN_REQUEST)
    assert (result.answer, result.claims, result.claim_threshold) == (LATE_ERROR, None, None)
    with pytest.raises(InvalidRequestError, match=r"claim_threshold: .* kind `claim`"):
        run_chat(gate, OPEN_REQUEST, claim_threshold=0.5)
    with pytest.raises(InvalidRequestError, match=r"claim_threshold: .* kind `claim`"):
        create_gate("knows", claim_threshold=0.5)
