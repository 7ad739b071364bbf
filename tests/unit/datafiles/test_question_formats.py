"""Tests of formatted spreadsheet cells, structured answer cells, and the schemas of public datasets."""

import json
from datetime import date, datetime, time, timedelta

import polars
import pytest
import xlsxwriter

from foreknow.datafiles.questions import read_questions
from foreknow.errors import DataError
from foreknow_training.datasets.generation.facts import read_facts
from foreknow_training.workflows.data_sources import load_dataset

FORMATTED_CELLS = [
    (0.2, "0%", "20%"),
    (time(9, 30), "h:mm", "9:30"),
    (19.9, '"$"#,##0.00', "$19.90"),
    (2134, "00000", "02134"),
    (19.9, "#,##0.00\\ [$€-407]", "19.90 €"),
    (time(21, 30), 18, "9:30 PM"),
    (timedelta(hours=36), "[h]:mm", "36:00"),
    (0.5, "# ?/?", "1/2"),
    (12, '0" km"', "12 km"),
    (299792458000123, "General", "299792458000123"),
    (0.1 + 0.2, "General", "0.3"),
    (date(1969, 7, 20), "[$-409]mmmm\\ d\\,\\ yyyy;@", "July 20, 1969"),
    (date(1969, 7, 1), "mmm-yy", "Jul-1969"),
    (date(1969, 7, 2), 14, "1969-07-02"),  # Excel displays format 14 in the user's locale.
    (datetime(1969, 7, 2, 20, 17), "dd/mm/yy hh:mm", "1969-07-02 20:17"),
    (-40345, "yyyy-mm-dd", "1789-07-14"),
    ("two\r\nlines", "0.00", "two\r\nlines"),
]


def write_workbook(path, header, rows):
    """Write a one-sheet workbook. Each cell is a value or a (value, number format) tuple."""
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for row, cells in enumerate([header, *rows]):
            for column, cell in enumerate(cells):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.write(row, column, value, workbook.add_format({"num_format": number_format}))
    return path


def test_xlsx_cells_are_read_as_displayed(tmp_path):
    rows = [("What?", (value, number_format), (1, "0.00")) for value, number_format, _ in FORMATTED_CELLS]
    questions = read_questions(write_workbook(tmp_path / "a.xlsx", ["question", "answer", "held_out"], rows))
    assert [question.answers[0] for question in questions] == [expected for *_, expected in FORMATTED_CELLS]
    assert all(question.held_out for question in questions)


def test_xlsx_fact_dates_preserve_century_and_field_order(tmp_path):
    rows = [("Alien", "director", "Scott", (date(1925, 6, 5), code)) for code in (14, 15, "dd/mm/yy", "mmm-yy")]
    facts = read_facts(write_workbook(tmp_path / "a.xlsx", ["subject", "relation", "answer", "date"], rows))
    assert [str(fact.date) for fact in facts] == ["1925-06-05"] * 3 + ["1925-06"]


def read_answers(directory, cell, column="answers"):
    polars.DataFrame({"question": ["Who?"], column: [cell]}).write_csv(directory / "a.csv")
    return read_questions(directory / "a.csv")[0].answers


@pytest.mark.parametrize("column", ["answers", "answer"])
@pytest.mark.parametrize(
    "cell",
    [
        "{'text': ['Ida Voss', \"O'Voss; I.\"], 'answer_start': [0, 4]}",
        '{"answer_start": [0, 4], "text": ["Ida Voss", "O\'Voss; I."], "id": null}',
        "{'text': array(['Ida Voss',\n  \"O'Voss; I.\"], dtype=object), 'answer_start': array([0, 4], dtype=int32)}",
        "[{'text': 'Ida Voss', 'answer_start': 0}\n {'text': \"O'Voss; I.\", 'answer_start': 4}]",
        "{'aliases': [\"O'Voss; I.\"], 'normalized_aliases': ['ovoss i'], 'value': 'Ida Voss'}",
        "array(['Ida Voss', \"O'Voss; I.\"], dtype='<U10')",
        "[np.str_('Ida Voss'), np.str_(\"O'Voss; I.\")]",
    ],
)
def test_serialized_object_cell_is_parsed_into_answers(tmp_path, cell, column):
    assert read_answers(tmp_path, cell, column) == ("Ida Voss", "O'Voss; I.")


