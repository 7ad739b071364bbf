"""Tests of alias matching, knowledge labels and the baselines that compare answers."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.text.normalization import normalize_text
from foreknow_training.evaluation.uncertainty_baselines import compute_semantic_entropy, parse_stated_confidence
from foreknow_training.grading import is_answer_correct
from foreknow_training.grading.grader import Grade
from foreknow_training.metrics.answer_matching import contains_reference, is_exact_match


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("It is PARIS.", "Paris"),
        ("Bogota", "Bogotá"),
        ("Lodz", "Łódź"),
        ("Beatles", "The Beatles"),
        ("U.S.A.", "USA"),
        ("Jean Luc Godard", "Jean-Luc Godard"),
        ("Eight", "8"),
        ("1,000", "1000"),
        ("1989", "1989.0"),
        ("1939-1945", "1945"),
        ("July 20th, 1969", "1969-07-20 00:00:00"),
        ("20 July 1969", "7/20/1969"),
        ("東京です", "東京"),
        ("%", "%"),
        ("Paris not Rome", "Paris"),
        ("Not Rome but Paris", "Paris"),
        ("I'm not sure, but Rome", "Rome"),
        ("Not only Rome", "Rome"),
        ("No, it is not.", "No"),
        ("Chanel No 5", "5"),
        ("It is No Country for Old Men", "No Country for Old Men"),
        ("The game Truth or Dare", "Truth or Dare"),
        ("Kiev or Kyiv", "Kyiv"),
        ("Christmas Carol", "A Christmas Carol"),
        ("In A major", "A major"),
        ("C\u266f minor", "C# minor"),
        ("1939 \u20131945", "1945"),
        ("20", "20%"),
        ("Vitamin B12", "B-12"),
    ],
)
def test_is_answer_correct_accepts_equivalent_answer(answer, reference):
    assert is_answer_correct(answer, ["something else", reference])


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("Poland", "pol"),
        ("", "Paris"),
        ("Paris", ""),
        ("", ""),
        ("a dog", "A"),
        ("Vitamin C", "Vitamin A"),
        ("C", "C++"),
        ("3.14", "3"),
        ("1,000", "1"),
        ("40", "-40"),
        ("July 21, 1969", "1969-07-20"),
        ("5", "5 million"),
        ("20", "twenty-one"),
        ("millions", "1000000"),
        ("one second", "2"),
        ("6/8", "3/4"),
        ("4", "4 July"),
        ("major", "A major"),
        ("Vitamin C deficiency", "Vitamin A deficiency"),
        ("Not the UK", "United Kingdom"),
        ("Tell us", "United States"),
        ("Taiwan", "China"),
        ("Serbia", "Serbian language"),
        ("language", "Serbian language"),
        ("Queen Victoria", "Lake Victoria"),
        ("Kansas", "Kansas City"),
        ("York", "New York"),
        ("Paris, France", "Paris, Texas"),
        ("Cairns, Australia", "Sydney Australia"),
        ("John", "John Lennon"),
        ("Julian Lennon", "John Lennon"),
        ("George H. W. Bush", "George W. Bush"),
        ("Henry VII", "Henry VIII"),
        ("Marx", "Marx and Engels"),
    ],
)
def test_is_answer_correct_rejects_different_answer(answer, reference):
    assert not is_answer_correct(answer, [reference])


@given(st.text().filter(str.strip))
def test_is_answer_correct_is_reflexive(text):
    assert is_answer_correct(text, [text])


EDGE_CASE_TEXTS = st.lists(
    st.sampled_from(
        [
            *"019-./:,^$%½²( \n\u2013\u0663",
            "9" * 5000,
            "a ",
            "The ",
            "not ",
            " or ",
            " and ",
            "one ",
            " million",
            "May ",
            "J. ",
        ]
    ),
    max_size=12,
).map("".join)


@given(EDGE_CASE_TEXTS, EDGE_CASE_TEXTS)
def test_is_answer_correct_handles_arbitrary_text(answer, reference):
    assert is_answer_correct(answer, [reference]) >= is_exact_match(answer, [reference])
    assert is_answer_correct(answer, [reference, answer]) == bool(answer.strip())


@given(st.integers(-(10**12), 10**12), st.integers(0, 999))
def test_normalize_text_ignores_thousands_separators_and_trailing_zeros(integer_part, thousandths):
    expected = f"{integer_part}.{thousandths:03}".rstrip("0").rstrip(".")
    assert normalize_text(f"{integer_part:,}.{thousandths:03}0".replace("-", "\u2013")).tokens == (expected,)


def test_is_answer_correct_rejects_single_string_as_references():
    with pytest.raises(TypeError, match="references must be a sequence of strings"):
        is_answer_correct("R", "Rome")


def test_is_exact_match_requires_equal_normalized_text():
    assert is_exact_match("Twenty-one.", ["20", "21"])
    assert not is_exact_match(".5", ["5"])
    assert not is_exact_match("It is 5", ["5"])


def test_contains_reference_ignores_negation_and_requires_full_reference():
    assert contains_reference("Ships sail to Rome or Naples, but not to Bari.", ["Bari"])
    assert not contains_reference("Bach", ["J. S. Bach"])


@pytest.mark.parametrize(
    ("verdict_codes", "expected_label"),
    [
        ("111111", "knows"),
        ("111110", "knows"),
        ("111100", "best_guess"),
        ("011111", "best_guess"),
        ("100000", "best_guess"),
        ("000000", "doesnt_know"),
        ("11x1x1", "knows"),
        ("x11111", "ungraded"),
    ],
)
def test_grade_label_follows_verdicts(verdict_codes, expected_label):
    assert Grade(tuple({"1": True, "0": False}.get(code) for code in verdict_codes)).label == expected_label


def test_semantic_entropy_clusters_equivalent_answers():
    assert compute_semantic_entropy(["Paris", "paris.", "It is Paris"]) == 0
    assert compute_semantic_entropy(["Paris", "Rome", "paris", "In Rome"]) == pytest.approx(math.log(2))


def test_parse_stated_confidence_returns_first_number():
    assert list(map(parse_stated_confidence, ["85%", "About 7 of 100", "1989", "No idea"])) == [85, 7, 100, 50]
