"""Conversion of a table to blocks in which each row repeats the header."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

from foreknow.text.chunking.blocks import Block, collapse_whitespace
from foreknow.text.chunking.splitting import truncate_text

CELL_SEPARATOR = " | "
_MAX_COLUMN_COUNT = 100  # Bounds the grid that `colspan` and `rowspan` can create.
_MAX_LABEL_CHARACTERS = 80
_MAX_REPEATED_CELL_CHARACTERS = 400
_COLUMN_NAME = re.compile(r"[^\W\d_][^\d.:]{0,30}")


class Cell(NamedTuple):
    """A table cell."""

    text: str
    is_header: bool = False
    column_span: int = 1
    row_span: int = 1


def convert_table(rows: Iterable[Sequence[Cell]], depth: int = 0) -> Iterator[Block]:
    """Yield each body row as `Option: --port | Default: 8000`, and a cell that spans the table as a `term`."""
    grid = [row for row in _expand_spans(rows) if any(cell.text for cell in row)]
    column_count = max(map(len, grid), default=0)

    def is_subheading(row: list[Cell]) -> bool:
        return len(row) == column_count > 1 and row[0] is row[-1]

    while grid and is_subheading(grid[0]) and any(cell.is_header for row in grid[1:2] for cell in row):
        yield Block("term", grid.pop(0)[0].text, depth)
        depth += 1
    header_rows = _find_header_rows(grid)
    labels = [
        " ".join(dict.fromkeys(row[column].text.rstrip(":") for row in header_rows if column < len(row))).strip()
        for column in range(column_count)
    ]
    row_depth = depth
    for row in grid[len(header_rows) :]:
        if is_subheading(row):
            yield Block("term", row[0].text, depth)
            row_depth = depth + 1
        else:
            yield Block("row", _format_row(row, labels), row_depth)


def split_pipe_row(line: str) -> list[str]:
    """Split a row of a Markdown table at each `|` that is not escaped."""
    cells = re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", line.strip()))
    return [cell.strip().replace("\\|", "|") for cell in cells]


def _expand_spans(rows: Iterable[Sequence[Cell]]) -> Iterator[list[Cell]]:
    """Yield each row with one entry for each column. The columns of one cell hold the same object."""
    spanning_cells: dict[int, tuple[Cell, int]] = {}  # by column: a cell, and the index of the first row after it
    for row_index, cells in enumerate(rows):
        spanning_cells = {column: entry for column, entry in spanning_cells.items() if entry[1] > row_index}
        row = {column: cell for column, (cell, _) in spanning_cells.items()}
        column = 0
        for source_cell in cells:
            cell = source_cell._replace(text=collapse_whitespace(source_cell.text))
            repeated_cell = cell._replace(text=truncate_text(cell.text, _MAX_REPEATED_CELL_CHARACTERS))
            while column in row:
                column += 1
            for spanned_column in range(column, max(column + 1, min(column + cell.column_span, _MAX_COLUMN_COUNT))):
                row[spanned_column] = cell
                if spanned_column < _MAX_COLUMN_COUNT:
                    spanning_cells[spanned_column] = repeated_cell, row_index + cell.row_span
        yield [row.get(column) or Cell("") for column in range(max(row, default=-1) + 1)]


def _find_header_rows(grid: list[list[Cell]]) -> list[list[Cell]]:
    """Return the leading rows that are marked as headers, or else a first row that consists of column names."""
    if len(grid) < 2:
        return []

    def is_header_row(row: list[Cell]) -> bool:
        # A row header followed by empty data cells is a body row.
        has_empty_data = row is not grid[0] and row[1:] and not any(cell.text or cell.is_header for cell in row[1:])
        return not has_empty_data and all(cell.is_header for cell in row if cell.text)

    header_rows = list(takewhile(is_header_row, grid))
    if header_rows:
        return header_rows if len(header_rows) < len(grid) else grid[:1]
    has_column_names = len(grid[0]) > 2 and all(_COLUMN_NAME.fullmatch(cell.text) for cell in grid[0])
    return grid[:1] if has_column_names and grid[0][0] is not grid[0][1] else []


def _format_row(row: list[Cell], labels: list[str]) -> str:
    fields = []
    for _, group in groupby(zip(row, labels, strict=False), key=lambda pair: id(pair[0])):
        cells, cell_labels = zip(*group, strict=True)
        label = truncate_text(", ".join(filter(None, dict.fromkeys(cell_labels))), _MAX_LABEL_CHARACTERS)
        if text := cells[0].text:
            fields.append(f"{label}: {text}" if label else text)
    if len(fields) == len(labels) == 2 and not any(labels):  # a key and its value
        return f"{fields[0].rstrip(':')}: {fields[1]}"
    return CELL_SEPARATOR.join(fields)
