"""Normalizes informally typed questions to the form that models handle best, by adding capitals and end punctuation."""

import re
from collections.abc import Callable

_END_PUNCTUATION = tuple(".?!:\u2026\u3002\uff1f\uff01\u061f")
_CLOSING_DELIMITERS = "\"'\u201d\u2019)"
# A standalone word of three or more lowercase Latin letters: not part of a URL, a path or `code`.
_LOWERCASE_WORD = re.compile(r"(?<![^\s\"(-])[a-z\u00e0-\u024f]{3,}(?![^\s\"),:'\u2019?-])")
_MAX_TRUECASING_LENGTH = 300  # characters


def normalize_question(text: str, is_common_word: Callable[[str], bool], end_punctuation: str = "?") -> str:
    """Strip `text`, capitalize its first word, and append `end_punctuation` if it has no end punctuation.

    In a short, entirely lowercase text, each word that fails `is_common_word` is capitalized as a proper noun.
    """

    def truecase_word(match: re.Match[str]) -> str:
        return match[0] if is_common_word(match[0]) else match[0].capitalize()

    text = text.strip()
    if not text:
        return text
    if len(text) <= _MAX_TRUECASING_LENGTH and text.islower():
        text = _LOWERCASE_WORD.sub(truecase_word, text)
    if text.split(maxsplit=1)[0].islower():
        text = text[0].upper() + text[1:]
    return text if text.rstrip(_CLOSING_DELIMITERS).endswith(_END_PUNCTUATION) else text + end_punctuation
