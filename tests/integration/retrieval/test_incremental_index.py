"""Tests of `open_index`: which files are parsed, and what updates, parser errors and interruptions leave on disk."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest
from tantivy import Query

from foreknow.errors import DataError
from foreknow.protocol.schemas import Source
from foreknow.retrieval import index as index_module
from foreknow.retrieval.bm25 import SCHEMA, read_chunk
from foreknow.retrieval.corpus import CorpusRetriever
from foreknow.retrieval.index import open_index
from foreknow.retrieval.storage import packing, shards
from foreknow.retrieval.storage.corpus_files import scan_files

SHARD_CHUNK_COUNT = 4


class Panic(BaseException):
    """Like the `PanicException` of a Rust extension."""


class LineParser:
    """Replaces `read_passages`. Each line is a chunk, except that a key of `errors` raises its value."""

    def __init__(self):
        self.errors = {}
        self.parsed_paths = []

    def __call__(self, path, relative_path):
        self.parsed_paths.append(relative_path)
        for line in path.read_text().splitlines():
            if line in self.errors:
                raise self.errors[line]
            yield Source(text=line)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_SHARD_CHUNK_COUNT", SHARD_CHUNK_COUNT)
    monkeypatch.setattr(shards, "_MAX_CHUNKS_PER_WRITER", SHARD_CHUNK_COUNT + 1)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def parser(monkeypatch):
    monkeypatch.setattr(index_module, "read_passages", parser := LineParser())
    return parser


@pytest.fixture
def corpus_directory(tmp_path):
    (tmp_path / "corpus").mkdir()
    return tmp_path / "corpus"


def write_files(directory, **texts):
    for stem, text in texts.items():
        (directory / f"{stem}.txt").write_text(text)


def update_index(directory):
    return open_index(scan_files(directory))


def search_scores(index, word="film"):
    hits = index.searcher.search(Query.term_query(SCHEMA, "text", word), 100).hits if index.searcher else []
    return sorted((read_chunk(index.searcher.doc(address)).text, round(score, 4)) for score, address in hits)


def search_texts(index):
    return [text for text, _ in search_scores(index)]


def read_cache_bytes(cache_directory):
    return b"".join(path.read_bytes() for path in cache_directory.rglob("*") if path.is_file())


def test_updates_parse_only_changed_files_and_score_like_a_full_build(tmp_path, corpus_directory, parser):
    rng, texts = Random(0), {}
    for step in range(8):
        changed_paths = set()
        for stem in rng.sample("abcdefgh", 3):
            if stem in texts and rng.random() < 0.3:
                del texts[stem]
                (corpus_directory / f"{stem}.txt").unlink()
                continue
            line_count = rng.choice([0, 1, 1, 2, 3, 7])
            text = "".join(f"film {step} {' '.join(rng.choices(['red', 'blue'], k=i))}\n" for i in range(line_count))
            if texts.get(stem) != text:
                changed_paths.add(f"{stem}.txt")
            texts[stem] = text
        write_files(corpus_directory, **texts)
        parser.parsed_paths.clear()
        index = update_index(corpus_directory)
        assert parser.parsed_paths == sorted(changed_paths)
        assert search_texts(index) == sorted(line for text in texts.values() for line in text.splitlines())
    copy = corpus_directory.copy(tmp_path / "copy")
    assert search_scores(index, "red") == search_scores(update_index(copy), "red")


def test_deleted_text_leaves_the_disk_while_its_shard_neighbors_stay(corpus_directory, cache_directory):
    write_files(corpus_directory, a="film", b="film zq7xk9wv")
    update_index(corpus_directory)
    assert b"zq7xk9wv" in read_cache_bytes(cache_directory)
    (corpus_directory / "b.txt").unlink()
    assert search_texts(update_index(corpus_directory)) == ["film"]
    assert b"zq7xk9wv" not in read_cache_bytes(cache_directory)
    [index_directory] = {path.parent for path in cache_directory.rglob("*.shard")}
    assert index_directory.stat().st_mode & 0o077 == 0


def test_deleted_text_leaves_a_full_disk(corpus_directory, cache_directory, monkeypatch):
    def fail_write(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_files(corpus_directory, a="film\n" * 3, b="film zq7xk9wv", c="film")
    update_index(corpus_directory)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "write_atomically", fail_write)
        assert len(search_texts(update_index(corpus_directory))) == 5
        (corpus_directory / "b.txt").unlink()
        with pytest.raises(DataError, match="No space left"):
            update_index(corpus_directory)
    assert b"zq7xk9wv" not in read_cache_bytes(cache_directory)
    assert search_texts(update_index(corpus_directory)) == ["film"] * 4


def test_small_shards_are_merged(corpus_directory, parser, monkeypatch):
    monkeypatch.setattr(packing, "_SHARD_CHUNK_COUNT", 100)
    for stem in "abcdefg":
        write_files(corpus_directory, **{stem: "film"})
        index = update_index(corpus_directory)
    assert index.searcher.num_segments <= 5
    assert len(parser.parsed_paths) == index.searcher.num_docs == 7


@pytest.mark.parametrize(
    ("error", "line_count"),
    [(DataError("b.txt is scanned"), 1), (Panic(), 1), (OSError("Not a gzip file"), 2 * SHARD_CHUNK_COUNT)],
)
def test_broken_file_adds_no_chunk_and_is_named_at_each_start(
    corpus_directory, cache_directory, parser, caplog, error, line_count
):
    parser.errors["crash"] = error
    write_files(corpus_directory, a="film a", b="film zq7xk9wv\n" * line_count + "crash")
    for text in ("film", "film edited"):
        write_files(corpus_directory, c=text)
        caplog.clear()
        with closing(CorpusRetriever(corpus_directory)) as corpus:
            assert {source.text for source in corpus.search_sync("film", 9)} == {"film a", text}
        assert caplog.text.count("b.txt") == 1
        assert b"zq7xk9wv" not in read_cache_bytes(cache_directory)
    assert parser.parsed_paths.count("b.txt") == 1
    write_files(corpus_directory, b="film b")
    assert update_index(corpus_directory).errors == {}


@pytest.mark.parametrize("cause", [OSError(errno.EIO, "I/O error"), ImportError(), MemoryError()])
def test_file_is_parsed_again_after_a_transient_error(corpus_directory, parser, cause):
    parser.errors["film"] = DataError("Can't read a.txt")
    parser.errors["film"].__cause__ = cause
    write_files(corpus_directory, a="film")
    assert update_index(corpus_directory).errors == {"a.txt": "Can't read a.txt"}
    parser.errors.clear()
    assert search_texts(update_index(corpus_directory)) == ["film"]


def test_file_that_is_edited_after_the_scan_and_then_restored_is_parsed_again(corpus_directory):
    write_files(corpus_directory, a="film")
    snapshot = scan_files(corpus_directory)
    write_files(corpus_directory, a="")
    open_index(snapshot)
    write_files(corpus_directory, a="film")
    assert search_texts(update_index(corpus_directory)) == ["film"]


def test_interrupted_build_is_resumed(corpus_directory, parser, monkeypatch):
    write_files(corpus_directory, a="film a\n" * 2, b="film b\n" * 2, c="film c", d="film d\n" * 6 + "film end")
    parser.errors["film end"] = KeyboardInterrupt()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards.ShardStore, "delete_unlisted_files", lambda *_: None)  # as in a killed process
        update_index(corpus_directory)
    parser.errors.clear()
    parser.parsed_paths.clear()
    assert len(search_texts(update_index(corpus_directory))) == 12
    assert parser.parsed_paths == ["c.txt", "d.txt"]


def test_stop_event_ends_the_update(corpus_directory, parser):
    write_files(corpus_directory, a="film")
    (stop_event := threading.Event()).set()
    assert open_index(scan_files(corpus_directory), stop_event=stop_event).digests == {}
    assert parser.parsed_paths == []


@pytest.mark.parametrize("pattern", ["*.shard", "*.store", "meta.json"])
def test_truncated_cache_file_is_rebuilt(corpus_directory, cache_directory, pattern):
    write_files(corpus_directory, a="film")
    update_index(corpus_directory)
    os.truncate(next(cache_directory.rglob(pattern)), 3)
    assert search_texts(update_index(corpus_directory)) == ["film"]


def test_concurrent_updates_parse_each_file_once(corpus_directory, parser):
    write_files(corpus_directory, a="film a", b="film b")
    old_index = update_index(corpus_directory)
    write_files(corpus_directory, b="film edited")
    with ThreadPoolExecutor(3) as executor:
        for index in executor.map(update_index, [corpus_directory] * 3):
            assert search_texts(index) == ["film a", "film edited"]
    assert parser.parsed_paths == ["a.txt", "b.txt", "b.txt"]
    assert search_texts(old_index) == ["film a", "film b"]


def test_unsupported_files_are_summarized_by_suffix(corpus_directory, caplog):
    write_files(corpus_directory, a="film")
    for name in ("a.png", "b.PNG", "c.zip"):
        (corpus_directory / name).touch()
    CorpusRetriever(corpus_directory).close()
    assert f"Skipped 3 files of unsupported types (2 .png, 1 .zip), such as {corpus_directory}/a.png" in caplog.text
