"""Reads the verdicts and the held-out metrics of the bundled probes from probes/*/report.json."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from benchmarks.report.markdown import MISSING_CELL
from benchmarks.report.schema import REPOSITORY_ROOT, Cell, Measurement, ProbeMetric, Table, TableCells
from foreknow.probe.probe import ProbeHeader
from foreknow.probe.readiness import assess_readiness

PROBES_DIRECTORY = REPOSITORY_ROOT / "probes"

type ProbeReports = Mapping[str, Any]
"""The `probes` object of one report.json: each probe's entry, by name."""


def load_probe_reports(probes_directory: Path) -> dict[str, ProbeReports]:
    """Load the report of each model in `probes_directory`, by model label, from the smallest model to the largest."""
    paths = sorted(probes_directory.glob("*/report.json"), key=lambda path: _parse_size(path.parent.name))
    return {path.parent.name.removesuffix("-Instruct"): json.loads(path.read_bytes())["probes"] for path in paths}


def iterate_probe_tables(table: Table, reports: Mapping[str, ProbeReports]) -> Iterator[tuple[str, TableCells]]:
    """Yield the title and the cells of `table`, or of each model's copy of it. `reports` are by model label."""
    if table.per_model is None:
        rows = {
            label: {model: _read_probe_cell(entries.get(metric.probe), metric) for model, entries in reports.items()}
            for label, metric in table.probe_metrics.items()
        }
        yield table.title, _drop_missing_cells(rows)
        return
    for model, entries in reports.items():
        cells = _read_verdict_cells(entries) if table.per_model == "verdicts" else _read_set_cells(entries, table)
        yield f"{table.title}: {model}", cells


def _parse_size(model_name: str) -> tuple[float, str]:
    """Return a sort key: the millions of parameters that a name such as "SmolLM2-1.7B" states, then the name."""
    match = re.search(r"-([\d.]+)([MB])\b", model_name.upper())
    return float(match[1]) * (1000 if match[2] == "B" else 1) if match else math.inf, model_name


def _read_verdict_cells(entries: ProbeReports) -> TableCells:
    cells: TableCells = {}
    for name, entry in entries.items():
        audit_failures = [check["finding"] for check in entry["audit"] if check["result"] == "failed"]
        readiness = assess_readiness(ProbeHeader.model_validate(entry), audit_failures)
        row: dict[str, Cell] = {"Verdict": readiness.label, "Headline": readiness.headline}
        cells[f"`{name}`"] = row | ({"Cause": " ".join(readiness.causes)} if readiness.causes else {})
    return cells


def _read_set_cells(entries: ProbeReports, table: Table) -> TableCells:
    """Return a column for each of one model's unseen sets, after one for all of them, or for each of its other sets."""
    rows = {}
    for label, metric in table.probe_metrics.items():
        entry = entries.get(metric.probe, {})
        columns = {}
        if _get_value(entry, "held_out/generalization/method") == "unseen":
            columns = {"All": entry["held_out"]["generalization"], **entry["generalization_by_set"]}
        if table.per_model == "other_sets":
            sets = _get_value(entry, "held_out/sets") or {}
            columns = {name: metrics for name, metrics in sets.items() if name not in columns}
        rows[label] = {name: _read_cell(metrics, metric) for name, metrics in columns.items()}
    return _drop_missing_cells(rows)


def _drop_missing_cells(rows: Mapping[str, Mapping[str, Cell | None]]) -> TableCells:
    """Drop the rows without a value. The others keep every column that has one, so the column order is stable."""
    columns = {column for row in rows.values() for column, cell in row.items() if cell is not None}
    return {
        label: {column: MISSING_CELL if cell is None else cell for column, cell in row.items() if column in columns}
        for label, row in rows.items()
        if any(cell is not None for cell in row.values())
    }


def _get_value(json_value: Any, path: str) -> Any:
    """Return the value at `path`, whose keys are joined by slashes, or None if it is absent."""
    for key in path.split("/"):
        json_value = (json_value or {}).get(key)
    return json_value


def _read_probe_cell(entry: Any, metric: ProbeMetric) -> Cell | None:
    if metric.max_error is None:
        return _read_cell(_get_value(entry, "held_out"), metric)
    if not (steps := _get_value(entry, "error_bounds/steps")):
        return None
    for _, error_bound, coverage in steps:  # by ascending threshold
        if error_bound <= metric.max_error:
            return Measurement(value=Decimal(f"{coverage:.0%}".removesuffix("%")), unit="%")
    return "not attainable"


def _read_cell(metrics: Any, metric: ProbeMetric) -> Cell | None:
    stored_value = _get_value(metrics, metric.path)
    if stored_value is None or isinstance(stored_value, str):
        return stored_value
    if metric.format == "count":
        return Measurement(value=stored_value)
    format_spec, unit = (".1%", "%") if metric.format == "percent" else (".3f", "")
    value, low, high = (
        Decimal(format(stored_value[key], format_spec).removesuffix("%")) for key in ("value", "low", "high")
    )
    return Measurement(value=value, unit=unit, interval=(low, high))
