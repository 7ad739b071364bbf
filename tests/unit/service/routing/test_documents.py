"""`DocumentsRoute` and `PassageAnswerBuilder`: chats that are answered from a local corpus."""

from unittest.mock import AsyncMock

import pytest

from foreknow.config import OMISSION_NOTICE, QUOTATION_LEAD_IN
from tests.support.fake_backend import FakeReranker

PROBES = "knows", "grounded", "claim", "chat-scope"
FACT = "user", "What port does SSH listen on?"
HOW_TO = "user", "How do I prune snapshots?"
PRUNE_PASSAGE = "To prune snapshots, run:\n\n```\nkelvo prune --keep 7d\n```"
CODE_REPLY = "Run this:\n\n```\nkelvo prune --keep 7d\n```"
QUOTATION = f"{QUOTATION_LEAD_IN}\n\n{PRUNE_PASSAGE}"
OPEN_SCORES = {"chat-scope": 0.1}


@pytest.fixture
def create_documents_gate(create_gate, backend, tmp_path):
    """A function that returns a gate on a small manual. The model knows every answer from memory."""
    corpus_directory = tmp_path / "manual"
    corpus_directory.mkdir()
    (corpus_directory / "network.txt").write_text("SSH listens on port 2222.")
    (corpus_directory / "backups.md").write_text(PRUNE_PASSAGE)
    script_answers(backend)

    def create_documents_gate(relevance=0.9, probes=PROBES, subject_names=(), **options):
        reranker = FakeReranker(lambda query, passage: relevance)
        gate = create_gate(*probes, lookup=corpus_directory, reranker=reranker, **options)
        gate.service.connections.retriever.find_subject_names = lambda query: [n for n in subject_names if n in query]
        return gate

    return create_documents_gate


def script_answers(backend, reply=CODE_REPLY):
    def get_answer(text):
        if text.endswith("Short answer:"):
            return "2222" if "SSH" in text else "kelvo prune --keep 7d"
        return reply if text.startswith("Passage") else "from memory"

    backend.answer = get_answer


def reject_text(backend, word):
    backend.scores = lambda text: OPEN_SCORES | {"is_supported": 0.1 if word in text else 0.9}


def test_clearly_relevant_passage_beats_memory(create_documents_gate, run_chat):
    result = run_chat(create_documents_gate(), FACT)
    assert (result.verdict, result.action, result.answer) == ("knows", "looked_up", "2222")
    assert [source.url for source in result.sources] == ["network.txt"]


@pytest.mark.parametrize(("score", "expected"), [(0.9, "from memory"), (0.1, "2222")])
def test_less_relevant_passage_is_read_only_if_the_model_is_unsure(
    create_documents_gate, backend, run_chat, score, expected
):
    backend.scores = {"knows": score}
    result = run_chat(create_documents_gate(relevance=0.005), FACT)
    assert (result.answer, len(result.attempts)) == (expected, score < 0.5)


def test_memory_answers_if_the_relevant_passage_does_not(create_documents_gate, backend, run_chat):
    backend.scores = {"grounded": 0.01}
    result = run_chat(create_documents_gate(), FACT)
    assert (result.answer, result.sources, result.attempts[0].outcome) == ("from memory", [], "no_answer")


@pytest.mark.parametrize(("relevance", "expected_action"), [(0.9, "abstained"), (0.1, "answered")])
def test_open_request_on_the_topic_of_a_passage_is_not_answered_from_memory(
    create_documents_gate, backend, run_chat, relevance, expected_action
):
    backend.scores = OPEN_SCORES | {"grounded": 0.01}
    assert run_chat(create_documents_gate(relevance), HOW_TO).action == expected_action


@pytest.mark.parametrize(
    ("model_answer", "scores", "expected"),
    [
        ("2222", {"is_supported": 0.55}, "quotation"),
        ("22", {}, "quotation"),
        ("2222", {"is_supported": 0.2}, "quotation"),
        ("22", {"grounded": 0.45}, None),
        ("Yes", {"is_yes": 0.8, "grounded": 0.95}, "quotation"),
        ("Yes", {"is_yes": 0.99, "grounded": 0.85}, None),
        ("Yes", {"is_yes": 0.1}, "No"),
    ],
)
def test_chat_gets_a_quotation_if_only_the_short_answer_is_in_doubt(
    create_documents_gate, backend, run_chat, model_answer, scores, expected
):
    backend.answer, backend.scores = model_answer, {"knows": 0.1} | scores
    quotation = f"{QUOTATION_LEAD_IN}\n\nSSH listens on port 2222."
    assert run_chat(create_documents_gate(), FACT).answer == (quotation if expected == "quotation" else expected)


def test_unsure_question_is_searched_once(create_documents_gate, backend, run_chat):
    backend.scores = {"knows": 0.1, "grounded": 0.01}
    result = run_chat(create_documents_gate(), FACT)
    assert (result.action, len(result.attempts)) == ("abstained", 1)


@pytest.mark.parametrize("fields", [{"on_unsure": "answer"}, {"on_unsure": "abstain"}])
def test_other_values_of_on_unsure_search_nothing(create_documents_gate, run_chat, fields):
    result = run_chat(create_documents_gate(), FACT, **fields)
    assert (result.answer, result.attempts) == ("from memory", [])


