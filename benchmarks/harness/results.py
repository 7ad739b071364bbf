"""Collects a benchmark's measurements, prints them as tables, and saves them to benchmarks/results."""

import datetime
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from scipy.stats import binomtest

from benchmarks.report.markdown import format_cell, render_table
from benchmarks.report.schema import (
    REPOSITORY_ROOT,
    RESULTS_DIRECTORY,
    Cell,
    Measurement,
    Run,
    TableCells,
    load_benchmark,
    save_benchmark,
)
from foreknow_training.metrics.bootstrap import Estimate

SaveOption = Annotated[bool, typer.Option("--save", help="Replace this run's values in benchmarks/results.")]

_SIGNIFICANT_DIGITS = 3
# The name of each instruction set that affects inference speed, by its flag in /proc/cpuinfo.
_INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512f": "AVX-512",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512_bf16": "AVX-512 bf16",
    "amx_int8": "AMX",
}


@dataclass
class RunResults:
    """The measurements of one run.

    Attributes:
        benchmark_name: The name of the results file, without `.json`.
        run_name: The key of the run in that file, and the default column label. Usually `get_model_label(model)`.
        notes: Sentences about this run, for the list below its tables.
    """

    benchmark_name: str
    run_name: str
    cells: dict[str, TableCells] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_cell(self, table_id: str, row: str, cell: Cell, column: str | None = None) -> None:
        """Record a cell, and echo it to stderr so that a long run shows its progress."""
        column = column or self.run_name
        self.cells.setdefault(table_id, {}).setdefault(row, {})[column] = cell
        print_detail(f"[{column}] {row}", cell)


def report_results(
    results: RunResults,
    *,
    save: bool,
    dtype: str | None = None,
    hardware: str | None = None,
    results_directory: Path = RESULTS_DIRECTORY,
) -> None:
    """Print the tables of `results` and, if `save` is set, store them with the current commit and hardware.

    Saving replaces the run of the same name, including its notes. It also removes any other run that has a value for
    one of the same cells, so that each cell on the results page has exactly one source.

    Args:
        hardware: Defaults to `describe_hardware()`.
    """
    path = results_directory / f"{results.benchmark_name}.json"
    benchmark = load_benchmark(path)
    for table_id, cells in results.cells.items():
        table = benchmark.tables[table_id]
        print_table(table.title, table.row_header, cells)
    for note in results.notes:
        print(f"- {note}")
    if not save:
        return
    run = Run(
        commit=_get_commit(),
        date=datetime.date.today(),
        hardware=hardware or describe_hardware(),
        dtype=dtype,
        notes=results.notes,
        cells=results.cells,
    )
    benchmark.runs[results.run_name] = run
    benchmark.runs = {
        name: other_run
        for name, other_run in benchmark.runs.items()
        if other_run is run or _get_cell_keys(other_run).isdisjoint(_get_cell_keys(run))
    }
    save_benchmark(benchmark, path)
    print(f"Saved to {path}. Run `python -m benchmarks.report` to update docs/results.md.")


def print_table(title: str, row_header: str, cells: TableCells) -> None:
    print(f"\n{title}\n\n{render_table(row_header, cells)}", flush=True)


def print_detail(label: str, cell: Cell) -> None:
    """Print a diagnostic value to stderr, without recording it."""
    print(f"{label}: {format_cell(cell)}", file=sys.stderr, flush=True)


def get_model_label(model: str) -> str:
    """Return the short name of a Hub model or directory: `SmolLM2-360M` for `HuggingFaceTB/SmolLM2-360M-Instruct`."""
    return Path(model).name.removesuffix("-Instruct")


def describe_hardware() -> str:
    """Describe the CPU, its instruction sets, this process's core count, and the versions of Python and torch."""
    cpu_info_path = Path("/proc/cpuinfo")
    cpu_info = cpu_info_path.read_text() if cpu_info_path.exists() else ""
    name_match = re.search(r"^model name\s*: (.+)$", cpu_info, re.MULTILINE)
    cpu_name = name_match[1] if name_match else platform.machine()
    if instruction_sets := [name for flag, name in _INSTRUCTION_SETS.items() if flag in cpu_info.split()]:
        cpu_name += f" ({', '.join(instruction_sets)})"
    return f"{cpu_name}, cores: {os.process_cpu_count()}; Python {platform.python_version()}, torch {version('torch')}"


def to_measurement(value: float, unit: str = "", baseline: float | None = None) -> Cell:
    """Round `value`, and its ratio to `baseline`, to three significant digits. Integer digits are never rounded."""
    if not math.isfinite(value):
        return f"{value}{unit}"
    return Measurement(value=_round_value(value), unit=unit, ratio=_round_value(value / baseline) if baseline else None)


def to_percent(fraction: float) -> Measurement:
    return Measurement(value=Decimal(f"{100 * fraction:.1f}"), unit="%")


def from_estimate(estimate: Estimate | None, unit: str = "") -> Cell:
    """Convert an estimate to a cell with three decimals. With a `unit` such as "%", it is multiplied by 100."""
    if estimate is None:
        return "undefined"
    scale, decimal_count = (100, 1) if unit else (1, 3)
    numbers = estimate.value, estimate.low, estimate.high
    value, low, high = (Decimal(f"{scale * number:z.{decimal_count}f}") for number in numbers)
    return Measurement(value=value, unit=unit, interval=(low, high))


def from_proportion(flags: Sequence[bool]) -> Cell:
    """Return the percentage of true `flags` with its Wilson interval."""
    result = binomtest(sum(flags), len(flags))
    low, high = result.proportion_ci(method="wilson")
    return from_estimate(Estimate(value=result.statistic, low=low, high=high), "%")


def _round_value(value: float) -> Decimal:
    if isinstance(value, int) or value == 0:
        return Decimal(value)
    decimal_count = max(0, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value))))
    return Decimal(f"{value:.{decimal_count}f}")


def _get_cell_keys(run: Run) -> set[tuple[str, str, str]]:
    return {
        (table_id, row, column)
        for table_id, rows in run.cells.items()
        for row, columns in rows.items()
        for column in columns
    }


def _get_commit() -> str:
    """Return the hash of HEAD, with `-dirty` if a tracked file other than the docs or the results is modified."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=REPOSITORY_ROOT, text=True).strip()

    changes = run_git("status", "--porcelain", "--untracked-files=no", "--", ":!docs", ":!benchmarks/results")
    return run_git("rev-parse", "--short", "HEAD") + ("-dirty" if changes else "")
