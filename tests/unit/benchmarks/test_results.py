"""Printing and saving the results of a benchmark run."""

import shutil
from datetime import date

import pytest

from benchmarks.harness.results import RunResults, from_estimate, from_proportion, report_results, to_measurement
from benchmarks.report.markdown import format_cell
from benchmarks.report.page import render_page
from benchmarks.report.schema import RESULTS_DIRECTORY, Measurement, Run, load_benchmark, save_benchmark
from foreknow_training.metrics.bootstrap import Estimate


@pytest.fixture
def results_directory(tmp_path, monkeypatch):
    """A copy of benchmarks/results in which chat.json has the runs `small` and `large`."""
    monkeypatch.setattr("subprocess.check_output", lambda command, **_: "abcdef0" if "rev-parse" in command else "")
    directory = shutil.copytree(RESULTS_DIRECTORY, tmp_path / "results")
    benchmark = load_benchmark(directory / "chat.json")
    benchmark.runs = {
        name: Run(
            commit="1234567",
            date=date(2020, 1, 1),
            is_transcribed=True,
            notes=[f"A note on {name}."],
            cells={"scores": {"Coverage": {name: Measurement(value=1)}}},
        )
        for name in ("small", "large")
    }
    save_benchmark(benchmark, directory / "chat.json")
    return directory


def create_results(run_name, column=None):
    results = RunResults("chat", run_name)
    results.add_cell("scores", "Coverage", to_measurement(12.345, "%"), column)
    return results


def test_report_results_prints_tables_and_writes_nothing_without_save(results_directory, capsys):
    original = (results_directory / "chat.json").read_bytes()
    report_results(create_results("small"), save=False, results_directory=results_directory)
    assert "| Coverage | 12.3% |" in capsys.readouterr().out
    assert (results_directory / "chat.json").read_bytes() == original


def test_report_results_replaces_only_run_of_same_name(results_directory):
    results = create_results("small")
    results.notes.append("A note on the new run.")
    report_results(results, save=True, dtype="int8", hardware="a CPU", results_directory=results_directory)
    page = render_page(results_directory)
    assert "| Metric | small | large |\n| --- | --- | --- |\n| Coverage | 12.3% | 1 |" in page
    assert f"- small: measured at commit `abcdef0` ({date.today()}). Dtype: int8. Hardware: a CPU." in page
    assert "- large: first published in commit `1234567` (2020-01-01)." in page
    assert "A note on the new run." in page
    assert "A note on large." in page
    assert "A note on small." not in page


def test_report_results_removes_other_run_whose_cell_it_overwrites(results_directory):
    report_results(create_results("medium", column="small"), save=True, results_directory=results_directory)
    assert list(load_benchmark(results_directory / "chat.json").runs) == ["large", "medium"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (to_measurement(1874.4, " MB", baseline=3458.0), "1,874 MB, **0.542x**"),
        (to_measurement(0.010049, " s"), "0.0100 s"),
        (to_measurement(58), "58"),
        (to_measurement(0.0, " s"), "0 s"),
        (to_measurement(float("inf"), " ms"), "inf ms"),
        (from_estimate(Estimate(value=-0.0001, low=-0.006, high=0.005)), "0.000 (-0.006 to 0.005)"),
        (from_estimate(Estimate(value=0.1793, low=0.159, high=0.201), "%"), "17.9% (15.9 to 20.1)"),
        (from_estimate(None), "undefined"),
        (from_proportion([True] * 9 + [False] * 361), "2.4% (1.3 to 4.6)"),
    ],
)
def test_cell_constructors_round_values(cell, expected):
    assert format_cell(cell) == expected
