"""Tests that Markdown and reStructuredText are indexed as their visible text, without markup or comments."""

import json
from contextlib import closing
from functools import partial

import pytest

from foreknow.retrieval.corpus import CorpusRetriever
from tests.support.parsers.chunks import write_and_read_chunks

HIDDEN_TEXT = "Draft: The director of the Pellow Museum is Anna Reedle."


@pytest.fixture
def read_chunks(tmp_path):
    return partial(write_and_read_chunks, tmp_path)


def test_search_does_not_return_comments(tmp_path):
    (tmp_path / "a.md").write_text(f"# Pellow Museum\n\n<!-- {HIDDEN_TEXT} -->\n\nIt opened in 1931.\n")
    with closing(CorpusRetriever(tmp_path)) as corpus:
        hits = corpus.search_sync("Who is the director of the Pellow Museum?", 3)
    assert [hit.text for hit in hits] == ["It opened in 1931."]


@pytest.mark.parametrize(
    ("file_name", "template"),
    [
        ("a.md", "One <!-- @ --> two"),
        ("a.md", "One\n<!--\n# @\n\n```\n@\n-->\ntwo"),
        ("a.md", "One <!-- @\n\n- @\n\n--> two"),
        ("a.md", "One <!--\n~~~\n@ --> two <!-- @ -->"),
        ("a.md", "<div>\n<!-- @\n\n@ -->\nOne two\n</div>"),
        ("a.md", "One two\n\n<!-- @\n\n@"),
        ("a.md", "# a <!-- @ -->\nOne two"),
        ("a.md", "One <!-- @ `code` --> two"),
        ("a.md", "One\n\n[//]: # (@)\n[comment]: <> (@\n@)\n\ntwo"),
        ("a.md", "One\n[//]: # (@ (nested))\ntwo"),
        ("a.md", "One\n<SCRIPT>\n\n    let a = '@';\n</SCRIPT>\n<style>/* @ */</style> two"),
        ("a.md", "One {% comment %} @ {% endcomment %} {{/* @ */}} two"),
        ("a.md", "---\r\ntitle: a # @\r\nnote: @\r\n--- \r\nOne two"),
        ("a.md", "\n---\nnote: @\n...\nOne two"),
        ("a.md", "+++\ntitle = 'a'\nnote = '@'\n+++\nOne two"),
        ("a.md", '[One](https://example.org "@") <span title="@">two</span>'),
        ("a.md", "One\n\n<div hidden>@</div>\n\ntwo"),
        ("a.md", 'One\n\n<DIV id="a" hidden="">\n\n# @\n\n<div><b hidden>@</b></div>\n\n`</div>` @\n</div>\n\ntwo'),
        ("a.md", "One <span hidden>@</span> two"),
        ("a.mdx", "import A from '@'\n\nOne {/* @ */} two"),
        ("a.mdx", "<Tabs>\n\n    { /* @\n\n    @ */ }\n\n    One two\n\n</Tabs>"),
        ("a.mdx", "One\n\n{/* ```\n@\n``` */}\n\ntwo {/* @ */}"),
        ("a.rst", "One\n\n.. @\n   @\n\n   @\n\ntwo"),
        ("a.rst", "One\n\n..\n\t@\n.. @\n.. todo:: @\n\ntwo"),
        ("a.rst", "..\n\n   One\n\n   .. @\n\n   two"),
    ],
)
def test_comments_are_not_indexed(read_chunks, file_name, template):
    [(title, text)] = read_chunks(template.replace("@", HIDDEN_TEXT), file_name)
    assert (title, text.split()) == ("a", ["One", "two"])


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.md", "```html\n<!-- kept -->\n```"),
        ("a.md", "- ~~~\n  # kept\n  {/* kept */}\n  ~~~"),
        ("a.md", "    [//]: # (kept)\n    <script>kept</script>"),
        ("a.md", "<!-- a --> Write `<!-- kept -->`."),
        ("a.md", "Open with `<!--`, then kept, and close with `-->`."),
        ("a.md", "Open with <!-- and it is kept.\n\nText <!-- a -->"),
        ("a.md", "A <script> is kept.\n\n```\n<script></script>\n```"),
        ("a.md", "| a |\n| - |\n| b | `<!-- kept -->` |"),
        ("a.md", "\\<!-- kept -->"),
        ("a.md", "<details>\n```\n<!-- kept -->\n```\n</details>"),
        ("a.mdx", '<script src="a.js" />\n\nkept'),
        ("a.md", "---\n\nIt is kept.\n\n---\nText"),
        ("a.md", "This sentence is kept.\n---\n## Next"),
        ("a.md", "[^1]: kept"),
        ("a.md", "`<div hidden>kept</div>`\n\n```\n<div hidden>kept</div>\n```"),
        ("a.md", '<input hidden> <div class="a hidden b">kept</div> <div hidden="until-found">kept</div>'),
        ("a.mdx", '<div hidden={false}>kept</div> <div role="tabpanel" hidden>kept</div>'),
        ("a.rst", "Example::\n\n   .. kept"),
        ("a.rst", ".. code-block:: rst\n\n   .. kept"),
        ("a.rst", ".. note:: kept\n\n.. [1] kept\n\n.. _a: https://example.org/a"),
        ("a.rst", "The parent is called\n.. and is kept."),
        ("a.txt", "<!-- kept -->"),
    ],
)
def test_code_and_visible_text_are_indexed(read_chunks, file_name, text):
    assert sum(chunk_text.count("kept") for _, chunk_text in read_chunks(text, file_name)) == text.count("kept")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**Anna** _Reedle_ runs [it](https://example.org/a) with `--fast`.", "Anna Reedle runs it with --fast."),
        ("> R&amp;D \\* ![Logo](a.png) <https://example.org> [b]\n\n[b]: /b", "R&D * Logo https://example.org b"),
        (
            "2*3*4, snake_case_name, 10<sup>3</sup>, ~~Ann~~ <del>Bo</del>",
            "2*3*4, snake_case_name, 10^3, ~~Ann~~ ~~Bo~~",
        ),
        ("Use <b>--out</b> <directory> or List<String>.", "Use --out <directory> or List<String>."),
        ("A:\n* b\n  1. c\n  2. d\n* [x] e\n\nF", "A:\n\n- b\n  1. c\n  2. d\n- [x] e\n\nF"),
        ("Holiday: 27 days\nSickness: 12 days", "Holiday: 27 days\nSickness: 12 days"),
        ("[The director](https://example.org/staff/director) is\nAnna Reedle.", "The director is Anna Reedle."),
        ("| a   | b |\n| --- | - |\n| `c` |   | d |\n| e | f \\| g |", "a: c | d\na: e | b: f | g"),
        ("<table><tr><td>a</td><td>b</td></tr>\n<tr><td>c</td><td>d</td></tr></table>", "a: b\nc: d"),
        ("~~~py\n# a\nif __b__:\n    c(*d, *e)\n~~~", "```\n# a\nif __b__:\n    c(*d, *e)\n```"),
        ("<pre>\n__a__ &lt;\n\n  b\n</pre>", "```\n__a__ <\n\n  b\n```"),
        ("<details>\n<summary>A</summary>\n**b**\n</details>", "A\nb"),
        ('!!! note "A"\n\n    **b** <!-- c -->', "note: A\nb"),
    ],
)
def test_markup_is_removed_and_structure_is_preserved(read_chunks, text, expected):
    assert read_chunks(text) == [("a", expected)]


def test_markup_is_removed_from_titles(read_chunks):
    text = "The *Museum*\n===\nA\n## `--hours` [today](b) ##\nB\n\nC#\n---\nC"
    assert read_chunks(text) == [("The Museum", "A"), ("The Museum: --hours today", "B"), ("The Museum: C#", "C")]


def test_table_cells_are_converted_only_if_they_contain_markup(read_chunks):
    plain_text = "1) Open  at 9 & close [1].\n    Cost: 2 * 3 < a_b"
    rows = [{"title": "**A**", "text": f"# B\r\n\r\n<!-- {HIDDEN_TEXT} -->\r\n[Ida](c) Voss"}, {"text": plain_text}]
    assert read_chunks(json.dumps(rows), "a.json") == [("A", "B\nIda Voss"), (None, plain_text)]
