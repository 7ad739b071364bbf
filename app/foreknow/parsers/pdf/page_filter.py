"""Removal of running headers and footers, page numbers, tables of contents and indexes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from foreknow.parsers.pdf.lines import Line, Page

_MARGIN_RATIO = 0.18  # of the page height
_MIN_MARGIN_GAP = 1.7  # between a running header and the body, in ems
_PAGE_NUMBER = re.compile(r"(?:page )?[-\u2013 ]*(?:\d{1,4}|[ivx]{1,5})[-\u2013 ]*(?:(?:/|of) ?\d+)?", re.IGNORECASE)
_LEADER_ENTRY = re.compile(r"(?:[.·] ?){3} *(\d{1,5}|[ivx]+)(?:, ?\d+)*$")
_INDEX_ENTRY = re.compile(r"[ ,.](\d{1,4}|[ivx]+),?$|^.$")
_INDEX_TITLE = re.compile(r"(?:table of )?contents|list of (?:tables|figures)|(?:[\w ]+ )?index", re.IGNORECASE)
_FOOTNOTE_MARK = re.compile(r"[⁰¹²³⁴-⁹†‡]|\d{1,2} ?[A-Z]")
_MIN_ENTRY_COUNT = 4


class PageFilter:
    """Removes the lines that are not content. The positions of running headers are inferred from sample pages."""

    def __init__(self, sample_pages: Sequence[Page], body_font_size: float, page_count: int) -> None:
        self._body_font_size, self._page_count = body_font_size, page_count
        self._is_in_index = False
        lines_by_baseline = defaultdict(list)
        for page in sample_pages:
            for line in self._find_margin_lines(page):
                lines_by_baseline[round(line.baseline)].append(line)
        self._running_baselines = {
            baseline
            for baseline, lines in lines_by_baseline.items()
            if len({line.page_number for line in lines}) >= max(2, len(sample_pages) / 4) and _is_repeated(lines)
        }

    def filter_lines(self, page: Page) -> list[Line]:
        """Return the content lines of `page`. Pages must be passed in order."""
        margin_lines = {
            line
            for line in self._find_margin_lines(page)
            if round(line.baseline) in self._running_baselines or _PAGE_NUMBER.fullmatch(line.text)
        }
        lines = [line for line in page.lines if line not in margin_lines]
        entry_count = sum(self._has_page_reference(line, _LEADER_ENTRY) for line in lines)
        has_index_title = any(_INDEX_TITLE.fullmatch(line.text) for line in lines[:2])
        self._is_in_index = (self._is_in_index or has_index_title or entry_count >= _MIN_ENTRY_COUNT) and (
            sum(self._has_page_reference(line, _INDEX_ENTRY) for line in lines) >= 0.5 * len(lines)
        )
        if self._is_in_index:
            return [line for line in lines if re.search(r"\w\.$", line.text)]  # Sentences are not entries.
        if entry_count >= _MIN_ENTRY_COUNT:
            return [line for line in lines if not self._has_page_reference(line, _LEADER_ENTRY)]
        return self._mark_footnotes(lines)

    def _mark_footnotes(self, lines: list[Line]) -> list[Line]:
        """Mark the last lines of a page as footnotes, if they are in a small font and start with a footnote mark."""
        start = len(lines)
        while start and lines[start - 1].font_size < 0.93 * self._body_font_size:
            start -= 1
        while start < len(lines) and (lines[start].is_monospace or not _FOOTNOTE_MARK.match(lines[start].text)):
            start += 1
        return lines[:start] + [line._replace(is_footnote=True) for line in lines[start:]]

    def _has_page_reference(self, line: Line, pattern: re.Pattern[str]) -> bool:
        """Return whether `line` matches `pattern` with a number that can be a page, unlike most prices."""
        entry = pattern.search(line.text)
        return entry is not None and (not (entry[1] or "").isdecimal() or int(entry[1]) <= self._page_count)

    def _find_margin_lines(self, page: Page) -> Iterator[Line]:
        """Yield the first and last lines of `page`, if a gap separates them from the body."""
        for sign, edge in ((1, 0), (-1, page.height)):
            lines = sorted(page.lines, key=lambda line: sign * line.baseline)
            for index, line in enumerate(lines[:4]):
                is_in_margin = abs(line.baseline - edge) < _MARGIN_RATIO * page.height
                if not is_in_margin or line.font_size > 1.15 * self._body_font_size:
                    break
                gap = abs(lines[index + 1].baseline - line.baseline) if index + 1 < len(lines) else page.height
                if gap > _MIN_MARGIN_GAP * self._body_font_size:
                    yield from lines[: index + 1]
                    break


def _is_repeated(lines: list[Line]) -> bool:
    """Return whether most of `lines` share their text with another line, or contain their page number."""

    def extract_features(line: Line) -> set[str | int]:
        offsets = (
            int(number) - line.page_number for number in re.findall(r"^\d{1,5}\b|\b\d{1,5}(?=$| ?/| of)", line.text)
        )
        return {re.sub(r"(?i)(?<=page )\d+", "", line.text), *offsets}

    counts = Counter(feature for line in lines for feature in extract_features(line))
    return sum(any(counts[feature] > 1 for feature in extract_features(line)) for line in lines) > len(lines) / 2
