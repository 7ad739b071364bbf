"""Grouping of the lines of a section into paragraphs, list items, definitions, code and tables."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from textwrap import dedent

from foreknow.parsers.pdf.lines import SOFT_HYPHEN, Line
from foreknow.parsers.pdf.tables import find_table
from foreknow.text.chunking.blocks import Block, BlockKind, convert_bold_paragraph
from foreknow.text.chunking.tables import Cell, convert_table

_LIST_MARKER = re.compile(r"(?:[•◦▪■●○‣∙·] ?|[-*\u2013\u2217] |\(?(\d{1,2})[.)] )(?=\S)")
_COMPOUND_WORD = re.compile(r"\b[^\W\d]+-[^\W\d]+")
_CATEGORY_LABEL = re.compile(r"\[[\w ]+\]")  # Texinfo: "int main (void)      [Function]"
_TABLE_CAPTION = re.compile(r"Table [\d.]+[:.] ")
_ASCII_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", '`\'""')
_INDENT_TOLERANCE = 3.0  # in points
_MAX_TERM_CHARACTERS = 60


class LayoutAnalyzer:
    """Converts the sections of one document, in order."""

    def __init__(self, line_spacing: float, text_width: float) -> None:
        """`line_spacing` is the usual distance between baselines in ems, and `text_width` that of a full line."""
        self._max_line_gap, self._text_width = 1.12 * line_spacing, text_width
        self._compound_words: set[str] = set()

    def convert_lines(self, lines: Sequence[Line]) -> Iterator[Block]:
        """Yield the blocks of `lines`, which contains no heading. The `depth` of a block is its left edge."""
        for line in lines:
            if "-" in line.text:
                self._compound_words.update(_COMPOUND_WORD.findall(line.text.lower()))
        left_edges: list[float] = []

        def build_block(kind: BlockKind, text: str, line: Line, left: float) -> Block:
            edge = next((edge for edge in left_edges if abs(edge - left) < _INDENT_TOLERANCE), None)
            if edge is None:
                left_edges.append(edge := left)
            return Block(kind, text, round(edge), f"page={line.page_number}")

        start = 0
        while start < len(lines):
            line = lines[start]
            if table := find_table(lines, start):
                rows, start = table
                if start < len(lines) and _TABLE_CAPTION.match(lines[start].text):
                    yield build_block("paragraph", lines[start].text, line, 0)
                    start += 1
                # A table may float, so it is not part of the list item or definition before it.
                yield from (build_block("row", block.text, row, 0) for block, row in self._convert_table(rows))
                continue
            if line.is_monospace:
                end = _find_code_end(lines, start)
                yield build_block("code", _format_code(lines[start:end]), line, min(x.left for x in lines[start:end]))
                start = end
                continue
            marker = _LIST_MARKER.match(line.text)
            is_definition = len(line.spans) == 2 and not marker and _CATEGORY_LABEL.fullmatch(line.spans[1].text)
            if is_definition:
                line = line._replace(spans=line.spans[:1])
            elif len(line.spans) == 2 and not marker and _is_term(line):
                yield build_block("term", line.spans[0].text, line, line.left)
                line = line._replace(spans=line.spans[1:])
            paragraph = [line]
            start += 1
            while start < len(lines) and self._is_continuation(paragraph, lines[start], bool(marker or is_definition)):
                paragraph.append(lines[start])
                start += 1
            text = self._join_lines(paragraph)
            if marker:
                yield build_block(
                    "item", f"{f'{marker[1]}.' if marker[1] else '-'} {text[marker.end() :]}", line, line.left
                )
            elif line.is_bold and len(paragraph) == 1 and _is_aligned(line, lines[start : start + 1]):
                block = convert_bold_paragraph(build_block("paragraph", text, line, 0))
                yield block if block.kind == "heading" else build_block("paragraph", text, line, line.left)
            else:
                left = min(line.left, paragraph[-1].left)
                yield build_block("term" if is_definition else "paragraph", text, line, left)

    def _convert_table(self, rows: list[list[list[Line]]]) -> Iterator[tuple[Block, Line]]:
        """Yield each row with one of its lines. A header that is repeated on a later page is skipped."""
        header, *body = ([self._join_lines(cell) for cell in row] for row in rows)
        has_header = all(line.is_bold for cell in rows[0] for line in cell)
        header_cells = [Cell(text, has_header) for text in header]
        for index, (texts, row) in enumerate(zip(body, rows[1:], strict=True)):
            if texts != header:
                blocks = list(convert_table([header_cells, [Cell(text) for text in texts]]))
                # Without a header, the first row is data, and is yielded once.
                yield from ((block, next(filter(None, row))[0]) for block in (blocks[-1:] if index else blocks))

    def _is_continuation(self, paragraph: list[Line], line: Line, has_hanging_indent: bool) -> bool:
        previous = paragraph[-1]
        previous_text = previous.text
        if previous_text.endswith(SOFT_HYPHEN) and not line.is_monospace and line.text[0].islower():
            return True
        if abs(line.font_size - previous.font_size) > 0.15 * line.font_size:
            return False
        is_full = previous.right - min(paragraph[0].left, previous.left) > 0.6 * self._text_width
        is_unfinished = not previous_text.endswith((".", ":", "!", "?"))
        gap = previous.baseline - line.baseline
        if line.page_number != previous.page_number or gap < 0:  # the next page or column
            return is_full and is_unfinished and line.text[0].islower() and not line.is_monospace
        if gap > self._max_line_gap * max(line.font_size, previous.font_size):
            return False
        if _LIST_MARKER.match(line.text) and (has_hanging_indent or not (is_full and is_unfinished)):
            return False
        indent = line.left - previous.left
        if has_hanging_indent and len(paragraph) == 1 and indent > _INDENT_TOLERANCE:
            return is_full and is_unfinished if line.is_monospace else is_full or indent < 2 * line.font_size
        if line.is_monospace:
            return is_full and is_unfinished and indent < _INDENT_TOLERANCE
        if len(line.spans) > 1 and (indent < -_INDENT_TOLERANCE or not is_full or len(line.spans) > 2):
            return False
        if abs(indent) < _INDENT_TOLERANCE:
            return is_full or line.text[0].islower()
        return len(paragraph) == 1 and is_full and is_unfinished and -3 * line.font_size < indent < 0

    def _join_lines(self, lines: Sequence[Line]) -> str:
        """Join wrapped lines. A hyphen at a line end is kept if the document also has that compound word."""
        text = ""
        for line in lines:
            next_text = line.text
            if not text.endswith(SOFT_HYPHEN):
                is_broken_word = not text or re.search(r"\w[-_/]$", text[-2:])
                text += next_text if is_broken_word else f" {next_text}"
                continue
            prefix, suffix = text[:-1].rpartition(" ")[2], re.split(r"\W", next_text, maxsplit=1)[0]
            is_compound = f"{prefix}-{suffix}".lower().lstrip("(\"'") in self._compound_words or "-" in prefix
            has_hyphen = is_compound or (prefix[-1:].islower() and not suffix[:1].islower())
            text = f"{text[:-1]}{'-' if has_hyphen else ''}{next_text}"
        return text.replace(SOFT_HYPHEN, "-")


def _is_aligned(line: Line, next_lines: Sequence[Line]) -> bool:
    return any(abs(other.left - line.left) < _INDENT_TOLERANCE and not other.is_bold for other in next_lines)


def _is_term(line: Line) -> bool:
    """Return whether the first of two spans is a term, and not a sentence before a wide space in justified text."""
    term = line.spans[0].text
    return len(term) <= _MAX_TERM_CHARACTERS and not (" " in term and term.endswith((".", ",", "?")))


def _find_code_end(lines: Sequence[Line], start: int) -> int:
    """Return the end of a run of monospace lines. An outdented line after a gap, such as the next term, ends it."""
    end = start + 1
    while end < len(lines) and lines[end].is_monospace:
        previous, line = lines[end - 1], lines[end]
        has_gap = previous.baseline - line.baseline > 1.4 * line.font_size
        if has_gap and line.left < lines[start].left - _INDENT_TOLERANCE:
            break
        end += 1
    return end


def _format_code(lines: Sequence[Line]) -> str:
    """Restore indentation, alignment and blank lines from positions."""
    widest_span = max((span for line in lines for span in line.spans), key=lambda span: len(span.text))
    character_width = max((widest_span.right - widest_span.left) / len(widest_span.text), 2.0)
    left = min(line.left for line in lines)
    rows = []
    for previous, line in pairwise([lines[0], *lines]):
        if previous.baseline - line.baseline > 1.9 * line.font_size:
            rows.append("")
        row = ""
        for span in line.spans:
            column = min(round((span.left - left) / character_width), 200)
            row = row.ljust(max(column, len(row) + bool(row))) + span.text
        rows.append(row)
    return dedent("\n".join(rows)).replace(SOFT_HYPHEN, "-").translate(_ASCII_QUOTES)
