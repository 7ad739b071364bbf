"""Grouping of blocks into small, self-contained chunks.

The `grounded` probes are trained on these chunks, so a change to the limits or the rendering requires retraining.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from foreknow.protocol.schemas import Source
from foreknow.text.chunking.blocks import IMPLICIT_HEADING_LEVEL, Block
from foreknow.text.chunking.splitting import (
    CODE_BOUNDARIES,
    PROSE_BOUNDARIES,
    split_last_sentences,
    split_text,
    truncate_text,
)
from foreknow.text.chunking.tables import CELL_SEPARATOR
from foreknow.text.chunking.titles import HeadingPath

MAX_CHUNK_CHARACTERS = 1300  # for code or a list, with its introduction
MAX_PROSE_CHARACTERS = 650
MAX_TABLE_CHARACTERS = 400  # for several rows or definitions: a small model confuses adjacent ones
_MIN_CHUNK_CHARACTERS = 120
_MAX_CONTEXT_LINE_CHARACTERS = 200
_MAX_CONTEXT_CHARACTERS = 300
_MAX_NESTING_DEPTH = 12
_MIN_STATEMENT_WORD_COUNT = 6
_INTRODUCTION = re.compile(r"[^.!?]$|\b(?:table|follow|below|steps|these)", re.IGNORECASE)

type _Context = tuple[str, ...]  # the terms and introductions that a chunk repeats, outermost first


@dataclass
class _Node:
    """A block, and the blocks that it contains."""

    block: Block
    children: list[_Node] = field(default_factory=list)

    def walk_blocks(self) -> Iterator[Block]:
        yield self.block
        for child in self.children:
            yield from child.walk_blocks()


class _Segment(NamedTuple):
    """A part of a section that is not split further, but may be merged with its neighbours."""

    context: _Context
    text: str
    first_block: Block
    merge_limit: int = MAX_PROSE_CHARACTERS
    max_length: int = MAX_PROSE_CHARACTERS  # replaces `merge_limit` if the neighbour is too short to be a chunk


def chunk_blocks(blocks: Iterable[Block], url: str | None) -> Iterator[Source]:
    """Yield the chunks of a document, titled with their heading path. `blocks` is consumed lazily."""
    path = HeadingPath()
    section_fragment = None
    for is_heading, run in groupby(_keep_content(blocks), lambda block: block.kind == "heading"):
        if is_heading:
            for heading in run:
                path.add_heading(heading.text, heading.depth)
                is_implicit = heading.depth == IMPLICIT_HEADING_LEVEL
                section_fragment = heading.fragment or (section_fragment if is_implicit else None)
            continue
        title = path.format_title()
        for text, block_fragment in chunk_section(run):
            fragment = block_fragment or section_fragment
            yield Source(title=title, text=text, url=f"{url}#{fragment}" if url and fragment else url)


def chunk_section(blocks: Iterable[Block]) -> Iterator[tuple[str, str | None]]:
    """Yield the text and URL fragment of each chunk of `blocks`, which contains no heading."""
    for segment in _merge_segments(_split_nodes(_build_nodes(blocks), ())):
        yield "\n".join([*segment.context, segment.text]), segment.first_block.fragment


def render_blocks(blocks: Iterable[Block]) -> str:
    """Render `blocks` as one text, which `parse_plain_text` parses back."""
    return _render_nodes(list(_build_nodes(blocks)))


def get_length_limit(blocks: Iterable[Block]) -> int:
    """Return the maximum length of a chunk that consists of `blocks`: higher for code and for short numbered steps."""
    is_numbered, has_long_step = False, False
    for block in blocks:
        if block.kind == "code":
            return MAX_CHUNK_CHARACTERS
        is_numbered = is_numbered or (block.kind == "item" and block.text[:1].isdigit())
        has_long_step = has_long_step or (is_numbered and len(block.text) > MAX_PROSE_CHARACTERS / 2)
    return MAX_CHUNK_CHARACTERS if is_numbered and not has_long_step else MAX_PROSE_CHARACTERS


def _keep_content(blocks: Iterable[Block]) -> Iterator[Block]:
    """Drop empty blocks. Repeat as a paragraph a long heading without a section, such as a notice in a large font."""
    end_marker = Block("heading", "")
    for block, next_block in pairwise(chain((block for block in blocks if block.text.strip()), [end_marker])):
        yield block
        is_empty_section = block.kind == next_block.kind == "heading" and next_block.depth <= block.depth
        is_statement = block.depth == IMPLICIT_HEADING_LEVEL or len(block.text.split()) >= _MIN_STATEMENT_WORD_COUNT
        if is_empty_section and is_statement and not block.is_metadata:
            yield block._replace(kind="paragraph")


def _build_nodes(blocks: Iterable[Block]) -> Iterator[_Node]:
    """Yield the root of each tree of blocks."""
    stack: list[_Node] = []
    for block in blocks:
        node = _Node(block)
        root = stack[0] if stack else None
        while stack and not (_can_contain(stack[-1].block, block) and len(stack) < _MAX_NESTING_DEPTH):
            stack.pop()
        if stack:
            stack[-1].children.append(node)
        elif root:
            yield root
        stack.append(node)
    yield from stack[:1]


def _can_contain(parent: Block, child: Block) -> bool:
    return parent.kind in ("item", "term") and child.kind != "heading" and child.depth > parent.depth


def _render_nodes(nodes: Sequence[_Node], parent: Block | None = None, indent: str = "") -> str:
    parts: list[str] = []
    previous = parent
    for node in nodes:
        block = node.block
        if previous:
            is_tight = previous is parent or (previous.kind == block.kind and block.kind in ("item", "row"))
            parts.append("\n" if is_tight else "\n\n")
        match block.kind:
            case "code":
                parts.append(_add_fences(block.text))
            case "heading":
                parts.append(f"{'#' * min(block.depth, 6)} {block.text}")
            case _:
                parts.append(indent + block.text)
        parts.append(_render_nodes(node.children, block, f"{indent}  " if block.kind == "item" else indent))
        previous = block
    return "".join(parts)


def _add_fences(code: str) -> str:
    fence = "````" if "```" in code else "```"
    return f"{fence}\n{code.strip('\n').rstrip()}\n{fence}"


def _split_nodes(nodes: Iterable[_Node], context: _Context) -> Iterator[_Segment]:
    """Yield the segments of sibling nodes. A paragraph introduces the code, list or table that follows it."""
    paragraph: Block | None = None
    for kind, run in groupby(nodes, lambda node: node.block.kind):
        if kind in ("paragraph", "term"):
            for node in run:
                if paragraph:
                    yield from _split_prose(paragraph, context)
                paragraph = node.block if not node.children else None
                if node.children:
                    yield from _split_entry(node, context)
        else:
            yield from (_split_table if kind == "row" else _split_listing)(paragraph, run, context)
            paragraph = None
    if paragraph:
        yield from _split_prose(paragraph, context)


def _split_prose(block: Block, context: _Context) -> Iterator[_Segment]:
    for text in split_text(block.text, MAX_PROSE_CHARACTERS - _count_characters(context), PROSE_BOUNDARIES):
        if text.strip():
            yield _Segment(context, text.strip(), block)


def _split_entry(node: _Node, context: _Context) -> Iterator[_Segment]:
    """Split a term or list item and its content. Each segment repeats the term, or the text of a short item."""
    block, text, max_length = node.block, _render_nodes([node]), get_length_limit(node.walk_blocks())
    if _count_characters(context) + len(text) <= max_length:
        yield _Segment(context, text, block, MAX_TABLE_CHARACTERS if block.kind == "term" else max_length, max_length)
        return
    is_short = len(block.text) <= _MAX_CONTEXT_LINE_CHARACTERS
    children = node.children if is_short else [_Node(block._replace(kind="paragraph")), *node.children]
    if is_short or block.kind == "term":
        context = _extend_context(context, block.text)
    yield from _split_nodes(children, context)


def _split_listing(introduction: Block | None, run: Iterable[_Node], context: _Context) -> Iterator[_Segment]:
    """Split a list, or consecutive code blocks. Each segment repeats the last sentences of `introduction`."""
    nodes = list(run)
    max_length = get_length_limit(block for node in nodes for block in node.walk_blocks())
    text = _render_nodes(nodes)
    is_announced = introduction and introduction.text.endswith(":")
    free_length = (MAX_CHUNK_CHARACTERS if is_announced else max_length) - _count_characters(context) - len(text) - 2
    if introduction:
        prose, sentences = split_last_sentences(introduction.text, min(free_length, MAX_PROSE_CHARACTERS))
        if sentences:
            yield from _split_prose(introduction._replace(text=prose), context)
            yield _Segment(context, f"{sentences}\n\n{text}", introduction, max_length=max_length)
            return
    if introduction and nodes[0].block.kind == "item" and not _INTRODUCTION.search(introduction.text):
        yield from _split_prose(introduction, context)
    elif introduction:
        prose, sentences = split_last_sentences(introduction.text, _MAX_CONTEXT_LINE_CHARACTERS)
        yield from _split_prose(introduction._replace(text=prose), context)
        # Of a sentence that is too long to repeat, the end is what introduces the listing.
        context = _extend_context(context, sentences or prose[-_MAX_CONTEXT_LINE_CHARACTERS:].partition(" ")[2])
    for node in nodes:
        if node.block.kind == "item":
            merge_limit = max_length if node.block.text[:1].isdigit() else MAX_PROSE_CHARACTERS
            for segment in _split_entry(node, context):
                is_whole_item = segment.first_block is node.block
                yield segment._replace(merge_limit=merge_limit) if is_whole_item else segment
            continue
        code_length = max_length - _count_characters(context) - len("````\n\n````")
        for code in split_text(node.block.text, code_length, CODE_BOUNDARIES):
            if code.strip():
                yield _Segment(context, _add_fences(code), node.block, max_length, max_length)


def _split_table(introduction: Block | None, rows: Iterable[_Node], context: _Context) -> Iterator[_Segment]:
    """Yield each row, with the table's caption or introduction. An overlong row repeats its first cell."""
    if introduction:
        prose, caption = split_last_sentences(introduction.text, _MIN_CHUNK_CHARACTERS)
        is_caption = bool(_INTRODUCTION.search(caption))
        yield from _split_prose(introduction._replace(text=prose) if is_caption else introduction, context)
        context = _extend_context(context, caption) if is_caption else context
    for row in (node.block for node in rows):
        if _count_characters(context) + len(row.text) <= MAX_PROSE_CHARACTERS:
            yield _Segment(context, row.text, row, MAX_TABLE_CHARACTERS, MAX_TABLE_CHARACTERS)
            continue
        key, _, cells = row.text.partition(CELL_SEPARATOR if CELL_SEPARATOR in row.text else ": ")
        if cells and len(key) <= _MAX_CONTEXT_LINE_CHARACTERS:
            yield from _split_prose(row._replace(text=cells), _extend_context(context, key))
        else:
            yield from _split_prose(row, context)


