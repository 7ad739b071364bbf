"""A study's report, which lists each measured result next to the published one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field
from rich.console import Console
from rich.table import Table
from rich.text import Text

from foreknow.errors import TooFewRowsError
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.metrics.bootstrap import BootstrapSamples, Estimate, to_estimate
from foreknow_training.metrics.diagnostics import CoverageCurves, LayerMap
from foreknow_training.metrics.held_out import HeldOutMetrics
from foreknow_training.metrics.stored_model import StoredModel
from foreknow_training.metrics.types import BoolArray
from foreknow_training.reporting.report import render_template
from foreknow_training.workflows.train import TrainingOptions, TrainingResult, train_without_saving

# Column titles: the published study's linear probe, and foreknow's default estimator.
RECIPE_NAMES = ("the study's recipe", "foreknow's")


class Finding(StoredModel, frozen=True):
    """One row of a results table.

    Attributes:
        published_value: The published value as text; empty if there is none.
        estimates: One for each of `RECIPE_NAMES`, or a single one if the metric involves no probe.
    """

    metric_name: Annotated[str, Field(alias="what")]
    published_value: Annotated[str, Field(alias="published")]
    estimates: Annotated[list[Estimate | None], Field(alias="found")]


@dataclass
class StudySection:
    """Accumulates the results of one experiment. All fields are stored in study.json, by alias or else by name.

    Attributes:
        report_path: The training run's report.html, relative to study.html.
    """

    title: str
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    layer_map: LayerMap = field(default_factory=dict)
    coverage_curves: Annotated[CoverageCurves, Field(alias="accuracy_by_coverage")] = field(default_factory=dict)
    report_path: Annotated[str | None, Field(alias="report")] = None

    def add_finding(self, metric_name: str, published_value: str, *results: BootstrapSamples | Estimate | None) -> None:
        """Append a table row. `results` becomes `Finding.estimates`, with bootstrap samples reduced to estimates."""
        estimates = [
            result if result is None or isinstance(result, Estimate) else to_estimate(result) for result in results
        ]
        self.findings.append(Finding(metric_name=metric_name, published_value=published_value, estimates=estimates))

    def run_training(self, options: TrainingOptions, study_directory: Path) -> TrainingResult | None:
        """Train without saving probes, and record the run's row counts, audit failures, layer map and report path.

        Returns:
            None if a class has too few rows. That is a result of the study, so it is recorded as a note.
        """
        try:
            result = train_without_saving(options)
        except TooFewRowsError as error:
            self.notes.append(f"Too few rows to fit a probe: {error.count_summary}.")
            return None
        metrics, run_summary = get_held_out_metrics(result), result.report.run_summary
        method = "held out" if metrics.method == "split" else "scored by cross-fitting"
        label_counts = ", ".join(f"{count} {label}" for label, count in run_summary.label_counts.items())
        label_counts = label_counts.replace("doesnt", "doesn't").replace("_", " ")
        self.notes.append(
            f"Rows: {label_counts}. Of these, {metrics.row_count} about {metrics.subject_count} subjects were {method}."
        )
        self.notes += [f"The audit fails: {failure}" for failure in result.report.audit_failures]
        self.layer_map = run_summary.layer_map
        self.report_path = (options.out / "report.html").relative_to(study_directory).as_posix()
        return result


class StudyReport(StoredModel, frozen=True):
    """The content of study.json."""

    title: Annotated[str, Field(alias="study")]
    model_name: Annotated[str, Field(alias="model")]
    published_model_name: Annotated[str, Field(alias="published_on")]
    sections: list[StudySection]


def get_held_out_metrics(result: TrainingResult) -> HeldOutMetrics:
    """Return the metrics of the run's main probe."""
    return result.metrics[0]


def get_recipe_predictions(result: TrainingResult) -> tuple[Predictions, Predictions]:
    """Return the predictions of the two recipes, in the order of `RECIPE_NAMES`."""
    return result.evaluator.baselines["plain_recipe"], result.predictions[0]


def compute_recipe_aurocs(result: TrainingResult, row_mask: BoolArray) -> list[BootstrapSamples]:
    """Compute the AUROC of each recipe on the rows in `row_mask`."""
    return [result.evaluator.compute_auroc(predictions, row_mask) for predictions in get_recipe_predictions(result)]


def write_study_report(
    title: str, model_name: str, published_model_name: str, sections: Sequence[StudySection], output_directory: Path
) -> None:
    """Write study.json and study.html, and print the results tables."""
    study = StudyReport(
        title=title, model_name=model_name, published_model_name=published_model_name, sections=list(sections)
    )
    html_path = output_directory / "study.html"
    (output_directory / "study.json").write_text(json.dumps(study.to_json(), indent=1, allow_nan=False) + "\n")
    html_path.write_text(render_template("study.html", study=study, recipes=RECIPE_NAMES), encoding="utf-8")
    for section in sections:
        Console().print(*_render_section(section, published_model_name), sep="\n", end="\n\n")
    print(f"Study report: {html_path}")


def _render_section(section: StudySection, published_model_name: str) -> Iterator[Text | Table]:
    yield Text(section.title, "bold")
    yield from map(Text, section.notes)
    if section.findings:
        table = Table("", published_model_name, *RECIPE_NAMES, box=None)
        for finding in section.findings:
            table.add_row(finding.metric_name, finding.published_value, *map(_format_estimate, finding.estimates))
        yield table


def _format_estimate(estimate: Estimate | None) -> str:
    return f"{estimate.value:.3f} ({estimate.low:.2f}-{estimate.high:.2f})" if estimate else "-"
