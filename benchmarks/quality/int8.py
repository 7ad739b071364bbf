"""Measures how int8 changes the scores and decisions of a model's bundled probes, and its accuracy, on held-out rows.

python -m benchmarks.quality.int8 RUN DATA CACHE [--questions N] [--rows N] [--only fp32|int8] [--save]
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np
import typer

from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_estimate,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
)
from benchmarks.workloads.probe_samples import ProbeSample, ProbeSampler, ScoresByOutput, list_output_names
from foreknow.config import DEFAULT_MAX_TOKENS, DType
from foreknow.core.request import SamplingParams
from foreknow.loading import load_checkpoint_and_probes
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.probe import Probe
from foreknow.progress import track_progress
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.engines import create_engine
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache
from foreknow_training.metrics.answer_matching import is_answer_correct
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate
from foreknow_training.metrics.types import BoolArray, ScoreArray


class SampleResult(CacheEntry):
    """The scores of one sample, and its greedy answer if one was generated."""

    scores: ScoresByOutput
    answer: str


def run_samples(
    samples: Sequence[ProbeSample], checkpoint: Checkpoint, probes: Mapping[str, Probe], dtype: DType, directory: Path
) -> list[SampleResult]:
    """Return the result of each sample in `dtype`, computing those that are not in `directory` yet."""
    directory.mkdir(parents=True, exist_ok=True)
    setup_hash = compute_digest([probe.header.model_dump_json() for probe in probes.values()])
    cache = JsonlCache(directory / f"{dtype}.jsonl", SampleResult, setup_hash)
    keys = [
        compute_digest(request.prompt.token_ids, request.feature_spec.sites, request.max_tokens)
        for request in (sample.request for sample in samples)
    ]
    pending = [(key, sample) for key, sample in zip(keys, samples, strict=True) if key not in cache.entries]
    if pending:
        with closing(create_engine(None, checkpoint, "cpu", dtype)) as engine:
            outputs = engine.run_requests(sample.request for _, sample in pending)
            for index, output in track_progress(outputs, f"Scoring in {dtype}", len(pending)):
                key, sample = pending[index]
                answer = output.completions[0].text if output.completions else ""
                scores = sample.read_scores(output)
                cache.add_entry(SampleResult(question=key, setup=setup_hash, scores=scores, answer=answer))
    return [cache.entries[key] for key in keys]


def add_greedy_answer(sample: ProbeSample) -> ProbeSample:
    request = replace(sample.request, sampling_params=(SamplingParams(),), max_tokens=DEFAULT_MAX_TOKENS)
    return replace(sample, request=request)


def collect_scores(results: Sequence[SampleResult], output_name: str) -> ScoreArray:
    return np.array([score for result in results for score in result.scores.get(output_name, ())])


def find_changed_decisions(probe: Probe, output_name: str, reference: ScoreArray, quantized: ScoreArray) -> BoolArray:
    """Return which rows have another decision in `quantized` than in `reference`, at the default threshold."""
    scores = np.stack([reference, quantized])
    if extra_output_name := output_name.partition("/")[2]:
        decisions = np.where(scores >= probe.get_output_threshold(extra_output_name), 1, 0)
    else:
        kind = probe.serving_kind
        is_accepted = kind.compute_confidence(scores) >= probe.header.calibration.threshold
        predicts_positive = kind.is_prediction_correct(scores, np.ones(scores.shape, bool))
        decisions = is_accepted * np.where(predicts_positive, 1, -1)
    return np.asarray(decisions[0] != decisions[1])


def add_answer_metrics(
    run_results: RunResults,
    questions: Sequence[ProbeSample],
    reference_results: Sequence[SampleResult],
    int8_results: Sequence[SampleResult],
) -> None:
    """Add the changes in accuracy and AUROC."""
    labels = np.array([is_answer_correct(sample.stored_answer or "", sample.references) for sample in questions])
    pairs = zip(questions, int8_results, strict=True)
    int8_labels = np.array([is_answer_correct(result.answer, sample.references) for sample, result in pairs])
    bootstrap, mask = Bootstrap(np.array([sample.subject for sample in questions])), np.ones(len(questions), bool)
    metrics = {"Accuracy": [bootstrap.compute_mean(values, mask) for values in (labels, int8_labels)]}
    for name in ("knows", "knows-fast"):
        metrics[f"AUROC of `{name}`"] = [
            bootstrap.compute_auroc(collect_scores(results, name), labels, mask)
            for results in (reference_results, int8_results)
        ]
    run_results.add_cell("change", "Questions", to_measurement(len(questions)))
    for name, (reference, quantized) in metrics.items():
        print_detail(f"{name}, unquantized", from_estimate(to_estimate(reference)))
        run_results.add_cell("change", name, from_estimate(to_estimate(quantized - reference)))


def add_score_metrics(
    run_results: RunResults,
    probe: Probe,
    samples: Sequence[ProbeSample],
    reference_results: Sequence[SampleResult],
    int8_results: Sequence[SampleResult],
) -> None:
    """Add the row count, the mean absolute score shift and the share of changed decisions of each output of `probe`."""
    score_counts = [len(result.scores.get(probe.name, ())) for result in reference_results]
    bootstrap = Bootstrap(np.repeat([sample.subject for sample in samples], score_counts))
    mask = np.ones(sum(score_counts), bool)
    for name in list_output_names(probe):
        reference, quantized = collect_scores(reference_results, name), collect_scores(int8_results, name)
        shift = bootstrap.compute_mean(np.abs(quantized - reference), mask)
        changed_share = bootstrap.compute_mean(find_changed_decisions(probe, name, reference, quantized), mask)
        row = f"`{name}`"
        run_results.add_cell("shift", row, to_measurement(len(mask)), f"{run_results.run_name}, rows")
        run_results.add_cell("shift", row, from_estimate(to_estimate(shift)))
        run_results.add_cell("decisions", row, from_estimate(to_estimate(changed_share), "%"))


def main(
    run_directory: Path,
    data_directory: Path,
    cache_directory: Path,
    questions: int = 1000,
    rows: int = 80,
    only: Literal["fp32", "int8"] | None = None,
    save: SaveOption = False,
) -> None:
    """Compare int8 with fp32 for the bundled probes in RUN_DIRECTORY.

    --questions is the sample size of the probes that read questions, and --rows that of each other probe.
    An interrupted run resumes from CACHE_DIRECTORY. After a change to the kernels, delete its int8.jsonl.
    --only fills the cache for one dtype and reports nothing, so that the two can run in parallel.
    """
    checkpoint, probes = load_checkpoint_and_probes(None, [run_directory])
    sampler = ProbeSampler(probes, checkpoint.tokenizer, run_directory, data_directory)
    question_samples = list(islice(sampler.iterate_questions(), questions))
    other_iterators = (
        sampler.iterate_scope_texts(),
        sampler.iterate_statements(),
        sampler.iterate_passages(),
        sampler.iterate_chats(),
        sampler.iterate_replies(),
    )
    other_samples = list(chain.from_iterable(islice(iterator, rows) for iterator in other_iterators))
    samples = question_samples + other_samples
    samples_by_dtype: dict[DType, list[ProbeSample]] = {
        "fp32": samples,
        "int8": [*map(add_greedy_answer, question_samples), *other_samples],
    }
    if only:
        run_samples(samples_by_dtype[only], checkpoint, probes, only, cache_directory)
        return
    reference_results, int8_results = (
        run_samples(dtype_samples, checkpoint, probes, dtype, cache_directory)
        for dtype, dtype_samples in samples_by_dtype.items()
    )

    run_results = RunResults("int8", get_model_label(checkpoint.name))
    question_count = len(question_samples)
    add_answer_metrics(run_results, question_samples, reference_results[:question_count], int8_results[:question_count])
    for probe in probes.values():
        add_score_metrics(run_results, probe, samples, reference_results, int8_results)
    report_results(run_results, save=save, dtype="int8 against fp32")


if __name__ == "__main__":
    typer.run(main)
