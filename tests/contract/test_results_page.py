"""docs/results.md must match the files that it is generated from."""

import json
import re
from importlib.util import find_spec

import pytest
from pydantic import ValidationError

from benchmarks.report.markdown import render_table
from benchmarks.report.page import RESULTS_PAGE_PATH, SECTIONS, render_page
from benchmarks.report.probe_reports import PROBES_DIRECTORY
from benchmarks.report.schema import RESULTS_DIRECTORY, Benchmark, Measurement, load_benchmark, save_benchmark

RESULT_PATHS = sorted(RESULTS_DIRECTORY.glob("*.json"))


def test_results_page_matches_rendering():
    assert RESULTS_PAGE_PATH.read_text(encoding="utf-8") == render_page(), "run `python -m benchmarks.report`"


def test_results_page_lists_every_results_file_once():
    assert sorted(name for names in SECTIONS.values() for name in names) == sorted(path.stem for path in RESULT_PATHS)


def test_results_page_commands_name_existing_modules():
    module_names = set(re.findall(r"python -m (benchmarks[\w.]+)", render_page()))
    assert module_names
    assert [name for name in module_names if find_spec(name) is None] == []


def test_results_page_shows_the_unseen_sets_of_any_model_directory(tmp_path):
    entry = json.loads((PROBES_DIRECTORY / "SmolLM2-135M-Instruct/report.json").read_bytes())["probes"]["knows"]
    sets = entry["held_out"]["sets"]
    new_set = sets["everyday"] | {"rows": 321, "baselines": {}}
    entry["held_out"]["sets"] = {"trained": sets["everyday"], "new": sets["everyday"]}
    entry["held_out"]["generalization"] = new_set | {"method": "unseen", "sets": ["new"]}
    for model_name in ("large-1B", "small-350m"):
        (tmp_path / model_name).mkdir()
        report = {"probes": {"knows": entry | {"generalization_by_set": {"new": new_set}}}}
        (tmp_path / model_name / "report.json").write_text(json.dumps(report))

    page = render_page(probes_directory=tmp_path)
    assert "| Metric | small-350m | large-1B |\n| --- | --- | --- |\n| Sets | unseen | unseen |" in page
    assert "large-1B.**\n\n| Metric | All | new |\n| --- | --- | --- |\n| Questions | 321 | 321 |" in page
    assert "**Sets with training rows: large-1B.**\n\n| Metric | trained |\n" in page
    assert "on 1 unseen set" in page


def test_save_benchmark_reproduces_every_results_file(tmp_path):
    for path in RESULT_PATHS:
        save_benchmark(load_benchmark(path), tmp_path / path.name)
        assert load_benchmark(tmp_path / path.name) == load_benchmark(path)


def test_benchmark_rejects_cells_of_undeclared_table():
    fields = load_benchmark(RESULTS_DIRECTORY / "chat.json").model_dump()
    del fields["tables"]["conversations"]
    with pytest.raises(ValidationError, match="conversations"):
        Benchmark.model_validate(fields)


def test_render_table_keeps_trailing_zeros_and_marks_missing_cells():
    cells = {
        "AUROC": {"small": Measurement(value="0.900", interval=("0.890", "1.000"))},
        "Memory": {"large": Measurement(value="1874", unit=" MB", ratio="0.50"), "small": "too few rows"},
    }
    assert render_table("Metric", cells).splitlines() == [
        "| Metric | small | large |",
        "| --- | --- | --- |",
        "| AUROC | 0.900 (0.890 to 1.000) | - |",
        "| Memory | too few rows | 1,874 MB, **0.50x** |",
    ]
