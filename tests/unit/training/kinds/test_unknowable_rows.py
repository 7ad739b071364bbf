"""Tests of how each kind treats input rows whose `unknowable` column is true."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.model_selection.probe_dataset import ProbeDataset
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.training_runs import write_rows

ROW = {"question": "Who won today?", "unknowable": True}


def test_unknowable_row_is_an_unanswerable_input_row(tmp_path):
    (question,) = load_dataset([write_rows(tmp_path / "news.jsonl", [ROW])]).questions
    assert (question.is_unanswerable, question.invented) == (True, False)
    assert (question.dataset_name, question.style) == ("news", "")


@pytest.mark.parametrize("cells", [{"answers": ["Peru"]}, {"correct": True}])
def test_unknowable_row_with_a_correct_answer_is_rejected(tmp_path, cells):
    with pytest.raises(DataError, match="line 1: 'unknowable' is true"):
        load_dataset([write_rows(tmp_path / "news.jsonl", [ROW | cells])])


def test_duplicates_that_disagree_on_unknowable_are_skipped(tmp_path, caplog):
    path = write_rows(tmp_path / "news.jsonl", [ROW, {"question": "who won today", "answer": "Peru"}])
    assert load_dataset([path]).questions == []
    assert "conflicting labels" in caplog.text


@pytest.mark.parametrize("kind", ["scope", "chat-scope"])
def test_unknowable_row_is_a_request_for_a_fact(tmp_path, kind):
    (question,) = load_dataset([write_rows(tmp_path / "news.jsonl", [ROW])], kind=kind).questions
    assert (question.correct, question.is_unanswerable) == (True, False)


@pytest.mark.parametrize(
    ("kind", "expected_classes"),
    [("recognition", [True, True, True, None, None, True, True]), ("fact", [True, True, *[False] * 5])],
)
def test_unknowable_row_is_not_evidence_of_a_familiar_subject(kind, expected_classes):
    input_row = Question("Who leads Zork now?", subject="Zork", is_unknowable=True)
    added_row = Question("What did Mozart eat?", subject="Mozart", is_unknowable=True, style="unknowable")
    questions = [
        Question("What is the capital of Peru?", ("Lima",), "Peru"),
        Question("What is the currency of Peru?", ("sol",), "Peru"),
        Question("Who leads Peru now?", subject="Peru", is_unknowable=True),
    ]
    for row in (input_row, added_row):
        questions += [row, replace(row, text=row.text.lower(), style="lower_case", original_text=row.text)]
    store = SimpleNamespace(get_record_indices=list)
    graded_dataset = ProbeDataset.from_labels(questions, [bool(row.answers) for row in questions], store, [], "fp32")
    dataset = TRAINING_KINDS[kind].assign_labels(graded_dataset)
    rows = zip(dataset.labels, dataset.excluded_mask, strict=True)
    assert [None if is_excluded else label for label, is_excluded in rows] == expected_classes
