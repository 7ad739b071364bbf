"""`ReplyEditor`. A segment that contains "BAD" is withheld, and every other span is a claim."""

import random

import pytest

from foreknow.claims.editor import ReplyEditor
from foreknow.claims.segmenter import Segmenter
from foreknow.claims.spans import find_spans
from foreknow.config import OMISSION_NOTICE
from foreknow.protocol.schemas import Claim

LINES = [
    "Ann won. Bob lost.",
    "Ann BAD. Bob lost.",
    "9. Ann",
    "10. BAD",
    "11. Bob:",
    "   - Ann",
    "   - BAD",
    "",
    "## Ann",
    "Facts:",
    "```\nos.path\n```",
    "```\nBAD\n```",
    "| Ann |",
    "| BAD |",
]


def edit_reply(text):
    editor, deltas = ReplyEditor(), []
    for segment in Segmenter().add_text(text, is_last=True):
        claims = [Claim(text=span.text, start=span.start, end=span.end, score=1) for span in find_spans(segment)]
        deltas += editor.add_segment(segment, claims, "BAD" in segment.text)
    deltas += editor.finish_reply()
    edited_text = "".join(delta.text for delta in deltas)
    assert all(edited_text[claim.start : claim.end] == claim.text for delta in deltas for claim in delta.claims)
    return edited_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("One. BAD two. Three.", "One. Three."),
        ("BAD one. Two.", "Two."),
        ("One.\n\nBAD two. Three.", "One.\n\nThree."),
        ("Books:\n\n1. BAD\n2. Emma\n3. BAD. It is long.\n   - Very\n4. Kim", "Books:\n\n1. Emma\n2. Kim"),
        ("1. Emma. BAD year.\n2. Kim", "1. Emma.\n2. Kim"),
        ("1. One:\n   - BAD\n2. Two:\n   1. BAD\n   2. Kim\n3. Three", "1. Two:\n   1. Kim\n2. Three"),
        ("Hello.\nBooks:\n- BAD\n- BAD\n\nEnjoy.", "Hello.\n\nEnjoy."),
        ("Hello. Use this:\n```py\nBAD()\n\nx = 1\n```", "Hello."),
        ("## One\nBAD.\n## Two\nBAD. Text.", "## Two\nText."),
        ("| A |\n|---|\n| BAD |\n| Kim |", "| A |\n|---|\n| Kim |"),
        ("Hello.\n| A |\n|---|\n| BAD |", "Hello."),
        ("Hello.\n| BAD |\n|---|\n| Kim |", "Hello."),
        ("BAD.\n~~~py\nx = 1", "~~~py\nx = 1\n~~~"),
        ("1. BAD\n2. Kim\n3.", "1. Kim"),
    ],
)
def test_rest_of_reply_stays_well_formed(text, expected):
    assert edit_reply(text) == f"{expected}\n\n{OMISSION_NOTICE}"


@pytest.mark.parametrize("text", ["BAD.", "Here they are:\n1. BAD\n2. BAD", '{\n"a": "Ann",\n"b": "BAD"\n}'])
def test_nothing_is_returned_if_only_a_lead_in_is_left(text):
    assert edit_reply(text) == ""


@pytest.mark.parametrize("seed", range(5))
def test_reply_changes_only_if_something_is_withheld(seed):
    generator = random.Random(seed)
    for _ in range(100):
        text = "\n".join(generator.choices(LINES, k=generator.randint(1, 8))).strip()
        edited_text = edit_reply(text)
        if "BAD" not in text:
            assert edited_text == text
        elif edited_text:
            assert edited_text.endswith(OMISSION_NOTICE)
            assert "BAD" not in edited_text
            assert edited_text.count("```") % 2 == 0
