"""Audits the default model's rule-made span labels, and tabulates its claim probe's report. Loads no model.

python -m benchmarks.training.claims [--save]

The audited spans are a random sample of those that the rules labeled, keyed by `Reply.compute_span_key`.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import typer

from benchmarks.harness.paths import BENCHMARK_DATA_DIRECTORY
from benchmarks.harness.results import RunResults, SaveOption, from_estimate, from_proportion, report_results
from benchmarks.report.schema import REPOSITORY_ROOT
from foreknow_training.claims.dataset import PromptQuestion
from foreknow_training.claims.generation import GENERATIONS_FILE_NAME, Generation
from foreknow_training.claims.labels.rules import label_by_rule
from foreknow_training.claims.labels.span_label import SpanLabel
from foreknow_training.claims.replies import Reply
from foreknow_training.reporting.schema import Report
from foreknow_training.workflows.data_sources import load_dataset

_PROBE_DIRECTORY = REPOSITORY_ROOT / "probes/SmolLM2-1.7B-Instruct"
_AUDIT_PATH = BENCHMARK_DATA_DIRECTORY / "claim_rule_audit.jsonl"


def read_replies() -> list[Reply]:
    """Return the stored reply to each prompt that has one."""
    questions = load_dataset(None, kind="claim", by_alias=False).questions
    entries = map(Generation.model_validate_json, (_PROBE_DIRECTORY / GENERATIONS_FILE_NAME).read_bytes().splitlines())
    generations = {generation.question: generation for generation in entries}
    prompts = (cast(PromptQuestion, question).prompt for question in questions)
    return [generations[prompt.key].to_reply(prompt) for prompt in prompts if prompt.key in generations]


def tabulate_subsets(results: RunResults) -> None:
    """Copy the AUROCs of each subset and cell, which differ between models and so can't be `probe_metrics`."""
    report = Report.from_json(json.loads((_PROBE_DIRECTORY / "report.json").read_bytes()))
    claim_metrics = report.probes["claim"].held_out.claims
    assert claim_metrics
    for table_id, subsets in (("subsets", claim_metrics.subsets), ("cells", claim_metrics.cells)):
        for name, metrics in subsets.items():
            results.add_cell(table_id, name, f"{metrics.true_rows} of {metrics.row_count}", "True claims")
            for column, auroc in (
                ("Probe", metrics.auroc),
                ("Type left out", metrics.left_out_auroc),
                ("Log-probability", metrics.log_probability_auroc),
                ("Maximum entropy", metrics.max_entropy_auroc),
            ):
                results.add_cell(table_id, name, from_estimate(auroc), column)


def audit_rule_labels(replies: list[Reply], results: RunResults) -> None:
    """Measure how often the rules label a span, and how often that label is wrong."""
    with TemporaryDirectory() as cache_directory:
        rule_labels = {
            reply.compute_span_key(span): label
            for reply, labels in zip(replies, label_by_rule(replies, Path(cache_directory)), strict=True)
            for (span, _), label in zip(reply.spans, labels, strict=True)
        }
    audited_rows = map(json.loads, _AUDIT_PATH.read_bytes().splitlines())
    label_pairs = [(rule_labels[row["span"]], row["label"]) for row in audited_rows]
    is_labeled = [label != SpanLabel.UNKNOWN for label in rule_labels.values()]
    results.add_cell("rules", f"{len(is_labeled):,} spans: labeled by a rule", from_proportion(is_labeled))
    for description, labels in (
        ("audited labels", {SpanLabel.TRUE, SpanLabel.FALSE, SpanLabel.NOT_A_CLAIM}),
        ("of them that say true or false", {SpanLabel.TRUE, SpanLabel.FALSE}),
    ):
        is_wrong = [label != audited_label for label, audited_label in label_pairs if label in labels]
        results.add_cell("rules", f"{len(is_wrong)} {description}: wrong", from_proportion(is_wrong))


def main(save: SaveOption = False) -> None:
    """Audit the rule-made labels, and tabulate the AUROCs of the bundled probe."""
    results = RunResults("claims", "SmolLM2-1.7B")
    tabulate_subsets(results)
    audit_rule_labels(read_replies(), results)
    report_results(results, save=save)


if __name__ == "__main__":
    typer.run(main)
