"""Fuzzes the Markdown and reStructuredText parsers with generated documents."""

import random
import re
from itertools import count
from textwrap import indent

import pytest

from tests.support.parsers.chunks import write_and_read_chunks

COMMENTS = ["<!-- @ -->", "<!--@-->", "{/* @ */}", "<script>@</script>", '<style media="all">@</style>']
SPANS = ["@", "**@**", "_@_", "[@](url)", "![@](url)", "<b>@</b>", "~~@~~", "@ &amp;", "@ \\`", "@ 5*", "@ <name>"]


def generate_document(rng):
    """Return Markdown whose visible words are `visibleN`, each once, and whose hidden words are `hidden`."""
    word_numbers = count()

    def generate_word():
        return f"visible{next(word_numbers)}"

    def generate_comment(*contents):
        return rng.choice(COMMENTS).replace("@", rng.choice(["hidden", "`hidden`", "hidden | hidden", *contents]))

    def generate_line():
        code_spans = [f"`{comment}`" for comment in [*COMMENTS, "<!-- @", "@ -->"]]
        spans = [span.replace("@", generate_word()) for span in rng.sample(SPANS + code_spans, 3)]
        return " ".join(rng.sample([*spans, generate_comment(), generate_comment()], 4))

    def generate_block(depth):
        def generate_children():
            return "\n\n".join(generate_block(depth - 1) for _ in range(2))

        fence = rng.choice(["```", "~~~", "````"])
        leaves = [
            lambda: f"{generate_line()}\n{generate_line()}",
            lambda: f"## {generate_line()}\n{generate_word()}",
            lambda: f"| {generate_word()} | a |\n| - | - |\n| {generate_line()} | {generate_line()} |",
            lambda: f"{fence}\n{rng.choice([*COMMENTS, '<!-- @', '# @']).replace('@', generate_word())}\n{fence}",
            lambda: (
                rng.choice(["", f"{generate_word()} "])
                + generate_comment("\n\n# hidden\n", f"\n{fence}\nhidden\n{fence}\n", f"\n{fence}\nhidden", "`hidden")
                + f" {generate_line()}"
            ),
            lambda: rng.choice(["", f"{generate_word()}\n"]) + "[//]: # (hidden)",
        ]
        containers = [
            lambda: f"- {generate_word()}\n\n{indent(generate_children(), '  ')}",
            lambda: indent(generate_children(), "> ", lambda line: True),
            lambda: f"<div>\n{generate_children()}\n\n</div>",
        ]
        return rng.choice(leaves + containers if depth > 0 else leaves)()

    return "\n\n".join(generate_block(2) for _ in range(4))


def test_fuzzed_documents_keep_visible_words_and_drop_hidden_words(tmp_path):
    for seed in range(150):
        text = generate_document(random.Random(seed))
        chunks = write_and_read_chunks(tmp_path, text, "a.mdx" if seed % 2 else "a.md")
        indexed_text = " ".join(f"{title} {chunk_text}" for title, chunk_text in chunks)
        assert "hidden" not in indexed_text, text
        assert set(re.findall(r"visible\d+", indexed_text)) == set(re.findall(r"visible\d+", text)), text


FRAGMENTS = [
    *("<!--", "-->", "{/*", "*/}", "<script>", "</script>", "<pre>", "<a b='", "[//]: #", "!!! a", "..", ".. a::"),
    *("```", "~~~", "---", "+++", "- ", "1. ", "> ", "# ", "    ", "\n", "\n", "\n\n", "|-|", "![", "](", "&#0;", "a"),
    *"`*_[]()<>|\\\t\r\x0b\x85\u2028 ",
]


def test_random_fragments_raise_no_error(tmp_path):
    for seed in range(600):
        text = "".join(random.Random(seed).choices(FRAGMENTS, k=30))
        assert "first" in str(
            write_and_read_chunks(tmp_path, f"first\n\n{text}", ("a.md", "a.mdx", "a.rst")[seed % 3])
        ), text


@pytest.mark.parametrize("fragment", ["> ", "- ", "*a ", "![", "a <!-- ", "a <script ", "{/* */} ", "`<!--` "])
def test_deep_nesting_and_repeated_delimiters_raise_no_error(tmp_path, fragment):
    assert write_and_read_chunks(tmp_path, f"first\n\n{fragment * 1000}")[0][1].startswith("first")
