"""Tests of the `chat-scope` kind's data files, wrappers, shared prefixes and threshold rule."""

import numpy as np
import pytest

from foreknow.core.messages import Message
from foreknow.core.prompt import PromptConfig
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow.prompts.builder import PromptBuilder
from foreknow.service.requests.conversation import list_question_candidates
from foreknow_training.chat_scope import requests
from foreknow_training.chat_scope.features import encode_requests
from foreknow_training.chat_scope.outputs import find_threshold
from foreknow_training.chat_scope.wrappers import build_chat, load_wrappers, select_wrapper
from foreknow_training.datasets.keys import compute_digest, is_held_out
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.fake_backend import load_tokenizer
from tests.support.training_runs import write_rows


def load_requests(*sources):
    return load_dataset(sources, kind="chat-scope", by_alias=False).questions


@pytest.fixture(scope="module")
def built_in_requests():
    return load_requests("chat-scope")


def test_row_becomes_chat_with_context_and_previous_turn(tmp_path):
    row = {"question": "Who runs it?", "context": "Jo runs it.", "one_fact": "yes", "unknown_subject": 0, "wrap": False}
    row |= {"previous_question": "What is Tarn Mills?", "previous_answer": "A mill."}
    (request,) = load_requests(write_rows(tmp_path / "chats.jsonl", [row]))
    *history, last_message = build_chat(request)
    assert history == [Message("user", "What is Tarn Mills?"), Message("assistant", "A mill.")]
    assert set(last_message.content.split("\n\n")) == {"Who runs it?", "Jo runs it."}
    assert (request.correct, requests.get_output_label(request, "unknown_subject")) == (True, False)


def test_question_file_supplies_one_fact_rows(tmp_path):
    rows = [{"question": "Who wrote Emma?", "answer": "Austen"}, {"question": "Who wrote Zorp?", "invented": True}]
    loaded = load_requests(write_rows(tmp_path / "questions.jsonl", rows))
    assert [requests.get_output_label(row, "unknown_subject") for row in loaded] == [None, True]
    assert [(row.correct, requests.get_output_label(row, "fiction")) for row in loaded] == [(True, False)] * 2


def test_small_talk_label_may_replace_one_fact(tmp_path):
    rows = [{"question": "Hi, Tarn team", "small_talk": True}, {"question": "Tarn crashes", "small_talk": False}]
    other_rows = [{"question": "Who runs Tarn?", "one_fact": True}, {"question": "Describe Tarn", "one_fact": False}]
    loaded = load_requests(write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", other_rows))
    assert {row.text: (row.correct, requests.get_output_label(row, "small_talk")) for row in loaded} == {
        "Hi, Tarn team": (None, True),
        "Tarn crashes": (None, False),
        "Who runs Tarn?": (True, False),
        "Describe Tarn": (False, None),
    }


def test_dolly_file_supplies_only_labeled_prompts(tmp_path, monkeypatch):
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text(f"prompt_hash,one_fact,set\n{compute_digest('Why is ice cold?', '')},false,general\n")
    monkeypatch.setattr(requests, "_DOLLY_LABELS_PATH", labels_path)
    rows = [{"instruction": text, "context": "", "category": "open_qa"} for text in ("Why is ice cold? ", "Why not?")]
    (request,) = load_requests(write_rows(tmp_path / "dolly.jsonl", rows))
    assert (request.text, request.correct, request.dataset_name) == ("Why is ice cold?", False, "general")


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ({}, "line 2: 'one_fact' is missing"),
        ({"one_fact": True, "unknown_subject": "maybe"}, "'unknown_subject' must be true or false"),
        ({"one_fact": True, "previous_answer": "Yes."}, "must be given together"),
    ],
)
def test_malformed_row_is_rejected(tmp_path, row, expected_message):
    rows = [{"question": "Hi", "one_fact": False}, {"question": "Why?", **row}]
    with pytest.raises(DataError, match=expected_message):
        load_requests(write_rows(tmp_path / "chats.jsonl", rows))


def test_held_out_wrappers_are_applied_only_to_the_test_set(built_in_requests):
    training_wrappers = {select_wrapper(request) for request in built_in_requests if not is_held_out(request)}
    assert not any(wrapper.held_out for wrapper in training_wrappers)
    assert set(map(select_wrapper, built_in_requests)) >= set(load_wrappers())


def test_question_is_recoverable_from_every_wrapper():
    question = "Who founded Tarn Mills?"
    for wrapper in load_wrappers():
        sentences = list_question_candidates(wrapper.wrap_text(question))
        assert any(sentence.endswith(question) for sentence in sentences), wrapper.name


def test_shared_prefix_ends_before_the_pooled_tokens(built_in_requests):
    prompts = encode_requests(PromptBuilder(load_tokenizer(), PromptConfig(), 2000), built_in_requests[:300])
    assert sum(bool(prompt.prefix_token_ids) for prompt in prompts) > 200
    for prompt in prompts:
        prefix_length = len(prompt.prefix_token_ids)
        assert prefix_length <= prompt.question_span.start
        assert tuple(prompt.token_ids[:prefix_length]) == prompt.prefix_token_ids


def test_overlong_request_is_reported_with_its_location():
    request = Question("word " * 2000, location="chats.csv, line 7")
    with pytest.raises(DataError, match=r"chats\.csv, line 7: The prompt has"):
        encode_requests(PromptBuilder(load_tokenizer(), PromptConfig(), 1000), [request])


@pytest.mark.parametrize(("max_negative_score", "expected_false_positive_count"), [(0.9, 14), (0.4, 0)])
def test_threshold_limits_false_positives(max_negative_score, expected_false_positive_count):
    negative_scores = np.linspace(0, max_negative_score, 1000)
    threshold = find_threshold(np.append(negative_scores, 0.99), np.arange(1001) == 1000)
    assert 0.5 <= threshold < 0.99
    assert (negative_scores >= threshold).sum() == expected_false_positive_count
