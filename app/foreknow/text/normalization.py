"""Text normalization: of input files, and for comparing an answer with reference answers and with passages."""

import re
import unicodedata
from typing import NamedTuple

from foreknow.text.numbers import NUMBER_PATTERN, normalize_numbers

_CHARACTER_MAP = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "æ": "ae", "œ": "oe", "\u0131": "i", "\u2044": "/", "\u2019": "'"}
    | {"&": " and ", "♯": " sharp ", "♭": " flat "}
    | dict.fromkeys("\u2010\u2012\u2013\u2212", "-")
)
# NFKD would join these to the preceding digit, converting 10² to 102 and 1½ to 11/2.
_EXPONENT = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])")
_VULGAR_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\bcan(?:no|')t\b", "can not"),
        (r"\bwon't\b", "will not"),
        (r"n't\b", " not"),
        (r"\b(it|that|he|she)'s\b", r"\1 is"),
        (r"\b([a-g])#", r"\1 sharp "),
        (r"(?<=[a-z])\^(?=\d)", ""),  # km^2 becomes km2, the NFKD form of km²
        (r"(?<=0)'s\b", "s"),
        (r"\b([a-z])-(?=\d)", r"\1"),
    )
]
_DOTTED_ABBREVIATION = re.compile(r"\b(?:[a-z]\.){2,}(?:[a-z]\b)?|\b[a-z]\.[a-z]\b")
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai and CJK: each character is a token.
# `\w` does not match the vowel signs of Indic scripts.
_LETTER = rf"(?:[^\W\d_{_UNSPACED_SCRIPTS}]|[\u0900-\u0963\u0970-\u0dff])"
# After these nouns or before these words, "a" is a letter and not an article: "vitamin A", "A major".
_LETTER_LABELS = ("vitamin", "hepatitis", "influenza", "type", "group", "class", "grade", "serie", "option", "plan")
_AFTER_LETTER = "major|minor|sharp|flat|positive|negative|is|was|and|or|to|in|of"
_NOT_AFTER_LABEL = "".join(f"(?<!{label} )" for label in _LETTER_LABELS)
_TOKEN = re.compile(
    rf"""(?P<article>(?:the|an|{_NOT_AFTER_LABEL}a(?!\ (?:{_AFTER_LETTER})\b))(?=\ +["'\u2018\u201c$]?\w))
    |(?P<boundary>[,;:()!?\n\u2014]|(?<!\b[a-z])\.(?=\s)|\ -\ )
    |(?:ab|[a-fo])[+-](?![\w+])  # a grade or a blood type
    |{NUMBER_PATTERN}
    |[{_UNSPACED_SCRIPTS}]
    |{_LETTER}(?:{_LETTER}|\d)*(?:\+\+|\#)?
    |(?<=\w)\+(?=\w)|(?<=\w\ )\+(?=\ )|[<>≤≥√](?=\ ?\d)""",
    re.VERBOSE,
)
_CANONICAL_TOKENS = {
    spelling: canonical
    for canonical, spellings in {
        "dollars": "dollar usd",
        "euros": "euro eur",
        "pounds": "pound gbp lb lbs",
        "km": "kilometer kilometers kilometre kilometres",
        "cm": "centimeter centimeters centimetre centimetres",
        "mm": "millimeter millimeters millimetre millimetres",
        "kg": "kilogram kilograms",
        "mount": "mt",
        "st": "saint",
        "jr": "junior",
    }.items()
    for spelling in spellings.split()
}
NEGATIONS = frozenset({"not", "no", "never", "neither", "nor", "except", "without"})
_AUXILIARIES = frozenset({"is", "was", "are", "were", "does", "did"})
_NEGATION_SCOPE_TOKENS = 3


class NormalizedText(NamedTuple):
    """The normalized tokens of a text, and its clause boundaries."""

    tokens: tuple[str, ...]
    boundaries: frozenset[int]  # the index of each token that starts a clause, and `len(tokens)`

    def is_negated(self, start: int, end: int) -> bool:
        """Return whether `tokens[start:end]` follows a negation in its clause, or is the subject of "is not"."""
        for index in range(start, max(start - _NEGATION_SCOPE_TOKENS, 0), -1):
            previous_token, token = self.tokens[index - 1 : index + 1]
            if index in self.boundaries or previous_token == "but" or token == "only":
                break
            is_numero_sign = previous_token == "no" and is_number(token)  # "No 5"
            if previous_token in NEGATIONS and not is_numero_sign:
                return True
        next_tokens = self.tokens[end : end + 3]
        is_subject = end not in self.boundaries and next_tokens[1:2] == ("not",) and next_tokens[0] in _AUXILIARIES
        return is_subject and next_tokens[2:] != ("only",)


def normalize_unicode(text: str) -> str:
    """Apply NFC and replace non-breaking spaces, so that texts that look identical are tokenized identically."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def normalize_text(text: str) -> NormalizedText:
    """Tokenize `text` without case, accents, punctuation or articles, and with each number in one notation.

    The letter in "A major" or "vitamin A" is kept. A text of only symbols is split at whitespace. Takes linear time.
    """
    folded = unicodedata.normalize("NFKD", _VULGAR_FRACTION.sub(" ", _EXPONENT.sub("^", text))).casefold()
    if not folded.isascii():
        folded = "".join(character for character in folded if not unicodedata.combining(character))
    folded = _DOTTED_ABBREVIATION.sub(lambda match: match[0].replace(".", "") + " ", folded.translate(_CHARACTER_MAP))
    for pattern, replacement in _SUBSTITUTIONS:
        folded = pattern.sub(replacement, folded)
    tokens: list[str] = []
    boundaries = {0}
    for match in _TOKEN.finditer(normalize_numbers(folded)):
        if match["boundary"]:
            boundaries.add(len(tokens))
        elif not match["article"]:
            tokens.append(_CANONICAL_TOKENS.get(match[0], match[0]))
    tokens = tokens or text.split()
    return NormalizedText(tuple(tokens), frozenset({*boundaries, len(tokens)}))


def is_number(token: str) -> bool:
    """Return whether a normalized token starts with a digit, after an optional minus sign."""
    return token.removeprefix("-")[:1].isdecimal()
