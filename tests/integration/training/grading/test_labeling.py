"""Tests of the answer cache, resuming, input validation and corrections in grades.csv, on a tiny model."""

import csv
import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock

from foreknow.core.features import FeatureSpec
from foreknow.core.prompt import PromptConfig
from foreknow.errors import DataError, ForeknowError
from foreknow.models.checkpoint import Checkpoint
from foreknow_training.extraction.extractor import DECODING_CONFIG, ActivationExtractor
from foreknow_training.workflows import train
from foreknow_training.workflows.train import train_probes
from tests.support.models import tiny_models
from tests.support.servers import FOREKNOW_EXECUTABLE, wait_until
from tests.support.training_runs import build_graded_dataset


@pytest.fixture
def answer_counts(monkeypatch):
    """Return a list that receives the number of answers that each extraction request generates."""
    counts = []
    run_requests = ActivationExtractor.run_requests

    def run_and_record_requests(self, requests, *arguments):
        requests = list(requests)
        counts.extend(len(request.sampling_params) for request in requests)
        return run_requests(self, requests, *arguments)

    monkeypatch.setattr(ActivationExtractor, "run_requests", run_and_record_requests)
    return counts


def test_answer_cache_is_keyed_by_model_prompt_and_decoding_config(
    make_options, example_rows, answer_counts, tmp_path, monkeypatch
):
    def run_extraction(*arguments):
        """Return the labels, and the answer count of each request that was not served from the cache."""
        answer_counts.clear()
        return build_graded_dataset(*arguments).labels.tolist(), answer_counts.copy()

    options = make_options(example_rows[:2])
    assert run_extraction(options) == ([True, False], [6, 6])
    assert run_extraction(options) == ([True, False], [])
    assert run_extraction(options, PromptConfig(system="Guess."))[1] == [6, 6]
    assert run_extraction(replace(options, model=tiny_models.save_model(tmp_path / "other", seed=1)))[1] == [6, 6]
    for path in options.out.glob("activations/*.bin"):  # as in a fresh clone
        path.unlink()
    assert run_extraction(options) == ([True, False], [0, 0])
    corrected_options = make_options([example_rows[0] | {"answer": "nowhere"}, example_rows[1]])
    assert run_extraction(corrected_options) == ([False, False], [])
    monkeypatch.setitem(DECODING_CONFIG, "temperature", 1.0)
    assert run_extraction(corrected_options)[1] == [6, 6]


