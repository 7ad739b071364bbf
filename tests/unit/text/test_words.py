"""Tests of named entity and identifier extraction."""

import pytest

from foreknow.text.words import append_camel_case_parts, extract_entities, extract_identifiers


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Who directed Sint?", ["Sint"]),
        ('Who wrote the book "The Lives of Others"?', ["The Lives of Others"]),
        ("What is J. B. Hutto's instrument?", ["J. B. Hutto"]),
        ("When did Apollo 11 leave the Bay of Pigs?", ["Apollo 11", "Bay of Pigs"]),
        ("Hello. Where can I park? Refunds take how long?", []),
        ("Marie Curie was born where?", ["Marie Curie"]),
    ],
)
def test_extract_entities_finds_names_and_quoted_titles(question, expected):
    assert [entity.text for entity in extract_entities(question)] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pass `--max-queue=5` or -V, not -v.", ["--max-queue", "-V", "-v"]),
        ("Is it C++, C# or std::vector? See #4 and a#b.", ["c++", "c#", "std::vector"]),
        ("Edit ./app/.env (MAX_SIZE), then os.path.join().", [".env", "max_size", "os.path.join"]),
        ("Wait...then stop (twice).Then go - now.", []),
    ],
)
def test_extract_identifiers_keeps_only_the_punctuation_of_an_identifier(text, expected):
    assert extract_identifiers(text) == expected


def test_append_camel_case_parts_splits_at_words_and_acronyms():
    text = "Call getHTTPServer on URLs."
    assert append_camel_case_parts(text) == f"{text} get HTTP Server"
