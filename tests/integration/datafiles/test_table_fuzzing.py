"""Fuzz tests: `read_questions` returns valid questions or raises `DataError` for any file content."""

import io
import json
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import polars
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foreknow.datafiles.questions import read_questions
from foreknow.errors import DataError
from tests.support.paths import GOLDEN

FRAME = polars.DataFrame({"question": ["Who?", "Why?"], "answer": [0.5, 1989.0]})
SHEET_MEMBER_NAME = "xl/worksheets/sheet1.xml"
TOKENS = [*",;\t|\"'\n\r []{}:\\\0\x1f\ufeffé1", "question", "answers", "problem", "```", "array([", "'text':", "1e999"]
KEYS = st.sampled_from(["question", "answers", "answer", "text", "data", "paragraphs", "qas", "title", "invented"])
TEXTS = st.lists(st.sampled_from(TOKENS), max_size=20).map("".join)
JSON_VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=8,
)
# Each mutation replaces up to 8 bytes at a relative position.
MUTATIONS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=3) | TEXTS.map(str.encode)), min_size=1, max_size=3
)


@cache
def build_sample_file(suffix):
    buffer = io.BytesIO()
    (FRAME.write_excel if suffix == ".xlsx" else FRAME.write_parquet)(buffer)
    return buffer.getvalue()


def rewrite_workbook(member_name, transform):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(build_sample_file(".xlsx"))) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            target.writestr(name, transform(source.read(name)) if name == member_name else source.read(name))
    return buffer.getvalue()


def mutate_bytes(data, mutations):
    for position, length, replacement in mutations:
        index = int(position * len(data))
        data = data[:index] + replacement + data[index + length :]
    return data


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzzing")

    def write_and_read(suffix, content):
        (directory / f"a{suffix}").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_questions(directory / f"a{suffix}")

    return write_and_read


def assert_parses_or_raises_data_error(read_content, suffix, content):
    with suppress(DataError):
        questions = read_content(suffix, content)
        assert questions and all(question.text and all(question.answers) for question in questions)


@given(st.sampled_from([".csv", ".txt", ".jsonl"]), st.sampled_from(["", "question\tanswers\nWho?\t"]), TEXTS)
def test_arbitrary_text_parses_or_raises_data_error(read_content, suffix, prefix, text):
    assert_parses_or_raises_data_error(read_content, suffix, prefix + text)


@given(JSON_VALUES)
def test_arbitrary_json_parses_or_raises_data_error(read_content, value):
    for document in (value, {"question": "Who?", "answers": value}, {"data": [{"paragraphs": value}]}):
        assert_parses_or_raises_data_error(read_content, ".json", json.dumps(document))
    assert_parses_or_raises_data_error(read_content, ".tsv", f"question\tanswers\nWho?\t{value!r}")


@given(st.sampled_from(["decisions.csv", "decisions.jsonl", "questions.csv"]), MUTATIONS)
def test_mutated_text_file_parses_or_raises_data_error(read_content, name, mutations):
    assert_parses_or_raises_data_error(
        read_content, Path(name).suffix, mutate_bytes((GOLDEN / name).read_bytes(), mutations)
    )


@settings(max_examples=20)
@given(st.sampled_from([".xlsx", ".parquet"]), MUTATIONS)
def test_mutated_binary_file_parses_or_raises_data_error(read_content, suffix, mutations):
    assert_parses_or_raises_data_error(read_content, suffix, mutate_bytes(build_sample_file(suffix), mutations))


@settings(max_examples=20)
@given(st.sampled_from([SHEET_MEMBER_NAME, "xl/styles.xml", "xl/workbook.xml"]), MUTATIONS)
def test_mutated_workbook_member_parses_or_raises_data_error(read_content, name, mutations):
    assert_parses_or_raises_data_error(
        read_content, ".xlsx", rewrite_workbook(name, lambda xml: mutate_bytes(xml, mutations))
    )


ANSWERS_PREFIX = "question\tanswers\nWho?\t"
INVALID_FILES = {
    "nested_json": (".json", "[" * 1_000_000, "line 1: JSON nested too deeply"),
    "long_integer": (".json", '{"question": ' + "9" * 5000 + "}", "integer with too many digits"),
    "long_hexadecimal": (".tsv", ANSWERS_PREFIX + "{'text': 0x" + "f" * 9000 + "}", "line 2: 'answers'"),
    "nested_object": (".tsv", ANSWERS_PREFIX + "{'text':" * 1000, "line 2: 'answers' starts like an object"),
    "nested_operators": (".tsv", ANSWERS_PREFIX + "{'text':" + "-" * 100_000 + "1}", "starts like an object"),
    "nul_in_object": (".tsv", ANSWERS_PREFIX + "{'text': 'a\0'}", "starts like an object"),
    "incomplete_squad": (".json", '{"data": [{"paragraphs": [{"context": "x"}]}]}', "SQuAD's layout.*qas"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_pathological_file_error_names_the_cause(read_content, name):
    suffix, content, expected_message = INVALID_FILES[name]
    with pytest.raises(DataError, match=expected_message):
        read_content(suffix, content)


def test_deeply_nested_brackets_in_a_cell_are_literal_text(read_content):
    assert read_content(".tsv", ANSWERS_PREFIX + "[" * 1_000_000)[0].answers == ("[" * 1_000_000,)


def test_sheet_with_understated_dimensions_is_read_completely(read_content):
    workbook = rewrite_workbook(SHEET_MEMBER_NAME, lambda xml: xml.replace(b'ref="A1:B3"', b'ref="A1"'))
    questions = read_content(".xlsx", workbook)
    assert [(question.text, len(question.answers)) for question in questions] == [("Who?", 1), ("Why?", 1)]


@pytest.mark.parametrize(
    ("limit_name", "expected_message"),
    [("_MAX_SHEET_ROWS", "row number above 2"), ("_MAX_UNCOMPRESSED_BYTES", "decompresses to over")],
)
def test_workbook_exceeding_a_limit_is_rejected(read_content, monkeypatch, limit_name, expected_message):
    monkeypatch.setattr(f"foreknow.datafiles.tables.binary.{limit_name}", 2)
    with pytest.raises(DataError, match=expected_message):
        read_content(".xlsx", build_sample_file(".xlsx"))
