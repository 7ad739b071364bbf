"""Tests that append-only files stay readable after a failed or interrupted write."""

import csv
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from foreknow import Gate
from foreknow.core.features import ActivationSite, FeatureSpec, ProbeFeatures
from foreknow.datafiles.questions import read_questions
from foreknow.errors import DataError
from foreknow.service.decision_log.log import DecisionLog
from foreknow_training.extraction.activation_store import ActivationStore, FeatureSizes
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.file_limits import limit_file_size
from tests.support.paths import GOLDEN

QUESTION = 'Who wrote "Émile",\r\nand 為什麼?'
PARTIAL_ROW_WARNING = "skipped a partially written row of the decision log"


@pytest.fixture(scope="module")
def append_decision(probe_directory, tmp_path_factory):
    """Return a function that logs a real decision on `QUESTION` to `path`."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DecisionLog, "append_decision", lambda _, *args, **kwargs: calls.append((args, kwargs)))
        with Gate(probe=probe_directory(), log=tmp_path_factory.mktemp("log") / "a.jsonl", shadow=True) as gate:
            gate.generate(QUESTION, max_tokens=1)
    [(args, kwargs)] = calls
    return lambda path: DecisionLog(path, is_shadow=True).append_decision(*args, **kwargs)


def parse_log(path):
    text = path.read_bytes().decode("utf-8-sig")
    if path.suffix == ".csv":
        return list(csv.DictReader(io.StringIO(text, newline=""), strict=True))
    return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.mark.parametrize("file_name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("existing_row_count", [0, 1])
def test_failed_log_write_leaves_no_partial_row(append_decision, tmp_path, caplog, file_name, existing_row_count):
    path = tmp_path / file_name
    path.touch()
    for _ in range(existing_row_count):
        append_decision(path)
    with limit_file_size(path.stat().st_size + 50):
        append_decision(path)
    append_decision(path)
    assert [row["question"] for row in parse_log(path)] == [QUESTION] * (existing_row_count + 1)
    assert "a decision is missing" in caplog.text


@pytest.mark.parametrize("file_name", ["a.jsonl", "a.csv"])
def test_log_append_starts_a_new_row_after_a_partial_row(append_decision, tmp_path, file_name):
    path = tmp_path / file_name
    append_decision(path)
    content = path.read_bytes()
    question_start = content.index(b"Who")
    for size in [1, 10, *range(question_start - 5, question_start + 45), *range(len(content) - 3, len(content))]:
        path.write_bytes(content[:size])
        append_decision(path)
        text = path.read_bytes().decode("utf-8-sig", errors="replace")
        if file_name == "a.csv":
            last_row = list(csv.DictReader(io.StringIO(text, newline=""), strict=True))[-1]
        else:
            last_row = json.loads(text.split("\n")[-2])
        assert last_row["question"] == QUESTION, size


def test_concurrent_log_writers_write_one_header_and_complete_rows(append_decision, tmp_path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:20]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_decision, [tmp_path / "a.csv"] * 20))
    assert [row["question"] for row in parse_log(tmp_path / "a.csv")] == [QUESTION] * 20


def test_log_can_be_a_pipe(append_decision):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as reader, os.fdopen(write_descriptor, "wb"):
        append_decision(Path(f"/dev/fd/{write_descriptor}"))
        assert json.loads(reader.read1())["question"] == QUESTION


def build_labeled_log(suffix, questions):
    """Return the header and the rows of a labeled log, as bytes in the format of the golden decision log."""
    template = json.loads((GOLDEN / "decisions.jsonl").read_text().split("\n")[0]) | {"correct": True}
    rows = [template | {"question": question} for question in questions]
    rows[1]["history"] = [{"question": "É?", "answer": "x"}]
    if suffix == ".jsonl":
        return b"", [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows]
    lines = []
    for cells in [template, *(row.values() for row in rows)]:
        buffer = io.StringIO()
        csv.writer(buffer).writerow(
            json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell for cell in cells
        )
        lines.append(buffer.getvalue().encode())
    return "\ufeff".encode() + lines[0], lines[1:]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("is_last_row", [False, True])
def test_truncated_log_loses_only_the_partial_row(tmp_path, caplog, suffix, is_last_row):
    pasted_log = 'What is\n2027-01-08T10:43:01.847+00:00,x or {"time": "2027"?'
    later_questions = [] if is_last_row else ["Plain?", pasted_log, "Last, quoted?"]
    header, (first_row, truncated_row, *later_rows) = build_labeled_log(suffix, ["First?", QUESTION, *later_questions])
    path = tmp_path / f"log{suffix}"
    question_start = truncated_row.index(b"Who")
    for size in {*range(1, len(truncated_row) - 3, 7), *range(question_start - 2, question_start + 40)}:
        if is_last_row and truncated_row[:size].endswith(b"[],[],"):
            continue  # Indistinguishable from a complete row whose `history` cell was cleared.
        caplog.clear()
        path.write_bytes(b"".join([header, first_row, truncated_row[:size], *later_rows]))
        assert [question.text for question in load_log_questions(path)] == ["First?", *later_questions], size
        assert caplog.messages == [f"{path}, line {3 if header else 2}: {PARTIAL_ROW_WARNING}"], size


def load_log_questions(path):
    return load_dataset([path]).questions


def test_truncated_log_saved_by_a_spreadsheet_loses_only_the_merged_row(tmp_path, caplog):
    header, rows = build_labeled_log(".csv", ["First?", "Second?", "Third?", "Fourth?"])
    text = b"".join([header, rows[0], rows[1][:33], *rows[2:]]).decode("utf-8-sig")
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows(cells + [""] * (18 - len(cells)) for cells in csv.reader(io.StringIO(text)))
    assert [question.text for question in load_log_questions(tmp_path / "log.csv")] == ["First?", "Fourth?"]
    assert f"line 3: {PARTIAL_ROW_WARNING}" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "label", "typo", "expected_message"),
    [
        (".jsonl", b'"correct": true', b'"correct": True', "line 2: not valid JSON"),
        (".csv", b",True,", b",True,,", "line 3: 18 cells"),
    ],
)
def test_syntax_error_in_a_log_raises_data_error(tmp_path, suffix, label, typo, expected_message):
    header, rows = build_labeled_log(suffix, ["First?", "Second?", "Third?"])
    (tmp_path / f"log{suffix}").write_bytes(b"".join([header, rows[0], rows[1].replace(label, typo, 1), rows[2]]))
    with pytest.raises(DataError, match=expected_message):
        load_log_questions(tmp_path / f"log{suffix}")


def test_partial_row_in_a_question_file_raises_data_error(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"time": "2027", "question": "Wh{"time": "2027", "question": "Why?"}\n')
    with pytest.raises(DataError, match="line 1: not valid JSON"):
        read_questions(tmp_path / "a.jsonl")


def test_jsonl_cache_stays_readable_after_a_failed_write(tmp_path):
    cache = JsonlCache(tmp_path / "a.jsonl", CacheEntry, "setup")
    with limit_file_size(10), pytest.raises(OSError, match="too large"):
        cache.add_entry(CacheEntry(question="lost", setup="setup"))
    cache.add_entry(CacheEntry(question="kept", setup="setup"))
    assert list(JsonlCache(tmp_path / "a.jsonl", CacheEntry, "setup").entries) == ["kept"]


def test_activation_store_stays_aligned_after_a_failed_write(tmp_path):
    feature_spec = FeatureSpec((ActivationSite("prompt_end", 1),), uses_first_token=False)
    store = ActivationStore(tmp_path / "a", feature_spec, FeatureSizes(3, 0, 0), feature_spec.sites)
    probe_features = ProbeFeatures(np.array([[1.0, 2.0, 3.0]]), np.zeros(0))
    store.add_record("c" * 16, probe_features)
    with limit_file_size(40), pytest.raises(OSError, match="too large"):
        store.add_record("a" * 16, probe_features)
    store.add_record("b" * 16, probe_features)
    features = store.read_features(feature_spec, store.get_record_indices(["b" * 16]))
    assert features.tolist() == [[1, 2, 3]]
