"""Tests of the literal checks that a passage mentions a subject and supports an answer."""

import pytest

from foreknow.protocol.schemas import Source
from foreknow.retrieval.evidence import (
    contains_answer,
    extract_supported_answer,
    find_homonym_passages,
    has_unsupported_literals,
    mentions_entities,
)
from foreknow.text.words import extract_entities


@pytest.mark.parametrize(
    ("question", "text", "expected"),
    [
        ("Who directed Sint?", "Sint is a film by Dick Maas.", True),
        ("Who directed Sint?", "Sintel is a film by Colin Levy.", False),
        ("Who directed Sint 2?", "Sint is a film by Dick Maas.", False),
        ("Who directed Rocky?", "Rocky II is a film by Sylvester Stallone.", False),
        ("Who directed Rocky?", "Rocky II is the sequel to Rocky, by John Avildsen.", True),
        ('Who sang "Yellow"?', "Yellow Submarine is a song by the Beatles.", False),
        ('Who wrote "The Lives of Others"?', "Other Lives is a band.", False),
        ('Who sang "The Reason"?', "Reason is a song by Hoobastank.", True),
        ('Who directed "Being Julia"?', "Julia is a film by Fred Zinnemann.", False),
        ('Who directed "Being Julia"?', "Being Julia is a film by István Szabó.", True),
        ('Who directed "After Hours"?', "The Hours is a film by Stephen Daldry.", False),
        ('Who directed "Before Sunrise"?', "Sunrise is a film by F. W. Murnau.", False),
        ("Where was Kyaw Swe born?", "Kyaw Swa Khaing was born in Yangon.", False),
        ("Where was Wladyslaw Slawny born?", "Władysław Jan Sławny was born in Łódź.", True),
        ("Where was Ann Lee born?", "Ann Moss, who was born in Hull, sang for some years with Bob Lee.", False),
        ("Where was Ann Lee born?", "Lee, Ann: born in Hull.", True),
        ("How long do refunds take?", "Anything at all.", True),
    ],
)
def test_mentions_entities_rejects_similar_names(question, text, expected):
    assert mentions_entities(Source(text=text), extract_entities(question), require_all=False) == expected


def test_homonyms_differ_only_in_a_qualifier_absent_from_the_question():
    judge, singer, unqualified, other = (
        Source(title=f"Ann {suffix}", text="") for suffix in ("Lee (judge)", "Lee (singer)", "Lee", "Moss")
    )
    candidates = [judge, singer, unqualified, other, Source(text="")]
    assert find_homonym_passages(judge, candidates, "Who is Ann Lee?") == [singer, unqualified]
    assert find_homonym_passages(judge, [singer, unqualified], "Where was the judge Ann Lee born?") == []


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Who directed Sint?", "Dick Maas", True),
        ("Who directed Sint?", "Sint was directed by Dick Maas.", True),
        ("Who directed Sint?", "Dick Bruna", False),
        ("Who directed Sint?", "Sint", False),
        ("Who directed Sint?", "Unknown", False),
        ("Who directed Sint?", "", False),
        ("How many saw Sint?", "1500 people", True),
        ("How many saw Sint?", "500", False),
        ("How long is Sint?", "1.5 hours", True),
        ("How long is Sint?", "5 hours", False),
        ("Where was Sint shown?", "Korea", True),
        ("Is Sint by Maas or Bruna?", "Maas", True),
    ],
)
def test_unchecked_answer_is_supported_only_by_matching_passage_terms(question, answer, expected):
    passage = Source(title="Sint", text="A film of 1.5 h by Dick Maas, unknown to all but 1,500 Korean viewers.")
    assert bool(extract_supported_answer(passage, question, answer, require_all_words=True)) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Tartu, Estonia.", "Tartu"),
        ("Tartu, Livonia", "Tartu, Livonia"),
        ("Riga, Livonia", ""),
        ("May 5, 1990", ""),
    ],
)
def test_extract_supported_answer_removes_unsupported_region(answer, expected):
    passage = Source(text="Born on May 5 in Tartu, Livonia.")
    assert extract_supported_answer(passage, "Born?", answer, require_all_words=False) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("raise --max-queue", True),
        ("set `max_queue` to 2048", True),
        ("--max-queue-size", False),
        ("--max", False),
        ("max_queue_size", False),
        ("4096", False),
        ("ask Ida Voss", False),
    ],
)
def test_checked_answer_may_paraphrase_all_but_names_numbers_and_identifiers(answer, expected):
    passage = Source(text="Option: --max-queue | Key: MAX_QUEUE | Default: 2,048")
    assert bool(extract_supported_answer(passage, "How?", answer, require_all_words=False)) == expected


def test_reply_must_contain_every_keyword_of_the_answer():
    assert contains_answer("You have 30 days to return it.", "30 days")
    assert not contains_answer("You have 300 days to return it.", "30 days")


def test_has_unsupported_literals_finds_an_invented_option_in_code():
    assert has_unsupported_literals("```\nkelvo prune --force\n```", ["kelvo prune --keep 7d"])
    assert not has_unsupported_literals("```\nkelvo prune --keep 7d\n```", ["kelvo prune --keep 7d"])


def test_has_unsupported_literals_ignores_list_markers_and_separators():
    assert has_unsupported_literals("Within 14 days. We give 10% off.", ["Return it in 14 days."])
    assert not has_unsupported_literals("1. Pack it.\n2. Pay 1500 in 14 days.", ["It costs 1,500.", "14 days"])


def run_support_checks(text, answer):
    """Return the set of results of the checks that compare `answer` with `text`."""
    passage = Source(text=f"The result was {text} overall.")
    return {
        *(bool(extract_supported_answer(passage, "Which?", answer, is_strict)) for is_strict in (False, True)),
        contains_answer(passage.text, answer),
    }


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\u20135", "5"),
        ("5", "-5"),
        (".5", "5"),
        ("5 million", "5"),
        ("twenty-one", "twenty"),
        ("1/2", "2"),
        ("9:30", "30"),
        ("the fourth", "four"),
    ],
)
def test_different_number_is_not_supported(text, answer):
    assert run_support_checks(text, answer) == {False}
    assert has_unsupported_literals(f"It is {answer}.", [text])


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("3.50", "3.5"),
        ("twenty-one", "21"),
        ("5,000,000", "5 million"),
        (".5", "0.5"),
        ("5km", "5 km"),
        ("May 5th", "5 May"),
        ("six-time", "6"),
    ],
)
def test_equivalent_number_notation_is_supported(text, answer):
    assert run_support_checks(text, answer) == {True}
    assert not has_unsupported_literals(f"It is {answer}.", [text])


def test_has_unsupported_literals_ignores_non_numeric_number_words():
    assert has_unsupported_literals("You have thirty days.", ["14 days"])
    assert has_unsupported_literals("You have one year.", ["14 days"])
    assert not has_unsupported_literals("First, pick one of our boxes. Second, send it in fourteen days.", ["14 days"])


@pytest.mark.parametrize(("text", "answer"), [("C major", "A major"), ("C", "C++")])
def test_letters_and_symbols_distinguish_answers(text, answer):
    assert not extract_supported_answer(Source(text=f"It is {text}."), "Which?", answer, require_all_words=True)
    assert not contains_answer(f"It is {text}.", answer)
    assert extract_supported_answer(Source(text=f"It is {answer}."), "Which?", answer, require_all_words=True)
