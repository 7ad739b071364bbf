"""Distinguishes a user's edit from the conversions that a spreadsheet applies when it opens and saves a CSV file."""

import math
import re
from contextlib import suppress

from foreknow.text.numbers import MONTH_PATTERN

# A number, amount, date or time, which a spreadsheet parses and then writes in its own format and locale.
_TYPED_VALUE = re.compile(rf"(?=.*\d)(?:[\d\W]|(?:{MONTH_PATTERN})[a-z]*+|[ap]m\b|(?<=\d)e)++", re.IGNORECASE)
_LOCALIZED_DATE = re.compile(r"\d\d?\W+[^\W\d]{3,4}\W*(?:\d\d)?|[^\W\d]{3,4}\W+\d\d")  # 01. Mai, janv-69
_BOOLEANS = {"true", "false"}


def is_spreadsheet_conversion(original: str, saved: str) -> bool:
    """Return whether a spreadsheet may have converted `original` to `saved` without an edit."""
    original, saved = _normalize_text(original), _normalize_text(saved)
    if is_lossy_encoding(original, saved) or (original.lower() == saved.lower() and saved.lower() in _BOOLEANS):
        return True
    with suppress(ValueError):
        tolerance = 1e-2 if "E" in saved else 1e-8  # Scientific notation keeps three significant digits.
        return math.isclose(float(original), float(saved), rel_tol=tolerance)
    return bool(
        _TYPED_VALUE.fullmatch(original) and (_TYPED_VALUE.fullmatch(saved) or _LOCALIZED_DATE.fullmatch(saved))
    )


def is_lossy_encoding(original: str, saved: str) -> bool:
    """Return whether the texts differ only where saving as Windows-1252 substitutes `?` or another ASCII character."""
    if len(original) < len(saved):  # A character outside the BMP is two UTF-16 code units, each substituted separately.
        original = re.sub("[\U00010000-\U0010ffff]", "\ufffd\ufffd", original)
    return len(original) == len(saved) and all(
        original_character == saved_character
        or (saved_character.isascii() and not original_character.encode("cp1252", "ignore"))
        for original_character, saved_character in zip(original, saved, strict=True)
    )


def _normalize_text(text: str) -> str:
    """Collapse whitespace and control characters, and strip the apostrophes that mark a cell as text."""
    return " ".join(re.sub(r"[\x00-\x1f]", " ", text).split()).lstrip("'")
