"""Conversion of the numbers in case-folded English text to one notation, so that equal values are equal tokens."""

import re
from decimal import Decimal
from fractions import Fraction

from text_to_num import alpha2digit  # type: ignore[import-untyped]

# One token of the output of `normalize_numbers`: -5, 3.5, 9:30, 2/3, 10^6, 1.2.3, 1930s, or an ordinal, which
# always ends in "th". A date such as 7/20/1969 is three tokens.
NUMBER_PATTERN = r"(?:(?<!\S)-)?(?:(?<![\d/])\d+/\d+(?![\d/])|\d+(?:(?:[.:]|\^-?)\d+)*(?:(?<=0)s\b|th\b)?)"

_MONTHS = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november",
    "december",
)  # fmt: skip
MONTH_NUMBERS = {name: number for number, month in enumerate(_MONTHS, 1) for name in (month, month[:3])} | {"sept": 9}
MONTH_PATTERN = "|".join(MONTH_NUMBERS)  # lowercase alternatives, without a group
_SCALE_EXPONENTS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE_SUFFIXES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_CURRENCIES = {"$": "dollars", "€": "euros", "£": "pounds", "¥": "yen"}
_MONTH = rf"(?:{MONTH_PATTERN})\b\.?"
_SCALE = "|".join(_SCALE_EXPONENTS)
# Digit counts are bounded, so that a long run of digits stays an opaque token and is never converted.
_NUMBER_START = r"(?<![\w.:/^])"
_DECIMAL = r"\d{1,15}(?:\.\d{1,12})?(?!\.?\d)"
# `alpha2digit` is quadratic in the count of numbers, so it gets at most 100 words at a time. It would also read the
# plural "millions" as 1000000.
_WORD = rf"(?!(?:{_SCALE})s\b)[a-z]+\b"
_WORD_RUN = re.compile(rf"\b{_WORD}(?:[ -]{_WORD}){{0,99}}")


def normalize_numbers(text: str) -> str:
    """Convert number words, scales, fractions, signs and separators in `text` to match `NUMBER_PATTERN`."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"(?<![\w.)\]\"'])\.(?=\d)", "0.", text)
    text = re.sub(r"(\d[ -]|\b(?:one|per|each|every)[ -])second\b", r"\1seconds", text)  # The unit is not "2nd".
    text = re.sub(rf"([$€£¥] ?{_DECIMAL})(k|m|bn?)\b", lambda match: f"{match[1]} {_SCALE_SUFFIXES[match[2]]}", text)
    text = _WORD_RUN.sub(_convert_number_words, _apply_scales(text))
    if not re.search(r"\d", text):
        return text
    text = re.sub(r"(?<=\d)(?:st|nd|rd)\b", "th", text)
    text = re.sub(rf"(\b{_MONTH} (?:the )?\d\d?)th\b|(?<=\d)th(?= (?:of )?{_MONTH})", r"\1", text)  # a day
    text = re.sub(r"(?<=\d) and (?:a half\b|1/2)", " 1/2", text)
    text = re.sub(rf"{_NUMBER_START}(?:(\d{{1,3}}) {{1,2}})?(\d\d?)/([1-9]\d?)(?![\d/])", _convert_fraction, text)
    # A scale word after a spelled-out decimal has become a separate number: "1.5 1000000".
    text = re.sub(rf"{_NUMBER_START}(\d{{1,3}}\.\d{{1,12}}) (1(?:000){{1,3}})(?!\d)", _multiply_by_scale, text)
    text = _apply_scales(text)
    text = re.sub(rf"{_NUMBER_START}(\d+\.\d+)(?!\.?\d)", lambda match: match[1].rstrip("0").rstrip("."), text)
    text = re.sub(rf"{_NUMBER_START}0?(\d\d?)(?::00(?![:\d])|(?=:\d\d))", r"\1", text)  # 09:30 is 9:30, and 9:00 is 9
    text = re.sub(r"([$€£¥]) ?(-?\d+(?:\.\d+)?)", lambda match: f"{match[2]} {_CURRENCIES[match[1]]} ", text)
    text = re.sub(r"(?<=\d) ?(?:%|per cent\b)", " percent ", text)
    text = re.sub(r"(?<!\d )\b(?:minus|negative) (?=\d)", "-", text)
    text = re.sub(r"(?<=\d) -(?=\d)", "-", text)  # a range, not a sign
    return re.sub(r"(?<=[(\[=:,\"'*~])-(?=\d)", " -", text)


def _convert_number_words(match: re.Match[str]) -> str:
    """Convert the number words, fractions and years in a run of words to digits."""
    # `alpha2digit` does not convert a hyphenated compound such as "six-time".
    converted: str = alpha2digit(re.sub(r"(?<=[a-z]{3})-", " ", match[0]), "en", threshold=0)
    converted = re.sub(r"\b(\d) quarters?\b", r"\1/4", re.sub(r"\b1 half\b", "1/2", converted))
    converted = re.sub(r"\b(\d+) (\d+)(?:rd|th)s\b|\b(1) (\d+)(?:rd|th)\b", r"\1\3/\2\4", converted)  # "two thirds"
    return re.sub(r"\b(1[1-9]|20) ([1-9]\d)\b", r"\1\2", converted)  # a year: "nineteen eighty-four"


def _apply_scales(text: str) -> str:
    """Multiply each numeral by the scale words that follow it: "1.5 million" becomes "1500000"."""

    def multiply_match(match: re.Match[str]) -> str:
        exponent = sum(_SCALE_EXPONENTS[word] for word in re.findall(_SCALE, match[2]))
        return _format_decimal(Decimal(match[1]).scaleb(exponent))

    return re.sub(rf"{_NUMBER_START}({_DECIMAL})((?:[ -]?(?:{_SCALE})){{1,3}})\b", multiply_match, text)


def _multiply_by_scale(match: re.Match[str]) -> str:
    return _format_decimal(Decimal(match[1]) * int(match[2]))


def _convert_fraction(match: re.Match[str]) -> str:
    """Convert a proper fraction in lowest terms with a finite decimal expansion to a decimal.

    Other fractions are returned unchanged, because texts such as 6/8 and 24/7 are not quantities.
    """
    fraction = Fraction(int(match[2]), int(match[3]))
    if not 0 < fraction < 1 or fraction.denominator != int(match[3]) or 10**6 % fraction.denominator:
        return match[0]
    return _format_decimal(int(match[1] or 0) + Decimal(fraction.numerator) / fraction.denominator)


def _format_decimal(value: Decimal) -> str:
    return f"{value.normalize():f}"
