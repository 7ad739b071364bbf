"""Tests of index updates: file changes, unreadable files, failed builds and cache cleanup."""

import errno
import io
import os
import shutil
from codecs import BOM_UTF8
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from foreknow.errors import DataError
from foreknow.parsers import documents
from foreknow.retrieval import corpus as corpus_module
from foreknow.retrieval.corpus import CorpusRetriever
from tests.support.servers import wait_until

SINT, CORRECTED_SINT, JAWS = "Sint is a film by Baas.", "Sint is a film by Maas.", "Jaws is a film."


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_MIN_POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def corpus_directory(tmp_path):
    (tmp_path / "corpus/old").mkdir(parents=True)
    (tmp_path / "corpus/old/jaws.txt").write_text(JAWS)
    (tmp_path / "corpus/sint.txt").write_text(SINT)
    return tmp_path / "corpus"


@pytest.fixture
def denied_paths(monkeypatch):
    """Return a set of paths that raise `PermissionError` when opened or listed. File modes do not restrict root."""
    paths = set()

    def guard_access(function):
        def call_if_allowed(path, *args, **kwargs):
            if not isinstance(path, int) and Path(os.fsdecode(path)) in paths:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return function(path, *args, **kwargs)

        return call_if_allowed

    monkeypatch.setattr(io, "open", guard_access(io.open))
    monkeypatch.setattr(os, "scandir", guard_access(os.scandir))
    return paths


def search_texts(corpus):
    return {source.text for source in corpus.search_sync("film", 9)}


def wait_for_texts(corpus, *expected):
    wait_until(lambda: search_texts(corpus) == set(expected))


def list_indexes(cache_directory):
    return [Path(root) for root, _, names in os.walk(cache_directory) if "meta.json" in names]


def test_watcher_indexes_added_files_and_removes_deleted_files(corpus_directory):
    with closing(CorpusRetriever(corpus_directory)) as corpus:
        (corpus_directory / os.fsdecode(b"caf\xe9.md")).write_text("Up is a film.")
        (corpus_directory / "sint.txt").unlink()
        wait_for_texts(corpus, JAWS, "Up is a film.")


@pytest.mark.parametrize("removal", ["files", "directory", "text"])
def test_deleted_text_is_removed_from_index_and_cache(corpus_directory, cache_directory, removal):
    with closing(CorpusRetriever(corpus_directory)) as corpus:
        for file in list(corpus_directory.rglob("*.txt")):
            if removal == "text":
                file.write_text("")
            else:
                file.unlink()
        if removal == "directory":
            shutil.rmtree(corpus_directory)
        wait_until(lambda: not len(corpus) and not list_indexes(cache_directory))
        assert search_texts(corpus) == set()
        corpus_directory.mkdir(exist_ok=True)
        (corpus_directory / "sint.txt").write_text(CORRECTED_SINT)
        wait_for_texts(corpus, CORRECTED_SINT)


@pytest.mark.parametrize("content", [None, '{"text": "A film"}\n{"text": '])
def test_deleted_or_corrupt_table_returns_no_results(tmp_path, content):
    table = tmp_path / "films.jsonl"
    table.write_text(f'{{"text": "{SINT}"}}')
    with closing(CorpusRetriever(table)) as corpus:
        if content:
            table.write_text(content)
        else:
            table.unlink()
        wait_for_texts(corpus)


def test_cached_index_is_deleted_if_corpus_is_missing_at_startup(corpus_directory, cache_directory):
    CorpusRetriever(corpus_directory).close()
    shutil.rmtree(corpus_directory)
    with pytest.raises(DataError, match="does not exist"):
        CorpusRetriever(corpus_directory)
    assert list_indexes(cache_directory) == []


def test_retargeted_symlink_deletes_the_previous_index(tmp_path, corpus_directory, cache_directory):
    link = tmp_path / "current"
    link.symlink_to(corpus_directory)
    with closing(CorpusRetriever(link)) as corpus:
        (tmp_path / "next").symlink_to(corpus_directory / "old")
        (tmp_path / "next").replace(link)
        wait_until(lambda: len(corpus) == 1)
    assert len(list_indexes(cache_directory)) == 1


