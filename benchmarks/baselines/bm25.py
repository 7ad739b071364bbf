"""Plain BM25 retrieval, for the baselines that always put the top passages in the prompt."""

from collections.abc import Iterable
from unittest.mock import patch

from foreknow.protocol.schemas import Source
from foreknow.retrieval.corpus import CorpusRetriever


def search_without_cutoff(retriever: CorpusRetriever, queries: Iterable[str], top_k: int) -> dict[str, list[Source]]:
    """Return the `top_k` passages of each query. It disables the cutoff process-wide, so run no search meanwhile."""
    with patch("foreknow.retrieval.bm25._MIN_COVERAGE", 0):
        return {query: retriever.search_sync(query, top_k) for query in queries}
