"""Renders measurements and tables as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.report.schema import Cell, TableCells

MISSING_CELL = "-"


def format_cell(cell: Cell) -> str:
    """Format a cell as `17.9% (15.9 to 20.1)` or `84.5/s, **7.32x**`. Text is returned unchanged."""
    if isinstance(cell, str):
        return cell
    text = f"{cell.value:,f}{cell.unit}"
    if cell.interval is not None:
        low, high = cell.interval
        text += f" ({low:,f} to {high:,f})"
    if cell.ratio is not None:
        text += f", **{cell.ratio:,f}x**"
    return text


def render_rows(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Render a Markdown table from formatted cells."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def render_table(row_header: str, cells: TableCells) -> str:
    """Render `cells` as a Markdown table whose columns are in the order of their first occurrence."""
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [
        [label, *(format_cell(row.get(column, MISSING_CELL)) for column in columns)] for label, row in cells.items()
    ]
    return render_rows([row_header, *columns], rows)
