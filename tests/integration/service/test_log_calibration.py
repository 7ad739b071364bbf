"""Calibration on a labeled decision log."""

import json

import pytest

from foreknow import Gate
from foreknow.errors import DataError
from foreknow.probe.file import load_probes
from tests.support.models import tiny_models
from tests.support.servers import invoke_cli
from tests.support.training_runs import write_rows


def read_log_rows(log_path):
    return list(map(json.loads, log_path.read_text().splitlines()))


def force_eos(gate):
    """Treat every token as EOS. A random model never emits EOS, and a truncated answer has `from_memory` false."""
    gate.service.backend.model_runner.eos_token_ids = set(range(tiny_models.VOCAB_SIZE))


@pytest.mark.parametrize("shadow", [True, False])
def test_calibrate_on_labeled_log_gives_no_bound_for_blocked_questions(
    trained_directory, example_rows, tmp_path, shadow
):
    log_path = tmp_path / "log.jsonl"
    new_rows = example_rows[1000:1160]
    with Gate(probe=trained_directory, dtype="fp32", log=log_path, shadow=shadow) as gate:
        force_eos(gate)
        results = [gate.generate(row["question"], max_tokens=1) for row in new_rows]
    assert {result.verdict for result in results} == {"knows", "doesnt_know"}
    assert all(result.answer is not None for result in results) == shadow
    labels = [row["answer"] != "nowhere" and index % 10 > 0 and index % 14 > 0 for index, row in enumerate(new_rows)]
    write_rows(
        log_path,
        [
            row | {"correct": label if row["from_memory"] else None}
            for row, label in zip(read_log_rows(log_path), labels, strict=True)
        ],
    )
    invoke_cli(
        "calibrate", "--probe", trained_directory, "--data", log_path, "--out", tmp_path / "out", "--dtype", "fp32"
    )
    old_headers, new_headers = (
        {probe.name: probe.header for probe in load_probes(directory)}
        for directory in (trained_directory, tmp_path / "out")
    )
    assert new_headers["knows"].calibration != old_headers["knows"].calibration
    assert (new_headers["knows-fast"] != old_headers["knows-fast"]) == shadow
    with Gate(probe=tmp_path / "out", dtype="fp32") as gate:
        blocked_questions = [
            row["question"] for row, result in zip(new_rows, results, strict=True) if result.verdict != "knows"
        ]
        assert {result.verdict for result in gate.score(blocked_questions, max_error=1)} == {
            "knows" if shadow else "doesnt_know"
        }


def test_calibrate_on_uninformative_log_keeps_blocked_questions_blocked(trained_directory, example_rows, tmp_path):
    log_path, questions = tmp_path / "log.jsonl", [row["question"] for row in example_rows[1000:1160]]
    with Gate(probe=trained_directory, dtype="fp32", log=log_path) as gate:
        force_eos(gate)
        results = [gate.generate(question, max_tokens=1) for question in questions]
    # The highest scores are labeled incorrect, so the scores are uninformative.
    min_incorrect_score = sorted(result.score for result in results)[-20]
    write_rows(
        log_path,
        [
            row | {"correct": row["score"] < min_incorrect_score if row["from_memory"] else None}
            for row in read_log_rows(log_path)
        ],
    )
    invoke_cli(
        "calibrate", "--probe", trained_directory, "--data", log_path, "--out", tmp_path / "out", "--dtype", "fp32"
    )
    with Gate(probe=tmp_path / "out", dtype="fp32") as gate:
        blocked_questions = [
            question for question, result in zip(questions, results, strict=True) if result.verdict != "knows"
        ]
        for threshold_options in ({}, {"max_error": 1}, {"threshold": 0.5}):
            assert {result.verdict for result in gate.score(blocked_questions, **threshold_options)} == {"doesnt_know"}


@pytest.mark.usefixtures("fast_training")
def test_calibrate_refuses_complaints_and_accepts_marks_on_all_replies(trained_directory, example_rows, tmp_path):
    log_path, output_directory, rows = tmp_path / "log.csv", tmp_path / "out", example_rows[1000:1160]
    options = ("--probe", trained_directory, "--data", log_path, "--out", output_directory, "--dtype", "fp32")
    with Gate(probe=trained_directory, dtype="fp32", log=log_path) as gate:
        force_eos(gate)
        results = [gate.generate(row["question"], max_tokens=1) for row in rows]
        answered_ids = [result.id for result in results if result.action == "answered"]
        for reply_id in answered_ids[::4]:
            gate.send_feedback(reply_id, False)
        with pytest.raises(DataError, match=r"not a random sample.*Draw rows at random"):
            invoke_cli("calibrate", *options)
        assert not output_directory.exists()
        for reply_id in set(answered_ids) - set(answered_ids[::4]):
            gate.send_feedback(reply_id, True)
    # The model answers one rejected question correctly, which says nothing about the other rejected ones.
    blocked_results = sorted(
        ((result, row["question"]) for result, row in zip(results, rows, strict=True) if result.action == "abstained"),
        key=lambda pair: pair[0].score,
    )
    lowest_result, lowest_question = blocked_results[0]
    with Gate(probe=trained_directory, dtype="fp32", log=log_path) as gate:
        answer = gate.generate(lowest_question, threshold=0, max_tokens=3).answer
        gate.send_feedback(lowest_result.id, False, [answer])
    invoke_cli("calibrate", *options)
    with Gate(probe=output_directory, dtype="fp32") as gate:
        probe = gate.probes["knows"]
        assert (len(probe.calibration_labels), (~probe.calibration_labels).sum()) == (
            len(answered_ids) + 1,
            len(answered_ids[::4]),
        )
        blocked_questions = [question for _, question in blocked_results]
        assert {result.verdict for result in gate.score(blocked_questions, max_error=1)} == {"doesnt_know"}
