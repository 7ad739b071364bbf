"""Tests that an edit to grades.csv outside the correction columns is either preserved or rejected."""

import csv
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.extractor import ExtractionResult, ModelAnswers
from foreknow_training.grading.grader import Grader
from foreknow_training.model_selection.probe_dataset import ProbeDataset
from foreknow_training.workflows.common import build_graded_dataset
from foreknow_training.workflows.data_sources import LoadedDataset, load_dataset
from tests.support.file_limits import limit_file_size

QUESTIONS = [
    Question("Who wrote 1984?", ("Orwell",), "1984", "author", dataset_name="books", held_out=True),
    Question("Where was Tuwim born?", ("Łódź",), "Tuwim, Łódź", dataset_name="people"),
    Question("When was the landing?", ("1969",), "July 20, 1969", dataset_name="dates"),
    Question("=Who is Bond?", ("agent",), "007", dataset_name="films"),
    Question("Who founded Brelvix?", invented=True, dataset_name="invented"),
]
MODEL_ANSWERS = {"Where was Tuwim born?": "Łódź", "When was the landing?": "1969-07-20"}


class GradingRun:
    """Grades fixed answers without a model, and writes grades.csv to `output_directory`."""

    def __init__(self, output_directory):
        self.path = output_directory / "grades.csv"

    def grade_questions(self, questions=QUESTIONS, correction_records=(), judge=None):
        """Run grading, and return the rows of grades.csv."""
        answers = [None if question.is_unanswerable else build_answers(question.text) for question in questions]
        extractor = SimpleNamespace(extract_questions=lambda _: ExtractionResult(questions, answers, None, [], "fp32"))
        build_graded_dataset(
            extractor, questions, LoadedDataset(questions, correction_records, []), Grader(judge), self.path.parent
        )
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def save_rows(self, rows, encoding="utf-8", **dialect):
        with self.path.open("w", encoding=encoding, errors="replace", newline="") as file:
            writer = csv.DictWriter(file, {column: None for row in rows for column in row}, **dialect)
            writer.writeheader()
            writer.writerows(rows)


def build_answers(question):
    texts = [MODEL_ANSWERS.get(question, "Smith")] * 6
    return ModelAnswers(
        question=compute_digest(question), setup="", answers=texts, tokens=1, log_probability=0, entropy=0
    )


def remove_checksums(rows):
    """Convert `rows` to the format of the first release, which had no checksums column."""
    return [{column: cell for column, cell in row.items() if column != "checksums"} for row in rows]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(ProbeDataset, "from_grades", lambda *_: None)
    return GradingRun(tmp_path)


@pytest.mark.parametrize(
    ("index", "column", "cell"),
    [
        (0, "question", "Who wrote Animal Farm?"),
        (0, "subject", "1985"),
        (0, "subject", ""),
        (0, "relation", "writer"),
        (0, "held_out", "false"),
        (0, "label", "knows"),
        (1, "set", "poets"),
        (1, "invented", "true"),
        (4, "question", "Who owns Brelvix?"),
        (4, "correct", "true"),
        (4, "answers", "Ida Voss"),
    ],
)
def test_edit_to_input_column_raises_with_line_and_column(run, index, column, cell):
    rows = run.grade_questions()
    rows[index][column] = cell
    run.save_rows(rows)
    original_content = run.path.read_bytes()
    with pytest.raises(DataError, match=f"grades.csv, line {index + 2}: '{column}' was edited"):
        run.grade_questions()
    assert run.path.read_bytes() == original_content


def test_edit_is_accepted_when_input_data_matches(run):
    rows = run.grade_questions()
    run.save_rows([rows[0] | {"subject": "Nineteen Eighty-Four"}, *rows[1:]])
    assert (
        run.grade_questions([replace(QUESTIONS[0], subject="Nineteen Eighty-Four")])[0]["subject"]
        == "Nineteen Eighty-Four"
    )


