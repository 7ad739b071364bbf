"""Conversion of a Word (.docx) file to blocks, with tracked changes accepted and without comments or hidden text."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import docx
from docx.opc.exceptions import OpcError
from docx.oxml.ns import qn

from foreknow.errors import DataError
from foreknow.text.chunking.blocks import Block, convert_bold_paragraph, infer_terms
from foreknow.text.chunking.tables import Cell, convert_table

type _Element = Any  # an lxml element, as subclassed by python-docx

_MAX_XML_MEGABYTES = 64  # about 3,000 pages
_MAX_TOTAL_MEGABYTES = 512
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_BODY_TEXT_OUTLINE_LEVEL = 9
_MAX_STYLE_DEPTH = 20
_INDENTED_STYLES = ("block text", "definition", "list paragraph")
_CODE_STYLE = re.compile(r"\b(?:code|preformatted|verbatim|listing|macro)\b")
_MONOSPACE_FONT = re.compile(r"courier|consolas|mono(?!type)|menlo|monaco|console", re.IGNORECASE)
_CHARACTERS_BY_TAG = {qn("w:tab"): "\t", qn("w:br"): "\n", qn("w:cr"): "\n", qn("w:noBreakHyphen"): "-"}
_VISIBLE_RUNS = ".//w:r[not(ancestor::w:del or ancestor::w:moveFrom or ancestor::*[local-name()='Fallback'])]"


def parse_docx(path: Path) -> Iterator[Block]:
    """Yield the blocks of the document body.

    Raises:
        DataError: If the file is encrypted, damaged or too large, or has no text.
    """
    has_text = False
    try:
        _check_archive(path)
        document = docx.Document(str(path))
        blocks = _WordConverter(document).convert_children(document.element.body)
        for block in infer_terms(_join_code_lines(blocks)):
            has_text = has_text or bool(block.text.strip())
            yield block
    except OSError as error:
        raise DataError(f"Can't read {path}: {error.strerror}") from error
    # SyntaxError is the base of lxml's parse errors. python-docx raises AttributeError for an unexpected root element.
    except (
        BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        OpcError,
        KeyError,
        ValueError,
        SyntaxError,
        AttributeError,
    ) as error:
        raise DataError(f"{path}: the file is damaged or is not a Word document: {error}") from error
    if not has_text:
        raise DataError(f"{path}: the document has no text")


def _check_archive(path: Path) -> None:
    """Reject an encrypted file, and an archive that is too large, since python-docx loads every member."""
    with path.open("rb") as file:
        if file.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
            raise DataError(f"{path}: the file is encrypted or in the .doc format; save it as .docx without a password")
    with ZipFile(path) as archive:
        members = archive.infolist()
        xml_size = sum(member.file_size for member in members if "/media/" not in member.filename)
        total_size = sum(member.file_size for member in members)
        if xml_size > _MAX_XML_MEGABYTES * 2**20 or total_size > _MAX_TOTAL_MEGABYTES * 2**20:
            raise DataError(
                f"{path}: the uncompressed document exceeds the limit of {_MAX_XML_MEGABYTES} MiB, "
                f"or {_MAX_TOTAL_MEGABYTES} MiB with images; split it"
            )
        if name := archive.testzip():  # Streams each member, and detects one that is larger than it declares.
            raise BadZipFile(f"{name} has a wrong checksum")


def _join_code_lines(blocks: Iterator[Block]) -> Iterator[Block]:
    """Join consecutive code paragraphs of the same depth into one block."""
    for (kind, depth), run in groupby(blocks, lambda block: (block.kind, block.depth)):
        lines = list(run)
        yield from [Block(kind, "\n".join(line.text for line in lines), depth)] if kind == "code" else lines


class _WordConverter:
    def __init__(self, document: Any) -> None:
        self._styles = {style.styleId: style for style in document.styles.element.style_lst}
        self._hidden_style_ids = set(filter(self._is_hidden_style, self._styles))
        parts = (relation.target_part for relation in document.part.rels.values() if not relation.is_external)
        self._numbering = next((part.element for part in parts if type(part).__name__ == "NumberingPart"), None)
        self._item_counts: Counter[tuple[str, int]] = Counter()  # by list and level
        self._content_depth = 0  # the depth of the last paragraph, or of the content of the last list item

    def convert_children(self, parent: _Element) -> Iterator[Block]:
        """Yield the blocks of the body, a table cell or a content control."""
        for element in parent:
            if element.tag == qn("w:p"):
                yield from self._convert_paragraph(element)
            elif element.tag == qn("w:tbl"):
                yield from self._convert_table(element)
            elif element.tag in (qn("w:sdt"), qn("w:sdtContent"), qn("w:customXml"), qn("w:ins")):
                yield from self.convert_children(element)

    def _convert_paragraph(self, paragraph: _Element) -> Iterator[Block]:
        runs = self._find_visible_runs(paragraph)
        # A text box nests its own paragraphs in this one.
        text = "\n".join("".join(map(_extract_text, group)) for _, group in groupby(runs, _get_paragraph))
        styles = self._get_style_chain(paragraph.style)
        style_name = (styles[0].name_val or "").lower() if styles else ""
        if not text.strip() or style_name.startswith(("toc ", "index ", "table of figures")):
            return

        def get_property(path: str, attribute: str = "val") -> str | None:
            query = f"w:pPr/{path}/@w:{attribute}"
            values = (value for element in (paragraph, *styles) for value in element.xpath(query))
            return next(values, None)

        heading_style = re.fullmatch(r"heading (\d)", style_name)
        outline_level = (
            int(heading_style[1]) - 1
            if heading_style
            else int(get_property("w:outlineLvl") or _BODY_TEXT_OUTLINE_LEVEL)
        )
        list_id = get_property("w:numPr/w:numId")
        if style_name == "title" or outline_level < _BODY_TEXT_OUTLINE_LEVEL:
            self._content_depth = 0
            yield Block("heading", text, 0 if style_name == "title" else outline_level + 1)
        elif list_id and list_id != "0":
            level = int(get_property("w:numPr/w:ilvl") or 0)
            self._content_depth = level + 1
            yield Block("item", f"{self._get_next_marker(list_id, level)} {text.strip()}", level)
        elif _CODE_STYLE.search(style_name):
            yield Block("code", text.rstrip(), self._content_depth)
        else:
            left_indent = get_property("w:ind", "left") or get_property("w:ind", "start") or "0"
            is_indented = left_indent[0] not in "-0" or style_name in _INDENTED_STYLES
            self._content_depth = max(self._content_depth, 1) if is_indented else 0
            block = Block("paragraph", text.strip().replace("\t", " "), self._content_depth)
            if style_name == "definition term":
                yield block._replace(kind="term")
            elif all(self._is_monospace(run, styles) for run in runs):
                yield block._replace(kind="code", text=text.rstrip())
            else:
                yield convert_bold_paragraph(block) if _is_bold(runs) else block

    def _get_style_chain(self, style_id: str | None) -> list[_Element]:
        """Return a style and the styles that it inherits from."""
        styles: list[_Element] = []
        while style_id in self._styles and len(styles) < _MAX_STYLE_DEPTH:
            styles.append(self._styles[style_id])
            style_id = styles[-1].basedOn_val
        return styles

    def _is_hidden_style(self, style_id: str) -> bool:
        toggles = (style.rPr.vanish for style in self._get_style_chain(style_id) if style.rPr is not None)
        return next((bool(toggle.val) for toggle in toggles if toggle is not None), False)

    def _find_visible_runs(self, element: _Element) -> list[_Element]:
        return [run for run in element.xpath(_VISIBLE_RUNS) if not self._is_hidden_run(run) and _extract_text(run)]

    def _is_hidden_run(self, run: _Element) -> bool:
        """Return whether `run` is hidden by direct formatting, or else by its character or paragraph style."""
        if run.rPr is not None and run.rPr.vanish is not None:
            return _is_enabled(run, "vanish")
        style_ids = self._hidden_style_ids
        return bool(style_ids) and (run.style in style_ids or _get_paragraph(run).style in style_ids)

    def _is_monospace(self, run: _Element, paragraph_styles: list[_Element]) -> bool:
        elements = (run, *self._get_style_chain(run.style), *paragraph_styles)
        fonts = (element.rPr.rFonts_ascii for element in elements if element.rPr is not None)
        return bool(_MONOSPACE_FONT.search(next(filter(None, fonts), "")))

    def _get_next_marker(self, list_id: str, level: int) -> str:
        """Return "-" for a bullet, and otherwise the number of the next item of a list."""
        self._item_counts[list_id, level] += 1
        for deeper_level in range(level + 1, _BODY_TEXT_OUTLINE_LEVEL):
            self._item_counts.pop((list_id, deeper_level), None)
        if self._numbering is None:
            return "-"
        abstract_id = f"../w:num[@w:numId={int(list_id)}]/w:abstractNumId/@w:val"
        definition = f"w:abstractNum[@w:abstractNumId={abstract_id}]/w:lvl[@w:ilvl={level}]"
        if self._numbering.xpath(f"string({definition}/w:numFmt/@w:val)") in ("", "bullet", "none"):
            return "-"
        start = int(self._numbering.xpath(f"string({definition}/w:start/@w:val)") or 1)
        return f"{start + self._item_counts[list_id, level] - 1}."

    def _convert_table(self, table: _Element) -> Iterator[Block]:
        table_rows = table.xpath("w:tr[not(w:trPr/w:del)] | w:sdt/w:sdtContent/w:tr")
        cells_by_row = [row.xpath("w:tc | w:sdt/w:sdtContent/w:tc") for row in table_rows]
        if all(len(cells) < 2 for cells in cells_by_row) or table.xpath("w:tr/w:tc/w:tbl"):  # a layout table
            yield from (block for cells in cells_by_row for cell in cells for block in self.convert_children(cell))
            return
        rows: list[list[Cell]] = []
        cells_above: dict[int, Cell] = {}  # by column
        for row, elements in zip(table_rows, cells_by_row, strict=True):
            is_header_row = bool(row.xpath("w:trPr/w:tblHeader[not(@w:val='0' or @w:val='false')]"))
            column = row.grid_before
            rows.append([Cell("")] * min(column, 63))
            for element in elements:
                if element.vMerge != "continue" or column not in cells_above:
                    text = " ".join(block.text for block in self.convert_children(element))
                    is_header = is_header_row or _is_bold(self._find_visible_runs(element))
                    cells_above[column] = Cell(text, is_header, element.grid_span)
                rows[-1].append(cells_above[column])
                column += element.grid_span
        self._content_depth = 0
        yield from convert_table(rows)


def _get_paragraph(run: _Element) -> _Element:
    return next(run.iterancestors(qn("w:p")), run)


def _extract_text(run: _Element) -> str:
    text = "".join(
        child.text or "" if child.tag == qn("w:t") else _CHARACTERS_BY_TAG.get(child.tag, "") for child in run
    )
    if not text.strip() or run.rPr is None:
        return text
    if _is_enabled(run, "strike") or _is_enabled(run, "dstrike"):
        return f"~~{text}~~"
    return f"^{text}" if run.rPr.superscript and text.lstrip("-").isdigit() else text


def _is_bold(runs: list[_Element]) -> bool:
    return bool(runs) and all(_is_enabled(run, "b") or not _extract_text(run).strip() for run in runs)


def _is_enabled(run: _Element, property_name: str) -> bool:
    toggle = None if run.rPr is None else getattr(run.rPr, property_name)
    return toggle is not None and bool(toggle.val)
