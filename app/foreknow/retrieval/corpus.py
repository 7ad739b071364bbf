"""BM25 retrieval over a local corpus, with an on-disk index that is updated when the files change."""

import asyncio
import logging
import threading
import time
from pathlib import Path

from foreknow.errors import DataError
from foreknow.parsers.documents import DOCUMENT_SUFFIXES
from foreknow.protocol.schemas import Source
from foreknow.retrieval.bm25 import search_chunks
from foreknow.retrieval.index import open_index
from foreknow.retrieval.storage.corpus_files import scan_files
from foreknow.retrieval.storage.packing import get_file_term
from foreknow.retrieval.subject import find_names, remove_names

logger = logging.getLogger(__name__)

_MAX_LOGGED_SUFFIXES = 8
_MIN_POLL_INTERVAL_SECONDS = 2.0
_MAX_POLL_DUTY_CYCLE = 0.02  # the maximum fraction of one core's time spent scanning for changes
_MAX_RETRY_DUTY_CYCLE = 0.2  # the maximum fraction of wall-clock time spent on index builds that fail


class CorpusRetriever:
    """A `Retriever` over a directory of documents, or over one table or document.

    A background thread polls the files and updates the index when they change. Call `close` to stop it.
    """

    is_local = True

    def __init__(self, path: Path) -> None:
        """Open or build the index of `path`, blocking until it is ready.

        Raises:
            DataError: If `path` contains no text, or the index cannot be stored.
        """
        self._path = path
        self._snapshot = scan_files(path)
        self._index = open_index(self._snapshot)
        if not self._index.searcher:
            raise DataError(self._describe_empty_corpus(), "lookup")
        self._logged_errors: set[str] = set()
        self._logged_suffixes: set[str] = set()
        self._log_skipped_files()
        self._stop_event = threading.Event()
        self._watcher_thread = threading.Thread(target=self._watch_files, name="foreknow-corpus", daemon=True)
        self._watcher_thread.start()

    def __len__(self) -> int:
        """Return the number of indexed chunks."""
        searcher = self._index.searcher
        return searcher.num_docs if searcher else 0

    def close(self) -> None:
        """Stop the watcher thread, and wait for it to exit."""
        self._stop_event.set()
        self._watcher_thread.join()

    async def search(self, query: str, top_k: int) -> list[Source]:
        """Run `search_sync` in a worker thread."""
        return await asyncio.to_thread(self.search_sync, query, top_k)

    def search_sync(self, query: str, top_k: int) -> list[Source]:
        """Return those of the `top_k` chunks by BM25 score that pass the cutoff of `search_chunks`.

        The name of the corpus's subject is ignored, unless the rest of `query` matches nothing.
        """
        index = self._index  # The watcher thread may replace the attribute during the search.
        if not index.searcher:
            return []
        names = find_names(query, index.subject_names)
        chunks = search_chunks(index.searcher, remove_names(query, names), top_k, index.excluded_files)
        return search_chunks(index.searcher, query, top_k, index.excluded_files) if names and not chunks else chunks

    def find_subject_names(self, query: str) -> list[str]:
        """Return the words of `query`, as typed, that name the corpus's subject."""
        return find_names(query, self._index.subject_names)

    def _describe_empty_corpus(self) -> str:
        if not self._path.exists():
            return f"lookup path {self._path} does not exist; pass a directory, a table file, `wikipedia` or a URL"
        if errors := self._list_errors():
            return errors[0] if len(errors) == 1 else f"{errors[0]} (and {len(errors) - 1} more unreadable files)"
        if not self._snapshot.files:
            suffixes = ", ".join(DOCUMENT_SUFFIXES)
            return f"Directory {self._path} contains no {suffixes} file; to index a table, pass the path of the file"
        return f"{self._path} contains no text"

    def _watch_files(self) -> None:
        """Poll the files until `close` is called, and update the index whenever it is out of date.

        watchfiles misses a swap of the corpus's symbolic link. Its polling mode, which NFS needs, also misses a write
        that preserves the modification time.
        """
        poll_interval = _MIN_POLL_INTERVAL_SECONDS
        next_retry_time = 0.0
        last_build_error = ""
        while not self._stop_event.wait(poll_interval):
            self._log_skipped_files()
            scan_start_time = time.thread_time()
            self._snapshot = scan_files(self._path, self._snapshot)
            scan_cpu_seconds = time.thread_time() - scan_start_time
            poll_interval = max(_MIN_POLL_INTERVAL_SECONDS, scan_cpu_seconds / _MAX_POLL_DUTY_CYCLE)

            index, digests = self._index, self._snapshot.digests
            if digests == index.digests and not index.excluded_files and index.errors.keys() <= digests.keys():
                continue
            # A deleted file is excluded immediately. An edited file's old text stays searchable until a build fails.
            stale_files = [name for name, digest in index.digests.items() if digests.get(name) != digest]
            self._exclude_files([name for name in stale_files if last_build_error or name not in digests])

            build_start_time = time.monotonic()
            if build_start_time < next_retry_time:
                continue
            try:
                self._index = open_index(self._snapshot, index, self._stop_event)
                last_build_error = ""
                if self._index.digests == index.digests:  # Every remaining file failed with a transient error.
                    next_retry_time = _get_retry_time(build_start_time)
                elif not self._index.searcher and not self._stop_event.is_set():
                    logger.warning("The corpus is empty: %s", self._describe_empty_corpus())
            except Exception as error:  # If this thread exited, the index would never be updated again.
                self._exclude_files(stale_files)
                next_retry_time = _get_retry_time(build_start_time)
                if last_build_error != repr(error):
                    logger.warning("Searching only the unchanged files until indexing succeeds. %s", error)
                last_build_error = repr(error)

    def _list_errors(self) -> list[str]:
        return [*self._snapshot.errors, *self._index.errors.values()]

    def _log_skipped_files(self) -> None:
        """Log each new error, and summarize the unsupported files whenever a new suffix occurs among them."""
        counts = self._snapshot.unsupported_counts
        if not counts.keys() <= self._logged_suffixes:
            self._logged_suffixes |= counts.keys()
            logger.warning(
                "Skipped %d files of unsupported types (%s), such as %s",
                counts.total(),
                ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(_MAX_LOGGED_SUFFIXES)),
                self._snapshot.first_unsupported_file,
            )
        errors = set(self._list_errors())
        for message in sorted(errors - self._logged_errors):
            logger.warning("Excluded from the index: %s", message)
        self._logged_errors = errors

    def _exclude_files(self, relative_paths: list[str]) -> None:
        """Set the files whose chunks are filtered out of the search results."""
        self._index = self._index._replace(excluded_files=tuple(map(get_file_term, relative_paths)))


def _get_retry_time(build_start_time: float) -> float:
    """Return the earliest `time.monotonic` at which to repeat a build that has just failed."""
    return build_start_time + (time.monotonic() - build_start_time) / _MAX_RETRY_DUTY_CYCLE
