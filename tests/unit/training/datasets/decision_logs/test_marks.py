"""Loading decision logs with the marks in their feedback files."""

import csv
import gzip
import shutil
from pathlib import Path

import pytest

from foreknow.errors import DataError
from foreknow.service.decision_log.reply_id import ReplyMetadata, create_reply_id
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.fake_backend import create_fake_gate
from tests.support.mock_servers import build_chat_handler, run_mock_server
from tests.support.paths import GOLDEN


def load_labels(*sources):
    return {question.text: (question.correct, question.answers) for question in load_dataset(sources).questions}


def save_as_spreadsheet(source_path, target_path, cells_by_question):
    """Copy a CSV log as Excel saves it in a German locale, with the cells that a user entered."""
    with source_path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with target_path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "answers"], delimiter=";")
        writer.writeheader()
        for row in rows:
            converted_cells = {"score": row["score"][:8].replace(".", ","), "from_memory": row["from_memory"].upper()}
            writer.writerow(row | converted_cells | cells_by_question.get(row["question"], {}))
    return target_path


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".log"])
def test_latest_marks_are_joined_across_rotations_and_replicas(tmp_path, caplog, suffix):
    first_path, second_path = tmp_path / f"a/log{suffix}", tmp_path / f"b/log{suffix}"
    with create_fake_gate(log=first_path) as first_gate, create_fake_gate(log=second_path) as second_gate:
        first_gate.generate("Unmarked?")
        first_path.rename(f"{first_path}-20270108")
        rotated_id = first_gate.generate("Rotated?").id
        first_path.rename(f"{first_path}.1")
        first_path.touch()
        other_id = second_gate.generate("Other?").id
        second_gate.send_feedback(rotated_id, True, ["Retracted"])
        first_gate.send_feedback(rotated_id, False)
        first_gate.send_feedback(other_id, False)
        feedback_path = tmp_path / "a/log.feedback.jsonl"
        Path(f"{feedback_path}.2.gz").write_bytes(gzip.compress(feedback_path.read_bytes()))
        feedback_path.unlink()
        second_gate.send_feedback(other_id, True)
        first_gate.send_feedback(unknown_id := create_reply_id(ReplyMetadata("answered", 0.5)), True)
    expected = {"Rotated?": (False, ()), "Other?": (True, ())}
    assert load_labels(tmp_path / "a", tmp_path / "b") == expected
    assert f"1 of 3 marks match no row (first: {unknown_id})" in caplog.text
    assert load_labels(f"{first_path}.1", *(tmp_path / "b").iterdir()) == expected
    caplog.clear()
    with pytest.raises(DataError, match=r"No row .* is marked"):
        load_labels(f"{first_path}-20270108")
    assert "3 of 3 marks match no row" in caplog.text


def test_feedback_file_alone_is_rejected(tmp_path):
    with create_fake_gate(log=tmp_path / "log.csv") as gate:
        gate.send_feedback(gate.generate("Who?").id, True)
    with pytest.raises(DataError, match="only feedback files"):
        load_labels(tmp_path / "log.feedback.jsonl")


@pytest.mark.parametrize("correct", [True, False])
def test_mark_labels_only_an_answer_from_memory(tmp_path, caplog, correct):
    options_by_question = {
        "Memory": {},
        "Abstained": {"threshold": 1, "on_unsure": "abstain"},
        "Escalated": {"threshold": 1},
        "Sampled": {"temperature": 1},
    }
    with (
        run_mock_server(build_chat_handler("Maas")) as fallback,
        create_fake_gate(log=tmp_path / "log.jsonl", fallback=fallback.url) as gate,
    ):
        for question, options in options_by_question.items():
            gate.send_feedback(gate.generate(f"{question}?", **options).id, correct)
            reply_id = gate.generate(f"{question} with references?", **options).id
            gate.send_feedback(reply_id, correct, ["Lyon", "word " * 20])
    assert load_labels(tmp_path / "log.jsonl") == {
        "Memory?": (correct, ()),
        "Memory with references?": (correct, ("Lyon",)),
        **{f"{question} with references?": (None, ("Lyon",)) for question in ("Abstained", "Escalated", "Sampled")},
    }
    assert "Ignored 3 marks without references" in caplog.text
    assert "Ignored 4 references in marks" in caplog.text


def test_released_csv_log_keeps_its_labels_which_take_precedence_over_marks(tmp_path, caplog):
    log_path = Path(shutil.copy(GOLDEN / "decisions.csv", tmp_path))
    log_path.write_bytes(log_path.read_bytes().replace(b",,True,True,", b",false,True,True,", 1))
    with create_fake_gate(log=log_path) as gate:
        for question in ("Marked?", "Conflict?", "Reference?"):
            gate.send_feedback(gate.generate(question).id, True)
    expected = {"Who wrote Hamlet?": (False, ()), **dict.fromkeys(("Marked?", "Conflict?", "Reference?"), (True, ()))}
    assert load_labels(log_path) == expected
    cells = {"Conflict?": {"correct": "FALSE"}, "Reference?": {"answers": "Lyon"}}
    copy_path = save_as_spreadsheet(log_path, tmp_path / "labeled.csv", cells)
    assert load_labels(copy_path) == expected | {"Conflict?": (False, ()), "Reference?": (None, ("Lyon",))}
    assert "Ignored 1 marks that conflict" in caplog.text and "labeled.csv, line 6" in caplog.text


def test_complaints_are_a_biased_sample(tmp_path, caplog):
    with create_fake_gate(log=tmp_path / "log.csv") as gate:
        reply_ids = [gate.generate(f"Who is {index}?", max_tokens=8).id for index in range(34)]
        for reply_id in reply_ids[::3]:
            gate.send_feedback(reply_id, False)
        copy_path = save_as_spreadsheet(tmp_path / "log.csv", tmp_path / "copy.csv", {})
        for source in (copy_path, tmp_path):
            caplog.clear()
            assert load_dataset([source]).log_sample.is_biased
            assert "12 of 34 answers are labeled, and 100% of those are wrong" in caplog.text
        for reply_id in set(reply_ids) - set(reply_ids[::3]):
            gate.send_feedback(reply_id, True)
    assert not load_dataset([tmp_path / "log.csv"]).log_sample.is_biased


def test_other_tables_may_repeat_the_id_column(tmp_path):
    (tmp_path / "joined.csv").write_text("id,question,id,answer\n1,Who?,2,Maas\n")
    assert load_labels(tmp_path / "joined.csv") == {"Who?": (None, ("Maas",))}