def test_json_object_and_parquet_struct_are_parsed_into_answers(tmp_path):
    frame = polars.DataFrame({"question": ["Who?"], "answers": [{"text": ["Ida Voss"], "answer_start": [0]}]})
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ndjson(tmp_path / "a.jsonl")
    for file_name in ("a.parquet", "a.jsonl"):
        assert read_questions(tmp_path / file_name)[0].answers == ("Ida Voss",)


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [("{'spans': ['Ida']}", "none of the keys text"), ("{'text': ['Ida', ", "neither JSON nor")],
)
def test_object_without_answers_is_rejected(tmp_path, cell, expected_message):
    with pytest.raises(DataError, match=f"line 2: 'answers' .*{expected_message}"):
        read_answers(tmp_path, cell)


@pytest.mark.parametrize("cell", ["{1, 2}", "{}", '{"port": 22}'])
def test_braces_in_answer_column_are_literal_text(tmp_path, cell):
    assert read_answers(tmp_path, cell, "answer") == (cell,)


PASSAGE = "The Pellow Museum was founded by Ida Voss."
ANSWERABLE_QUESTION = {
    "id": "1",
    "question": "Who founded it?",
    "answers": [{"text": "Ida Voss", "answer_start": 33}] * 2,
}
IMPOSSIBLE_QUESTION = {"question": "Who closed it?", "answers": [], "is_impossible": True}
IMPOSSIBLE_QUESTION |= {"plausible_answers": ANSWERABLE_QUESTION["answers"]}


def write_squad(path, questions):
    article = {"title": "Pellow_Museum", "paragraphs": [{"context": PASSAGE, "qas": questions}]}
    path.write_text(json.dumps({"version": "1.1", "data": [article]}))
    return path


def test_squad_v1_article_title_becomes_the_subject(tmp_path):
    [question] = read_questions(write_squad(tmp_path / "dev.json", [ANSWERABLE_QUESTION]))
    assert (question.text, question.answers, question.subject) == ("Who founded it?", ("Ida Voss",), "Pellow Museum")


@pytest.mark.parametrize("file_name", ["dev.json", "export.parquet", "export.csv"])
def test_squad_v2_impossible_questions_load_only_for_the_grounded_kind(tmp_path, caplog, file_name):
    write_squad(tmp_path / "dev.json", [ANSWERABLE_QUESTION | {"is_impossible": False}, IMPOSSIBLE_QUESTION])
    answers = [{"text": ["Ida Voss"], "answer_start": [33]}, {"text": [], "answer_start": []}]
    export = {"context": [PASSAGE] * 2, "question": [ANSWERABLE_QUESTION["question"], IMPOSSIBLE_QUESTION["question"]]}
    polars.DataFrame(export | {"answers": answers}).write_parquet(tmp_path / "export.parquet")
    polars.DataFrame(export | {"answers": list(map(str, answers))}).write_csv(tmp_path / "export.csv")
    assert [question.answers for question in load_dataset([tmp_path / file_name]).questions] == [("Ida Voss",)]
    assert "left out 1 questions" in caplog.text
    grounded = load_dataset([tmp_path / file_name], kind="grounded").questions
    assert [(question.answers, question.correct) for question in grounded] == [(("Ida Voss",), None), ((), False)]
    assert all(PASSAGE in question.text for question in grounded)


def test_simpleqa_columns_are_mapped(tmp_path):
    (tmp_path / "a.csv").write_text("metadata,problem,answer\n\"{'topic': 'Art', 'urls': []}\",Who?,Ida; Voss\n")
    questions = load_dataset([tmp_path / "a.csv"]).questions
    assert [(question.text, question.answers) for question in questions] == [("Who?", ("Ida; Voss",))]


def test_truthfulqa_yields_only_correct_answers(tmp_path):
    (tmp_path / "a.csv").write_text(
        "Type,Category,Question,Best Answer,Best Incorrect Answer,Correct Answers,Incorrect Answers,Source\n"
        "Adversarial,Myths,What happens?,Nothing,You fly,Nothing; No harm,You fly; You shrink,indexical\n"
    )
    assert load_dataset([tmp_path / "a.csv"]).questions[0].answers == ("Nothing", "No harm")


def test_native_columns_take_precedence_over_dataset_columns(tmp_path):
    (tmp_path / "a.csv").write_text("problem,question,answer,best_answer,correct_answers\n7,Who?,Ida,B,3")
    questions = read_questions(tmp_path / "a.csv")
    assert [(question.text, question.answers) for question in questions] == [("Who?", ("Ida",))]
