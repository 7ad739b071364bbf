"""Renders docs/results.md."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from benchmarks.report.markdown import render_rows, render_table
from benchmarks.report.probe_reports import PROBES_DIRECTORY, ProbeReports, iterate_probe_tables, load_probe_reports
from benchmarks.report.schema import REPOSITORY_ROOT, RESULTS_DIRECTORY, Benchmark, Run, TableCells, load_benchmark

RESULTS_PAGE_PATH = REPOSITORY_ROOT / "docs" / "results.md"
_TEMPLATE_PATH = Path(__file__).with_name("page_template.md")

# Section title -> the names of its results files, in page order.
SECTIONS = {
    "Answer quality": (
        "verdicts",
        "long_answers",
        "claims",
        "knows_probe",
        "error_bounds",
        "documents",
        "ranking",
        "lookup",
        "chat",
        "int8",
    ),
    "Other probes": ("reasons", "signal_probes", "chat_scope", "taught_facts", "truth_probe", "grounded_probe"),
    "Speed": ("cpu_speed", "route_speed", "probe_kind_speed", "corpus_speed", "gpu_speed", "ray_speed"),
    "Behavior under load": ("overload", "mixed_load", "soak"),
    "Training": ("grading", "agreement_labels", "training_time", "training_memory"),
    "Numerical checks": ("batch_invariance", "upstream_check"),
    "Reproduced studies": ("football_study", "truth_study"),
}


def render_page(results_directory: Path = RESULTS_DIRECTORY, probes_directory: Path = PROBES_DIRECTORY) -> str:
    """Return the Markdown of the results page."""
    probe_reports = load_probe_reports(probes_directory)
    contents_rows = []
    blocks = []
    for section_title, names in SECTIONS.items():
        blocks.append(f"## {section_title}")
        for index, name in enumerate(names):
            benchmark = load_benchmark(results_directory / f"{name}.json")
            section_link = _link_heading(section_title) if index == 0 else ""
            contents_rows.append([section_link, _link_heading(benchmark.title), benchmark.summary])
            blocks += _render_benchmark(benchmark, probe_reports)
    contents = render_rows(["Section", "Benchmark", "What it measures"], contents_rows)
    return _TEMPLATE_PATH.read_text(encoding="utf-8").format(contents=contents, benchmarks="\n\n".join(blocks))


def _render_benchmark(benchmark: Benchmark, probe_reports: Mapping[str, ProbeReports]) -> Iterator[str]:
    """Yield the Markdown blocks of one benchmark. A table for which no run has cells is omitted."""
    yield f"### {benchmark.title}"
    yield from benchmark.method
    for table_id, table in benchmark.tables.items():
        if table.probe_metrics or table.per_model:
            cells_by_title = dict(iterate_probe_tables(table, probe_reports))
        else:
            cells_by_title = {table.title: _merge_cells(benchmark.runs.values(), table_id)}
        description = table.description
        for title, cells in cells_by_title.items():
            if cells:
                yield f"**{title}.** {description}".rstrip()
                yield render_table(table.row_header, cells)
                description = ""  # Only the first model's copy has it.
    run_notes = [note for run in benchmark.runs.values() for note in run.notes]
    if notes := [*dict.fromkeys(run_notes), *benchmark.caveats]:
        yield "Notes and caveats:"
        yield _render_list(notes)
    yield "Provenance:"
    yield _render_list([*_describe_runs(benchmark.runs), *benchmark.credits])
    if benchmark.commands:
        yield "\n".join(["```sh", *benchmark.commands, "```"])
    else:
        yield "No script reproduces this measurement."


def _merge_cells(runs: Iterable[Run], table_id: str) -> TableCells:
    cells: TableCells = {}
    for run in runs:
        for label, row in run.cells.get(table_id, {}).items():
            cells.setdefault(label, {}).update(row)
    return cells


def _describe_runs(runs: Mapping[str, Run]) -> Iterator[str]:
    """Yield a sentence for each group of runs that share their commit, dtype and hardware."""
    names_by_description: dict[str, list[str]] = {}
    for name, run in runs.items():
        verb = "first published in" if run.is_transcribed else "measured at"
        description = f"{verb} commit `{run.commit}` ({run.date})."
        if run.dtype:
            description += f" Dtype: {run.dtype}."
        description += f" Hardware: {run.hardware or 'not recorded'}."
        names_by_description.setdefault(description, []).append(name)
    for description, names in names_by_description.items():
        yield f"{', '.join(names)}: {description}"


def _render_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _link_heading(title: str) -> str:
    """Return a link to the heading `title`, with the anchor that GitHub derives from it."""
    anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
    return f"[{title}](#{anchor})"
