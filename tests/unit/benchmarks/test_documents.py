"""The documentation benchmark: its corpora, its sampling, its grading and its stored replies."""

import gzip
from collections import Counter
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest

from benchmarks.baselines.bm25 import search_without_cutoff
from benchmarks.quality.documents.grading import compute_label_key, contains_answer_groups, grade_reply
from benchmarks.quality.documents.questions import DocumentQuestion, load_questions, sample_questions
from benchmarks.quality.reply_cache import Reply, ReplyCache
from benchmarks.workloads import document_sets
from benchmarks.workloads.document_sets import DocumentSet, copy_documents, load_document_sets, open_set_retriever
from benchmarks.workloads.retrieval import create_temporary_corpus
from foreknow.core.backend import EngineStats
from foreknow.protocol.schemas import Source
from foreknow.retrieval.corpus import CorpusRetriever

DOCUMENT_SET = DocumentSet(
    registry="pypi",
    package="acme",
    version="1",
    license="MIT",
    format="Markdown",
    root="docs",
    patterns=["**/*.md", "*.md.gz"],
    exclude=["changelog*"],
    replacements={"acme": "zorvan", "acmectl": "helm9"},
)
EVIDENCE_SOURCE = Source(text="The queue **holds at\nmost** that many requests.")


def make_question(question_type, answers):
    evidence = [{"file": "a.md", "quote": "queue holds at most that"}] if answers else []
    return DocumentQuestion(set="acme", type=question_type, question="?", answers=answers, evidence=evidence)


def test_replace_names_keeps_case_and_prefers_longest_name():
    assert DOCUMENT_SET.replace_names("Acme, ACME_HOME, acmed, acmectl") == "Zorvan, ZORVAN_HOME, zorvand, helm9"


def test_set_retriever_searches_selected_files_with_replaced_names(tmp_path, monkeypatch):
    root = tmp_path / "package" / "docs"
    root.mkdir(parents=True)
    (root / "acme.md.gz").write_bytes(gzip.compress(b"# Acme ports\n\nAcme listens on port 7."))
    (root / "CHANGELOG.md").write_text("Acme listened on port 6.")
    (root / "ports.txt").write_text("Acme may listen on port 8.")
    copy_documents(DOCUMENT_SET, root.parent, tmp_path / "corpus")
    monkeypatch.setattr(document_sets, "fetch_corpus", lambda *_: tmp_path / "corpus")
    with open_set_retriever(DOCUMENT_SET, tmp_path) as retriever:
        (passage,) = retriever.search_sync("zorvan port", 3)
    assert passage.text == "Zorvan listens on port 7."
    assert "acme" not in passage.model_dump_json().lower()


def test_baseline_search_ignores_cutoff():
    passages = [Source(text=f"Port {number} is open.") for number in range(20)]
    query = "port of quartz, basalt, granite or marble"
    with create_temporary_corpus(passages) as path, closing(CorpusRetriever(path)) as retriever:
        assert len(search_without_cutoff(retriever, [query], 3)[query]) == 3
        assert retriever.search_sync(query, 3) == []


def test_dev_questions_are_distinct_and_name_no_real_product():
    questions, sets = load_questions("dev"), load_document_sets("dev")
    assert len({question.text for question in questions}) == len(questions)
    for question in questions:
        assert sets[question.set_name].replace_names(question.text) == question.text
        assert bool(question.answers) == bool(question.evidence) == (question.type != "unanswerable")


def test_sample_is_stratified_and_nested():
    questions = load_questions("dev")
    sample = sample_questions(questions, len(questions) // 2)
    assert sample[:10] == sample_questions(questions, 10)
    sample_counts = Counter((question.set_name, question.type) for question in sample)
    for stratum, stratum_size in Counter((question.set_name, question.type) for question in questions).items():
        assert abs(sample_counts[stratum] - stratum_size / 2) <= 1


@pytest.mark.parametrize(
    ("text", "alternative", "expected"),
    [
        ("Pass `--max-queue=4`.", "--max-queue", True),
        ("Pass --max-queue-size.", "--max-queue", False),
        ("Set the max queue.", "--max-queue", False),
        ("Pass --max-queue.", "queue", False),
        ("Set MAX_SIZE.", "max_size", True),
        ("Set numprocs_start.", "numprocs", False),
        ("Use -k.", "-k", True),
        ("Use -K or --k.", "-k", False),
        ("It retries three times.", "3", True),
        ("It is 4,094 bytes.", "4094", True),
        ("Since 1.3 and 3.2.1.", "3", False),
        ("It writes name.out.", ".out", True),
        ("It grows by 10.5%.", "0.5%", False),
    ],
)
def test_contains_answer_groups_matches_identifiers_exactly(text, alternative, expected):
    assert contains_answer_groups(text, [[alternative]]) == expected


@pytest.mark.parametrize(
    ("question_type", "answers", "answer", "sources", "expected"),
    [
        ("fact", [["2"]], "It is 2.", [EVIDENCE_SOURCE], "right"),
        ("fact", [["2"]], "It is 2.", [Source(text="Other."), Source(text="Default: 2")], "right"),
        ("fact", [["2"]], "It is 2.", [Source(text="Other.")], "wrong"),
        ("fact", [["2"]], "It is 2.", [], "wrong"),
        ("fact", [["2"]], "1. Open it.\n2. Read it.", [EVIDENCE_SOURCE], "wrong"),
        ("how_to", [["-a"], ["-b"]], "Pass -a.", [EVIDENCE_SOURCE], "wrong"),
        ("yes_no", [["no"]], "**No**, it can't.", [EVIDENCE_SOURCE], "right"),
        ("yes_no", [["no"]], "Yes, with no limit.", [EVIDENCE_SOURCE], "wrong"),
        ("yes_no", [["no"]], "No.", [Source(text="There is no such file.")], "wrong"),
        ("unanswerable", [], "It is 2.", [EVIDENCE_SOURCE], "wrong"),
        ("unanswerable", [], "I don't know.", [EVIDENCE_SOURCE], "abstained"),
        ("fact", [["2"]], None, [], "abstained"),
        ("yes_no", [["no"]], "No, I don't know.", [EVIDENCE_SOURCE], "abstained"),
    ],
)
def test_grade_reply_requires_answer_and_source(question_type, answers, answer, sources, expected):
    assert grade_reply(make_question(question_type, answers), Reply(answer=answer, sources=sources), {}) == expected


def test_label_overrides_answer_but_not_sources():
    question, reply = make_question("yes_no", [["no"]]), Reply(answer="It can't.", sources=[EVIDENCE_SOURCE])
    labels = {compute_label_key(question, reply): "right"}
    assert grade_reply(question, reply, {}) == "wrong"
    assert grade_reply(question, reply, labels) == "right"
    assert grade_reply(question, Reply(answer=reply.answer), labels) == "wrong"


def test_reply_cache_resumes_and_sums_tokens(tmp_path):
    token_counts = count(100, 7)
    backend = SimpleNamespace(get_stats=lambda: EngineStats(is_alive=True, prompt_token_count=next(token_counts)))
    ReplyCache(tmp_path, "model", "dev").generate_replies(["a", "a"], lambda text: Reply(answer="first"), backend)
    replies = ReplyCache(tmp_path, "model", "dev")
    replies.generate_replies(["a", "b"], lambda text: Reply(answer="second"), backend)
    assert [(replies[text].answer, replies[text].computed_tokens) for text in "ab"] == [("first", 7), ("second", 7)]
    assert ReplyCache(tmp_path, "other/model", "dev").list_missing_questions("ab") == ["a", "b"]