@pytest.mark.parametrize("convert_rows", [list, remove_checksums])
def test_user_columns_added_rows_and_edited_model_answers_are_preserved(run, convert_rows):
    rows = convert_rows(run.grade_questions())
    rows[0] |= {"My Notes": "ask Ida", "model_answer": "Smith (sic)"}
    rows[1] |= {"": "no heading", "correct": "false"}
    rows[4] |= {"My Notes": "real?"}
    run.save_rows([*rows[::-1], {"question": "A new one?"}])
    run.grade_questions(QUESTIONS[2:3])  # without the edited rows
    for _ in range(2):
        rows = run.grade_questions()
        assert [row["My Notes"] for row in rows] == ["ask Ida", "", "", "", "real?", ""]
        assert (rows[0]["model_answer"], rows[1][""], rows[1]["correct"]) == ("Smith (sic)", "no heading", "False")
        assert rows[5]["question"] == "A new one?"


def test_table_without_checksums_keeps_changed_cell_in_previous_column(run):
    rows = remove_checksums(run.grade_questions())
    run.save_rows([rows[0] | {"subject": "Orwell", "question": "Who wrote it?"}, *rows[1:]])
    for _ in range(2):
        row = run.grade_questions()[0]
        assert (row["subject"], row["previous_subject"], row["previous_question"]) == (
            "1984",
            "Orwell",
            "Who wrote it?",
        )


@pytest.mark.parametrize("convert_rows", [list, remove_checksums])
def test_excel_round_trip_is_not_detected_as_edit(run, caplog, convert_rows):
    original_rows = run.grade_questions()
    conversions = {"True": "TRUE", "False": "FALSE", "007": "7", "July 20, 1969": "20-Jul-69"}
    conversions |= {"1969-07-20": "20.07.1969"}
    rows = [
        {column: conversions.get(cell, cell) for column, cell in row.items()} for row in convert_rows(original_rows)
    ]
    run.save_rows(rows, encoding="cp1252", delimiter=";")
    assert b"?\xf3d?" in run.path.read_bytes()
    assert run.grade_questions() == original_rows
    assert not caplog.messages


@pytest.mark.parametrize("convert_rows", [list, remove_checksums])
def test_grader_change_is_not_detected_as_edit(run, caplog, convert_rows):
    rows = run.grade_questions()
    run.save_rows(convert_rows(rows))
    accepting_judge = SimpleNamespace(grade_cases=lambda cases: dict.fromkeys(cases, True))
    regraded_rows = run.grade_questions(judge=accepting_judge)
    assert (rows[0]["label"], regraded_rows[0]["label"], list(regraded_rows[0])) == (
        "doesnt_know",
        "knows",
        list(rows[0]),
    )
    assert not caplog.messages


def test_data_change_and_deleted_column_are_not_detected_as_edits(run):
    rows = run.grade_questions()
    run.save_rows([{column: cell for column, cell in row.items() if column != "relation"} for row in rows])
    [row] = run.grade_questions([replace(QUESTIONS[0], subject="Orwell", held_out=False, answers=("Smith",))])
    assert (row["subject"], row["relation"], row["held_out"]) == ("Orwell", "author", "False")
    assert (json.loads(row["answers"]), list(row)) == (["Smith"], list(rows[0]))


def test_grades_table_as_input_data_applies_edits_and_preserves_user_columns(run):
    rows = run.grade_questions()
    run.save_rows([rows[0] | {"subject": "Orwell", "notes": "checked", "correct": "true"}, *rows[1:]])
    for includes_edited_row in (True, False, True):
        dataset = load_dataset([run.path])
        questions = dataset.questions if includes_edited_row else QUESTIONS[1:]
        rows = run.grade_questions(questions, dataset.correction_records)
    assert [(row["subject"], row["correct"]) for row in rows if row["notes"]] == [("Orwell", "True")]
    assert len(rows) == len(QUESTIONS)


def test_grades_table_as_input_data_preserves_unknowable_rows(run):
    run.grade_questions([*QUESTIONS, Question("Who won today?", dataset_name="news", is_unknowable=True)])
    assert [row.text for row in load_dataset([run.path]).questions if row.is_unknowable] == ["Who won today?"]


def test_full_disk_leaves_table_unchanged_and_no_temporary_file(run):
    run.grade_questions()
    original_content = run.path.read_bytes()
    with limit_file_size(100), pytest.raises(OSError, match="too large"):
        run.grade_questions()
    assert {path: path.read_bytes() for path in run.path.parent.iterdir()} == {run.path: original_content}
