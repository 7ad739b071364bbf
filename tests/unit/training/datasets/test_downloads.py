"""Tests of downloading, verifying and caching pinned files, against a local server."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from foreknow.errors import DataError
from foreknow_training.datasets.public.catalog import CONVERTED_DATASETS, ConvertedDataset
from foreknow_training.datasets.public.converters import parse_json_lines
from foreknow_training.datasets.public.downloads import MIRROR_VARIABLE, PinnedFile, fetch_file
from foreknow_training.workflows.data_sources import load_dataset
from tests.support.mock_servers import run_mock_server

CONTENT = b'{"question": "Who wrote Emma?", "answers": ["Jane Austen"]}\n'
FILE = PinnedFile("owner/repository/abc123", "data/books.jsonl", hashlib.sha256(CONTENT).hexdigest())


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mirror(cache_directory, monkeypatch):
    with run_mock_server(lambda call: CONTENT) as server:
        monkeypatch.setenv(MIRROR_VARIABLE, f"{server.url}/github/")
        yield server


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_file_is_downloaded_once_and_again_if_its_cache_entry_is_corrupted(mirror, cache_directory):
    assert fetch_file(FILE) == fetch_file(FILE) == CONTENT
    assert [call.path for call in mirror.calls] == ["/github/owner/repository/abc123/data/books.jsonl"]
    (cache_path,) = list_files(cache_directory)
    cache_path.write_bytes(CONTENT[:-1])
    assert fetch_file(FILE) == cache_path.read_bytes() == CONTENT
    assert len(mirror.calls) == 2


@pytest.mark.parametrize(
    ("response", "expected_cause"),
    [
        ((404, b""), "HTTP 404"),
        ((200, b"<html>Blocked by policy</html>"), f"SHA-256 is not the expected {FILE.sha256}"),
        ((200, CONTENT[:9], {"Content-Length": str(len(CONTENT))}), "RemoteProtocolError"),
    ],
)
def test_failed_download_names_its_cause_and_is_not_cached(mirror, cache_directory, response, expected_cause):
    mirror.reply = lambda call: response
    with pytest.raises(DataError) as error:
        fetch_file(FILE)
    for text in (FILE.get_url(f"{mirror.url}/github"), expected_cause, MIRROR_VARIABLE, "--quick", "--data"):
        assert text in str(error.value)
    assert not list_files(cache_directory)


def test_mirror_credentials_are_sent_but_not_shown(mirror, monkeypatch):
    monkeypatch.setenv(MIRROR_VARIABLE, mirror.url.replace("//", "//user:secret@"))
    mirror.reply = lambda call: (403, b"")
    with pytest.raises(DataError, match="HTTP 403") as error:
        fetch_file(FILE)
    assert mirror.calls[0].headers["Authorization"].startswith("Basic ")
    assert "secret" not in str(error.value)


def test_redirect_is_followed(mirror):
    mirror.reply = lambda call: CONTENT if call.path == "/moved" else (302, b"", {"Location": "/moved"})
    assert fetch_file(FILE) == CONTENT


def test_concurrent_downloads_leave_one_valid_cache_entry(mirror, cache_directory):
    barrier = Barrier(2, timeout=30)
    mirror.reply = lambda call: (barrier.wait(), CONTENT)[1]
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(fetch_file, [FILE, FILE])) == [CONTENT, CONTENT]
    assert [path.read_bytes() for path in list_files(cache_directory)] == [CONTENT]


def test_unwritable_cache_only_logs_a_warning(mirror, cache_directory, caplog):
    cache_directory.write_text("not a directory")
    assert fetch_file(FILE) == CONTENT
    assert "Can't cache data/books.jsonl" in caplog.text


def test_named_dataset_records_the_publisher_url_and_hash(mirror, monkeypatch):
    monkeypatch.setitem(CONVERTED_DATASETS, "arc", ConvertedDataset((FILE,), parse_json_lines))
    dataset = load_dataset(["arc"])
    assert [(row.text, row.dataset_name) for row in dataset.questions] == [("Who wrote Emma?", "arc")]
    expected_url = "https://raw.githubusercontent.com/owner/repository/abc123/data/books.jsonl"
    expected_sources = [{"url": expected_url, "sha256": FILE.sha256}]
    assert dataset.files == [{"file": "arc", "sha256": FILE.sha256, "sources": expected_sources}]
    assert not dataset.is_default


def test_downloads_are_disabled_in_tests_without_a_local_mirror(cache_directory):
    with pytest.raises(DataError, match=r"mintaka_dev\.json from disabled://.*UnsupportedProtocol"):
        load_dataset(None)
