"""Tests of `Grader` with alias matching."""

import csv

import pytest

from foreknow.datafiles.questions import Question
from foreknow_training.datasets.keys import (
    compute_digest,
)
from foreknow_training.extraction.extractor import ExtractionResult, ModelAnswers
from foreknow_training.grading.grader import Grader, compute_answers_key
from foreknow_training.grading.grades_csv import (
    GRADES_FILE_NAME,
    extract_corrections,
    read_grades_table,
    write_grades_table,
)
from foreknow_training.grading.grades_merge import GRADE_KEY_COLUMN


def make_extraction_result(answers, references):
    model_answers = ModelAnswers(question="0", setup="0", answers=answers, tokens=1, log_probability=0, entropy=0)
    return ExtractionResult([Question("Which?", references)], [model_answers], None, ["0"], "fp32")


def grade_answer(answer, reference):
    (grade,) = Grader().grade_answers(make_extraction_result([answer], (reference,)), {})
    return grade.verdicts[0]


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("\u20135", "5"),
        (".5", "5"),
        ("5 million", "5"),
        ("twenty-one", "20"),
        ("five hundred", "5"),
        ("$5m", "5"),
        ("two and a half", "2"),
        ("1/2", "2"),
        ("three-fifths", "3"),
        ("9:30", "9"),
        ("1.2.3", "1.2"),
        ("10²", "102"),
        ("1½", "11"),
        ("1930s", "1930"),
        ("€5", "$5"),
        ("< 5", "> 5"),
        ("H2O", "2"),
    ],
)
def test_grader_rejects_different_number(answer, reference):
    assert not grade_answer(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("3.50", "3.5"),
        ("twenty-one", "21"),
        ("\u20135", "-5"),
        (".5", "0.5"),
        ("1.5 million", "1,500,000"),
        ("one point five million", "1,500,000"),
        ("two and a half million", "2500000"),
        ("minus forty", "-40"),
        ("-$5", "-5"),
        ("½", "0.5"),
        ("two thirds", "2/3"),
        ("one third", "1/3"),
        ("three quarters", "0.75"),
        ("the twenty-first century", "21st century"),
        ("nineteen eighty-four", "1984"),
        ("19.9 dollars", "$19.90"),
        ("20%", "20 percent"),
        ("09:30", "9:30"),
        ("42 kilometres", "42 km"),
        ("3", "3 years"),
        ("20 July 1969", "July 20, 1969"),
        ("Henry the Eighth", "Henry VIII"),
    ],
)
def test_grader_accepts_other_number_notation(answer, reference):
    assert grade_answer(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("C major", "A major"),
        ("B flat", "A flat"),
        ("B Block", "A Block"),
        ("O-", "O+"),
        ("F sharp", "F"),
        ("Not Rome", "Rome"),
        ("It isn't in Rome", "Rome"),
        ("Paris, not Rome", "Rome"),
        ("Neither Paris nor Rome", "Rome"),
        ("Rome is not the capital", "Rome"),
        ("Rome or Paris", "Rome"),
        ("1960, 1967, 1933", "1960"),
        ("West Virginia", "Virginia"),
        ("Equatorial Guinea", "Guinea"),
        ("Rocky II", "Rocky"),
        ("किम", "काम"),
    ],
)
def test_grader_rejects_answer_that_only_mentions_reference(answer, reference):
    assert not grade_answer(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("Vitamin A (retinol)", "Vitamin A"),
        ("Vitamin A is the one", "vitamin A"),
        ("Serbian", "Serbian language"),
        ("It is written in Serbian.", "Serbian language"),
        ("UK", "United Kingdom"),
        ("Texas, U.S.", "United States of America"),
        ("China", "People's Republic of China"),
        ("Thames River", "River Thames"),
        ("Mercury", "Mercury (planet)"),
        ("Portland", "Portland, Oregon"),
        ("Bach", "J. S. Bach"),
        ("It was van Gogh.", "Vincent van Gogh"),
        ("John Kennedy", "John F. Kennedy"),
        ("NATO", "North Atlantic Treaty Organization"),
        ("Engels and Marx", "Marx & Engels"),
        ("Spiderman", "Spider-Man"),
        ("cherries", "cherry"),
        ("sulphur", "sulfur"),
        ("Catholic", "Catholicism"),
    ],
)
def test_grader_accepts_equivalent_name(answer, reference):
    assert grade_answer(answer, reference)


def test_regrading_preserves_corrections_to_earlier_verdicts(tmp_path):
    extraction = make_extraction_result(["Not Rome", "It is Rome", "Roma", "Rome or Paris"], ("Rome",))
    # An earlier grader's verdicts were y, y, n, y. A user then corrected the second and the third.
    grade_key = f"yyny-{compute_answers_key(extraction.answers[0])}-{compute_digest(('Rome',))}"
    with (tmp_path / GRADES_FILE_NAME).open("w", newline="") as file:
        verdict_columns = ["correct", "correct_1", "correct_2", "correct_3"]
        header = ["question", "answers", "model_answer", *verdict_columns, GRADE_KEY_COLUMN]
        csv.writer(file).writerows([header, ["Which?", '["Rome"]', "Not Rome", True, False, True, True, grade_key]])
    for _ in range(2):
        saved_table = read_grades_table(tmp_path)
        grades = Grader().grade_answers(extraction, extract_corrections(saved_table.records))
        assert grades[0].verdicts == (False, False, True, False)
        write_grades_table(tmp_path, extraction, grades, saved_table, saved_table.records)


@pytest.mark.parametrize("reference", ["Mexico City", "Cold War", "Harvard University", "Los Angeles"])
def test_grader_rejects_last_word_of_place_or_institution_as_surname(reference):
    assert not grade_answer(reference.split()[-1], reference)
