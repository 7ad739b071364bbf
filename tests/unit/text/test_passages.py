"""Tests of chunking and chunk ranking."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.protocol.schemas import Source
from foreknow.text.chunking.chunker import MAX_CHUNK_CHARACTERS
from foreknow.text.passages import (
    select_top_chunks,
    split_into_chunks,
    split_sentences,
)

TEXTS = st.lists(st.sampled_from(["word ", "J. ", "End. ", "\n", "\n\n", "é", "x" * 700, "a-b ", "9.5 "]), max_size=400)


@given(TEXTS.map("".join))
def test_chunks_respect_the_length_limit_and_splitting_preserves_text(text):
    chunks = split_into_chunks(Source(text=text))
    assert all(0 < len(chunk.text) <= MAX_CHUNK_CHARACTERS for chunk in chunks)
    assert "".join("".join(chunk.text for chunk in chunks).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Lee met Mrs. Moss in St. Louis. ", "They left."],
        ["It is by J. R. Tolkien. ", "Is it?\n", "Yes"],
        ["He came first. ", "She used ATMs. ", "Done."],
    ],
)
def test_split_sentences_keeps_titles_and_initials_with_their_name(expected):
    assert split_sentences("".join(expected)) == expected


def test_relevant_chunk_of_a_long_passage_is_ranked_first():
    long_passage = Source(
        title="Shop", text="We sell many fine things. " * 200 + "Refunds take nine days. " + "Come again. " * 99
    )
    first, second, _ = select_top_chunks("How long do refunds take?", [long_passage, Source(text="Another.")], 3)
    assert "nine days" in first.text
    assert (first.title, second.text) == ("Shop", "Another.")