def test_killed_run_resumes_without_recomputing_finished_rows(make_options, example_rows, answer_counts, monkeypatch):
    monkeypatch.setitem(DECODING_CONFIG, "max_tokens", 32)  # the subprocess's value
    options = make_options(example_rows[:70])
    answers_path = options.out / "answers.jsonl"
    command = [FOREKNOW_EXECUTABLE, "train", "--model", options.model, "--data", options.data[0], "--out", options.out]
    with subprocess.Popen([*command, "--dtype", "fp32", "--as-given"]) as process:
        wait_until(lambda: answers_path.exists() and answers_path.read_bytes().count(b"\n") >= 5)
        process.kill()
    saved_content = answers_path.read_bytes()
    finished_count = saved_content.count(b"\n")
    for path in (answers_path, *options.out.glob("activations/*.bin")):
        with path.open("ab") as file:
            file.write(b'{"form')  # a partial record
    plan = options.training_kind.plan_extraction(generates_samples=True, loop=None, stores_all_layers=False)
    resumed = build_graded_dataset(options, plan=plan)
    assert 0 < answer_counts.count(6) == 70 - finished_count
    assert answer_counts.count(0) <= 1
    assert answers_path.read_bytes().startswith(saved_content)
    assert len(list(map(json.loads, answers_path.read_bytes().splitlines()))) == 70
    uninterrupted = build_graded_dataset(make_options(example_rows[69:70], out=options.out.with_name("uninterrupted")))
    assert resumed.answers[-1] == uninterrupted.answers[0].model_copy(
        update=resumed.answers[-1].model_dump(exclude={"answers"})
    )
    feature_spec = FeatureSpec(resumed.store.sites, uses_first_token=True)
    last_row = np.array([-1])
    np.testing.assert_allclose(
        resumed.load_features(feature_spec, last_row), uninterrupted.load_features(feature_spec, last_row), atol=1e-3
    )


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ({"question": "Why?"}, "line 81: no 'answer'"),
        ({"question": "Why?", "answer": "So", "invented": True}, "line 81: .* can't have an answer"),
        ({"question": "Why? " * 1000, "answer": "So"}, "line 81: The prompt has"),
        ({"question": "Why?", "answer": "So " * 13}, "line 81: its shortest answer has 13 words.*--judge"),
        ({"question": "Why?", "answer": "So", "held_out": "maybe"}, "line 81: 'held_out' must be true or false"),
    ],
)
def test_invalid_row_is_reported_before_model_loads(make_options, example_rows, monkeypatch, row, expected_message):
    monkeypatch.setattr(Checkpoint, "load_model", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(DataError, match=expected_message):
        train_probes(make_options([*example_rows[:80], row]))


def test_too_few_rows_and_locked_output_directory_fail_before_model_opens(make_options, example_rows, monkeypatch):
    monkeypatch.setattr(train, "open_checkpoint", lambda *_: pytest.fail("the model was opened"))
    with pytest.raises(DataError, match="Add at least 50 more rows"):
        train_probes(make_options(example_rows[:10]))
    options = make_options(example_rows[:80])
    with FileLock(options.out / "activations" / "lock"), pytest.raises(ForeknowError, match="is locked by another run"):
        train_probes(options)


def read_grades(options):
    with (options.out / "grades.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_grades(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)


def test_corrections_in_grades_table_apply_to_later_runs(make_options, example_rows, answer_counts):
    options = make_options(example_rows[:4])
    assert build_graded_dataset(options).labels.tolist() == [True, False, True, False]
    table = read_grades(options)
    assert (table[0]["question"], table[0]["correct"]) == (example_rows[0]["question"], "True")
    assert table[1]["label"] == "doesnt_know"
    table[0] |= {"correct": "FALSE", "model_answer": "converted by a spreadsheet"}
    table[1] |= {"correct_5": "yes"}
    table[3] |= {"answers": json.dumps([table[3]["model_answer"]])}
    write_grades(options.out / "grades.csv", table[::-1], delimiter=";")
    answer_counts.clear()
    for _ in range(2):
        dataset = build_graded_dataset(options)
        assert (dataset.labels.tolist(), dataset.soft_labels[1], answer_counts) == (
            [False, False, True, True],
            1 / 6,
            [],
        )
    build_graded_dataset(make_options(example_rows[2:3]))  # A run without the corrected rows must preserve them.
    assert build_graded_dataset(make_options(example_rows[:4])).labels.tolist() == [False, False, True, True]
    write_grades(options.out / "grades.csv", [read_grades(options)[0] | {"correct": "true"}])
    assert build_graded_dataset(options).labels[0]


def test_grades_table_as_input_data_applies_corrections_only_to_same_answers(make_options, example_rows, tmp_path):
    options = make_options([example_rows[1], {"question": "=1+1?", "answer": "@x", "subject": "-1"}])
    build_graded_dataset(options)
    table = read_grades(options)
    assert (table[1]["question"], table[1]["subject"]) == ("'=1+1?", "'-1")
    write_grades(tmp_path / "edited.csv", [table[0] | {"correct": "true"}, table[1]])
    rerun_options = replace(options, data=[tmp_path / "edited.csv"], out=tmp_path / "again")
    dataset = build_graded_dataset(rerun_options)
    assert (dataset.labels.tolist(), dataset.questions[1].text, dataset.set_names[0]) == (
        [True, False],
        "=1+1?",
        "rows",
    )
    assert not build_graded_dataset(
        replace(rerun_options, model=tiny_models.save_model(tmp_path / "other", seed=1))
    ).labels.any()


@pytest.mark.parametrize(
    ("edit", "expected_message"), [({"correct": "so-so"}, "true or false"), ({"grade_key": ""}, "is empty")]
)
def test_invalid_grades_table_is_reported_and_left_unchanged(make_options, example_rows, edit, expected_message):
    options = make_options(example_rows[:2])
    build_graded_dataset(options)
    write_grades(options.out / "grades.csv", edited_rows := [row | edit for row in read_grades(options)])
    with pytest.raises(DataError, match=f"grades.csv, line 2: .*{expected_message}"):
        build_graded_dataset(options)
    assert read_grades(options) == edited_rows
