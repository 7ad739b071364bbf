"""Tests of `foreknow questions` and `foreknow statements`, date parsing and synthetic names."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.datafiles.questions import read_questions, read_statements
from foreknow.errors import DataError
from foreknow_training.datasets.generation.dates import parse_date_column
from foreknow_training.datasets.generation.facts import read_facts
from foreknow_training.datasets.generation.famous_facts import (
    FAMOUS_FACTS_PATH,
    load_famous_questions,
    load_famous_statements,
)
from foreknow_training.datasets.generation.synthetic_entities import generate_synthetic_names
from foreknow_training.metrics.answer_matching import contains_reference
from tests.support.servers import invoke_cli

# In the export format of the Wikidata Query Service.
FACTS_TABLE = """subject,relation,answer,date
Blade Runner,director,Ridley Scott,1982-06-25T00:00:00Z
The Matrix,director,Lana Wachowski,1999-03-31T00:00:00Z
The Matrix,director,Lilly Wachowski,1999-03-24T00:00:00Z
"I, Robot",director,Alex Proyas,
Blade Runner,composer,Vangelis,1982-06-25T00:00:00Z
"""


@pytest.fixture
def generate_rows(tmp_path):
    """Return a function that runs a command on a facts table, and returns the output rows."""

    def run_command(*options, table=FACTS_TABLE, command="questions"):
        (tmp_path / "facts.csv").write_text(table)
        invoke_cli(command, tmp_path / "facts.csv", "--out", tmp_path / "output.jsonl", *options)
        return list(map(json.loads, (tmp_path / "output.jsonl").read_text().splitlines()))

    return run_command


def test_questions_command_accepts_wikidata_export(generate_rows, tmp_path):
    rows = generate_rows()
    assert Counter("invented" in row for row in rows) == {False: 4 * 4, True: 4 * 4}
    assert {
        "question": "What is the director of The Matrix?",
        "answers": ["Lana Wachowski", "Lilly Wachowski"],
        "subject": "The Matrix",
        "relation": "director",
        "date": "1999-03-24",
    } in rows
    assert [question.invented for question in read_questions(tmp_path / "output.jsonl")] == [False, True] * 16


def test_relation_names_are_case_insensitive(generate_rows):
    assert generate_rows(table=FACTS_TABLE.replace("director,Lilly", "Director,Lilly")) == generate_rows()


def test_synthetic_question_uses_same_template_and_has_no_answer(generate_rows):
    rows = generate_rows(
        "--wording", "Director=Who directed {Subject}?", "--wording", "Tell me {subject}'s {relation}."
    )
    assert [row["question"].replace(row["subject"], "_") for row in rows] == [
        *["Who directed _?"] * 6,
        *["Tell me _'s composer."] * 2,
    ]
    assert rows[1]["subject"] == rows[7]["subject"] != "Blade Runner"
    assert "answers" not in rows[1]
    assert len(generate_rows("--per-fact", 1, "--no-invented")) == 4


def test_extra_columns_fill_placeholders_as_literal_text(generate_rows, tmp_path):
    table = (
        "Moves\n\nSubject;Relation;Answer;From Club;label\n{from_club};move;Roma;\\1;x\n{from_club};move;Inter;Ajax;x\n"
    )
    (tmp_path / "w.csv").write_text("relation,wording\nmove,Where did {subject} go from {from club}?")
    rows = generate_rows("--wordings", tmp_path / "w.csv", "--no-invented", table=table)
    assert [(row["question"], row["answers"], row["from_club"], "label" in row) for row in rows] == [
        ("Where did {from_club} go from \\1?", ["Roma"], "\\1", False),
        ("Where did {from_club} go from Ajax?", ["Inter"], "Ajax", False),
    ]


@pytest.mark.parametrize(
    ("options", "table", "expected_message"),
    [
        (["--wording", "Who?"], FACTS_TABLE, r"needs \{subject\}"),
        (["--wording", "Who made {subject} in {year}?"], FACTS_TABLE, "line 2: .* needs 'year'"),
        (["--wording", "directer=Who made {subject}?"], FACTS_TABLE, "no fact has the relation 'directer'"),
        (["--wording", "{subject} is by {answer}."], FACTS_TABLE, "no wording is a question"),
        ([], "subject,relation,answer\nAlien,director,", "line 2: 'answer' is missing"),
        ([], "subject,answer\nAlien,Scott", "line 2: 'relation' is missing"),
        ([], "subject,relation,answer\nhttp://www.wikidata.org/entity/Q1,a,b", "select its label"),
        ([], "subject,relation,answer,date\nAlien,a,b,05/06/1979", "line 2: the day/month order of '05/06/1979'"),
        (["--out", "questions.csv"], FACTS_TABLE, "ends in .jsonl"),
    ],
)
def test_invalid_input_is_reported_and_no_file_is_written(generate_rows, tmp_path, options, table, expected_message):
    with pytest.raises(DataError, match=expected_message):
        generate_rows(*options, table=table)
    assert not (tmp_path / "output.jsonl").exists()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2024", "2024-02", "March 2024", "2024-03-04", None], ["2024", "2024-02", "2024-03", "2024-03-04", "None"]),
        (["4 March 2024", "Mar 4, 2024", "2024/3/4", "20240304", "+2024-03-04T00:00:00Z"], ["2024-03-04"] * 5),
        (["04/03/2024", "25.12.2023"], ["2024-03-04", "2023-12-25"]),
        (["03/04/2024", "12/25/2023"], ["2024-03-04", "2023-12-25"]),
        (["04/04/2024"], ["2024-04-04"]),
    ],
)
def test_parse_date_column_accepts_common_formats(cells, expected):
    assert list(map(str, parse_date_column([("line 2", cell) for cell in cells]))) == expected


@pytest.mark.parametrize(
    "cells", [["45355"], ["03/04/05"], ["soon"], ["2024-13-01"], ["1/2/2024", "13/1/2024", "1/13/2024"]]
)
def test_parse_date_column_rejects_invalid_and_ambiguous_dates(cells):
    with pytest.raises(DataError, match=f"line 2: .*{cells[0]}"):
        parse_date_column([("line 2", cell) for cell in cells])


def test_minimal_pairs_differ_only_in_answer(generate_rows, tmp_path, caplog):
    templates = ("{subject} is by {answer}.", "{subject} isn't by {answer}.")
    rows = generate_rows("--wording", templates[0], "--wording", templates[1], command="statements")
    matrix_statements = [(row["statement"], row["label"]) for row in rows if row["subject"] == "The Matrix"]
    assert {("The Matrix is by Lana Wachowski.", True), ("The Matrix isn't by Lana Wachowski.", False)} < set(
        matrix_statements
    )
    assert all(label == (("Wachowski" in text) != ("isn't" in text)) for text, label in matrix_statements)
    assert "Skipped 1 facts" in caplog.text  # the only composer
    assert Counter(row.correct for row in read_statements(tmp_path / "output.jsonl")) == {True: 8, False: 8, None: 8}


def get_character_class(character):
    if character.isdigit():
        return "9"
    if character.isalpha():
        return "A" if character.isupper() else "a"
    return character


def get_character_classes(name):
    return list(map(get_character_class, name))


@given(st.sets(st.from_regex(r"[A-ZÉЖ][a-zéж]{1,9}([ -]([A-Z][a-z]{0,6}|of|[1-9]\d\d))?", fullmatch=True), min_size=1))
def test_synthetic_names_are_new_deterministic_and_keep_character_classes(names):
    synthetic_names = generate_synthetic_names(dict.fromkeys(names, "category"))
    assert synthetic_names.keys() == names and not names & set(synthetic_names.values())
    assert all(
        get_character_classes(name) == get_character_classes(synthetic_name)
        for name, synthetic_name in synthetic_names.items()
    )
    assert synthetic_names == generate_synthetic_names(dict.fromkeys(reversed(list(names)), "category"))


def test_synthetic_name_is_not_prefix_or_suffix_of_real_name():
    real_names = {
        fact.subject
        for fact in read_facts(FAMOUS_FACTS_PATH)
        if fact.dataset_name == "countries" and " " not in fact.subject
    }
    for synthetic_name in generate_synthetic_names(dict.fromkeys(real_names, "country")).values():
        assert not any(name.startswith(synthetic_name) or name.endswith(synthetic_name.lower()) for name in real_names)


def test_famous_examples_are_balanced_and_true_statements_contain_reference():
    assert Counter(row.invented for row in load_famous_questions()) == {False: 2400, True: 2400}
    references = {(fact.subject, fact.relation): fact.answers for fact in read_facts(FAMOUS_FACTS_PATH)}
    for row in load_famous_statements():
        if row.correct and not re.search(r"\bnot\b", row.text):
            assert contains_reference(row.text, references[row.subject, row.relation]), row.text
