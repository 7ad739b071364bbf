"""Evaluates the served `reason`, `in_scope` and `unsure` outputs on texts that are independent of the training data.

python -m benchmarks.quality.reasons [--model MODEL] [--probe PATH] [--save]
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars
import typer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from benchmarks.harness.paths import BENCHMARK_DATA_DIRECTORY
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_estimate,
    get_model_label,
    print_detail,
    report_results,
)
from benchmarks.report.schema import Cell
from foreknow import Gate
from foreknow.config import DEFAULT_MODEL, ProbeKind
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate
from foreknow_training.workflows.data_sources import load_dataset


def estimate_rate(flags: Sequence[bool], mask: polars.Series) -> Cell:
    """Return the percentage of true `flags` among the rows in `mask`. Each row has its own subject."""
    bootstrap = Bootstrap(np.arange(len(flags)))
    return from_estimate(to_estimate(bootstrap.compute_mean(np.array(flags), np.array(mask))), "%")


def predict_with_tfidf(kind: ProbeKind, texts: Sequence[str]) -> list[bool]:
    """Classify `texts` with the baseline: a logistic regression on TF-IDF features of the built-in training rows."""
    sources = ["scope" if kind == "scope" else "famous", "everyday", "invented"]
    rows = TRAINING_KINDS[kind].augment_questions(load_dataset(sources, kind=kind, by_alias=False).questions)
    labels = [bool(row.correct) if kind == "scope" else not row.invented for row in rows]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S")
    classifier = make_pipeline(vectorizer, LogisticRegression(class_weight="balanced", max_iter=1000))
    return list(classifier.fit([row.text for row in rows], labels).predict(texts))


def evaluate_reasons(gate: Gate, model_results: RunResults, baseline_results: RunResults) -> None:
    """Measure the recall of each abstention reason."""
    examples = polars.read_ndjson(BENCHMARK_DATA_DIRECTORY / "reasons.jsonl")
    questions = examples["question"].to_list()
    results = gate.score(questions)
    baseline_reasons = [
        "missing_fact" if is_recognized else "unknown_subject"
        for is_recognized in predict_with_tfidf("recognition", questions)
    ]
    for description, expected in (("Invented subjects", "unknown_subject"), ("Unknowable questions", "missing_fact")):
        mask = examples["reason"] == expected
        label = f"{description} that get `{expected}`"
        model_results.add_cell("recall", label, estimate_rate([result.reason == expected for result in results], mask))
        baseline_matches = [reason == expected for reason in baseline_reasons]
        baseline_results.add_cell("recall", label, estimate_rate(baseline_matches, mask))
        print_detail("  abstention rate", estimate_rate([result.verdict == "doesnt_know" for result in results], mask))


def evaluate_scope(gate: Gate, model_results: RunResults, baseline_results: RunResults) -> None:
    """Measure the recall of `in_scope` for each class, and for each subset of that class."""
    examples = polars.read_ndjson(BENCHMARK_DATA_DIRECTORY / "scope.jsonl")
    texts = examples["question"].to_list()
    predictions = [result.in_scope for result in gate.score(texts)]
    baseline_predictions = predict_with_tfidf("scope", texts)
    for name, expected in (
        ("factual questions: classified in scope", True),
        ("other texts: classified out of scope", False),
    ):
        mask = examples["in_scope"] == expected
        matches = [prediction == expected for prediction in predictions]
        label = f"{mask.sum()} {name}"
        model_results.add_cell("recall", label, estimate_rate(matches, mask))
        for subset in sorted(set(examples.filter(mask)["set"])):
            print_detail(f"  {subset}", estimate_rate(matches, examples["set"] == subset))
        baseline_matches = [prediction == expected for prediction in baseline_predictions]
        baseline_results.add_cell("recall", label, estimate_rate(baseline_matches, mask))


def evaluate_unsure_verdicts(gate: Gate, model_results: RunResults) -> None:
    """Measure how often `verify` returns `unsure` for each subset of statements."""
    examples = polars.read_ndjson(BENCHMARK_DATA_DIRECTORY / "statements.jsonl")
    is_unsure = [result.verdict == "unsure" for result in gate.verify(examples["statement"].to_list())]
    for subset, name in (("invented", "statements about invented subjects"), ("unknowable", "unknowable statements")):
        mask = examples["set"] == subset
        model_results.add_cell("recall", f"{mask.sum()} {name}: verdict `unsure`", estimate_rate(is_unsure, mask))


def main(model: str = DEFAULT_MODEL, probe: Path | None = None, save: SaveOption = False) -> None:
    """Evaluate `reason`, `in_scope` and `unsure` on the examples in benchmarks/data."""
    model_results = RunResults("reasons", get_model_label(model))
    baseline_results = RunResults("reasons", "Baseline: TF-IDF")
    with Gate(model, probe) as gate:
        evaluate_reasons(gate, model_results, baseline_results)
        evaluate_scope(gate, model_results, baseline_results)
        evaluate_unsure_verdicts(gate, model_results)
        report_results(model_results, save=save, dtype=gate.service.backend.model_info.dtype)
    report_results(baseline_results, save=save)


if __name__ == "__main__":
    typer.run(main)
