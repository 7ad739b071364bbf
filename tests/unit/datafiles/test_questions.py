"""Tests of `read_questions`: file formats, encodings, delimiters and error messages."""

import csv
import json

import polars
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from foreknow.datafiles.questions import read_questions
from foreknow.errors import DataError

EXPECTED_ROWS = [("Who wrote “Émile”, and why?", ("Rousseau",)), ("When did the Wall fall?", ("1989",))]
CSV_TEXT = 'question,answer\n"Who wrote “Émile”, and why?",Rousseau\nWhen did the Wall fall?,1989\n'
TSV_TEXT = "question\tanswer\nWho wrote “Émile”, and why?\tRousseau\nWhen did the Wall fall?\t1989\n"
JSON_ROWS = [
    {"Question": EXPECTED_ROWS[0][0], "answers": ["Rousseau"]},
    {"question": EXPECTED_ROWS[1][0], "answer": 1989.0},
]


def write_and_read(directory, file_name, content):
    (directory / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(question.text, question.answers) for question in read_questions(directory / file_name)]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("plain.csv", CSV_TEXT),
        ("WINDOWS.CSV", CSV_TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("old-mac.csv", CSV_TEXT.replace("\n", "\r")),
        ("semicolons.csv", "sep=;\n" + TSV_TEXT.replace("\t", ";")),
        ("excel-windows.csv", CSV_TEXT.replace("\n", "\r\n").encode("cp1252")),
        ("excel-european.csv", ("sep=;\n" + TSV_TEXT.replace("\t", ";")).replace("\n", "\r\n").encode("cp1252")),
        ("titled.csv", "Question, by question\n\n" + CSV_TEXT.replace("question,answer", " Question , ANSWER ")),
        ("gaps.csv", CSV_TEXT.replace("\n", ",,\n,,,\n\n")),
        ("joined.csv", CSV_TEXT.replace("When", "question,answer\nWhen")),
        ("pasted.csv", "```csv\n" + CSV_TEXT.replace("the Wall", "the\xa0Wall").replace("É", "E\u0301") + "```\n"),
        ("tabs.tsv", TSV_TEXT),
        ("excel-unicode.txt", TSV_TEXT.encode("utf-16")),
        ("lines.jsonl", "\n\n".join(map(json.dumps, JSON_ROWS))),
        ("lines.json", "\n".join(map(json.dumps, JSON_ROWS))),
        ("list.json", json.dumps(JSON_ROWS, indent=2)),
        ("wrapped.json", json.dumps({"data": JSON_ROWS})),
    ],
)
def test_text_formats_parse_to_the_same_rows(tmp_path, file_name, content):
    assert write_and_read(tmp_path, file_name, content) == EXPECTED_ROWS


WESTERN_WORDS = ["Café", "Zürich", "São Paulo", "¿Quién?", "Ångström", "Straße", "€5", "£20", "naïve", "Ærø", "œuvre"]
WESTERN_WORDS += ["Þór", "20 °C", "½", "señor", "città", "Škoda", "à", "km²", "“Hey”", "it\u2019s", "1914\u20131918"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_short_western_european_files_are_decoded_exactly(tmp_path, encoding):
    for word in WESTERN_WORDS:
        content = f"question;answer\r\nWho?;{word}\r\n".encode(encoding)
        assert write_and_read(tmp_path, "a.csv", content) == [("Who?", (word,))]


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1250", "Która rzeka przepływa przez największe miasto Śląska?"),
        ("cp1251", "Кто написал поэму?"),
        ("cp932", "日本の首都はどこですか"),
    ],
)
def test_other_windows_code_pages_are_detected(tmp_path, encoding, question):
    assert write_and_read(tmp_path, "a.csv", f"question\r\n{question}\r\n".encode(encoding)) == [(question, ())]


def test_parquet_and_xlsx_parse_to_the_same_rows(tmp_path):
    frame = polars.DataFrame(
        {"question": [text for text, _ in EXPECTED_ROWS], "answers": [list(answers) for _, answers in EXPECTED_ROWS]}
    )
    frame.write_parquet(tmp_path / "a.parquet")
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Nothing here")
        sheet = workbook.add_worksheet("Quiz")
        sheet.write(1, 0, "Our quiz")
        for row, cells in {
            3: ["Question", "Answer"],
            4: [EXPECTED_ROWS[0][0], "Rousseau"],
            6: [EXPECTED_ROWS[1][0], 1989],
        }.items():
            sheet.write_row(row, 1, cells)
    for file_name in ("a.parquet", "a.xlsx"):
        questions = read_questions(tmp_path / file_name)
        assert [(question.text, question.answers) for question in questions] == EXPECTED_ROWS
    assert questions[1].location.endswith("sheet Quiz, row 7")


@pytest.mark.parametrize(
    "cell", ['["Rome", "Roma"]', "['Rome', 'Roma']", "['Rome' 'Roma']", "Rome | Roma", "Rome;Roma"]
)
def test_answers_cell_is_parsed_as_a_list(tmp_path, cell):
    assert write_and_read(tmp_path, "a.tsv", f"question\tanswers\nWhere?\t{cell}") == [("Where?", ("Rome", "Roma"))]


def test_single_column_file_preserves_commas_and_quotes(tmp_path):
    lines = ['"Hey Jude" is by whom?', "Paris, Texas; where?"]
    for file_name, header in (("a.txt", ""), ("a.csv", "question\n")):
        assert write_and_read(tmp_path, file_name, header + "\n".join(lines)) == [(line, ()) for line in lines]


def test_null_like_answers_are_preserved(tmp_path):
    rows = write_and_read(tmp_path, "a.csv", "question,answer\na,0\nb,NA\nc,None\nd,007\ne,[REC]")
    assert [answers for _, answers in rows] == [("0",), ("NA",), ("None",), ("007",), ("[REC]",)]


CELL_TEXTS = st.text(",;\t|\"'\n aé1", max_size=10).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert [(question.text, *question.answers) for question in read_questions(path)] == rows


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.csv", "prompt,answer\na,b", "no column named 'question'; it starts with 'prompt,answer'"),
        ("a.csv", "question,answer\n", "contains no questions"),
        ("a.csv", "Title\nquestion,answer\na,b\n,c", "line 4: 'question' is missing"),
        ("a.csv", "question,answer\nWho, me?,you", "line 2: 3 cells but 2 columns"),
        ("a.csv", 'question,answer\n"a,b\nc,d', "line 2: can't be split"),
        ("a.csv", "question,answer,Answer\na,b,c", "two columns are named 'answer'"),
        ("a.csv", "question,invented\na,maybe", "line 2: 'invented' must be true or false"),
        ("a.csv", b"\xef\xbb\xbfquestion\nCaf\xe9?", "line 2: the text is not UTF-8"),
        ("a.csv", b"question\n" + "Émile à Zürich\n".encode() * 20 + b"caf\xe9 x\n", "encoding is ambiguous"),
        ("a.jsonl", '{"question": "a"}\n\n{"question": b}', "line 3: not valid JSON"),
        ("a.jsonl", '{"question": "a"}\n\n{"question": ["b"], "answer": 1}', "line 3: 'question' must be text"),
        ("a.jsonl", '{"question": "\\ud83d"}', "line 1: .* surrogate"),
        ("a.json", '[{"question": "a"}, 7]', "item 2: expected an object"),
        ("a.xlsx", "question", "not a readable .xlsx file"),
        ("a.pdf", "question", "can't read .pdf files"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, file_name, content, expected_message):
    with pytest.raises(DataError, match=expected_message):
        write_and_read(tmp_path, file_name, content)
