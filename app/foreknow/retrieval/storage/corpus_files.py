"""Change detection for a corpus: lists its files and hashes their content."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

import xxhash

from foreknow.datafiles.file_signature import MAX_TIMESTAMP_RESOLUTION_NS, get_file_signature
from foreknow.parsers.documents import is_document


class FileVersion(NamedTuple):
    """The state of one file at the time of a scan. It is kept small, because a corpus may have a million files."""

    digest: str  # the hash of the content
    signature_hash: int  # the hash of the `FileSignature`
    is_recent: bool  # If True, the content can still change without changing the signature.


@dataclass
class CorpusSnapshot:
    """The result of one scan of a corpus."""

    path: Path  # the corpus directory or file
    is_directory: bool
    files: dict[str, FileVersion] = field(default_factory=dict)  # readable files, by path within the corpus
    unsupported_counts: Counter[str] = field(default_factory=Counter)  # by suffix
    first_unsupported_file: Path | None = None
    errors: list[str] = field(default_factory=list)

    @property
    def digests(self) -> dict[str, str]:
        """The content hash of each file, by path within the corpus."""
        return {relative_path: version.digest for relative_path, version in self.files.items()}

    def get_path(self, relative_path: str) -> Path:
        return self.path / relative_path if self.is_directory else self.path

    def is_unchanged(self, relative_path: str) -> bool:
        """Return whether the file still exists with the signature that it had in the scan."""
        try:
            signature = get_file_signature(self.get_path(relative_path).stat())
        except OSError:
            return False
        return hash(signature) == self.files[relative_path].signature_hash

    def add_unsupported_file(self, path: Path) -> None:
        self.unsupported_counts[path.suffix.lower() or "without a suffix"] += 1
        self.first_unsupported_file = self.first_unsupported_file or path

    def add_error(self, error: OSError, path: Path | None = None) -> None:
        """Record that `path`, by default `error.filename`, cannot be read."""
        self.errors.append(f"Can't read {path or error.filename}: {error.strerror}")


def scan_files(path: Path, previous: CorpusSnapshot | None = None) -> CorpusSnapshot:
    """Hash the files of the corpus at `path`, reusing the digests in `previous` for unchanged files.

    An unreadable file or directory is listed in `CorpusSnapshot.errors`, and does not affect the others.
    """
    snapshot = CorpusSnapshot(path, path.is_dir())
    previous_files = previous.files if previous else {}
    for relative_path, file_path in _list_files(path, snapshot):
        try:
            snapshot.files[relative_path] = _read_file_version(file_path, previous_files.get(relative_path))
        except OSError as error:
            snapshot.add_error(error, file_path)
    return snapshot


def _list_files(path: Path, snapshot: CorpusSnapshot) -> Iterator[tuple[str, Path]]:
    """Yield the relative and full path of each supported file, and record the other files in `snapshot`.

    Skips hidden entries, and symbolic links to directories, which may form a cycle.
    """
    if not snapshot.is_directory:
        yield path.name, path
        return
    for directory, directory_names, file_names in path.walk(on_error=snapshot.add_error):
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        relative_directory = directory.relative_to(path)
        for file_path in (directory / name for name in sorted(file_names) if not name.startswith(".")):
            # `exists` is False if `stat` fails. Such a file is yielded, so that its error is reported.
            if is_document(file_path) and (file_path.is_file() or not file_path.exists()):
                yield (relative_directory / file_path.name).as_posix(), file_path
            else:
                snapshot.add_unsupported_file(file_path)


def _read_file_version(path: Path, previous: FileVersion | None) -> FileVersion:
    """Return `previous` if the file cannot have changed, and otherwise hash the file."""
    stat_result = path.stat()
    signature = get_file_signature(stat_result)
    if previous and previous.signature_hash == hash(signature) and not previous.is_recent:
        return previous
    is_recent = abs(time.time_ns() - stat_result.st_ctime_ns) < MAX_TIMESTAMP_RESOLUTION_NS
    digest = _hash_file(path) if S_ISREG(stat_result.st_mode) else str(signature)  # Hashing would drain a pipe.
    return FileVersion(digest, hash(signature), is_recent)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
