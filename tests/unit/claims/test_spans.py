"""Segments and candidate spans."""

import random

import pytest

from foreknow.claims.segmenter import Segmenter
from foreknow.claims.spans import find_spans

FRAGMENTS = [
    "Dr. ",
    "J. ",
    "Ann",
    " was here",
    ". ",
    "! ",
    '"',
    "\n",
    "\n\n",
    "1. ",
    "- ",
    "```",
    "py\n",
    "{",
    '"a": 1',
    "}",
    " ",
    "3.5",
    "\u3002",
]


def split_segments(text):
    return Segmenter().add_text(text, is_last=True)


def list_spans(text):
    spans = [span for segment in split_segments(text) for span in find_spans(segment)]
    assert all(text[span.start : span.end] == span.text for span in spans)
    return [(span.text, span.kind) for span in spans]


@pytest.mark.parametrize(
    "expected",
    [
        ["It is 3.5 m tall.", "Dr. J. R. Smith built it."],
        ['He wrote "Emma."', "It sold well!", "Really?", "Yes"],
        ["1. First item.", "More on it.", "2. Second"],
        ["It is in the U.S. state of Ohio, e.g. near Akron."],
    ],
)
def test_sentences_end_at_punctuation_but_not_at_abbreviations(expected):
    text = " ".join(expected).replace(" 2. ", "\n2. ")
    assert [segment.text for segment in split_segments(text)] == expected


def test_code_block_and_json_are_one_segment_each():
    blocks = ["Use:", "````md\n```py\na. B\n```\n````", '{"a": "One. Two",\n "b": 1}', "[Name] left.", "```\nx. Y"]
    segments = split_segments("\n".join(blocks))
    assert [segment.text for segment in segments] == blocks
    assert [segment.kind for segment in segments] == ["text", "code", "json", "text", "code"]


@pytest.mark.parametrize("seed", range(5))
def test_segments_add_up_to_the_text_however_it_is_streamed(seed):
    generator = random.Random(seed)
    for _ in range(100):
        text = "".join(generator.choices(FRAGMENTS, k=25)).strip()
        segmenter = Segmenter()
        streamed = [segment for character in text for segment in segmenter.add_text(character)]
        streamed += segmenter.add_text("", is_last=True)
        assert streamed == split_segments(text)
        assert "".join(segment.separator + segment.text for segment in streamed) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Mozart was an Austrian composer, born in 1756.",
            [("Mozart", "name"), ("Austrian", "name"), ("1756", "date")],
        ),
        ("It's by J.R.R. Tolkien of the US.", [("J.R.R. Tolkien of the US", "name")]),
        ("He met \u00c9mile Zola's son on May 5, 1902.", [("\u00c9mile Zola", "name"), ("May 5, 1902", "date")]),
        ("2. It has 1,200 rooms and three moons", [("1,200", "number"), ("three", "number")]),
        (
            'See "The Big Sleep," or https://a.org/b.',
            [("See", "name"), ("The Big Sleep", "citation"), ("https://a.org/b", "citation")],
        ),
        ("It calls `fit` and np.linalg.inv(x).", [("fit", "identifier"), ("np.linalg.inv", "identifier")]),
        ("```\nimport os\nos.getcwd('a.txt', 5)  # Bob\n```", [("os", "identifier"), ("os.getcwd", "identifier")]),
        ("```\nfrom a import b as c, d\nf(x, y)\n```", [("a", "identifier"), ("b", "identifier"), ("d", "identifier")]),
        ('{"Born": "1756", "city": "Salzburg"}', [("1756", "date"), ("Salzburg", "name")]),
    ],
)
def test_spans_are_found_with_their_kind(text, expected):
    assert list_spans(text) == expected
