"""Incremental construction of a corpus's cached index: only new and changed files are parsed."""

import errno
import json
import logging
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tantivy import Document, Searcher

from foreknow.errors import DataError
from foreknow.parsers.documents import read_passages
from foreknow.retrieval.bm25 import SCHEMA_VERSION, build_index_document
from foreknow.retrieval.storage.corpus_files import CorpusSnapshot
from foreknow.retrieval.storage.packing import ShardPacker, get_file_term
from foreknow.retrieval.storage.shards import ShardStore
from foreknow.retrieval.subject import detect_subject_names

logger = logging.getLogger(__name__)

_INDEX_FORMAT_VERSION = 7  # Part of the cache key. Increment it when parsing or chunking changes.
_UNKNOWN_DIGEST = ""  # matches no file, so the next update parses the file again


class IndexHandle(NamedTuple):
    """An open index, and the state of the corpus from which it was built."""

    resolved_path: Path
    searcher: Searcher | None  # None if the corpus has no text
    digests: dict[str, str]  # the content hashes of the indexed and the unparsable files, by path within the corpus
    errors: dict[str, str]  # why a file is not indexed. A file that is not in `digests` is retried.
    subject_names: frozenset[str]  # as returned by `detect_subject_names`
    excluded_files: tuple[str, ...] = ()  # values of the `file` field to filter out of the search results


def open_index(
    snapshot: CorpusSnapshot, previous: IndexHandle | None = None, stop_event: threading.Event | None = None
) -> IndexHandle:
    """Bring the cached index of a corpus up to date with `snapshot`, and open it.

    Processes that serve the same corpus share its index; a file lock serializes their updates. An interrupted update
    is resumed by the next one.

    Args:
        snapshot: The current state of the files.
        previous: The index that this one replaces. If the corpus path is a symbolic link whose target has changed, the
            index of the old target is deleted.
        stop_event: Once it is set, no further file is parsed, and the returned index lacks those files.

    Raises:
        DataError: If the index cannot be written or opened.
    """
    resolved_path = snapshot.path.resolve()
    versions = [_INDEX_FORMAT_VERSION, SCHEMA_VERSION, version("tantivy")]
    cache_key = xxhash.xxh3_64_hexdigest(json.dumps(versions).encode())
    try:
        if previous and previous.resolved_path != resolved_path:
            with _lock_cache_directory(previous.resolved_path) as cache_directory:
                _delete_indexes(cache_directory)
        with _lock_cache_directory(resolved_path) as cache_directory:
            _delete_indexes(cache_directory, except_key=cache_key)
            (cache_directory / cache_key).mkdir(mode=0o700, exist_ok=True)
            store = ShardStore(cache_directory / cache_key)
            packer = ShardPacker(store)
            try:
                packer.remove_stale_files(snapshot.digests)
                errors = _add_missing_files(packer, snapshot, previous, stop_event)
            finally:
                store.delete_unlisted_files(packer.shards)
            searcher = store.open_searcher(packer.shards)
    except (OSError, ValueError) as error:
        raise DataError(
            f"Can't store the index of {snapshot.path}: {error}. Set HF_ASSETS_CACHE to change the cache directory",
            "lookup",
        ) from error
    digests: dict[str, str] = {}
    for shard in packer.shards:
        digests |= shard.digests
        errors |= shard.errors
    subject_names = detect_subject_names(searcher) if searcher else frozenset()
    return IndexHandle(resolved_path, searcher, digests, errors, subject_names)


@contextmanager
def _lock_cache_directory(corpus_path: Path) -> Iterator[Path]:
    directory = cached_assets_path("foreknow", "indexes", xxhash.xxh3_64_hexdigest(bytes(corpus_path)))
    with FileLock(directory / "lock"):
        yield directory


def _delete_indexes(cache_directory: Path, except_key: str | None = None) -> None:
    """Delete cached indexes, because they may contain text that was deleted from the corpus.

    An open searcher is unaffected: its files stay memory-mapped.
    """
    for directory in cache_directory.iterdir():
        if directory.is_dir() and directory.name != except_key:
            shutil.rmtree(directory, ignore_errors=True)


def _add_missing_files(
    packer: ShardPacker, snapshot: CorpusSnapshot, previous: IndexHandle | None, stop_event: threading.Event | None
) -> dict[str, str]:
    """Parse and add the files of `snapshot` that are in no shard. Return the transient errors, by relative path."""
    indexed_paths = {relative_path for shard in packer.shards for relative_path in shard.digests}
    missing_paths = [relative_path for relative_path in snapshot.files if relative_path not in indexed_paths]
    retried_paths = previous.errors if previous else {}
    if any(relative_path not in retried_paths for relative_path in missing_paths):
        logger.warning("Indexing %d of %d files in %s", len(missing_paths), len(snapshot.files), snapshot.path)
    get_digest = partial(_get_verified_digest, snapshot)
    transient_errors = {}
    for relative_path in missing_paths:
        if stop_event and stop_event.is_set():
            break
        try:
            packer.add_file(relative_path, _parse_file(snapshot.get_path(relative_path), relative_path), get_digest)
        except DataError as error:
            if _is_transient(error):
                transient_errors[relative_path] = str(error)
            else:
                packer.add_error(relative_path, get_digest(relative_path), str(error))
    packer.flush()
    return transient_errors


def _get_verified_digest(snapshot: CorpusSnapshot, relative_path: str) -> str:
    """Return the file's hash in `snapshot`, unless the file has changed since, so that other content was parsed."""
    return snapshot.files[relative_path].digest if snapshot.is_unchanged(relative_path) else _UNKNOWN_DIGEST


def _parse_file(path: Path, relative_path: str) -> Iterator[Document]:
    """Yield the index documents of one file, and convert any failure of its parser to a `DataError`."""
    file_term = get_file_term(relative_path)
    try:
        for chunk in read_passages(path, relative_path):
            yield build_index_document(chunk, file_term)
    except DataError, GeneratorExit:
        raise
    except BaseException as error:  # A panic in a Rust extension does not derive from `Exception`.
        if isinstance(error, KeyboardInterrupt | SystemExit) and threading.current_thread() is threading.main_thread():
            raise  # A signal handler raised it.
        raise DataError(f"Can't parse {path}: {error!r}") from error


def _is_transient(error: BaseException) -> bool:
    """Return whether the cause of `error` is the environment, so that the same content may be parsable later."""
    # A corrupt file can cause an `OSError` too: one without an errno from a decompressor, or EINVAL from a seek.
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return True
    return isinstance(error, ImportError | MemoryError) or bool(error.__cause__ and _is_transient(error.__cause__))
