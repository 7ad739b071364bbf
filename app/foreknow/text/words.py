"""Stemming, stop word removal and rule-based named entity extraction for English text."""

import re
import unicodedata
from typing import NamedTuple

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.simple())
    .filter(Filter.remove_long(80))
    .filter(Filter.lowercase())
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)
_STOP_WORD_TEXT = """
a about after also am an and any are as at be been before but by can could did do does during for from
give had has have he hello her hey hi him his how i if in into is it its know many me much my name no not of ok okay on
or our please s she should so t tell than thanks that the their them then there these they this those to us was we were
what whats when where which who whom whose why will with would yes you your"""
STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())
STOP_TERMS = frozenset(ANALYZER.analyze(_STOP_WORD_TEXT))  # the stems of `STOP_WORDS`
# Lowercase words that can occur inside a proper name, as in "Bay of Pigs".
_NAME_PARTICLES = frozenset(
    {"of", "the", "de", "del", "der", "di", "da", "du", "la", "le", "van", "von", "al", "bin", "y"}
)
_QUOTED_TEXT = re.compile('["\u201c]([^"\u201c\u201d\n]{1,200})["\u201d]')
# The period of an initial is part of its token, so that it does not end the entity.
_TOKEN = re.compile(r"\b[A-Z]\.|\w+|[^\w\s-]|\n")
# A word with its leading dashes or period, its inner punctuation, and a trailing "++" or "#".
_PUNCTUATED_WORD = re.compile(r"(?:(?<![\w.)\]-])(?:--?|\.))?\w++(?:(?:[.-]|::)\w++)*+(?:\+\+|#(?!\w))?")
_CAMEL_CASE_BOUNDARY = re.compile(r"[A-Z](?:(?<=[a-z\d].)|(?<=[A-Z].)(?=[a-z]{2}))")
_MAX_IDENTIFIER_CHARACTERS = 80


class Entity(NamedTuple):
    """A named entity, as it is spelled in the text."""

    text: str
    is_quoted: bool = False  # True for a title in quotation marks


def extract_stems(text: str) -> list[str]:
    """Tokenize `text` into lowercase, ASCII-folded stems, as the corpus index does."""
    return ANALYZER.analyze(unicodedata.normalize("NFKC", text))


def extract_keywords(text: str) -> list[str]:
    """Return the unique stems of `text` that are not stop words, in order of first occurrence."""
    return [stem for stem in dict.fromkeys(extract_stems(text)) if stem not in STOP_TERMS]


def extract_identifiers(text: str) -> list[str]:
    """Return the unique words of `text` with punctuation or in camelCase, such as `--max-queue`, `C++` or `getUser`.

    They are in lowercase, except for one-letter options, since `-v` and `-V` differ.
    """
    tokens = unicodedata.normalize("NFKC", text).split()
    # Every indexed chunk is processed, and removing the plain words first is faster than matching them.
    candidates = [token for token in tokens if not (token.isalpha() and (token.islower() or token.istitle()))]
    identifiers = (
        word
        for word in _PUNCTUATED_WORD.findall(" ".join(candidates))
        if (not word.isalnum() or (not word.islower() and _CAMEL_CASE_BOUNDARY.search(word)))
        and 1 < len(word) <= _MAX_IDENTIFIER_CHARACTERS
    )
    return list(dict.fromkeys(word if word[:-1] == "-" else word.lower() for word in identifiers))


def append_camel_case_parts(text: str) -> str:
    """Return `text`, followed by the parts of its camelCase words: "getHTTPServer" adds "get HTTP Server"."""
    if not _CAMEL_CASE_BOUNDARY.search(text):
        return text
    words = filter(_CAMEL_CASE_BOUNDARY.search, re.findall(r"[^\W_]+", text))
    return " ".join([text, *(_CAMEL_CASE_BOUNDARY.sub(r" \g<0>", word) for word in words)])


def extract_entities(text: str) -> list[Entity]:
    """Return the unique quoted titles of `text`, followed by its spans of capitalized words.

    A single capitalized word at the start of a sentence is not an entity.
    """
    entities = [
        Entity(title, is_quoted=True)
        for title in _QUOTED_TEXT.findall(text)
        if not title[0].islower() and extract_stems(title)
    ]
    spans, sentence_initial_indices = _find_capitalized_spans(
        _QUOTED_TEXT.sub(",", unicodedata.normalize("NFKC", text))
    )
    for index, span in enumerate(spans):
        while span and span[-1] in _NAME_PARTICLES:
            span.pop()
        min_token_count = 2 if index in sentence_initial_indices else 1
        entity_text = " ".join(span)
        if len(span) >= min_token_count and extract_keywords(entity_text):
            entities.append(Entity(entity_text))
    return list(dict.fromkeys(entities))


def _find_capitalized_spans(text: str) -> tuple[list[list[str]], set[int]]:
    """Return the tokens of each span of capitalized words, and the indices of the spans that start a sentence.

    A name particle or a number continues a span, as in "Bay of Pigs" or "Apollo 11". The last span may be empty.
    """
    spans: list[list[str]] = [[]]
    sentence_initial_indices = set()
    is_sentence_start = True
    for token in _TOKEN.findall(text):
        span = spans[-1]
        is_proper_noun = token[0].isupper() and token != "I" and not (is_sentence_start and token.lower() in STOP_WORDS)
        continues_span = span and (token in _NAME_PARTICLES or (token.isdigit() and span[-1] not in _NAME_PARTICLES))
        if is_proper_noun or continues_span:
            span.append(token)
        elif span:
            spans.append([])
        if is_sentence_start and is_proper_noun:
            sentence_initial_indices.add(len(spans) - 1)
        is_sentence_start = token in ".?!:\n"
    return spans, sentence_initial_indices
