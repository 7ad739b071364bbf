"""An index directory that consists of shards: immutable groups of tantivy segments that hold whole corpus files.

tantivy only marks a deleted document: its text stays on disk and in the term statistics until a merge, which the Python
binding cannot force. Therefore no document is ever deleted; its shard is replaced. Each segment is written as an index
of its own and moved here, and `meta.json` lists the segments of all shards, so BM25 scores them as one index.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, Field
from tantivy import Document, Index, Searcher

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.retrieval.bm25 import SCHEMA, register_analyzers

_MANIFEST_SUFFIX = ".shard"
_METADATA_FILE_NAME = "meta.json"
# A writer with fewer than eight segments starts no merge, which would map all of them into memory.
_MAX_CHUNKS_PER_WRITER = 100_000


class Shard(BaseModel):
    """The manifest of a shard. A corpus file is in at most one shard."""

    name: str = Field(default_factory=lambda: uuid4().hex + _MANIFEST_SUFFIX)  # of the manifest's file
    digests: dict[str, str] = {}  # content hashes, by path within the corpus
    errors: dict[str, str] = {}  # the parse errors of the files in `digests` that have no chunks
    segments: list[dict[str, Any]] = []  # entries of tantivy's `meta.json`
    index_metadata: dict[str, Any] = {}  # the rest of `meta.json`
    file_sizes: dict[str, int] = {}  # of the segments' files, by name

    @property
    def chunk_count(self) -> int:
        return sum(segment["max_doc"] for segment in self.segments)


class ShardStore:
    """Reads and writes the shards in `directory`. The caller must hold the directory's lock.

    A shard exists once its manifest does, and the manifest is written last and atomically. A killed process therefore
    leaves only complete shards, and files that `delete_unlisted_files` removes.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_shards(self) -> list[Shard]:
        """Return the shards in the directory, except those with a corrupt manifest or a missing or truncated file."""
        shards = []
        for path in self._directory.glob(f"*{_MANIFEST_SUFFIX}"):
            with suppress(FileNotFoundError, ValueError):
                shard = Shard(**json.loads(path.read_bytes()))  # pydantic's JSON rejects the surrogates of file names.
                if all((self._directory / name).stat().st_size == size for name, size in shard.file_sizes.items()):
                    shards.append(shard)
        return shards

    def write_segments(self, shard: Shard, documents: Iterable[Document]) -> None:
        """Index `documents`, and add the new segments to `shard`. `commit_shard` makes them part of the index."""
        iterator = iter(documents)
        for first_document in iterator:
            with tempfile.TemporaryDirectory(dir=self._directory) as directory_name:
                index = Index(SCHEMA, directory_name)
                register_analyzers(index)
                writer = index.writer(num_threads=1)
                try:
                    for document in chain([first_document], islice(iterator, _MAX_CHUNKS_PER_WRITER - 1)):
                        writer.add_document(document)
                    writer.commit()
                finally:
                    writer.wait_merging_threads()
                self._move_segments(Path(directory_name), shard)

    def commit_shard(self, shard: Shard) -> None:
        """Write the manifest of `shard`."""
        with write_atomically(self._directory / shard.name) as file:
            file.write(json.dumps(dict(shard)).encode())

    def open_searcher(self, shards: Sequence[Shard]) -> Searcher | None:
        """Return a searcher over `shards`, or None if they have no chunks. It outlives the deletion of their files."""
        # The order of the segments breaks ties between scores, so it must not depend on the shards' random names.
        shards = sorted((shard for shard in shards if shard.segments), key=lambda shard: min(shard.digests))
        metadata_path = self._directory / _METADATA_FILE_NAME
        if not shards:
            metadata_path.unlink(missing_ok=True)
            return None
        segments = [segment for shard in shards for segment in shard.segments]
        metadata = json.dumps(shards[0].index_metadata | {"segments": segments}).encode()
        if not metadata_path.exists() or metadata_path.read_bytes() != metadata:  # A cache hit needs no disk space.
            with write_atomically(metadata_path) as file:
                file.write(metadata)
        return Index.open(str(self._directory)).searcher()

    def delete_unlisted_files(self, shards: Iterable[Shard]) -> None:
        """Delete all shards other than `shards`, and what interrupted builds left."""
        listed_names = {_METADATA_FILE_NAME, *(name for shard in shards for name in (shard.name, *shard.file_sizes))}
        for path in self._directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in listed_names and not path.name.startswith((".nfs", ".tantivy")):
                path.unlink()  # NFS renames a deleted file to .nfs* while it is mapped, and refuses to delete that.

    def _move_segments(self, source_directory: Path, shard: Shard) -> None:
        shard.index_metadata = json.loads((source_directory / _METADATA_FILE_NAME).read_bytes())
        for segment in shard.index_metadata.pop("segments"):
            shard.segments.append(segment)
            for path in list(source_directory.glob(segment["segment_id"].replace("-", "") + ".*")):
                shard.file_sizes[path.name] = path.stat().st_size
                path.rename(self._directory / path.name)
