"""The positioned text of a PDF page. Coordinates are in points from the bottom left corner."""

from typing import NamedTuple


class Span(NamedTuple):
    """A part of a line without a wide gap, such as the text of a table cell."""

    text: str
    left: float
    right: float


class Line(NamedTuple):
    """A line of text. A soft hyphen at its end means that the last word continues on the next line."""

    spans: tuple[Span, ...]
    page_number: int
    baseline: float
    font_size: float
    is_bold: bool = False
    is_monospace: bool = False
    is_footnote: bool = False
    heading_level: int = 0  # 0 if the line is not a heading

    @property
    def text(self) -> str:
        return " ".join(span.text for span in self.spans)

    @property
    def left(self) -> float:
        return self.spans[0].left

    @property
    def right(self) -> float:
        return self.spans[-1].right


class Page(NamedTuple):
    """The lines of a page, in the order of its content stream."""

    lines: list[Line]
    height: float


class Bookmark(NamedTuple):
    """An entry of the document outline."""

    title: str
    level: int
    top: float | None  # the vertical position of the destination, if it has one


SOFT_HYPHEN = "\xad"
