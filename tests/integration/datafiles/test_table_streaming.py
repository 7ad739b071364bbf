"""Tests that a streamed table gives the same records and errors as a buffered one, without reading ahead."""

import json
import tracemalloc
from itertools import islice

import polars
import pytest

from foreknow.datafiles import text_files
from foreknow.datafiles.tables import binary, damaged_logs, reader
from foreknow.datafiles.tables.reader import TableReader
from foreknow.errors import DataError
from tests.support.paths import GOLDEN

ROWS = [{"title": f"Row {index}", "text": f'Line one, "{index}"\nline two'} for index in range(40)]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = "A title\n\n" + polars.DataFrame(ROWS).write_csv()
FRENCH_ROW = "Café,Le café est fermé à côté de l'école en été\n"


def enable_streaming(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_BUFFERED_BYTES", 0)
    monkeypatch.setattr(reader, "_JSON_BATCH_LINES", 3)
    monkeypatch.setattr(binary, "_PARQUET_BATCH_ROWS", 8)
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 256)
    monkeypatch.setattr(damaged_logs, "_LOG_DETECTION_BYTES", 4096)


def read_records(path):
    return TableReader(path, "text", ["title"]).read_records()


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        (".jsonl", JSON_LINES.encode()),
        (".json", json.dumps(ROWS, indent=1).encode("utf-16")),
        (".json", "".join(json.dumps(row, indent=1) for row in ROWS).encode()),
        (".csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        (".csv", CSV.encode("utf-16-le")),
        (".csv", (CSV + FRENCH_ROW * 40).encode("cp1252")),
        *((".csv", (CSV + "Kana," + "x" * offset + "あ" * 400).encode()) for offset in range(3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_streamed_text_matches_buffered_text(tmp_path, monkeypatch, suffix, data):
    (path := tmp_path / f"a{suffix}").write_bytes(data)
    expected_records = read_records(path)
    assert [record.values for record in expected_records[: len(ROWS)]] == ROWS
    enable_streaming(monkeypatch)
    assert read_records(path) == expected_records


def test_parquet_batches_contain_every_row_once(tmp_path, monkeypatch):
    enable_streaming(monkeypatch)
    polars.DataFrame(ROWS).write_parquet(path := tmp_path / "a[1].parquet", row_group_size=13)
    records = TableReader(path, "text", ["title"]).iterate_records()
    first_record = next(records)
    path.write_bytes(b"")  # An overwrite must not affect a read in progress.
    assert [record.values for record in (first_record, *records)] == ROWS


@pytest.mark.parametrize(
    ("suffix", "data", "expected_message"),
    [
        (".jsonl", (JSON_LINES + '{\n"text": }\n' + JSON_LINES).encode(), "line 42: not valid JSON"),
        (".jsonl", (JSON_LINES + '{"text": ').encode(), "line 41: not valid JSON"),
        (".csv", (CSV + 'Open,"quote\n').encode(), "line 84: can't be split"),
        (".jsonl", (JSON_LINES * 9).encode("utf-8-sig") + b'"caf\xe9"\n', "line 361: the text is not UTF-8"),
    ],
    ids=["syntax", "truncated", "quote", "encoding"],
)
def test_streamed_error_names_the_line(tmp_path, monkeypatch, suffix, data, expected_message):
    enable_streaming(monkeypatch)
    (path := tmp_path / f"a{suffix}").write_bytes(data)
    with pytest.raises(DataError, match=expected_message):
        read_records(path)


def test_large_decision_log_still_loses_only_its_partial_row(tmp_path, monkeypatch):
    enable_streaming(monkeypatch)
    log = (GOLDEN / "decisions.jsonl").read_bytes()
    (path := tmp_path / "a.jsonl").write_bytes(log + log[:50])
    assert len(TableReader(path, "question", ()).read_records()) == log.count(b"\n")


@pytest.mark.parametrize(("suffix", "text"), [(".jsonl", JSON_LINES), (".csv", CSV)], ids=["jsonl", "csv"])
def test_streaming_holds_a_fraction_of_the_file(tmp_path, monkeypatch, suffix, text):
    enable_streaming(monkeypatch)
    (path := tmp_path / f"a{suffix}").write_text(text)
    read_records(path)  # loads chardet's models
    path.write_text(text * 2000)
    tracemalloc.start()
    try:
        assert len(list(islice(TableReader(path, "text", ["title"]).iterate_records(), len(ROWS)))) == len(ROWS)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 10
