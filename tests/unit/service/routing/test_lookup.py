"""`LookupRoute` and `PassageReader`: answers that are read from retrieved passages."""

from dataclasses import replace

import pytest

from foreknow.protocol.schemas import Source
from tests.support.fake_backend import make_fake_probe
from tests.support.mock_servers import run_mock_server

QUESTION = "Who directed Sint?"
FILM_PASSAGE = Source(title="Sint", text="Sint is a film directed by Dick Maas.", url="https://wiki.example/Sint")
REVIEW_PASSAGE = Source(title="Reviews", text="Sint was praised by Ann Lee.")
SINGER_PASSAGE = Source(title="Ann Lee (singer)", text="Ann Lee is a singer who was born in Hull.")


@pytest.fixture(scope="module")
def lookup_server():
    with run_mock_server(None) as server:
        yield server


@pytest.fixture
def create_lookup_gate(create_gate, lookup_server):
    """A function that returns a gate which rejects every question, and whose retriever returns `passages`."""

    def create_lookup_gate(*passages, probes=("grounded",)):
        lookup_server.reply = lambda call: {"passages": [passage.model_dump() for passage in passages]}
        return create_gate("knows", *probes, lookup=lookup_server.url, threshold=1)

    return create_lookup_gate


def count_tokens(backend, text):
    return len(backend.tokenizer.encode_answer(text))


@pytest.mark.parametrize(("probes", "expected_support"), [((), None), (("grounded",), pytest.approx(0.95))])
def test_lookup_answers_with_its_source_and_cost(create_lookup_gate, lookup_server, backend, probes, expected_support):
    backend.answer, backend.scores = "Dick Maas", {"grounded": 0.95}
    decision, text, result = create_lookup_gate(FILM_PASSAGE, REVIEW_PASSAGE, probes=probes).stream(QUESTION)
    assert lookup_server.calls[-1].body == {"query": QUESTION, "k": 3}
    assert (decision.action, decision.sources, decision.verdict) == ("looked_up", [FILM_PASSAGE], "doesnt_know")
    assert (text, result.answer, result.finish_reason) == ("Dick Maas", "Dick Maas", "stop")
    _, read_request, *check_requests = backend.requests  # The second passage is not read.
    assert len(check_requests) == len(probes)
    answer_token_count = count_tokens(backend, "Dick Maas")
    assert result.usage.prompt_tokens == len(read_request.prompt.token_ids)
    assert result.usage.completion_tokens == answer_token_count
    (attempt,) = result.attempts
    assert (attempt.route, attempt.outcome, attempt.cause) == ("lookup", "answered", None)
    assert attempt.support == expected_support
    checked_token_count = answer_token_count * len(probes)
    assert attempt.tokens == read_request.prompt.suffix_length + answer_token_count + 1 + checked_token_count  # 1: EOS


def test_passage_that_grounded_probe_rejects_is_not_decoded(create_lookup_gate, backend):
    backend.answer = lambda text: "Ann Lee" if "praised" in text else "Dick Maas"
    backend.scores = lambda text: {"grounded": 0.49 if "praised" in text else 0.6}
    result = create_lookup_gate(REVIEW_PASSAGE, FILM_PASSAGE).generate(QUESTION)
    assert (result.answer, result.sources) == ("Dick Maas", [FILM_PASSAGE])
    assert result.attempts[0].support == pytest.approx(0.6)
    assert backend.get_stats().generated_token_count == count_tokens(backend, "Dick Maas") + 1


@pytest.mark.parametrize("threshold", [0.5, None])
def test_lookup_reports_highest_support_if_all_passages_are_rejected(create_lookup_gate, backend, threshold):
    backend.answer = "Dick Maas"
    backend.scores = lambda text: {"grounded": 0.1 if "praised" in text else 0.4}
    gate = create_lookup_gate(FILM_PASSAGE, REVIEW_PASSAGE, probes=[make_fake_probe("grounded", threshold=threshold)])
    result = gate.generate(QUESTION)
    assert (result.action, result.sources, backend.get_stats().generated_token_count) == ("abstained", [], 0)
    (attempt,) = result.attempts
    assert (attempt.cause, attempt.support) == ("No passage holds the answer", pytest.approx(0.4))
    assert attempt.tokens == sum(request.prompt.suffix_length for request in backend.requests[1:])


@pytest.mark.parametrize(
    ("model_answer", "expected"),
    [("Paul Verhoeven", None), ("Unknown", None), ("Dick Maas " * 20, None), ("Dick Maas, Holland", "Dick Maas")],
    ids=["unsupported", "abstention", "truncated", "unsupported region"],
)
def test_lookup_returns_only_complete_text_that_the_passage_supports(
    create_lookup_gate, backend, model_answer, expected
):
    backend.answer = model_answer
    assert create_lookup_gate(FILM_PASSAGE).generate(QUESTION).answer == expected


def test_lookup_without_passages_reads_nothing(create_lookup_gate, backend):
    (attempt,) = create_lookup_gate().generate(QUESTION).attempts
    assert (attempt.outcome, attempt.cause, len(backend.requests)) == ("no_answer", "Nothing was found", 1)


def test_answer_that_the_probe_rejects_gives_way_to_the_next_passage(create_lookup_gate, backend):
    backend.answer = lambda text: "Ann Lee" if "praised" in text else "Dick Maas"
    backend.scores = lambda text: {"is_supported": 0.1} if text == "Ann Lee" else {}
    result = create_lookup_gate(REVIEW_PASSAGE, FILM_PASSAGE).generate(QUESTION)
    assert (result.answer, result.sources) == ("Dick Maas", [FILM_PASSAGE])


