"""Reconstruction of tables from the horizontal positions of spans."""

from collections.abc import Sequence

from foreknow.parsers.pdf.lines import Line, Span

_MAX_ROW_GAP = 3.0  # in ems


def find_table(lines: Sequence[Line], start: int) -> tuple[list[list[list[Line]]], int] | None:
    """Detect a table whose first row is `lines[start]`.

    Returns:
        The lines of each cell of each row, and the index of the first line after the table; None if there is no table.
    """
    header = lines[start]
    if header.is_monospace or len(header.spans) < (2 if header.is_bold else 3):
        return None
    columns = list(header.spans)
    rows: list[list[list[Line]]] = []
    row_starts: list[int] = []
    previous_column, bottom, end = len(columns), header.baseline, start
    for index in range(start, len(lines)):
        line = lines[index]
        is_same_page = index == start or line.page_number == lines[index - 1].page_number
        if is_same_page and bottom - line.baseline > _MAX_ROW_GAP * line.font_size:
            break
        indices = [_find_column(columns, span) for span in line.spans]
        if _crosses_columns(line, columns, indices[0]) or (not is_same_page and len(line.spans) < 2):
            break
        for span, column in zip(line.spans, indices, strict=True):
            is_below = not is_same_page or line.baseline < bottom - 0.5 * line.font_size
            if not rows or (column == 0 and previous_column > 0 and is_below):
                rows.append([[] for _ in columns])
                row_starts.append(index)
            rows[-1][column].append(line._replace(spans=(span,)))
            previous_column = column
        bottom, end = min(bottom, line.baseline) if is_same_page else line.baseline, index + 1
    if rows and not any(rows[-1][1:]):  # short lines after the table
        rows, end = rows[:-1], row_starts[-1]
    return (rows, end) if len(rows) > 1 else None


def _find_column(columns: Sequence[Span], span: Span) -> int:
    """Return the index of the column whose header starts with `span`, or else overlaps it most or is nearest."""

    def get_affinity(index: int) -> tuple[bool, float]:
        column = columns[index]
        return abs(column.left - span.left) < 2, min(column.right, span.right) - max(column.left, span.left)

    return max(range(len(columns)), key=get_affinity)


def _crosses_columns(line: Line, columns: Sequence[Span], column: int) -> bool:
    """Return whether `line` is running text: one span from the first column into the second."""
    return len(line.spans) == 1 and line.left < columns[0].right and (column > 0 or line.right > columns[1].left)
