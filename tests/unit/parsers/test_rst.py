"""Tests of reStructuredText parsing. Comments are tested with those of Markdown."""

import pytest

from tests.support.parsers.chunks import write_and_read_chunks


def test_underlined_titles_define_the_heading_path(tmp_path):
    text = "=====\nGuide\n=====\n\nOne.\n\n``ssh`` setup\n-------------\n\nTwo."
    assert write_and_read_chunks(tmp_path, text, "a.rst") == [("Guide", "One."), ("Guide: ssh setup", "Two.")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "See :ref:`the guide <guide>`, :func:`~a.b.run` and `this <https://example.org>`_.",
            "See the guide, run and this.",
        ),
        ("Use |name|.\n\n.. |name| replace:: Acme", "Use Acme."),
        ("Run::\n\n   if a:\n       b()", "Run:\n\n```\nif a:\n    b()\n```"),
        (".. code-block:: python\n   :caption: x\n\n   if a:\n       b()", "```\nif a:\n    b()\n```"),
        (".. option:: --port <n>\n\n   Sets the **port**.", "--port <n>\nSets the port."),
        (".. confval:: port\n   :default: 22\n\n   The port.", "port\nDefault: 22\n\nThe port."),
        (".. class:: Queue(size)\n\n   Holds jobs.", "Queue(size)\nHolds jobs."),
        (".. versionadded:: 2.1", "Added in version 2.1"),
        ("-a, --all  Lists all.", "-a, --all\nLists all."),
        ("#. a\n#. b", "1. a\n2. b"),
        ("====  ====\nName  Port\n====  ====\nssh   22\n====  ====", "Name: ssh | Port: 22"),
        (
            ".. list-table::\n   :header-rows: 1\n\n   * - Name\n     - Port\n   * - ssh\n     - 22",
            "Name: ssh | Port: 22",
        ),
        (".. toctree::\n\n   intro\n\nText.", "Text."),
    ],
)
def test_markup_is_rendered_as_text(tmp_path, text, expected):
    assert write_and_read_chunks(tmp_path, text, "a.rst") == [("a", expected)]


@pytest.mark.parametrize(
    "directive", [".. include:: {}", ".. raw:: html\n   :file: {}", ".. csv-table::\n   :file: {}"]
)
def test_other_files_are_not_included(tmp_path, directive):
    (tmp_path / "other.txt").write_text("excluded")
    chunks = write_and_read_chunks(tmp_path, f"Text.\n\n{directive.format(tmp_path / 'other.txt')}", "a.rst")
    assert chunks == [("a", "Text.")]


@pytest.mark.parametrize("title", ["Installation\n=====", "=====\nInstallation\n====="])
def test_title_with_a_short_underline_is_not_repeated_as_text(tmp_path, title):
    assert write_and_read_chunks(tmp_path, f"{title}\n\nText.", "a.rst") == [("Installation", "Text.")]


@pytest.mark.parametrize("name", ["FIXME", "fixme", "FixMe", "TODO", "todo", "ToDo"])
def test_todo_and_fixme_directives_are_dropped(tmp_path, name):
    text = f"One.\n\n.. {name}:: x\n\n   x\n\n.. {name}::\n   x\n\nTwo."
    assert write_and_read_chunks(tmp_path, text, "a.rst") == [("a", "One.\n\nTwo.")]
