"""The search for a query's passages: retrieval of candidates, then reranking."""

import asyncio
from operator import attrgetter

from foreknow.protocol.schemas import Source
from foreknow.retrieval.base import RankedPassage, Reranker, Retriever
from foreknow.text.passages import select_top_chunks

_CANDIDATE_COUNT = 16
_REMOTE_PASSAGE_COUNT = 3  # the `k` of the HTTP lookup protocol
_FIRST_STAGE_COUNT = 3
_MIN_FIRST_STAGE_RELEVANCE = 1e-4


async def find_relevant_passages(retriever: Retriever, reranker: Reranker | None, query: str) -> list[RankedPassage]:
    """Return chunks for `query`, the most relevant first. Without `reranker`, each has a relevance of 1.

    A local corpus is searched for most requests, so its reranking stops early if the first candidates are irrelevant
    and `query` does not name the corpus's subject.

    Raises:
        RemoteError: If the search fails.
    """
    if retriever.is_local:
        chunks = await retriever.search(query, _CANDIDATE_COUNT)
    else:
        passages = await retriever.search(query, _REMOTE_PASSAGE_COUNT)
        chunks = await asyncio.to_thread(select_top_chunks, query, passages, _CANDIDATE_COUNT)
    if reranker is None or not chunks:
        return [RankedPassage(chunk, 1.0) for chunk in chunks]
    names = retriever.find_subject_names(query)
    # A cross-encoder favors the chunks that share a name with the query, so every chunk is given the subject's name.
    chunks_by_candidate = {_add_subject_name(retriever, chunk, names[0]) if names else chunk: chunk for chunk in chunks}
    candidates = list(chunks_by_candidate)
    ranked_passages = await reranker.rank_passages(query, candidates[:_FIRST_STAGE_COUNT])
    if names or not retriever.is_local or ranked_passages[0].relevance >= _MIN_FIRST_STAGE_RELEVANCE:
        ranked_passages += await reranker.rank_passages(query, candidates[_FIRST_STAGE_COUNT:])
    ranked_passages.sort(key=attrgetter("relevance"), reverse=True)
    return [RankedPassage(chunks_by_candidate[passage.source], passage.relevance) for passage in ranked_passages]


def _add_subject_name(retriever: Retriever, chunk: Source, name: str) -> Source:
    """Return `chunk` with `name` before its title, unless the title names the subject of `retriever`."""
    title = chunk.title or ""
    return chunk if retriever.find_subject_names(title) else chunk.model_copy(update={"title": f"{name}: {title}"})
