"""The format-independent representation of a document: a stream of blocks."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Literal, NamedTuple

type BlockKind = Literal["heading", "paragraph", "item", "term", "code", "row"]

_MAX_INFERRED_TERM_CHARACTERS = 250
_MAX_IMPLICIT_HEADING_CHARACTERS = 120
_ADMONITION_LABELS = ("note", "notes", "tip", "hint", "warning", "caution", "important", "example", "examples")
IMPLICIT_HEADING_LEVEL = 200  # deeper than any explicit heading


class Block(NamedTuple):
    """A heading, paragraph, list item, term of a definition list, code block or table row.

    An `item` or `term` contains the blocks of greater `depth` that follow it. The `depth` of a heading is its level.
    """

    kind: BlockKind
    text: str  # plain text; that of an item starts with its marker, "- " or "1. "
    depth: int = 0
    fragment: str | None = None  # the URL fragment; that of a heading is the default for its section
    is_metadata: bool = False  # whether a heading is a file name or a title field, and not part of the content


def build_list_item(marker: str, content: Iterable[Block], depth: int) -> Iterator[Block]:
    """Yield an `item` with `marker` and the first paragraph of `content`, and then the rest of `content`."""
    blocks = (block for block in content if block.text)
    if first_block := next(blocks, None):
        if first_block.kind == "paragraph":
            yield Block("item", f"{marker} {first_block.text}", depth)
        else:
            yield from (Block("item", marker, depth), first_block)
        yield from blocks


def infer_terms(blocks: Iterable[Block]) -> Iterator[Block]:
    """Convert each short unpunctuated block above indented prose to a `term`, for formats without list markup."""
    for block, next_block in pairwise(chain(blocks, [Block("heading", "")])):
        is_term = (
            block.kind in ("paragraph", "code")
            and next_block.kind in ("paragraph", "term")
            and next_block.depth > block.depth
            and len(block.text) <= _MAX_INFERRED_TERM_CHARACTERS
            and not re.search(r"[^.][.!?]$", block.text)
        )
        if is_term:
            block = block._replace(kind="term", text="\n".join(line.strip() for line in block.text.split("\n")))
        yield block


def convert_bold_paragraph(block: Block) -> Block:
    """Convert a paragraph that is entirely bold to a heading, unless it is a sentence, a label or nested."""
    text = block.text
    is_label = text.casefold() in _ADMONITION_LABELS or re.search(
        r"[.:!,]$|: |^(?:Table|Figure|Example|Listing) \d", text
    )
    if block.depth or is_label or sum(map(str.isalpha, text)) < 3 or len(text) > _MAX_IMPLICIT_HEADING_CHARACTERS:
        return block
    return block._replace(kind="heading", depth=IMPLICIT_HEADING_LEVEL)


def collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace with one space, and strip both ends."""
    return " ".join(text.split())
