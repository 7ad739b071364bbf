"""Assembly of report.json, and rendering of report.html from it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from foreknow.config import ProbeKind
from foreknow.probe.probe import Probe
from foreknow.probe.readiness import assess_readiness, summarize_readiness
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import BASELINE_DISPLAY_NAMES, Predictions
from foreknow_training.extraction.extractor import ACTIVATIONS_DIRECTORY_NAME
from foreknow_training.metrics.diagnostics import AuditCheck, SearchResult
from foreknow_training.metrics.held_out import HeldOutMetrics, NewSetMetrics
from foreknow_training.reporting.schema import ErrorExample, LargestErrors, ProbeDiagnostics, Report, RunSummary
from foreknow_training.reporting.summary import summarize_results
from foreknow_training.reporting.wording import ReportWording

_ERROR_EXAMPLES_PER_CLASS = 12


class ReportBuilder:
    """Collects one run's part of the report. An output directory has a single report, with a part for each kind."""

    def __init__(
        self, evaluator: Evaluator, run_summary: RunSummary, wording_by_kind: Mapping[ProbeKind, ReportWording]
    ) -> None:
        """`wording_by_kind` has every kind, in the order of the report's sections."""
        self._evaluator = evaluator
        self._wording_by_kind = wording_by_kind
        self.run_summary = run_summary
        self.diagnostics: dict[str, ProbeDiagnostics] = {}  # by probe name
        # These quote questions, so they are kept out of report.json, which can then be shared when the data cannot.
        self._largest_errors: dict[str, LargestErrors] = {}

    @property
    def audit_failures(self) -> list[str]:
        """The distinct findings of the failed checks of all probes."""
        return list(dict.fromkeys(finding for entry in self.diagnostics.values() for finding in entry.audit_failures))

    def add_probe(
        self,
        probe: Probe,
        predictions: Predictions,
        metrics: HeldOutMetrics,
        checks: list[AuditCheck],
        search_results: list[SearchResult] | None = None,
    ) -> None:
        """Compute and add the diagnostics of `probe`. `search_results` is None if this run did not fit it."""
        self.diagnostics[probe.name] = ProbeDiagnostics(
            summary=summarize_results(probe.header, metrics, checks, self._wording_by_kind[probe.header.kind]),
            audit_checks=checks,
            new_sets=self._compute_new_set_metrics(predictions, metrics),
            relations=self._evaluator.compute_relation_metrics(predictions),
            coverage_curves=self._evaluator.compute_coverage_curves(predictions),
            reliability_bins=self._evaluator.compute_reliability_bins(predictions),
            search_results=search_results,
        )
        self._largest_errors[probe.name] = self._find_largest_errors(predictions)

    def write_files(self, output_directory: Path, probes: Sequence[Probe]) -> Path:
        """Write report.json and report.html with the headers of `probes`, and return the path of report.html.

        The entries of other probe kinds in an existing report are kept if they are for the same model.
        """
        json_path, html_path = output_directory / "report.json", output_directory / "report.html"
        examples_path = output_directory / ACTIVATIONS_DIRECTORY_NAME / "misses.json"
        report_json = self._merge_with_previous(_read_json_or_empty(json_path), probes)
        errors_json = _read_json_or_empty(examples_path)
        errors_json |= {name: errors.to_json() for name, errors in self._largest_errors.items()}
        report = Report.from_json(report_json)
        html = render_template(
            "report.html",
            report=report,
            overall_verdict=summarize_readiness({name: entry.readiness for name, entry in report.probes.items()}),
            largest_errors={name: LargestErrors.from_json(errors) for name, errors in errors_json.items()},
            wording_by_kind=self._wording_by_kind,
        )
        examples_path.write_text(json.dumps(errors_json))
        json_path.write_text(json.dumps(report_json, indent=1, allow_nan=False) + "\n")
        html_path.write_text(html, encoding="utf-8")
        return html_path

    def _compute_new_set_metrics(self, predictions: Predictions, metrics: HeldOutMetrics) -> dict[str, NewSetMetrics]:
        if not (generalization := metrics.generalization):
            return {}
        return {
            name: self._evaluator.compute_new_set_metrics(predictions, [name], generalization.method == "left-out")
            for name in generalization.set_names
        }

    def _build_entry(self, probe: Probe) -> dict[str, Any]:
        """Build the entry of `probe` in report.json. Its summary starts with the verdict on the final header."""
        diagnostics = self.diagnostics[probe.name]
        readiness = assess_readiness(probe.header, diagnostics.audit_failures)
        summary = [*readiness.sentences, *diagnostics.summary]
        diagnostics = diagnostics.replace_fields(is_ready=readiness.is_ready, summary=summary)
        return diagnostics.to_json() | probe.header.model_dump(mode="json")

    def _merge_with_previous(self, previous_report: dict[str, Any], probes: Sequence[Probe]) -> dict[str, Any]:
        """Merge as JSON, so that the entries of other runs stay unchanged even if another version wrote them."""
        kind, fingerprint = probes[0].header.kind, probes[0].header.model.fingerprint.model_dump()
        entries = {
            name: entry
            for name, entry in previous_report.get("probes", {}).items()
            if entry["kind"] != kind and entry["model"]["fingerprint"] == fingerprint
        }
        for probe in probes:
            entries[probe.name] = self._build_entry(probe)
        kind_order = list(self._wording_by_kind)
        entries = dict(sorted(entries.items(), key=lambda item: kind_order.index(item[1]["kind"])))
        runs = previous_report.get("runs", {}) | {kind: self.run_summary.to_json()}
        return {"runs": {entry["kind"]: runs[entry["kind"]] for entry in entries.values()}, "probes": entries}

    def _find_largest_errors(self, predictions: Predictions) -> LargestErrors:
        """Find the highest-scoring negatives and the lowest-scoring positives."""
        dataset, test_rows = self._evaluator.dataset, np.flatnonzero(self._evaluator.primary_mask)
        ascending_rows = test_rows[np.argsort(predictions.scores[test_rows])]
        negative_rows = ascending_rows[~dataset.labels[ascending_rows]][::-1]
        positive_rows = ascending_rows[dataset.labels[ascending_rows]]

        def describe_row(row: int) -> ErrorExample:
            question, answers = dataset.questions[row], dataset.answers[row]
            return ErrorExample(
                score=predictions.scores[row],
                text=question.text,
                reference_answers=question.answers[:3],
                model_answer=answers.answers[0] if answers else "",
            )

        return LargestErrors(
            negatives=[describe_row(row) for row in negative_rows[:_ERROR_EXAMPLES_PER_CLASS]],
            positives=[describe_row(row) for row in positive_rows[:_ERROR_EXAMPLES_PER_CLASS]],
        )


def render_template(template_name: str, **context: Any) -> str:
    """Render a file of templates/ with HTML escaping. The variable `names` holds the baselines' display names."""
    environment = Environment(
        loader=PackageLoader("foreknow_training"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["names"] = BASELINE_DISPLAY_NAMES
    return environment.get_template(template_name).render(context)


def _read_json_or_empty(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing or corrupt file reads as empty, so a finished run can still write its report."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
