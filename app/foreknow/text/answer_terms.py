"""Extraction of the stemmed terms by which an answer is compared with a passage or a reply."""

from typing import NamedTuple

from foreknow.text.normalization import normalize_text
from foreknow.text.words import STOP_TERMS, extract_stems

# `normalize_text` removes the article "a", so a remaining "a" is a letter, as in "vitamin A".
_ANSWER_STOP_TERMS = STOP_TERMS - {"a"}


class AnswerTerms(NamedTuple):
    """The normalized, stemmed terms of a text."""

    terms: set[str]
    keywords: set[str]  # `terms` without stop words


def extract_answer_terms(text: str) -> AnswerTerms:
    """Normalize `text` as the grader does, and stem its words. Numbers and tokens such as "c++" are not stemmed."""
    terms = set(map(_stem_token, set(normalize_text(text).tokens)))
    return AnswerTerms(terms=terms, keywords=terms - _ANSWER_STOP_TERMS)


def _stem_token(token: str) -> str:
    if not token.isalpha():
        return token
    return " ".join(extract_stems(token)) or token  # The analyzer drops very long tokens.
