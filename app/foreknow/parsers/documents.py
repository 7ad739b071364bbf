"""Conversion of one corpus file, a document or a table, to passages."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from foreknow.datafiles.questions import parse_text_cell
from foreknow.datafiles.tables.reader import TableReader
from foreknow.datafiles.text_files import read_bytes, read_text
from foreknow.errors import DataError
from foreknow.parsers.html import parse_html
from foreknow.parsers.markdown import parse_markdown, strip_markup
from foreknow.protocol.schemas import Source
from foreknow.text.chunking.blocks import Block
from foreknow.text.chunking.chunker import chunk_blocks
from foreknow.text.chunking.plain_text import parse_plain_text
from foreknow.text.normalization import normalize_unicode
from foreknow.text.passages import split_into_chunks

_MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_TEXT_SUFFIXES = (".txt", ".text")
_BINARY_SUFFIXES = (".pdf", ".docx")
DOCUMENT_SUFFIXES = (*_BINARY_SUFFIXES, *_HTML_SUFFIXES, *_MARKDOWN_SUFFIXES, ".rst", *_TEXT_SUFFIXES)
# These formats are read whole, and a syntax tree takes tens of times the size of its source.
_MAX_MEGABYTES = (
    dict.fromkeys((*_MARKDOWN_SUFFIXES, ".rst"), 16)
    | dict.fromkeys(_HTML_SUFFIXES, 32)
    | dict.fromkeys(_TEXT_SUFFIXES, 256)
)


def is_document(path: Path) -> bool:
    """Return whether `path` has one of `DOCUMENT_SUFFIXES`, and is not the lock file of an open Word document."""
    return path.suffix.lower() in DOCUMENT_SUFFIXES and not path.name.startswith("~$")


def read_passages(path: Path, relative_path: str | None = None) -> Iterator[Source]:
    """Yield the chunks of one file.

    Args:
        path: The file to read. Any suffix that is not in `DOCUMENT_SUFFIXES` is read as a table.
        relative_path: The path of a document within the corpus; by default its name. It becomes the `url` of the
            chunks, so that callers never see the server's absolute paths.

    Raises:
        DataError: If the file cannot be read or parsed, is too large, or has no text. Chunks may precede the error.
    """
    if path.suffix.lower() not in DOCUMENT_SUFFIXES:
        for row in read_table_rows(path):
            yield from split_into_chunks(row)
        return
    url = os.fsencode(relative_path or path.name).decode(errors="replace")  # A file name may contain surrogates.
    # The first top-level heading is a chapter in a PDF or Word file. In the other formats, it is the document's title.
    level = 0 if path.suffix.lower() in _BINARY_SUFFIXES else 1
    default_title = Block("heading", Path(url).stem.replace("_", " "), level, is_metadata=True)
    blocks = (block._replace(text=normalize_unicode(block.text)) for block in _parse_document(path))
    try:
        yield from chunk_blocks(chain([default_title], blocks), url)
    except RecursionError as error:
        raise DataError(f"{path}: the markup is nested too deeply") from error


def read_table_rows(path: Path) -> Iterator[Source]:
    """Yield each row of a table file with a `text` column, and optional `title` and `url` columns, without chunking."""
    for record in TableReader(path, "text", ("title", "url"), skip_empty_rows=True).iterate_records():
        title, text, url = (parse_text_cell(record, column) for column in ("title", "text", "url"))
        yield strip_markup(Source(title=title, text=text or "", url=url))


def _parse_document(path: Path) -> Iterator[Block]:
    """Select the parser for `path`. The large libraries are imported on first use."""
    suffix = path.suffix.lower()
    _check_file_size(path)
    if suffix == ".pdf":
        from foreknow.parsers.pdf.parser import parse_pdf

        return parse_pdf(path)
    if suffix == ".docx":
        from foreknow.parsers.word import parse_docx

        return parse_docx(path)
    if suffix == ".rst":
        from foreknow.parsers.rst import parse_rst

        return parse_rst(read_text(path))
    if suffix in _HTML_SUFFIXES:
        return parse_html(read_bytes(path), path)
    if suffix in _MARKDOWN_SUFFIXES:
        return parse_markdown(read_text(path), is_mdx=suffix == ".mdx")
    return parse_plain_text(read_text(path))


def _check_file_size(path: Path) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise DataError(f"Can't read {path}: {error.strerror}") from error
    suffix = path.suffix.lower()
    if not size and path.is_file():  # The size of a pipe is also 0.
        raise DataError(f"{path}: the file is empty")
    if suffix in _MAX_MEGABYTES and size > _MAX_MEGABYTES[suffix] * 2**20:
        raise DataError(f"{path}: the file exceeds the limit of {_MAX_MEGABYTES[suffix]} MiB for {suffix}; split it")
