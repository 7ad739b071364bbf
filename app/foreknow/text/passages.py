"""Chunking of plain-text passages, and ranking of the chunks by relevance to a query."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from foreknow.protocol.schemas import Source
from foreknow.text.chunking.chunker import chunk_section, get_length_limit
from foreknow.text.chunking.plain_text import parse_plain_text
from foreknow.text.chunking.splitting import LINE_BOUNDARY, SENTENCE_BOUNDARY
from foreknow.text.chunking.titles import MAX_TITLE_CHARACTERS
from foreknow.text.words import extract_keywords

_LINE_OR_SENTENCE_BOUNDARY = re.compile(f"{LINE_BOUNDARY}|{SENTENCE_BOUNDARY}")
_MAX_HEADING_LEVEL = 6


def split_into_chunks(source: Source) -> list[Source]:
    """Split plain text by the rules for documents into non-empty chunks, each with the title and URL of `source`.

    A heading is repeated in the text of its section's chunks. A text that is already a valid chunk is only stripped.
    """
    title = source.title and source.title[:MAX_TITLE_CHARACTERS]
    text = source.text.strip()
    blocks = list(parse_plain_text(source.text))
    requires_conversion = any(
        block.kind == "heading" or (block.kind == "row" and block.text not in text) for block in blocks
    )
    if len(text) <= get_length_limit(blocks) and not requires_conversion:
        return [Source(title=title, text=text, url=source.url)] if text else []
    # With a negative depth, a term contains all blocks up to the next heading.
    section = (
        block._replace(kind="term", depth=min(block.depth, _MAX_HEADING_LEVEL) - _MAX_HEADING_LEVEL - 1)
        if block.kind == "heading"
        else block
        for block in blocks
    )
    return [Source(title=title, text=chunk_text, url=source.url) for chunk_text, _ in chunk_section(section)]


def join_title_and_text(passage: Source) -> str:
    """Return the title of `passage` on the first line, which is empty if it has none, followed by its text."""
    return f"{passage.title or ''}\n{passage.text}"


def split_sentences(text: str) -> list[str]:
    """Split `text` at sentence and line boundaries. Each sentence keeps its trailing space or newline."""
    return [sentence for sentence in _LINE_OR_SENTENCE_BOUNDARY.split(text) if sentence.strip()]


def compute_relevance_scores(query: str, texts: Sequence[str]) -> list[float]:
    """Score each text by the keywords of `query` that it contains, weighted by inverse document frequency."""
    query_keywords = set(extract_keywords(query))
    keywords_by_text = [query_keywords.intersection(extract_keywords(text)) for text in texts]
    document_frequencies = Counter(keyword for keywords in keywords_by_text for keyword in keywords)
    # Sorting makes the floating-point sum independent of the set's iteration order.
    return [
        sum(math.log(1 + len(texts) / document_frequencies[keyword]) for keyword in sorted(keywords))
        for keywords in keywords_by_text
    ]


def select_top_chunks(query: str, passages: Sequence[Source], top_k: int) -> list[Source]:
    """Select up to `top_k` chunks round-robin: the top chunk of each passage in order, then the second, and so on."""
    rankings = []
    for passage in passages[:top_k]:
        chunks = split_into_chunks(passage)
        rankings.append([chunks[index] for index in _rank_by_relevance(query, [chunk.text for chunk in chunks])])
    return [ranking[rank] for rank in range(top_k) for ranking in rankings if rank < len(ranking)][:top_k]


def _rank_by_relevance(query: str, texts: Sequence[str]) -> list[int]:
    """Return the indices of `texts` by descending relevance. The sort is stable."""
    scores = compute_relevance_scores(query, texts)
    return sorted(range(len(texts)), key=scores.__getitem__, reverse=True)
