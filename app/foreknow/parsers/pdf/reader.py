"""Extraction of lines and bookmarks with PDFium."""

import ctypes
import math
import re
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw as pdfium

from foreknow.errors import DataError
from foreknow.parsers.pdf.lines import SOFT_HYPHEN, Bookmark, Line, Page, Span

_PDFIUM_LOCK = threading.RLock()  # PDFium is not thread-safe, even across documents.
_LINE = re.compile(
    r"[^\r\n\ufffe\x02]+[\ufffe\x02]?"
)  # PDFium replaces a hyphen and its line break with one character.
_WORD = re.compile(r"[^ \t\xa0]+")
_MONOSPACE_FONT = re.compile(rb"mono(?!type)|monl|courier|consol|menlo|typewriter|code|tt\d|txtt|t1xtt|cursor", re.I)
_BOLD_FONT = re.compile(rb"bold|black|demi|-medi\b|bx\w*\d|cmb\d", re.IGNORECASE)
_FIXED_PITCH_FLAG = 1
_MIN_SPAN_GAP = 1.05  # in ems
_CHARACTER_MAP = str.maketrans(
    dict.fromkeys(map(chr, [*range(0x20), *range(0xD800, 0xE000)]), "")
    | {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
    | {"\x1b": "ff", "\x1c": "fi", "\x1d": "fl", "\x1e": "ffi"}  # TeX's T1 encoding, in fonts without a Unicode map
    | {"\ufffe": SOFT_HYPHEN, "\x02": SOFT_HYPHEN, "\uf0b7": "•", "\uf0a7": "•", "\u2212": "-"}
)


class PdfReader:
    """An open PDF file. Instances can be used from different threads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise DataError(f"Can't read {path}: {error.strerror}") from error
        with _PDFIUM_LOCK:
            try:
                self._document = pypdfium2.PdfDocument(self._file)
            except pypdfium2.PdfiumError as error:
                self._file.close()
                if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
                    raise DataError(f"{path}: the PDF is encrypted; save a copy without a password") from error
                raise DataError(f"{path}: the file is damaged or is not a PDF") from error
            self.page_count = len(self._document)

    def close(self) -> None:
        with _PDFIUM_LOCK:
            self._document.close()
        self._file.close()

    def read_bookmarks(self) -> dict[int, list[Bookmark]]:
        """Return the entries of the outline, by page index."""
        bookmarks = defaultdict(list)
        with _PDFIUM_LOCK:
            for entry in self._document.get_toc():
                if (destination := entry.get_dest()) and (page_index := destination.get_index()) is not None:
                    mode, position = destination.get_view()
                    top = position[1] if mode == pdfium.PDFDEST_VIEW_XYZ and len(position) > 1 else None
                    try:
                        bookmarks[page_index].append(Bookmark(entry.get_title(), entry.level + 1, top or None))
                    except UnicodeDecodeError:
                        continue
        return bookmarks

    def read_page(self, index: int) -> Page:
        """Extract the lines of one page."""
        with _PDFIUM_LOCK:
            try:
                with closing(self._document[index]) as page, closing(page.get_textpage()) as text_page:
                    return Page(list(_LineExtractor(page, text_page, index + 1).extract_lines()), page.get_height())
            except pypdfium2.PdfiumError as error:
                raise DataError(f"{self._path}: page {index + 1} is damaged") from error


class _Word(NamedTuple):
    text: str
    character_index: int
    left: float
    right: float
    baseline: float


class _LineExtractor:
    """Reads geometry once for each word, because a call for each character would dominate the run time."""

    def __init__(self, page: Any, text_page: Any, page_number: int) -> None:
        self._text_page, self._handle, self._page_number = text_page, text_page.raw, page_number
        self._underscores = _find_underscores(page.raw)
        self._x, self._y, self._box = ctypes.c_double(), ctypes.c_double(), pdfium.FS_RECTF()
        self._font_name, self._font_flags = ctypes.create_string_buffer(256), ctypes.c_int()

    def extract_lines(self) -> Iterator[Line]:
        text, character_count = self._text_page.get_text_range(), self._text_page.count_chars()
        if len(text) != character_count:  # The indices of the text must be those of the characters.
            codes = (pdfium.FPDFText_GetUnicode(self._handle, index) for index in range(character_count))
            text = "".join(chr(code) if code < 0x110000 else "\0" for code in codes)
        words: list[_Word] = []
        font_size = 0.0
        for line in _LINE.finditer(text):
            for match in _WORD.finditer(text, *line.span()):
                word = self._read_word(match)
                # PDFium breaks a line at a superscript, and omits some breaks between table rows.
                if words and (abs(word.baseline - words[0].baseline) > 0.6 * font_size or word.left < words[-1].left):
                    yield self._build_line(words)
                    words = []
                if word.text:
                    font_size = font_size if words else self._read_font_size(word)
                    words.append(word)
        if words:
            yield self._build_line(words)

    def _read_word(self, match: re.Match[str]) -> _Word:
        pdfium.FPDFText_GetCharOrigin(self._handle, match.start(), self._x, self._y)
        pdfium.FPDFText_GetLooseCharBox(self._handle, match.end() - 1, self._box)
        text = match[0] if match[0].isascii() and match[0].isprintable() else _normalize_word(match[0])
        return _Word(text, match.start(), self._x.value, self._box.right, self._y.value)

    def _read_font_size(self, word: _Word) -> float:
        matrix = pdfium.FS_MATRIX()
        pdfium.FPDFText_GetMatrix(self._handle, word.character_index, matrix)
        size = pdfium.FPDFText_GetFontSize(self._handle, word.character_index) * math.hypot(matrix.c, matrix.d)
        return max(float(round(abs(size), 1)), 1.0)

    def _has_font(self, word: _Word, name_pattern: re.Pattern[bytes], flag: int = 0) -> bool:
        self._font_name.value, self._font_flags.value = b"", 0
        pdfium.FPDFText_GetFontInfo(self._handle, word.character_index, self._font_name, 256, self._font_flags)
        return bool(self._font_flags.value & flag or name_pattern.search(self._font_name.value))

    def _build_line(self, words: list[_Word]) -> Line:
        longest_word = max(words, key=lambda word: len(word.text))
        font_size = min(self._read_font_size(longest_word), self._read_font_size(words[len(words) // 2]))
        is_monospace = all(self._has_font(word, _MONOSPACE_FONT, _FIXED_PITCH_FLAG) for word in words)
        is_bold = all(self._has_font(word, _BOLD_FONT) for word in words)
        underscores = self._underscores.get(round(longest_word.baseline), ())
        spans = [Span(words[0].text, words[0].left, words[0].right)]
        for word in words[1:]:
            span = spans[-1]
            gap = word.left - span.right
            if gap > _MIN_SPAN_GAP * font_size:
                spans.append(Span(word.text, word.left, word.right))
                continue
            is_underscore = any(span.right < center < word.left for center in underscores)
            is_adjacent = gap < 0.12 * font_size and word.text[0] in ",.;:)"  # an italic correction
            separator = "_" if is_underscore else "" if is_adjacent else " "
            spans[-1] = Span(f"{span.text}{separator}{word.text}", span.left, word.right)
        return Line(tuple(spans), self._page_number, longest_word.baseline, font_size, is_bold, is_monospace)


def _normalize_word(text: str) -> str:
    text = text.translate(_CHARACTER_MAP)
    return text[:-1].replace(SOFT_HYPHEN, "") + text[-1:]


def _find_underscores(page: Any) -> dict[int, list[float]]:
    """Return the horizontal centers of short rules, by baseline. TeX draws an underscore as a rule, not a glyph."""
    centers = defaultdict(list)
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    for index in range(pdfium.FPDFPage_CountObjects(page)):
        page_object = pdfium.FPDFPage_GetObject(page, index)
        if pdfium.FPDFPageObj_GetType(page_object) in (pdfium.FPDF_PAGEOBJ_PATH, pdfium.FPDF_PAGEOBJ_IMAGE):
            pdfium.FPDFPageObj_GetBounds(page_object, left, bottom, right, top)
            if top.value - bottom.value < 2 < right.value - left.value < 9:
                for offset in (-1, 0, 1):
                    centers[round(bottom.value) + offset].append((left.value + right.value) / 2)
    return centers