def _extend_context(context: _Context, text: str) -> _Context:
    """Append `text` to `context`, and drop the outermost lines that exceed `_MAX_CONTEXT_CHARACTERS`."""
    if text:
        context = (*context, truncate_text(text, _MAX_CONTEXT_LINE_CHARACTERS))
    while _count_characters(context) > _MAX_CONTEXT_CHARACTERS:
        context = context[1:]
    return context


def _count_characters(context: _Context) -> int:
    return sum(len(line) + 1 for line in context)


def _merge_segments(segments: Iterable[_Segment]) -> Iterator[_Segment]:
    """Merge adjacent segments greedily, after attaching each label, such as "Example:", to the next segment."""
    return _merge_adjacent(_merge_adjacent(segments, labels_only=True), labels_only=False)


def _merge_adjacent(segments: Iterable[_Segment], labels_only: bool) -> Iterator[_Segment]:
    current: _Segment | None = None
    for segment in segments:
        is_candidate = current and (not labels_only or _is_label(current))
        merged = _merge_pair(current, segment) if current and is_candidate else None
        if current and not merged:
            yield current
        current = merged or segment
    if current:
        yield current


def _is_label(segment: _Segment) -> bool:
    is_short_paragraph = segment.first_block.kind == "paragraph" and len(segment.text) < _MIN_CHUNK_CHARACTERS
    return is_short_paragraph and not re.search(r"[.!?`]$", segment.text)


def _merge_pair(first: _Segment, second: _Segment) -> _Segment | None:
    """Return the concatenation of two segments, or None if they must be separate chunks."""
    kinds = {first.first_block.kind, second.first_block.kind}
    if first.context != second.context or ("row" in kinds and len(kinds) > 1):
        return None
    merge_limit, max_length = min(first.merge_limit, second.merge_limit), max(first.max_length, second.max_length)
    is_too_short = kinds != {"term"} and min(len(first.text), len(second.text)) < _MIN_CHUNK_CHARACTERS
    if first.first_block.fragment != second.first_block.fragment and not (is_too_short and "row" not in kinds):
        return None
    text = first.text + ("\n" if kinds in ({"row"}, {"item"}) else "\n\n") + second.text
    limit = max_length if is_too_short and kinds != {"item"} else merge_limit
    if _count_characters(first.context) + len(text) > limit:
        return None
    is_first_minor = len(first.text) < _MIN_CHUNK_CHARACTERS <= len(second.text)
    first_block = first.first_block._replace(fragment=(second if is_first_minor else first).first_block.fragment)
    return _Segment(first.context, text, first_block, merge_limit, max_length)
