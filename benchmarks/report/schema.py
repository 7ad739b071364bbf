"""The schema of benchmarks/results/*.json, with one file for each benchmark.

A file separates the description of a benchmark, which is edited as text, from its runs, which a script replaces.
"""

import datetime
import re
from decimal import Decimal
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

REPOSITORY_ROOT = Path(__file__).parents[2]
RESULTS_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "results"


class _Record(BaseModel, extra="forbid"):
    pass


class Measurement(_Record):
    """One measured value. Numbers are stored as decimal strings, which keeps their trailing zeros.

    Attributes:
        unit: The suffix of `value`, with any leading space: "%", "/s" or " MB".
        interval: The 95% confidence interval, in the same unit.
        ratio: `value` divided by the baseline that the table names.
    """

    value: Decimal
    unit: str = ""
    interval: tuple[Decimal, Decimal] | None = None
    ratio: Decimal | None = None


type Cell = Measurement | str
type TableCells = dict[str, dict[str, Cell]]
"""Cells by row label, then by column label."""


class ProbeMetric(_Record):
    """The location of a value in probes/*/report.json.

    Attributes:
        path: The keys below the probe's `held_out` object, joined by slashes.
        max_error: Replaces `path`: selects the coverage of the lowest threshold whose error bound is at most this.
    """

    probe: str
    path: str = ""
    max_error: float | None = None
    format: Literal["decimal", "percent", "count"] = "decimal"


class Table(_Record):
    """The description of a table. Its cells come from the runs, unless it has `probe_metrics` or `per_model`.

    Attributes:
        probe_metrics: By row label. There is a column for each bundled model, and a row that no model has is omitted.
        per_model: Repeats the table for each bundled model. It then has the verdict on each probe, or a column for
            each unseen or other set, whose metrics the paths of `probe_metrics` start from.
    """

    title: str
    description: str = ""
    row_header: str = "Metric"
    probe_metrics: dict[str, ProbeMetric] = {}
    per_model: Literal["verdicts", "unseen_sets", "other_sets"] | None = None


class Run(_Record):
    """One execution of a benchmark, usually on one model.

    Attributes:
        commit: The commit that was measured or, if `is_transcribed`, the one whose docs first stated the values.
        date: The date of the measurement or, if `is_transcribed`, of `commit`.
        is_transcribed: The values were copied from a script's output instead of being written by `--save`.
        hardware: None if it was not recorded.
        notes: Observations that apply only to this run, and are discarded when it is replaced.
        cells: The run's part of each table, by table ID.
    """

    commit: str = Field(pattern=r"^[0-9a-f]{7,40}(-dirty)?$")
    date: datetime.date
    is_transcribed: bool = False
    hardware: str | None = None
    dtype: str | None = None
    notes: list[str] = []
    cells: dict[str, TableCells] = {}


class Benchmark(_Record):
    """The contents of one results file. All text is Markdown, with links relative to docs/.

    Attributes:
        summary: What the benchmark measures, in one sentence.
        method: Paragraphs on how it is measured.
        commands: The shell commands that reproduce it; empty if it has no script.
        tables: By table ID.
        runs: By run name.
    """

    title: str
    summary: str
    method: list[str]
    commands: list[str] = []
    tables: dict[str, Table]
    caveats: list[str] = []
    credits: list[str] = []
    runs: dict[str, Run] = {}

    @model_validator(mode="after")
    def _check_table_ids(self) -> Self:
        for run_name, run in self.runs.items():
            if unknown_ids := run.cells.keys() - self.tables.keys():
                raise ValueError(f"run {run_name!r} has cells for {sorted(unknown_ids)}, which are not in `tables`")
        return self


def load_benchmark(path: Path) -> Benchmark:
    return Benchmark.model_validate_json(path.read_bytes())


def save_benchmark(benchmark: Benchmark, path: Path) -> None:
    """Write `benchmark` as JSON with each measurement and probe metric on one line, which keeps diffs readable."""
    text = benchmark.model_dump_json(indent=2, exclude_defaults=True)
    text = re.sub(r'\{\n\s*"(?:value|probe)": "[^{}]*\}', lambda match: _join_lines(match[0]), text)
    path.write_text(text + "\n", encoding="utf-8")


def _join_lines(json_text: str) -> str:
    return re.sub(r"\n\s*", "", re.sub(r",\n\s*", ", ", json_text))