def test_later_passage_with_higher_support_wins(create_lookup_gate, backend):
    backend.answer = lambda text: "Ann Lee" if "praised" in text else "Dick Maas"
    backend.scores = lambda text: {"grounded": 0.6 if "praised" in text else 0.7}
    assert create_lookup_gate(REVIEW_PASSAGE, FILM_PASSAGE).generate(QUESTION).answer == "Dick Maas"


def test_check_reads_only_the_cache_entry_of_its_own_reading(create_lookup_gate, backend):
    backend.answer = "Dick Maas"
    gate = create_lookup_gate(FILM_PASSAGE)
    for _ in range(2):
        gate.generate(QUESTION)
    _, first_read, first_check, _, second_read, second_check = backend.requests
    assert first_check.cache_read_keys == first_read.cache_write_keys != second_read.cache_write_keys
    assert second_check.cache_read_keys == second_read.cache_write_keys
    assert not first_read.cache_read_keys


@pytest.mark.parametrize("model_answer", ["Yes", "No, it is not."])
@pytest.mark.parametrize(("yes_probability", "expected"), [(0.9, "Yes"), (0.1, "No"), (0.6, None), (0.4, None)])
def test_probe_decides_between_yes_and_no(create_lookup_gate, backend, model_answer, yes_probability, expected):
    backend.answer, backend.scores = model_answer, {"grounded": 0.95, "is_yes": yes_probability}
    probe = make_fake_probe("grounded", output_thresholds={"is_supported": 0.5, "is_yes": 0.7})
    assert create_lookup_gate(FILM_PASSAGE, probes=[probe]).generate("Is Sint a film?").answer == expected


@pytest.mark.parametrize(
    ("model_answer", "expected"), [("Dick Maas", "Dick Maas"), ("a famous man", None), ("Yes", None)]
)
def test_probe_with_one_output_allows_only_words_of_the_passage(create_lookup_gate, backend, model_answer, expected):
    backend.answer, probe = model_answer, make_fake_probe("grounded")
    (layer,) = probe.layers
    probe = replace(probe, layers=(layer._replace(weights=layer.weights[:1], bias=layer.bias[:1]),))
    assert create_lookup_gate(FILM_PASSAGE, probes=[probe]).generate(QUESTION).answer == expected


def test_remote_retriever_is_not_called_for_a_chat_that_the_model_knows(create_gate, lookup_server, run_chat):
    call_count = len(lookup_server.calls)
    result = run_chat(create_gate("knows", "grounded", lookup=lookup_server.url), ("user", QUESTION))
    assert (result.action, len(lookup_server.calls)) == ("answered", call_count)


@pytest.mark.parametrize(
    ("question", "other_birthplace", "expected_answer", "read_count"),
    [
        ("Where was Ann Lee born?", "York", None, 2),
        ("Where was Ann Lee born?", "Hull", "Hull", 2),
        ("Where was Ann Lee born?", "East Hull", "Hull", 2),
        ("Where was the singer Ann Lee born?", "York", "Hull", 1),
    ],
)
def test_homonyms_must_agree_unless_the_question_disambiguates(
    create_lookup_gate, backend, question, other_birthplace, expected_answer, read_count
):
    backend.scores = {"grounded": 0.95}
    judge_passage = Source(title="Ann Lee (judge)", text=f"Ann Lee is a judge who was born in {other_birthplace}.")
    backend.answer = lambda text: other_birthplace if "judge" in text else "Hull"
    result = create_lookup_gate(SINGER_PASSAGE, judge_passage).generate(question)
    assert (result.answer, result.sources) == (expected_answer, [SINGER_PASSAGE] if expected_answer else [])
    (attempt,), read_requests = result.attempts, [request for request in backend.requests[1:] if request.messages]
    assert (attempt.cause or "").startswith("Several subjects have this name") == (expected_answer is None)
    assert len(read_requests) == read_count
    prefill_token_count = sum(request.prompt.suffix_length for request in read_requests)
    checked_token_count = sum(len(request.prompt.question_span) for request in backend.requests if not request.messages)
    assert attempt.tokens == prefill_token_count + checked_token_count + backend.get_stats().generated_token_count


def test_stop_and_max_tokens_cut_the_extracted_answer_but_not_the_reading(create_lookup_gate, backend, run_chat):
    backend.answer = "Dick Maas"
    gate = create_lookup_gate(FILM_PASSAGE)
    full_count, first_word_count = count_tokens(backend, "Dick Maas"), count_tokens(backend, "Dick")
    for fields, expected in (
        ({"max_tokens": full_count}, ("Dick Maas", "stop", full_count)),
        ({"max_tokens": first_word_count}, ("Dick", "length", first_word_count)),
        ({"stop": " Ma"}, ("Dick", "stop", first_word_count)),
        ({"stop": "Dick"}, ("", "stop", 0)),
    ):
        result = run_chat(gate, ("user", QUESTION), **fields)
        assert (result.action, result.sources) == ("looked_up", [FILM_PASSAGE])
        assert (result.answer, result.finish_reason, result.usage.completion_tokens) == expected


def test_follow_up_is_searched_and_read_with_its_history(create_lookup_gate, lookup_server, backend, run_chat):
    backend.answer = "Hull"
    messages = ("user", "Who sang it?"), ("assistant", "It was Ann Lee."), ("user", "Where was she born?")
    assert run_chat(create_lookup_gate(SINGER_PASSAGE), *messages).answer == "Hull"
    assert lookup_server.calls[-1].body["query"] == "Where was she born? (Ann Lee)"
    assert [message.content for message in backend.requests[-2].messages[-3:-1]] == ["Who sang it?", "It was Ann Lee."]