def test_generate_and_shadow_mode_keep_answering_from_memory(create_documents_gate, run_chat, tmp_path):
    assert create_documents_gate().generate(FACT[1]).answer == "from memory"
    assert run_chat(create_documents_gate(shadow=True, log=tmp_path / "log.jsonl"), FACT).answer == "from memory"


@pytest.mark.parametrize("output_name", ["small_talk", "fiction"])
def test_small_talk_and_fiction_are_not_searched(create_documents_gate, backend, run_chat, output_name):
    backend.scores = OPEN_SCORES | {output_name: 0.9}
    gate = create_documents_gate(subject_names=["Kelvo"])
    result = run_chat(gate, ("user", "I love how Kelvo can prune snapshots!"))
    assert (result.answer, gate.service.connections.reranker.calls) == ("from memory", [])


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, ("abstained", "unknown_subject")), ({"threshold": 0}, ("answered", None))]
)
def test_question_about_the_corpus_subject_is_not_answered_from_memory(
    create_documents_gate, backend, run_chat, fields, expected
):
    backend.scores = OPEN_SCORES | {"grounded": 0.01}
    result = run_chat(create_documents_gate(subject_names=["Kelvo"]), ("user", "How do I encrypt Kelvo?"), **fields)
    assert (result.action, result.reason) == expected


def test_failed_search_does_not_let_memory_answer_about_the_corpus_subject(create_documents_gate, run_chat):
    gate = create_documents_gate(subject_names=["Kelvo"])
    gate.service.connections.retriever.search = AsyncMock(side_effect=TimeoutError)
    result = run_chat(gate, ("user", "What port does Kelvo use?"))
    assert (result.action, [attempt.outcome for attempt in result.attempts]) == ("abstained", ["failed"])


def test_messages_answer_an_open_request_about_the_corpus_subject(create_documents_gate, backend, run_chat):
    backend.scores = lambda text: OPEN_SCORES | {"grounded": 0.9 if "vault" in text else 0.01}
    backend.answer = "Use the vault"
    messages = ("system", "To encrypt Kelvo, use the vault."), ("user", "How do I encrypt Kelvo?")
    result = run_chat(create_documents_gate(subject_names=["Kelvo"]), *messages)
    assert (result.action, [source.text for source in result.sources]) == ("answered", [messages[0][1]])


@pytest.mark.parametrize(("subject_names", "expected"), [(["Zorvane"], "2222"), ([], None)])
def test_passage_need_not_name_the_corpus_subject(create_documents_gate, backend, run_chat, subject_names, expected):
    backend.scores = {"knows": 0.1}
    gate = create_documents_gate(subject_names=subject_names)
    backend.answer = "2222"
    assert run_chat(gate, ("user", "On what port does Zorvane listen?")).answer == expected


@pytest.mark.parametrize("stream", [False, True])
def test_how_to_gets_a_full_reply_under_the_system_prompt(create_documents_gate, backend, run_chat, stream):
    backend.scores = OPEN_SCORES
    result = run_chat(create_documents_gate(), ("system", "Talk like a pirate."), HOW_TO, stream=stream)
    assert (result.action, result.answer) == ("looked_up", CODE_REPLY)
    assert [claim.text for claim in result.claims] == ["Run"]
    assert [source.text for source in result.sources] == [PRUNE_PASSAGE]
    system_message, user_message = [request for request in backend.requests if request.messages][-1].messages
    assert system_message.content == "Talk like a pirate."
    assert PRUNE_PASSAGE in user_message.content
    assert user_message.content.endswith(HOW_TO[1])
    assert backend.get_stats().active_request_count == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sentence", ["It also reboots.", "Add --force too.", "It takes 12 hours."])
def test_unsupported_sentence_is_withheld(create_documents_gate, backend, run_chat, sentence, stream):
    script_answers(backend, f"{CODE_REPLY}\n\n{sentence}")
    reject_text(backend, "reboots")
    result = run_chat(create_documents_gate(), HOW_TO, stream=stream)
    assert (result.answer, result.withheld_claim_count) == (f"{CODE_REPLY}\n\n{OMISSION_NOTICE}", 1)


def test_claim_threshold_of_zero_withholds_nothing(create_documents_gate, backend, run_chat):
    script_answers(backend, "It reboots.")
    reject_text(backend, "reboots")
    assert run_chat(create_documents_gate(), HOW_TO, claim_threshold=0).answer == "It reboots."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("opening", ["", "Open a terminal. "])
def test_passage_is_quoted_if_a_part_before_the_answer_is_withheld(
    create_documents_gate, backend, run_chat, opening, stream
):
    script_answers(backend, f"{opening}It reboots.\n\n{CODE_REPLY}")
    reject_text(backend, "reboots")
    result = run_chat(create_documents_gate(), HOW_TO, stream=stream)
    assert (result.action, result.answer, result.claims) == ("looked_up", QUOTATION, None)


def test_passage_is_quoted_if_no_reply_can_be_checked(create_documents_gate, backend, run_chat):
    backend.scores = OPEN_SCORES
    assert run_chat(create_documents_gate(probes=("knows", "grounded", "chat-scope")), HOW_TO).answer == QUOTATION
