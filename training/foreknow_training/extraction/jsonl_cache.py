"""Append-only JSON Lines cache of expensive results. Each is written as it completes, so a killed run loses none."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from foreknow.datafiles.appending import append_atomically
from foreknow.errors import DataError


class CacheEntry(BaseModel):
    """One line of a `JsonlCache`. The field names, those of subclasses included, are stored JSON keys.

    Attributes:
        format: The version of the line format.
        question: The cache key. It is a hash, so that the file can be shared even where the questions are private.
        setup: A hash of every other input that the result depends on.
    """

    format: Literal[1] = 1
    question: str
    setup: str


class JsonlCache[Entry: CacheEntry]:
    def __init__(self, path: Path, entry_type: type[Entry], setup_hash: str, *compatible_setup_hashes: str) -> None:
        """Load the entries of `path` that are valid for this run into `entries`, indexed by their key.

        Args:
            setup_hash: The `CacheEntry.setup` value for new entries.
            compatible_setup_hashes: Other `setup` values whose entries are reused.

        Raises:
            DataError: A complete line is not a valid `entry_type`.
        """
        self._path = path
        self.setup_hash = setup_hash
        self.entries: dict[str, Entry] = {}
        if path.exists():
            self._load_entries(entry_type, {setup_hash, *compatible_setup_hashes})

    def add_entry(self, entry: Entry) -> None:
        with self._path.open("ab", buffering=0) as file:
            append_atomically(file, entry.model_dump_json().encode() + b"\n")
        self.entries[entry.question] = entry

    def _load_entries(self, entry_type: type[Entry], setup_hashes: set[str]) -> None:
        content = self._path.read_bytes()
        *lines, partial_line = content.split(b"\n")
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                entry = entry_type.model_validate_json(line)
            except ValidationError as error:
                first_error = error.errors()[0]
                cause = " ".join([*map(str, first_error["loc"]), first_error["msg"]])
                raise DataError(
                    f"{self._path}, line {line_number}: {cause}. Delete the line to recompute its result"
                ) from error
            if entry.setup in setup_hashes:
                self.entries[entry.question] = entry
        if partial_line:  # The previous run was killed during a write.
            with self._path.open("r+b") as file:
                file.truncate(len(content) - len(partial_line))
