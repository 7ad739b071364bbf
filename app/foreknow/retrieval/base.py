"""The interfaces of a retriever and of a reranker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from foreknow.protocol.schemas import Source


class Retriever(Protocol):
    """A searchable collection of passages.

    Attributes:
        is_local: Whether `search` returns chunks, and is fast enough to call for every chat.
    """

    is_local: bool

    async def search(self, query: str, top_k: int) -> list[Source]:
        """Return the passages that match `query`, the most relevant first.

        Raises:
            RemoteError: If the search fails.
        """

    def find_subject_names(self, query: str) -> list[str]:
        """Return the words of `query`, as typed, that name the product or company that the whole collection is about.

        A passage of such a collection is about that subject even if it does not name it.
        """


@dataclass(frozen=True)
class RankedPassage:
    """A passage and its relevance to a query.

    Attributes:
        relevance: The sigmoid of the cross-encoder's logit, between 0 and 1.
    """

    source: Source
    relevance: float


class Reranker(Protocol):
    """Scores each passage together with the query, which is slower and more accurate than a retriever."""

    async def rank_passages(self, query: str, passages: Sequence[Source]) -> list[RankedPassage]:
        """Return all `passages`, the most relevant first. Ties keep their order."""
