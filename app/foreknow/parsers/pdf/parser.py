"""Conversion of a PDF file to blocks, page by page."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import batched, groupby, pairwise
from pathlib import Path

from foreknow.errors import DataError
from foreknow.parsers.pdf.headings import mark_headings
from foreknow.parsers.pdf.layout import LayoutAnalyzer
from foreknow.parsers.pdf.lines import SOFT_HYPHEN, Line
from foreknow.parsers.pdf.page_filter import PageFilter
from foreknow.parsers.pdf.reader import PdfReader
from foreknow.text.chunking.blocks import Block, infer_terms

_SAMPLE_RUN_COUNT = 8
_SAMPLE_RUN_LENGTH = 4  # consecutive pages, because a running header may repeat only within a chapter
_MAX_BUFFERED_LINE_COUNT = 5000


def parse_pdf(path: Path) -> Iterator[Block]:
    """Yield the blocks of a PDF file, each with the fragment `page=N`.

    Raises:
        DataError: If the file is encrypted or damaged, or has no text.
    """
    with closing(PdfReader(path)) as reader:
        sample_pages = {index: reader.read_page(index) for index in _select_sample_indices(reader.page_count)}
        sample_lines = [line for page in sample_pages.values() for line in page.lines]
        font_size, line_spacing, text_width = _measure_body_text(sample_lines)
        page_filter = PageFilter(list(sample_pages.values()), font_size, reader.page_count)
        bookmarks = reader.read_bookmarks()

        def read_lines() -> Iterator[Line]:
            for index in range(reader.page_count):
                page = sample_pages.pop(index) if index in sample_pages else reader.read_page(index)
                lines = page_filter.filter_lines(page)
                yield from mark_headings(lines, bookmarks.get(index, ()), font_size)

        has_text = False
        for block in infer_terms(_convert_sections(read_lines(), LayoutAnalyzer(line_spacing, text_width))):
            has_text = True
            yield block
    if not has_text:
        raise DataError(f"{path}: the PDF has no text; if it is scanned, add a text layer with OCR")


def _select_sample_indices(page_count: int) -> list[int]:
    starts = (page_count * run // _SAMPLE_RUN_COUNT for run in range(_SAMPLE_RUN_COUNT))
    return sorted({index for start in starts for index in range(start, min(start + _SAMPLE_RUN_LENGTH, page_count))})


def _measure_body_text(lines: Sequence[Line]) -> tuple[float, float, float]:
    """Return the font size of the body text, its line spacing in ems, and the width of a full line."""
    prose_lines = [line for line in lines if not line.is_monospace] or lines
    character_counts: Counter[float] = Counter()
    for line in prose_lines:
        character_counts[line.font_size] += len(line.text)
    font_size = max(character_counts, key=character_counts.__getitem__, default=10.0)
    body_lines = [line for line in prose_lines if line.font_size == font_size]
    # Only a line that continues a sentence shows the spacing within a paragraph.
    gaps = [(a.baseline - b.baseline) / font_size for a, b in pairwise(body_lines) if b.text[0].islower()]
    line_spacing = statistics.median([gap for gap in gaps if 0.9 < gap < 2.6] or [1.25])
    widths = sorted(line.right - line.left for line in body_lines) or [0.0]
    return font_size, line_spacing, max(widths[len(widths) * 9 // 10], 20 * font_size)


def _convert_sections(lines: Iterable[Line], analyzer: LayoutAnalyzer) -> Iterator[Block]:
    for is_heading, run in groupby(lines, lambda line: bool(line.heading_level)):
        if is_heading:
            for line in run:
                text = line.text.replace(f"{SOFT_HYPHEN} ", "")
                yield Block("heading", text, line.heading_level, f"page={line.page_number}")
        else:
            for batch in batched(run, _MAX_BUFFERED_LINE_COUNT, strict=False):
                # Footnotes come last, so that they do not interrupt a block that continues on the next page.
                yield from analyzer.convert_lines([line for line in batch if not line.is_footnote])
                yield from analyzer.convert_lines([line for line in batch if line.is_footnote])
