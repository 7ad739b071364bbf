"""Parses and chunks a document as the corpus index does."""

from foreknow.parsers.documents import read_passages


def read_chunks(path):
    """Return the title and text of each chunk of the file at `path`."""
    return [(chunk.title, chunk.text) for chunk in read_passages(path)]


def write_and_read_chunks(directory, text, file_name="a.md"):
    """Write `text` to a file in `directory`, and return the title and text of each of its chunks."""
    path = directory / file_name
    path.write_text(text, "utf-8")
    return read_chunks(path)
