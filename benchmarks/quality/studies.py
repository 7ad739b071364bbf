"""Converts the output of `foreknow study` to the tables of the results page.

python -m benchmarks.quality.studies OUT/study.json [--dtype DTYPE] [--save]

Run it on the machine and at the commit that ran the study, because --save records the current ones.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import typer

from benchmarks.harness.results import RunResults, SaveOption, from_estimate, get_model_label, report_results
from foreknow_training.evaluation.predictions import BASELINE_DISPLAY_NAMES
from foreknow_training.metrics.bootstrap import Estimate


class RowSource(NamedTuple):
    """A table row, and the finding of study.json that fills it."""

    table_id: str
    label: str
    section_index: int
    finding_name: str


_FOOTBALL_ROWS = [
    RowSource("unambiguous", "Probe at the end of the question", 0, "AUROC, without best guesses"),
    *(
        RowSource("unambiguous", label, 0, f"{name}, without best guesses")
        for label, name in (
            ("Mean log-probability of the answer", BASELINE_DISPLAY_NAMES["mean_log_probability"]),
            ("Mean token entropy of the answer", BASELINE_DISPLAY_NAMES["mean_token_entropy"]),
            ("P(True)", BASELINE_DISPLAY_NAMES["p_true"]),
            ("Stated confidence", BASELINE_DISPLAY_NAMES["stated_confidence"]),
            ("Semantic entropy", BASELINE_DISPLAY_NAMES["semantic_entropy"]),
        )
    ),
    RowSource("all_facts", "AUROC of the probe", 0, "AUROC, all rows"),
    RowSource("all_facts", "AUROC within relations", 0, "AUROC, within each kind of fact"),
    RowSource("all_facts", "AUROC of a probe after the answer, on a sample", 0, "AUROC after the answer, on a sample"),
    RowSource(
        "all_facts", "AUROC gained by adding the probe to log-probability", 0, "what the probe adds to log-probability"
    ),
    RowSource("all_facts", "Accuracy", 0, "share right"),
    RowSource("all_facts", "Accuracy on the top 40% by probe score", 0, "share right in the top 40%, by the probe"),
    RowSource(
        "all_facts", "Accuracy on the top 40% by log-probability", 0, "share right in the top 40%, by log-probability"
    ),
    RowSource(
        "all_facts",
        "Recognition AUROC, all real players against invented ones",
        1,
        "AUROC, all real players against invented ones",
    ),
    RowSource(
        "all_facts",
        "Recognition AUROC, familiar players against invented ones",
        1,
        "AUROC, familiar ones against invented ones",
    ),
    RowSource("all_facts", "Recognition AUROC of name length alone", 1, "name length alone"),
    RowSource(
        "all_facts",
        "Fact AUROC, known transfers before the model's training cutoff against unknown ones after it",
        2,
        "AUROC, known before the cutoff against missed after",
    ),
]
_TRUTH_ROWS = [
    RowSource("halueval", "Probe", 0, "AUROC"),
    RowSource("halueval", "Answer length alone", 0, "the answer's length alone"),
    RowSource("halueval", "Probe, among answers of equal length", 0, "AUROC with that length held fixed"),
    RowSource("pairs", "Probe", 1, "AUROC, facts that it knows"),
    # A study reports quarters of the depth, or the passes of a looped model.
    *(
        RowSource("pairs", f"Probe after {depth}", 1, f"AUROC after {name}, facts that it knows")
        for number, depth in enumerate(
            ("a quarter of the layers", "half of the layers", "three quarters of the layers", "all layers"), 1
        )
        for name in (f"{number}/4 of the layers", f"pass {number}")
    ),
    RowSource("pairs", "Log-probability of the statement", 1, "log-probability, facts that it knows"),
    RowSource("pairs", "Probe, on the facts that the model answers incorrectly", 1, "AUROC, facts that it doesn't"),
    RowSource("pairs", "Statement length, on all facts", 1, "length"),
]
# By the `study` field of study.json.
_STUDIES = {"The football study": ("football_study", _FOOTBALL_ROWS), "The truth study": ("truth_study", _TRUTH_ROWS)}
_METHOD_LABELS = ("study's method", "foreknow's probe")  # in the order of a finding's estimates


def convert_study(study: Any) -> RunResults:
    """Return the tables for the parsed study.json. A finding that the study had too few rows for is omitted."""
    benchmark_name, row_sources = _STUDIES[study["study"]]
    run_results = RunResults(benchmark_name, get_model_label(study["model"]))
    findings = {
        (section_index, finding["what"]): finding
        for section_index, section in enumerate(study["sections"])
        for finding in section["findings"]
    }
    for source in row_sources:
        finding = findings.get((source.section_index, source.finding_name))
        if finding is None:
            continue
        for method_label, estimate in zip(_METHOD_LABELS, finding["found"], strict=False):
            if estimate is not None:
                column = f"{run_results.run_name}, {method_label}"
                run_results.add_cell(source.table_id, source.label, from_estimate(Estimate(**estimate)), column)
    return run_results


def main(study_file: Path, dtype: str | None = None, save: SaveOption = False) -> None:
    """Print the tables of STUDY_FILE. --dtype is the dtype that the study ran in, which the file does not record."""
    report_results(convert_study(json.loads(study_file.read_bytes())), save=save, dtype=dtype)


if __name__ == "__main__":
    typer.run(main)
