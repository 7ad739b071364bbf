"""Parses dates in common formats, with a precision of a day, a month or a year."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import NamedTuple

from dateutil import parser

from foreknow.errors import DataError


class DateRange(NamedTuple):
    """The first and last day, inclusive, of the day, month or year that a date names."""

    first: date
    last: date

    def __str__(self) -> str:
        """Format as ISO 8601, with the precision of the input."""
        if self.first == self.last:
            return self.first.isoformat()
        if self.first.month == self.last.month:
            return f"{self.first.year:04}-{self.first.month:02}"
        return f"{self.first.year:04}"


def parse_date_column(cells: Sequence[tuple[str, str | None]]) -> list[DateRange | None]:
    """Parse one column of dates. A cell that is valid in only one day/month order sets the order for all cells.

    Args:
        cells: The location and text of each cell. An empty cell gives None.

    Raises:
        DataError: A cell is not a date, or its day/month order is ambiguous.
    """
    first_location_by_text = {text: location for location, text in reversed(cells) if text}
    candidates_by_text = {text: _parse_candidates(location, text) for text, location in first_location_by_text.items()}
    implied_orders = {
        day_first for candidates in candidates_by_text.values() if len(candidates) == 1 for day_first in candidates
    }
    date_ranges: list[DateRange | None] = []
    for location, text in cells:
        candidates = candidates_by_text[text] if text else {}
        if len(set(candidates.values())) > 1:
            if len(implied_orders) != 1:
                raise DataError(f"{location}: the day/month order of {text!r} is ambiguous. Use the format 2024-12-31")
            candidates = {day_first: candidates[day_first] for day_first in implied_orders}
        date_ranges.append(next(iter(candidates.values()), None))
    return date_ranges


def _parse_candidates(location: str, text: str) -> dict[bool, DateRange]:
    """Return the valid interpretations of `text` by `day_first`. If the order is irrelevant, both keys are present."""
    numeric_match = re.match(r"(\d\d?)[-/. ]+(\d\d?)[-/. ]+\d{4}\b", text)
    valid_orders = [
        day_first for day_first in (False, True) if not numeric_match or int(numeric_match[2 if day_first else 1]) <= 12
    ]
    # A four-digit year is required: 03/04/05 is ambiguous, and so is a spreadsheet's serial day number.
    if valid_orders and re.search(r"(?<!\d)(?:\d{4}|\d{8})(?!\d)", text):
        with suppress(ValueError, OverflowError):
            return {
                day_first: _parse_date_range(text.lstrip("+"), day_first=day_first and bool(numeric_match))
                for day_first in valid_orders
            }
    raise DataError(f"{location}: can't read {text!r} as a date. Use the format 2024-12-31, 2024-12 or 2024")


def _parse_date_range(text: str, day_first: bool) -> DateRange:
    """Parse `text` twice, with the earliest and the latest default for a missing month or day."""
    first, last = (
        parser.parse(text, default=default, dayfirst=day_first, ignoretz=True).date()
        for default in (datetime(1, 1, 1), datetime(1, 12, 31))
    )
    return DateRange(first, last)
