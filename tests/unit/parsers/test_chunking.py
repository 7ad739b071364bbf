"""Tests of the chunking rules, which are the same for documents and for plain-text passages."""

import random
import re

import pytest

from foreknow.protocol.schemas import Source
from foreknow.text.chunking.chunker import MAX_CHUNK_CHARACTERS, MAX_PROSE_CHARACTERS, MAX_TABLE_CHARACTERS
from foreknow.text.passages import split_into_chunks
from tests.support.parsers.chunks import write_and_read_chunks

SENTENCE = "The server keeps each request in its queue until a worker is free."


def repeat_sentence(count):
    return " ".join([SENTENCE] * count)


@pytest.fixture(params=["a.md", "a.txt", "passage"])
def chunk_text(request, tmp_path):
    if request.param == "passage":
        return lambda text: [chunk.text for chunk in split_into_chunks(Source(text=text))]
    return lambda text: [chunk for _, chunk in write_and_read_chunks(tmp_path, text, request.param)]


def test_prose_is_split_at_sentences_without_a_short_remainder(chunk_text):
    assert chunk_text(repeat_sentence(10)) == [repeat_sentence(5)] * 2


def test_table_rows_keep_the_header_in_small_chunks(chunk_text):
    rows = "".join(f"| --option-{number} | {number} |\n" for number in range(24))
    chunks = chunk_text(f"| Option | Default |\n|---|---|\n{rows}")
    assert "\n".join(chunks).split("\n") == [f"Option: --option-{number} | Default: {number}" for number in range(24)]
    assert max(map(len, chunks)) <= MAX_TABLE_CHARACTERS


@pytest.mark.parametrize(
    "table", ["Name  Port\n----  ----\nssh   22", "+------+------+\n| Name | Port |\n+======+======+\n| ssh  | 22   |"]
)
def test_aligned_and_grid_tables_in_plain_text_keep_the_header(table):
    assert split_into_chunks(Source(text=table)) == [Source(text="Name: ssh | Port: 22")]


def test_long_row_repeats_its_first_cell(chunk_text):
    chunks = chunk_text(f"| Option | Meaning |\n|---|---|\n| --queue | {repeat_sentence(12)} |")
    assert len(chunks) == 2 and all(chunk.startswith("Option: --queue\n") for chunk in chunks)


def test_code_stays_with_its_introduction(chunk_text):
    code = "# comment\n\n" + "if ready:\n    serve()\n" * 40
    chunks = chunk_text(f"{repeat_sentence(9)} Start it with:\n\n~~~python\n{code}~~~")
    assert chunks[-1].endswith(f"Start it with:\n\n```\n{code}```")


@pytest.mark.parametrize("template", ["```\n{}```", "{}"])
def test_long_code_or_list_repeats_its_introduction(chunk_text, template):
    lines = [f"{number}. Restart the worker number {number}." for number in range(1, 80)]
    chunks = chunk_text("To upgrade:\n\n" + template.format("\n".join(lines) + "\n"))
    assert len(chunks) == 3 and all(chunk.startswith("To upgrade:\n") for chunk in chunks)
    assert re.findall(r"\d+\. .*", "\n".join(chunks)) == lines
    assert all(chunk.count("```") == template.count("```") for chunk in chunks)


@pytest.mark.parametrize("template", ["--max-queue\n    {}", "  --max-queue   {}", "--max-queue\n\n    {}"])
def test_long_description_repeats_its_option(template):
    chunks = split_into_chunks(Source(text=template.format(repeat_sentence(12))))
    assert [chunk.text for chunk in chunks] == [f"--max-queue\n{repeat_sentence(6)}"] * 2


def test_passage_headings_are_repeated_in_the_text():
    chunks = split_into_chunks(Source(title="T", text=f"# Queues\n{repeat_sentence(12)}", url="u"))
    assert chunks == [Source(title="T", text=f"Queues\n{repeat_sentence(6)}", url="u")] * 2


def test_short_passage_is_unchanged():
    source = Source(text="Holiday: 27 days\nSickness: 12 days\n* a  b")
    assert split_into_chunks(source) == [source]


def test_plain_text_titles_and_literal_blocks_are_detected(tmp_path):
    text = "Guide\n=====\n\nSetup\n~~~~~\nRun this:\n\n    ./configure --prefix=/usr\n\n    make -j4\n\nDone."
    expected = "Run this:\n\n```\n./configure --prefix=/usr\n\nmake -j4\n```\n\nDone."
    assert write_and_read_chunks(tmp_path, text, "a.txt") == [("Guide: Setup", expected)]


@pytest.mark.parametrize(
    ("headings", "expected"),
    [
        (["Chapter 3. Setup", "3.1 Ports ¶"], "Setup: Ports"),
        (["1 Radio", "2.0 release", "30 day returns"], "Radio: 2.0 release: 30 day returns"),
        (["1 Radio", "5 GHz band"], "Radio: 5 GHz band"),
        (["Logging", "Logging options", "Logging options"], "Logging options"),
        (["a" * 60, "b" * 60, "Ports"], f"{'b' * 60}: Ports"),
    ],
)
def test_title_is_a_short_heading_path(tmp_path, headings, expected):
    text = "".join(f"{'#' * level} {heading}\n" for level, heading in enumerate(headings, 1))
    assert write_and_read_chunks(tmp_path, f"{text}Text.") == [(expected, "Text.")]


def generate_text(rng):
    """Return a text of random structure in which each word `wN` occurs once."""
    words = (f"w{number}" for number in range(10**6))

    def generate_line():
        return " ".join(next(words) + rng.choice(["", "", "", ".", ":"]) for _ in range(rng.choice([1, 3, 12, 150])))

    templates = ["@", "@\n@", "- @\n- @", "1. @\n\n   @", "```\n@\n@\n```", "@\n    @", "    @", "-a  @"]
    templates.append("| a | b |\n|---|---|\n| @ | @ |")
    return re.sub("@", lambda _: generate_line(), "\n\n".join(rng.choices(templates, k=8)))


def test_random_texts_lose_no_word_and_respect_the_limits(chunk_text):
    for seed in range(40):
        text = generate_text(random.Random(seed))
        chunks = chunk_text(text)
        assert set(re.findall(r"w\d+", " ".join(chunks))) == set(re.findall(r"w\d+", text)), seed
        for chunk in chunks:
            has_listing = re.search(r"^ *(?:```|- |\d\. )", chunk, re.MULTILINE)
            assert len(chunk) <= (MAX_CHUNK_CHARACTERS if has_listing else MAX_PROSE_CHARACTERS), seed
