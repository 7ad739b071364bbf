"""Distribution of a corpus's files over shards, so that a change to one file rewrites a bounded part of the index."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice

from tantivy import Document, Query, Searcher

from foreknow.retrieval.bm25 import FILE_FIELD, SCHEMA, build_index_document, read_chunk
from foreknow.retrieval.storage.shards import Shard, ShardStore

# A larger shard takes longer to rewrite and more memory to buffer; each additional shard adds to the search latency.
_SHARD_CHUNK_COUNT = 10_000
_MAX_SMALL_SHARDS = 4


def get_file_term(relative_path: str) -> str:
    """Return the value of `FILE_FIELD` for a file. Its name may contain surrogates, which tantivy rejects."""
    return ascii(relative_path)


class ShardPacker:
    """Adds files to the shards of `store`, and removes them. Call `flush` to commit the last files.

    Attributes:
        shards: The committed shards.
    """

    def __init__(self, store: ShardStore) -> None:
        self.shards = store.load_shards()
        self._store = store
        self._pending_shard = Shard()
        self._pending_documents: list[Document] = []

    def remove_stale_files(self, digests: Mapping[str, str]) -> None:
        """Remove from disk every file that `digests` lacks or lists with another hash, and merge small shards.

        The other files of an affected shard are copied from its document store, not parsed. The shard is deleted
        first, so that stale text is gone even if the disk is too full for the copy.
        """
        rewritten_names = {shard.name for shard in self.shards if not shard.digests.items() <= digests.items()}
        is_current = not rewritten_names and sum(len(shard.digests) for shard in self.shards) == len(digests)
        small_names = {shard.name for shard in self.shards if _is_small(shard)}
        if len(small_names) > _MAX_SMALL_SHARDS and not is_current:
            rewritten_names |= small_names
        rewritten_shards = [shard for shard in self.shards if shard.name in rewritten_names]
        self.shards = [shard for shard in self.shards if shard.name not in rewritten_names]
        try:
            sources = [(shard, self._store.open_searcher([shard])) for shard in rewritten_shards]
        finally:
            self._store.delete_unlisted_files(self.shards)
        while sources:
            shard, searcher = sources.pop()  # Releasing each searcher in turn unmaps its files.
            for relative_path, digest in shard.digests.items():
                if digests.get(relative_path) != digest:
                    continue
                if relative_path in shard.errors:
                    self.add_error(relative_path, digest, shard.errors[relative_path])
                else:
                    self.add_file(relative_path, _copy_documents(searcher, relative_path), digests.__getitem__)
        self.flush()  # A file that is being edited then gets a small shard, which is quick to replace.

    def add_file(self, relative_path: str, documents: Iterable[Document], get_digest: Callable[[str], str]) -> None:
        """Add one file. If iterating over `documents` raises an exception, none of them is added.

        Args:
            relative_path: The file's path within the corpus.
            documents: Its chunks. A file with too many to buffer is streamed into a shard of its own.
            get_digest: Maps `relative_path` to the hash to record. It is called after `documents` is exhausted.
        """
        iterator = iter(documents)
        buffered_documents = list(islice(iterator, _SHARD_CHUNK_COUNT))
        if len(buffered_documents) == _SHARD_CHUNK_COUNT:
            shard = Shard()
            self._store.write_segments(shard, chain(buffered_documents, iterator))
            shard.digests[relative_path] = get_digest(relative_path)
            self._commit_shard(shard)
            return
        self._pending_shard.digests[relative_path] = get_digest(relative_path)
        self._pending_documents += buffered_documents
        if max(len(self._pending_documents), len(self._pending_shard.digests)) >= _SHARD_CHUNK_COUNT:
            self.flush()

    def add_error(self, relative_path: str, digest: str, message: str) -> None:
        """Record that the file with the hash `digest` cannot be parsed."""
        self._pending_shard.digests[relative_path] = digest
        self._pending_shard.errors[relative_path] = message

    def flush(self) -> None:
        """Commit the buffered files as one shard."""
        if self._pending_shard.digests:
            self._store.write_segments(self._pending_shard, self._pending_documents)
            self._commit_shard(self._pending_shard)
            self._pending_shard, self._pending_documents = Shard(), []

    def _commit_shard(self, shard: Shard) -> None:
        self._store.commit_shard(shard)
        self.shards.append(shard)


def _is_small(shard: Shard) -> bool:
    return max(shard.chunk_count, len(shard.digests)) < _SHARD_CHUNK_COUNT / 2


def _copy_documents(searcher: Searcher | None, relative_path: str) -> Iterator[Document]:
    """Yield the documents of one file in their original order."""
    if not searcher:
        return
    file_term = get_file_term(relative_path)
    hits = searcher.search(Query.term_query(SCHEMA, FILE_FIELD, file_term), searcher.num_docs, count=False).hits
    for _, address in sorted(hits, key=lambda hit: (hit[1].segment_ord, hit[1].doc)):
        yield build_index_document(read_chunk(searcher.doc(address)), file_term)
