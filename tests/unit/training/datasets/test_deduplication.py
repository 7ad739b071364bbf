"""Tests of which questions count as duplicates."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest

from foreknow.datafiles.questions import Question
from foreknow_training.datasets.keys import (
    compute_subject_key,
    compute_text_key,
    is_held_out,
    merge_questions,
)
from foreknow_training.evaluation.audit import check_leakage
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.model_selection.probe_dataset import hash_questions
from foreknow_training.workflows.data_sources import load_dataset

DIFFERENT_QUESTIONS = [
    ("What is 12 + 4?", "What is 12 - 4?"),
    ("What is 12 \u00d7 4?", "What is 12 ÷ 4?"),
    ("What is 12-4?", "What is 12/4?"),
    ("What is \u20135 squared?", "What is 5 squared?"),
    ("What is .5 doubled?", "What is 5 doubled?"),
    ("What is 5!?", "What is 5?"),
    ("What is (2 + 3) * 4?", "What is 2 + 3 * 4?"),
    ("What is 10²?", "What is 102?"),
    ("Is x > y?", "Is x < y?"),
    ("What is $5 in yen?", "What is £5 in yen?"),
    ("What does ';' mean?", "What does ':' mean?"),
    ("Who can receive O+ blood?", "Who can receive O- blood?"),
]


@pytest.mark.parametrize(("first", "second"), DIFFERENT_QUESTIONS)
def test_questions_that_differ_in_symbol_are_not_merged(tmp_path, first, second):
    path = tmp_path / "questions.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer"), (first, 16), (second, 8)])
    questions = load_dataset([path]).questions
    assert [question.answers for question in questions] == [("16",), ("8",)]
    # The stored hashes ignore symbols, so the two stay on one side of the split.
    keys = {
        (compute_text_key(question), compute_subject_key(question), is_held_out(question)) for question in questions
    }
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("What is 12 - 4?", "what is 12\u22124"),
        ('Who wrote "The Hobbit"?', "who wrote \u201cHobbit\u201d"),
        ("Where was Jean-Luc Godard born?", "Where was Jean Luc Godard born ?"),
        ("Is Bogotá, Colombia, in the U.S.A.?", "Is Bogota Colombia in the USA"),
        ("Who created C++?", "who created c++"),
    ],
)
def test_questions_that_differ_in_sentence_punctuation_are_merged(first, second):
    assert merge_questions([[Question(first, ("x",)), Question(second, ("y",))]]) == [Question(first, ("x", "y"))]


def test_leakage_check_passes_questions_that_differ_in_operator():
    questions = [Question("What is 12 + 4?", subject="sums"), Question("What is 12 - 4?", subject="differences")]
    subject_hashes, text_hashes = hash_questions(questions)
    dataset = SimpleNamespace(questions=questions, subject_hashes=subject_hashes, text_hashes=text_hashes)
    assert [check.result for check in check_leakage(dataset, [(np.array([0]), np.array([1]))])] == [
        "passed",
        "passed",
    ]


def test_paraphrases_that_differ_in_operator_are_not_deduplicated():
    sums, differences = (
        [Question(f"What is {number} {operator} 4?", ("0",), subject=f"{name} {number}") for number in range(30)]
        for operator, name in (("+", "sum"), ("-", "difference"))
    )
    sum_texts = {question.text for question in sums}

    def get_sum_paraphrases(questions):
        return {
            question.text
            for question in TRAINING_KINDS["knows"].augment_questions(questions)
            if question.original_text in sum_texts
        }

    expected_paraphrases = get_sum_paraphrases(sums)
    assert expected_paraphrases
    assert get_sum_paraphrases(sums + differences) == expected_paraphrases
