"""Date extraction, to detect a passage that is about a different day or year than the question.

dateutil parses one date from a string. It can't list the dates in running text, or both orders of 3/4/2022.
"""

import re

from foreknow.text.numbers import MONTH_NUMBERS, MONTH_PATTERN

_CAPITALIZED_MONTH = rf"({MONTH_PATTERN.title()})\b\.?"
_DAY_PATTERN = r"(\d\d?)(?:st|nd|rd|th)?\b"
_MONTH_THEN_DAY = re.compile(rf"\b{_CAPITALIZED_MONTH} {_DAY_PATTERN}")
_DAY_THEN_MONTH = re.compile(rf"\b{_DAY_PATTERN} (?:of )?{_CAPITALIZED_MONTH}")
_YEAR_FIRST_DATE = re.compile(r"\b\d{4}[-/.](\d\d?)[-/.](\d\d?)\b")
_YEAR_LAST_DATE = re.compile(r"\b(\d\d?)[-/.](\d\d?)[-/.]\d{4}\b")
_YEAR = re.compile(r"(?<![\w,.$])(?:1\d|20)\d\d(?![\w])")
_YEAR_RANGE = re.compile(r"\b(\d{4}) ?(?:[-\u2013]|to|and) ?(\d{4})\b")
_INTERVAL_KEYWORD = re.compile(r"\b(?:before|after|since|until|by|between|from|prior|following|than)\b", re.IGNORECASE)


def has_date_conflict(question: str, text: str) -> bool:
    """Return whether `question` and `text` both mention days, or both mention years, and have none in common.

    A question about an interval ("after 2019") never conflicts, because its answer has a different date.
    """
    if _INTERVAL_KEYWORD.search(question):
        return False
    for extract_dates in (_extract_month_days, _extract_years):
        question_dates, text_dates = extract_dates(question), extract_dates(text)
        if question_dates and text_dates and question_dates.isdisjoint(text_dates):
            return True
    return False


def _extract_years(text: str) -> set[int]:
    """Return the years that `text` mentions, including each year of a range such as "2015 to 2021"."""
    years = set(map(int, _YEAR.findall(text)))
    for first_year, last_year in _YEAR_RANGE.findall(text):
        years.update(range(int(first_year), int(last_year) + 1))
    return years


def _extract_month_days(text: str) -> set[tuple[int, int]]:
    """Return the (month, day) pairs that `text` mentions. An ambiguous date such as 3/4/2022 gives both orders."""
    month_days = _YEAR_FIRST_DATE.findall(text)
    for first, second in _YEAR_LAST_DATE.findall(text):
        month_days += [(first, second), (second, first)]
    month_days += [(MONTH_NUMBERS[month.lower()], day) for month, day in _MONTH_THEN_DAY.findall(text)]
    month_days += [(MONTH_NUMBERS[month.lower()], day) for day, month in _DAY_THEN_MONTH.findall(text)]
    return {(int(month), int(day)) for month, day in month_days}
