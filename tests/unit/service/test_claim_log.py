"""Claims in the decision log, and CSV logs that have no columns for them."""

import csv
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from foreknow.protocol.schemas import Claim
from foreknow.service.decision_log.file import add_missing_columns, append_row
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.file_limits import limit_file_size
from tests.support.paths import GOLDEN

CLAIM_COLUMNS = ["claims", "withheld_claim_count", "claim_threshold"]
MESSAGE = ("user", "Tell me about it.")


@pytest.fixture
def create_claim_gate(create_gate, backend):
    backend.answer, backend.scores = "It began in 1756. It ended in 1802.", {"one_fact": 0.1}
    backend.span_scores = {"1756": 0.9, "1802": 0.1}
    return lambda **options: create_gate("knows", "claim", "chat-scope", **options)


@pytest.fixture
def released_log(tmp_path):
    return Path(shutil.copy(GOLDEN / "decisions.csv", tmp_path))


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return list(csv.DictReader(file, strict=True))


def append_row_with_columns(path, row):
    add_missing_columns(path, row)
    append_row(path, row)


@pytest.mark.parametrize("file_name", ["log.jsonl", "log.csv"])
@pytest.mark.parametrize("shadow", [False, True])
def test_log_has_the_returned_claims_and_no_withheld_text(create_claim_gate, run_chat, tmp_path, file_name, shadow):
    path = tmp_path / file_name
    run_chat(create_claim_gate(log=path, shadow=shadow), MESSAGE)
    if path.suffix == ".csv":
        [row] = read_csv_rows(path)
        row |= {column: json.loads(row[column]) for column in CLAIM_COLUMNS}
    else:
        row = json.loads(path.read_text())
    scores = {row["answer"][claim["start"] : claim["end"]]: claim["score"] for claim in row["claims"]}
    assert scores == pytest.approx({"1756": 0.9, "1802": 0.1} if shadow else {"1756": 0.9})
    assert (row["withheld_claim_count"], row["claim_threshold"]) == (0 if shadow else 1, 0.5)
    assert ("ended" in path.read_text()) == shadow


def test_claim_text_is_not_a_formula(tmp_path):
    claims = [Claim(text='=1+1",=2\n=3', start=0, end=11, score=0.9).model_dump()]
    append_row(tmp_path / "log.csv", {"question": "Who?", "answer": claims[0]["text"], "claims": claims})
    [row] = read_csv_rows(tmp_path / "log.csv")
    assert [cell[0] for cell in row.values()] == ["W", "'", "["]
    assert json.loads(row["claims"]) == claims


def test_released_csv_log_gains_claim_columns_and_keeps_its_labels(create_claim_gate, run_chat, released_log):
    content = released_log.read_bytes().replace(b",,True,True,", b",TRUE,True,True,")
    content = content.replace(b"Who wrote Hamlet?", '"Who wrote\r\n""Émile""?"'.encode())
    released_log.write_bytes(content.replace(b"history\r", b"history,My Notes\r").replace(b"[]\r", b"[],a note\r"))
    released_log.chmod(0o640)
    link_path = released_log.with_name("link.csv")
    link_path.symlink_to(released_log)
    old_rows, old_questions = read_csv_rows(released_log), load_dataset([released_log]).questions
    gate = create_claim_gate(log=link_path)
    results = [run_chat(gate, MESSAGE) for _ in range(2)]
    rows = read_csv_rows(released_log)
    assert rows[:3] == [row | dict.fromkeys([*CLAIM_COLUMNS, "id"], "") for row in old_rows]
    for row, result in zip(rows[3:], results, strict=True):
        assert (row["answer"], row["My Notes"], row["withheld_claim_count"]) == (result.answer, "", "1")
        assert json.loads(row["claims"]) == result.model_dump()["claims"]
        assert row["id"] == result.id
    assert load_dataset([released_log]).questions == old_questions and len(old_questions) == 3
    assert stat.S_IMODE(released_log.stat().st_mode) == 0o640 and link_path.is_symlink()


def test_adding_columns_keeps_a_partial_row_unchanged(create_claim_gate, run_chat, released_log):
    partial_row = b'2027-01-08T10:43:02.000+00:00,"Who wrote \xc3'
    released_log.write_bytes(released_log.read_bytes() + partial_row)
    run_chat(create_claim_gate(log=released_log), MESSAGE)
    assert partial_row + b'"\r\n' in released_log.read_bytes()
    assert [row["withheld_claim_count"] for row in read_csv_rows(released_log)] == ["", "", "", None, "1"]


@pytest.mark.parametrize("later_row_count", [0, 1])
def test_row_truncated_in_its_claims_is_skipped(released_log, later_row_count):
    row = read_csv_rows(released_log)[0] | {"correct": True, "claims": [{"text": "Émile", "score": 0.9}]}
    for question in ("First?", "Truncated?"):
        append_row_with_columns(released_log, row | {"question": question})
    content = released_log.read_bytes()
    for size in range(content.rindex(b"text"), content.rindex(b"}]")):
        released_log.write_bytes(content[:size])
        for _ in range(later_row_count):
            append_row(released_log, row | {"question": "Last?"})
        questions = [question.text for question in load_dataset([released_log]).questions]
        assert questions == ["First?", *["Last?"] * later_row_count], size


def test_log_that_cannot_be_copied_keeps_its_columns(create_claim_gate, run_chat, released_log, caplog):
    header, *lines = released_log.read_bytes().splitlines(keepends=True)
    released_log.write_bytes(header + b"".join(lines) * 300)
    with limit_file_size(released_log.stat().st_size + 2000):  # The copy needs 3,600 more bytes.
        gate = create_claim_gate(log=released_log)
        results = [run_chat(gate, MESSAGE) for _ in range(2)]
    rows = read_csv_rows(released_log)
    assert [row["answer"] for row in rows[900:]] == [result.answer for result in results]
    assert list(rows[-1]) == header.decode("utf-8-sig").strip().split(",")
    assert caplog.text.count("Can't add columns") == 1
    assert list(released_log.parent.iterdir()) == [released_log]


def test_concurrent_writers_lose_no_row_while_columns_are_added(released_log):
    template = read_csv_rows(released_log)[0]
    rows = [template | {"question": str(index), f"column_{index % 10}": "x"} for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_row_with_columns, [released_log] * len(rows), rows))
    new_rows = read_csv_rows(released_log)[3:]
    assert sorted(int(row["question"]) for row in new_rows) == list(range(40))
    assert all(row[f"column_{int(row['question']) % 10}"] == "x" for row in new_rows)
