"""Detection of headings, from the document outline and from font sizes."""

import re
from collections.abc import Sequence

from foreknow.parsers.pdf.lines import Bookmark, Line, Span

_MIN_HEADING_SIZE_RATIO = 1.15
_MAX_HEADING_CHARACTERS = 120
_MAX_HEADING_LINE_COUNT = 3
_MAX_FONT_SIZE = 100  # The level of a heading is this minus its size, offset to be deeper than any bookmark.
_MAX_OUTLINE_LEVEL = 20
_SUBSECTION_NUMBER = re.compile(r"\d+(?:\.\d+)+\.? \w")
_SECTION_PREFIX = re.compile(r"(?:chapter|appendix|part|section)?[a-z]?[\divx]*")


def mark_headings(lines: list[Line], bookmarks: Sequence[Bookmark], body_font_size: float) -> list[Line]:
    """Return the lines of a page with `heading_level` set, and with each heading as one line."""
    lines = list(lines)
    for bookmark in bookmarks if lines else ():
        start, end = _find_bookmark(lines, bookmark)
        anchor = lines[min(start, len(lines) - 1)]
        # The printed heading is preferred, since it has the section number.
        title = " ".join(line.text for line in lines[start:end]) or bookmark.title
        lines[start:end] = [anchor._replace(spans=(Span(title, anchor.left, 0),), heading_level=bookmark.level)]
    result: list[Line] = []
    for line in lines:
        if line.heading_level or not _has_heading_font(line, body_font_size):
            result.append(line)
            continue
        level = _MAX_OUTLINE_LEVEL + max(_MAX_FONT_SIZE - round(line.font_size), 0)
        previous = result[-1] if result else None
        if previous and previous.heading_level == level and previous.baseline - line.baseline < 1.5 * line.font_size:
            line = line._replace(spans=result.pop().spans + line.spans)
        result.append(line._replace(heading_level=level))
    # A long run in a large font is a paragraph.
    return [line._replace(heading_level=0) if len(line.text) > 200 else line for line in result]


def _has_heading_font(line: Line, body_font_size: float) -> bool:
    text = line.text
    is_large = line.font_size >= _MIN_HEADING_SIZE_RATIO * body_font_size and (line.is_bold or not text.endswith("."))
    is_numbered = line.is_bold and not line.is_monospace and bool(_SUBSECTION_NUMBER.match(text))
    has_words = sum(map(str.isalpha, text)) > 1
    is_capitalized = line.is_bold and line.font_size > 1.05 * body_font_size and text.isupper()  # as in a manual page
    is_heading = is_large or is_numbered or is_capitalized
    return is_heading and has_words and len(text) <= _MAX_HEADING_CHARACTERS and len(line.spans) <= 2


def _find_bookmark(lines: list[Line], bookmark: Bookmark) -> tuple[int, int]:
    """Return the range of the lines that print `bookmark`, or else an empty range at its destination."""
    title = _normalize_title(bookmark.title)
    keys = ["\0" if line.heading_level else _normalize_title(line.text) for line in lines]
    matches = []
    for start in range(len(lines)):
        for end in range(start + 1, min(start + _MAX_HEADING_LINE_COUNT, len(lines)) + 1):
            text = "".join(keys[start:end])
            if title and keys[start] and text.endswith(title) and _SECTION_PREFIX.fullmatch(text.removesuffix(title)):
                matches.append((start, end))
                break
    top = bookmark.top
    if matches:
        return min(
            matches, key=lambda match: abs(lines[match[0]].baseline - top) if top else -lines[match[0]].font_size
        )
    below = (index for index, line in enumerate(lines) if not line.heading_level and (not top or line.baseline <= top))
    index = next(below, len(lines))
    return index, index


def _normalize_title(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())
