"""The title of a chunk: the path of its enclosing headings."""

import re

from foreknow.text.chunking.blocks import collapse_whitespace
from foreknow.text.chunking.splitting import truncate_text

MAX_TITLE_CHARACTERS = 200
_MAX_PATH_CHARACTERS = 120
_SEPARATOR = ": "
_PERMALINK_MARKS = " ¶🔗\uf0c1\u200b"
_SECTION_NUMBER = re.compile(
    r"(?P<label>(?i:chapter|appendix) )?(?P<major>[1-9]\d?|[A-Z](?=\.\d)|(?<= )[A-Z])(?P<minor>(?:\.[1-9]\d?)*)"
    r"(?P<delimiter>[.):]?) (?=[^\W\d]|--?\w|[\"'\u201c\u2018./])"
)


class HeadingPath:
    """The headings that enclose the current position in a document."""

    def __init__(self) -> None:
        self._headings_by_level: dict[int, str] = {}
        self._chapter_number = 0

    def add_heading(self, text: str, level: int) -> None:
        """Enter a section, and leave the sections of the same or a deeper level."""
        self._headings_by_level = {key: heading for key, heading in self._headings_by_level.items() if key < level}
        heading = self._remove_section_number(collapse_whitespace(text).strip(_PERMALINK_MARKS))
        self._headings_by_level[level] = truncate_text(heading, MAX_TITLE_CHARACTERS)

    def format_title(self) -> str | None:
        """Join the distinct headings, omitting the outermost ones if the path is too long."""
        headings: list[str] = []
        for heading in filter(None, reversed(self._headings_by_level.values())):
            if any(
                f" {heading.casefold()} " in f" {inner.casefold().replace(': ', ' ')} " or heading == inner
                for inner in headings
            ):
                continue
            if headings and len(_SEPARATOR.join([heading, *headings])) > _MAX_PATH_CHARACTERS:
                break
            headings.insert(0, heading)
        return _SEPARATOR.join(headings) or None

    def _remove_section_number(self, heading: str) -> str:
        """Remove a leading number, unless it is out of sequence, as in "30 day returns"."""
        match = _SECTION_NUMBER.match(heading)
        if not match:
            return heading
        if match["major"].isdigit():
            number = int(match["major"])
            is_subsection = match["minor"] and self._chapter_number in (0, number)
            if not (match["label"] or match["delimiter"] or is_subsection or number == self._chapter_number + 1):
                return heading
            self._chapter_number = number
        return heading[match.end() :]
