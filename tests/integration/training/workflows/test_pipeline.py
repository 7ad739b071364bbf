"""Several kinds in one run: shared inference, the order of the stages, resumption and failures."""

import csv
import pickle
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from foreknow.errors import ForeknowError
from foreknow.probe.file import load_probes
from foreknow_training.extraction import engines
from foreknow_training.grading.grades_csv import write_spreadsheet
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.workflows import quantization_check
from foreknow_training.workflows.stages import kind_run
from foreknow_training.workflows.stages.options import load_questions
from foreknow_training.workflows.train import TrainingOptions, train_kinds
from tests.support.training_runs import build_graded_dataset, make_name, read_report, write_rows


class InferenceLog:
    """Records the dtype of each model load, and the requests that run in fp32."""

    def __init__(self, monkeypatch):
        self.loaded_dtypes, self.requests = [], []
        create_engine, run_requests = engines.create_engine, engines.LocalEngine.run_requests

        def create_and_record_engine(cluster, checkpoint, device, dtype):
            self.loaded_dtypes.append(dtype)
            return create_engine(cluster, checkpoint, device, "fp32")  # int8 needs an x86 CPU

        def run_and_record_requests(engine, requests):
            requests = list(requests)
            self.requests += [request for request in requests if not request.scorer]
            return run_requests(engine, requests)

        for module in (engines, quantization_check):
            monkeypatch.setattr(module, "create_engine", create_and_record_engine)
        monkeypatch.setattr(quantization_check, "_is_int8_supported", lambda device: True)
        monkeypatch.setattr(engines.LocalEngine, "run_requests", run_and_record_requests)


@pytest.fixture
def inference_log(monkeypatch):
    return InferenceLog(monkeypatch)


@pytest.fixture
def kind_options(make_options, tmp_path):
    """Return options for `knows`, for `fact`, which gets no familiar subject, and for `scope`."""
    rng = random.Random(0)
    rows = [
        {"question": f"{'Who painted' if index % 2 else 'Which year'} {make_name(rng, 'BCDFG')}?"}
        | {"correct": index % 2 == 1, "held_out": index >= 40}
        for index in range(70)
    ]
    knows_options = make_options(rows)
    scope_rows = [
        {"question": row["question"], "in_scope": row["correct"], "held_out": row["held_out"]} for row in rows
    ]
    scope_rows.append({"question": "Hello there", "in_scope": False, "held_out": False})
    scope_options = replace(knows_options, kind="scope", data=[write_rows(tmp_path / "scope.jsonl", scope_rows)])
    return [knows_options, replace(knows_options, kind="fact"), scope_options]


def test_an_interrupted_run_leaves_usable_probes_and_resumes_without_repeating_work(
    kind_options, inference_log, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    *other_options, scope_options = kind_options
    kind_options = [*other_options, replace(scope_options, sample=10)]
    with monkeypatch.context() as patch:
        patch.setattr(kind_run, "run_auxiliary_inference", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_kinds(kind_options)
    assert {probe.name for probe in load_probes(scope_options.out)} == {"knows", "knows-fast", "scope"}
    assert inference_log.loaded_dtypes == ["fp32"]
    prompt_counts = Counter(tuple(request.prompt.token_ids) for request in inference_log.requests)
    assert set(prompt_counts.values()) == {1}
    # Only the row that `scope` has to itself is left for it, and that one exits early.
    assert sum(request.feature_spec.is_question_only for request in inference_log.requests) == 1

    inference_log.requests.clear()
    monkeypatch.setattr(kind_run, "fit_and_audit", lambda *_: pytest.fail("A kind was refitted"))
    outcome = train_kinds(kind_options)
    assert inference_log.loaded_dtypes == ["fp32", "fp32", "int8"]
    assert not any(request.feature_spec.uses_first_token for request in inference_log.requests)  # only the layer map
    assert list(outcome.failures) == ["fact"]
    assert "Add several rows for each 'subject'" in outcome.failures["fact"]
    assert all(probe.header.int8.passed for probe in load_probes(scope_options.out))
    assert read_report(scope_options.out)["probes"]["scope"]["int8"]["passed"]

    train_kinds(kind_options)
    assert len(inference_log.loaded_dtypes) == 3


@pytest.mark.usefixtures("inference_log")
def test_a_changed_option_or_a_cache_file_that_names_a_function_causes_a_refit(kind_options, monkeypatch, tmp_path):
    def raise_on_fit(*_):
        raise ForeknowError("refitted")

    class MarkerWriter:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    options = kind_options[-1]
    train_kinds([options])
    monkeypatch.setattr(kind_run, "fit_and_audit", raise_on_fit)
    with pytest.raises(ForeknowError, match="refitted"):
        train_kinds([replace(options, pca=4)])
    (cache_path,) = options.out.glob("activations/fit.scope.*")
    cache_path.write_bytes(pickle.dumps(MarkerWriter()))
    with pytest.raises(ForeknowError, match="refitted"):
        train_kinds([options])
    assert not (tmp_path / "marker").exists()


def test_greedy_only_answers_are_completed_and_their_corrections_carry_over(make_options, inference_log):
    options = make_options([{"question": "Who?", "answer": "nowhere"}])

    def label_question(generates_samples):
        """Return the row's label, its answers, and the answer count of each new request."""
        inference_log.requests.clear()
        plan = TRAINING_KINDS["knows"].plan_extraction(generates_samples, None, stores_all_layers=False)
        dataset = build_graded_dataset(options, plan=plan)
        answer_counts = [len(request.sampling_params) for request in inference_log.requests]
        return dataset.labels[0], dataset.answers[0].answers, answer_counts

    is_correct, (greedy_answer,), answer_counts = label_question(generates_samples=False)
    assert (is_correct, answer_counts) == (False, [1])
    with (options.out / "grades.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    write_spreadsheet(options.out / "grades.csv", list(row), [(row | {"correct": "true"}).values()])

    is_correct, answers, answer_counts = label_question(generates_samples=True)
    assert (is_correct, answers[0], len(answers), answer_counts) == (True, greedy_answer, 6, [5])
    assert label_question(generates_samples=False) == (True, [greedy_answer], [])


def test_kind_all_expands_to_every_kind_and_rejects_the_options_of_one(tmp_path):
    options = TrainingOptions(model="model", out=tmp_path, quick=True, judge="http://judge")
    judges = {expanded.kind: expanded.judge for expanded in options.expand_to_all_kinds()}
    assert judges.keys() == TRAINING_KINDS.keys()
    assert (next(iter(judges)), judges["knows"], judges["scope"]) == ("knows", "http://judge", None)
    with pytest.raises(ForeknowError, match="--data conflicts with --kind all"):
        replace(options, data=["example"]).expand_to_all_kinds()
    with pytest.raises(ForeknowError, match="--sample conflicts with --quick"):
        replace(options, sample=5)


def test_quick_knows_data_has_no_samples_and_few_added_rows(tmp_path):
    options = TrainingOptions(model="model", out=tmp_path, quick=True)
    input_data, questions = load_questions(options)
    assert not options.generates_samples
    assert len(input_data.questions) <= len(questions) <= 1.08 * len(input_data.questions)