@pytest.mark.parametrize("prefix", [b"", BOM_UTF8], ids=["Windows-1252", "undecodable"])
def test_non_utf8_file_does_not_block_updates(corpus_directory, prefix):
    with closing(CorpusRetriever(corpus_directory)) as corpus:
        (corpus_directory / "menu.txt").write_bytes(prefix + "The café is open.".encode("cp1252"))
        (corpus_directory / "sint.txt").write_text(CORRECTED_SINT)
        wait_for_texts(corpus, CORRECTED_SINT, JAWS)


@pytest.mark.parametrize("name", ["old/jaws.txt", "old"])
def test_unreadable_path_does_not_affect_other_files(corpus_directory, denied_paths, caplog, name):
    denied_paths.add(corpus_directory / name)
    with closing(CorpusRetriever(corpus_directory)) as corpus:
        assert search_texts(corpus) == {SINT}
        assert f"Can't read {corpus_directory / name}: Permission denied" in caplog.text
        (corpus_directory / "sint.txt").write_text(CORRECTED_SINT)
        wait_for_texts(corpus, CORRECTED_SINT)
        denied_paths.clear()
        wait_for_texts(corpus, CORRECTED_SINT, JAWS)


def test_file_missing_during_build_is_indexed_later(tmp_path, corpus_directory, monkeypatch):
    read_text = documents.read_text

    def read_while_missing(file):
        monkeypatch.setattr(documents, "read_text", read_text)
        file.rename(tmp_path / "moved")
        try:
            return read_text(file)
        finally:
            (tmp_path / "moved").rename(file)

    monkeypatch.setattr(documents, "read_text", read_while_missing)
    with closing(CorpusRetriever(corpus_directory)) as corpus:
        wait_for_texts(corpus, SINT, JAWS)


@pytest.mark.parametrize("frozen_fields", [["st_mtime_ns"], ["st_mtime_ns", "st_ctime_ns"]])
def test_watcher_detects_edit_with_same_size_and_timestamps(corpus_directory, monkeypatch, frozen_fields):
    """The first case is `cp -p`, and the second a file system with coarse timestamps."""
    edited_file, stat = corpus_directory / "sint.txt", Path.stat
    frozen_values = {name: getattr(edited_file.stat(), name) for name in frozen_fields}

    def stat_with_frozen_fields(path, **kwargs):
        stat_result = stat(path, **kwargs)
        fields = {name: getattr(stat_result, name) for name in dir(stat_result) if name.startswith("st_")}
        return SimpleNamespace(**fields | frozen_values) if path == edited_file else stat_result

    monkeypatch.setattr(Path, "stat", stat_with_frozen_fields)
    # The result must not depend on how long the first build takes.
    monkeypatch.setattr("time.time_ns", lambda: frozen_values.get("st_ctime_ns", 0))
    with closing(CorpusRetriever(corpus_directory)) as corpus:
        edited_file.write_text(CORRECTED_SINT)
        wait_for_texts(corpus, CORRECTED_SINT, JAWS)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), MemoryError()])
def test_failed_build_excludes_changed_files_and_is_retried(corpus_directory, monkeypatch, error):
    def fail_build(*args, **kwargs):
        raise error

    with closing(CorpusRetriever(corpus_directory)) as corpus:
        with monkeypatch.context() as patch:
            patch.setattr("tempfile.mkdtemp", fail_build)
            (corpus_directory / "sint.txt").write_text(CORRECTED_SINT)
            wait_for_texts(corpus, JAWS)
        wait_for_texts(corpus, CORRECTED_SINT, JAWS)


def test_stale_index_directories_are_deleted(corpus_directory, cache_directory):
    CorpusRetriever(corpus_directory).close()
    [index] = list_indexes(cache_directory)
    shutil.copytree(index, index.with_name("other"))
    CorpusRetriever(corpus_directory).close()
    assert list_indexes(cache_directory) == [index]
