"""Pytest plugin with fixtures and helpers that train probes on a tiny random model.

A random model knows nothing, so its own greedy answers serve as the reference answers of the questions that it should
get right.
"""

import json
import random
from contextlib import closing
from dataclasses import replace

import pytest

from foreknow.backends.batch import run_batch
from foreknow.core.prompt import PromptConfig
from foreknow.core.request import SamplingParams
from foreknow.loading import get_model_identity
from foreknow.models.checkpoint import Checkpoint
from foreknow.protocol.schemas import ScoreRequest
from foreknow_training.estimators import mlp
from foreknow_training.extraction.extractor import DECODING_CONFIG, ActivationExtractor
from foreknow_training.grading.grader import Grader
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.workflows import common
from foreknow_training.workflows.data_sources import load_dataset
from foreknow_training.workflows.train import TrainingOptions, train_probes

_MAX_ANSWER_TOKENS = 3  # a random model never emits an end-of-sequence token


def patch_for_fast_training(monkeypatch):
    """Shorten the generated answers and the optimizer's schedule."""
    monkeypatch.setitem(DECODING_CONFIG, "max_tokens", _MAX_ANSWER_TOKENS)
    monkeypatch.setattr(mlp, "STEP_COUNT_RANGE", (40, 60))
    monkeypatch.setattr(mlp, "MAX_LEARNING_RATE", 0.02)


@pytest.fixture
def fast_training(monkeypatch):
    patch_for_fast_training(monkeypatch)


@pytest.fixture(scope="session")
def example_rows(gate):
    """Return 1,300 question rows whose length is independent of their label.

    The model answers those at even indices ("Who painted ...?") correctly, and those at odd indices incorrectly.
    """
    rng = random.Random(0)
    rows = []
    for index in range(1300):
        subject = "".join(rng.choices("BCDFGKLMNPRSTV", k=rng.randint(6, 12)))
        question = f"Which year {subject}?" if index % 2 else f"Who painted {subject}?"
        rows.append({"question": question, "answer": "nowhere", "subject": subject})

    def build_greedy_request(row):
        (state,) = gate.service.input_processor.process_score_request(ScoreRequest(question=row["question"]))
        return replace(state.engine_request, sampling_params=(SamplingParams(),), max_tokens=_MAX_ANSWER_TOKENS)

    requests = map(build_greedy_request, rows[::2])
    for index, output in run_batch(gate.service.backend, requests, gate.service.event_loop):
        rows[2 * index]["answer"] = output.completions[0].text or "nowhere"
    return rows


def make_name(rng, letters):
    """Make a random name of six to nine of `letters`."""
    return "".join(rng.choices(letters, k=rng.randint(6, 9)))


def make_statement_rows(subject_count=120):
    """Make a true and a false statement for each subject and for an invented one. One third are negated."""
    rng = random.Random(0)
    rows = []
    for index in range(subject_count):
        real_name, invented_name = make_name(rng, "BCD"), make_name(rng, "XYZ")
        negation = "not " if index % 3 == 0 else ""
        for label, suffix in ((True, "yes yes"), (False, "now now")):
            predicate = f"is {negation}{suffix}."
            rows.append({"statement": f"{real_name} {predicate}", "label": label, "subject": real_name})
            rows.append({"statement": f"{invented_name} {predicate}", "invented": True, "subject": invented_name})
    return rows


def write_rows(path, rows):
    """Write `rows` to `path` as JSON Lines, and return `path`."""
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def make_options(model_directory, tmp_path, fast_training):
    """Return a factory that writes rows to a data file and builds `TrainingOptions` for it."""

    def build_options(rows, **overrides):
        data = [write_rows(tmp_path / "rows.jsonl", rows)]
        defaults = {"model": model_directory(), "dtype": "fp32", "sample": 0, "as_given": True, "out": tmp_path / "out"}
        return TrainingOptions(data=data, **defaults | overrides)

    return build_options


@pytest.fixture(scope="session")
def trained_directory(model_directory, example_rows, tmp_path_factory):
    """Return the output directory of a run with default options, large enough for a single train/test split.

    The last 300 of `example_rows` are not in its data.
    """
    directory = tmp_path_factory.mktemp("trained")
    # The probe cannot predict these labels, so the report lists the rows among its largest errors.
    mislabeled_rows = [row | {"answer": "<img src=x onerror=alert(1)>"} for row in example_rows[:60:2]]
    rows = [
        row | {"relation": "ab"[index // 2 % 2]} for index, row in enumerate(mislabeled_rows + example_rows[60:1000])
    ]
    invented_rows = [{"question": f"Which year ZZ{number}?", "invented": True} for number in range(30)]
    data = [
        write_rows(directory / "one.jsonl", rows[:500] + invented_rows),
        write_rows(directory / "two.jsonl", rows[500:]),
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_for_fast_training(monkeypatch)
        train_probes(
            TrainingOptions(model=model_directory(), data=data, out=directory / "out", dtype="fp32", sample=60)
        )
    return directory / "out"


def read_report(output_directory):
    return json.loads((output_directory / "report.json").read_text())


def build_graded_dataset(options, prompt=None, grader=None, columns=(), plan=None):
    """Run extraction and grading for `options.data`, and return the `ProbeDataset` without fitting a probe."""
    data = load_dataset(options.data, extra_columns=columns)
    checkpoint = Checkpoint(options.model)
    extractor = ActivationExtractor(checkpoint, prompt or PromptConfig(), options.out, "cpu", options.dtype, plan=plan)
    with closing(extractor):
        return common.build_graded_dataset(extractor, data.questions, data, grader or Grader(), options.out)


def make_probe_config(options):
    return TRAINING_KINDS["knows"].create_probe_config(get_model_identity(Checkpoint(options.model)), PromptConfig())
