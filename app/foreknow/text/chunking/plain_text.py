"""Detection of structure in plain text: titles, lists, option lists, code and Markdown tables."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise, takewhile
from textwrap import dedent

from foreknow.text.chunking.blocks import Block, infer_terms
from foreknow.text.chunking.splitting import join_wrapped_lines
from foreknow.text.chunking.tables import CELL_SEPARATOR, Cell, convert_table, split_pipe_row

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_CODE_FENCE = re.compile(r" *(`{3,}(?!.*`)|~{3,})")
_ATX_HEADING = re.compile(r"(#{1,6}) +(\S.{0,199})")
_UNDERLINE = re.compile(r"([-=~^*#+_])\1{2,}")
_TABLE_RULE = re.compile(r"(?=.*[|+])(?=.*[-=])[-=:|+ ]{3,}")
_COLUMN_RULE = re.compile(r" *[-=]{2,}(?: +[-=]{2,})+")
_LIST_MARKER = re.compile(r" *(?:[-*+•]|(\d{1,3}[.)])) +(?=\S)")
_OPTION = re.compile(r" *(--?\w\S*(?: \S+){0,5}?) {2,}(?=\S)")
_PROSE_WORD = re.compile(r"""[("']?[^\W\d_]+(?:['-][^\W\d_]+)*[)"']?[.,;:!?]?""")
_MAX_TITLE_CHARACTERS = 120


def parse_plain_text(text: str) -> Iterator[Block]:
    """Yield the blocks of `text`. The `depth` of a block is its indentation."""
    return infer_terms(_PlainTextParser().parse_lines(match[0].rstrip().expandtabs() for match in _LINE.finditer(text)))


class _PlainTextParser:
    def __init__(self) -> None:
        self._underline_styles: list[tuple[str, bool]] = []  # in order of first use, which defines the heading level
        self._previous_block = Block("heading", "")  # the last block that is not code

    def parse_lines(self, lines: Iterator[str]) -> Iterator[Block]:
        """Yield the blocks of a text. Indented code that only blank lines separate is one block."""
        for is_indented_code, run in groupby(self._parse_paragraphs(lines), lambda pair: pair[1]):
            blocks = (block for block, _ in run)
            if not is_indented_code:
                yield from blocks
                continue
            parts = list(blocks)
            code = dedent("\n\n".join(part.text for part in parts))
            yield Block("code", code, min(part.depth for part in parts))

    def _parse_paragraphs(self, lines: Iterator[str]) -> Iterator[tuple[Block, bool]]:
        """Yield each block, and whether it is indented code."""
        paragraph: list[str] = []
        for line in lines:
            fence = _CODE_FENCE.match(line)
            is_underline = len(paragraph) == 1 and len(line) == len(paragraph[0]) > 3 and set(line) == {"~"}
            if line and (not fence or is_underline):
                paragraph.append(line)
                continue
            for block in self._parse_paragraph(paragraph):
                if block.kind != "code":
                    self._previous_block = block
                yield block, block.kind == "code"
            paragraph = []
            if fence and (code := _read_fenced_code(lines, fence[1])):
                yield Block("code", code, _get_indent(line)), False

    def _parse_paragraph(self, lines: list[str]) -> Iterator[Block]:
        """Yield the blocks of consecutive non-blank lines."""
        start = 0
        while start < len(lines):
            blocks, start = (
                self._parse_heading(lines, start) or _parse_table(lines, start) or self._parse_text(lines, start)
            )
            yield from blocks

    def _parse_heading(self, lines: list[str], start: int) -> tuple[Iterable[Block], int] | None:
        has_overline = bool(_UNDERLINE.fullmatch(lines[start]))
        title, underline = [*lines[start + has_overline : start + has_overline + 2], "", ""][:2]
        is_title = any(map(str.isalnum, title)) and len(title) <= min(_MAX_TITLE_CHARACTERS, 2 * len(underline) + 4)
        if is_title and _UNDERLINE.fullmatch(underline) and "   " not in title.strip():
            style = underline[0], has_overline
            if style not in self._underline_styles:
                self._underline_styles.append(style)
            return [Block("heading", title.strip(), self._underline_styles.index(style) + 1)], start + has_overline + 2
        if has_overline:
            return [], start + 1
        heading = _ATX_HEADING.fullmatch(title)
        if heading and not start and not underline.startswith("# "):  # Consecutive lines are a comment.
            return [Block("heading", heading[2], len(heading[1]))], start + 1
        return None

    def _parse_text(self, lines: list[str], start: int) -> tuple[Iterable[Block], int]:
        line, indent = lines[start], _get_indent(lines[start])
        if prefix := _LIST_MARKER.match(line) or _OPTION.match(line):
            end = _find_run_end(lines, start, range(indent + 1, 1000))
            text = _join_lines([line[prefix.end() :], *lines[start + 1 : end]])
            if prefix.re is _OPTION:
                return [Block("term", prefix[1], indent), Block("paragraph", text, indent + 1)], end
            return [Block("item", f"{prefix[1] or '-'} {text}", indent)], end
        previous_block = self._previous_block
        end = _find_run_end(lines, start, range(indent, indent + 1))
        is_literal = previous_block.text.endswith("::") and indent > previous_block.depth
        is_indented = indent >= previous_block.depth + 2 and previous_block.kind != "heading"
        if not start and (is_literal or (is_indented and not is_prose(" ".join(lines[:end])))):
            end = next((index for index in range(start, len(lines)) if _get_indent(lines[index]) < indent), len(lines))
            return [Block("code", "\n".join(lines[start:end]), indent)], end
        is_first_line_indented = end == start + 1 < len(lines) and _get_indent(lines[end]) < indent and len(line) > 55
        if is_first_line_indented and not start and not _is_block_start(lines, end):
            indent = _get_indent(lines[end])
            end = _find_run_end(lines, start, range(indent, indent + 1))
        run = lines[start:end]
        if len(run) > 1 and all(CELL_SEPARATOR in row for row in run):
            return [Block("row", row.strip(), indent) for row in run], end
        if (
            start
            and lines[start - 1].endswith(":")
            and indent > _get_indent(lines[start - 1])
            and not is_prose(" ".join(run))
        ):
            end = next((index for index in range(start, len(lines)) if _get_indent(lines[index]) < indent), len(lines))
            return [Block("code", "\n".join(lines[start:end]), indent)], end
        return [Block("paragraph", _join_lines(run), indent)], end


def _read_fenced_code(lines: Iterator[str], fence: str) -> str:
    """Consume `lines` up to the closing fence."""
    code_lines = takewhile(lambda line: not (line.lstrip().startswith(fence) and not line.strip(f" {fence}")), lines)
    return dedent("\n".join(code_lines)).strip("\n")


def _parse_table(lines: list[str], start: int) -> tuple[Iterable[Block], int] | None:
    """Parse a table with a rule below its header. Cells are separated by `|`, or aligned with the parts of the rule."""
    if not _is_table_start(lines, start):
        return None
    if _COLUMN_RULE.fullmatch(lines[start + 1]):
        end = len(lines)
        offsets = [0, *(match.end() for match in re.finditer(r"(?<=[-=]) +", lines[start + 1])), None]
        rows = [
            [line[left:right] for left, right in pairwise(offsets)]
            for line in lines[start:]
            if not _COLUMN_RULE.fullmatch(line)
        ]
        if any(left[-1:].strip() and right[:1].strip() for row in rows for left, right in pairwise(row)):
            return [Block("code", "\n".join(lines[start:]), _get_indent(lines[start]))], end  # A cell is misaligned.
    else:
        end = start + 1
        while end < len(lines) and ("|" in lines[end] or _TABLE_RULE.fullmatch(lines[end])):
            end += 1
        rows = [split_pipe_row(line) for line in lines[start:end] if not _TABLE_RULE.fullmatch(line)]
    cells = ([Cell(text, is_header=not index) for text in row] for index, row in enumerate(rows))
    return convert_table(cells, _get_indent(lines[start])), end


def _is_table_start(lines: list[str], index: int) -> bool:
    if index + 1 >= len(lines):
        return False
    line, next_line = lines[index : index + 2]
    if _TABLE_RULE.fullmatch(line):
        return line.lstrip().startswith("+") and "|" in next_line
    return bool(_COLUMN_RULE.fullmatch(next_line) or ("|" in line and _TABLE_RULE.fullmatch(next_line)))


def _is_block_start(lines: list[str], index: int) -> bool:
    return bool(_LIST_MARKER.match(lines[index]) or _OPTION.match(lines[index])) or _is_table_start(lines, index)


def _find_run_end(lines: list[str], start: int, indents: range) -> int:
    """Return the index of the first line after `start` that starts a block, or whose indent is not in `indents`."""
    end = start + 1
    while end < len(lines) and _get_indent(lines[end]) in indents and not _is_block_start(lines, end):
        end += 1
    return end


def is_prose(text: str, min_word_ratio: float = 0.6) -> bool:
    """Return whether the non-blank `text` consists of sentences, as opposed to code."""
    words = text.split()
    prose_word_count = sum(1 for word in words if _PROSE_WORD.fullmatch(word))
    has_sentence = words[0][0].isupper() or any(word.endswith((".", ",")) for word in words)
    has_sentence = has_sentence and not words[0].startswith(("#", "$", "//", "/*"))
    return has_sentence and prose_word_count >= min_word_ratio * len(words)


def _join_lines(lines: list[str]) -> str:
    return join_wrapped_lines("\n".join(re.sub(" {3,}", "  ", line.strip()) for line in lines))


def _get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())
