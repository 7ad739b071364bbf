"""Remote retrievers: a client for the HTTP lookup protocol, and a client for the MediaWiki search API."""

import asyncio
import logging
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Any

from pydantic import AliasPath, BaseModel, Field

from foreknow.parsers.markdown import strip_markup
from foreknow.protocol.schemas import Source
from foreknow.remote.endpoint import USER_AGENT, Endpoint
from foreknow.retrieval.evidence import mentions_entities
from foreknow.text.words import STOP_WORDS, extract_entities

logger = logging.getLogger(__name__)

# MediaWiki's limits.
_MAX_CONNECTIONS = 3
_MAX_QUERY_CHARACTERS = 300
_RATE_LIMIT_PAUSE_SECONDS = 5
# Part of names such as C++, C#, .NET, AT&T and O'Brien. Within a word or at its end, none of them is search syntax.
_NAME_PUNCTUATION = "+#.&'_"
_SEARCH_WORD = re.compile(r"(?:(?<!\S)\.)?[^\s+#.&']\S*")
_CONTRACTION = re.compile(r"'(?:s|t|d|m|re|ve|ll)\b")
_SEARCH_PARAMETERS = {
    "action": "query",
    "format": "json",
    "formatversion": "2",
    "generator": "search",
    "gsrwhat": "text",  # Without CirrusSearch, the default is to search titles only.
    "gsrnamespace": "0",
    "prop": "extracts|info|pageprops",
    "exintro": "1",  # Without it, the API returns an extract for only one page.
    "explaintext": "1",
    "exlimit": "max",
    "inprop": "url",
    "ppprop": "disambiguation",
}


class _LookupResponse(BaseModel):
    passages: list[Source]


class HttpRetriever:
    """A `Retriever` that posts `{"query": ..., "k": ...}` to `url` and expects `{"passages": [...]}`."""

    is_local = False

    def __init__(self, url: str, timeout: float) -> None:
        self.endpoint = Endpoint("lookup", url, timeout)

    async def search(self, query: str, top_k: int) -> list[Source]:
        """Return the server's first `top_k` passages, without markup."""
        response = await self.endpoint.request_json(_LookupResponse, self.endpoint.url, {"query": query, "k": top_k})
        # `map` is lazy, so the parsing runs in the worker thread and does not block the event loop.
        return await asyncio.to_thread(list, map(strip_markup, response.passages[:top_k]))

    def find_subject_names(self, query: str) -> list[str]:
        """Return no names, since the subject of a remote collection is unknown."""
        return []


class _MediaWikiPage(BaseModel):
    title: str
    index: int = 0  # the rank in the search results
    extract: str = ""
    fullurl: str | None = None
    pageprops: dict[str, Any] = {}


class _MediaWikiResponse(BaseModel):
    # A response without hits has no `query` key. Errors are returned with HTTP status 200.
    pages: list[_MediaWikiPage] = Field([], validation_alias=AliasPath("query", "pages"))
    error: str | None = Field(None, validation_alias=AliasPath("error", "code"), pattern=r"^[\w-]{1,60}$")


class WikipediaRetriever:
    """A `Retriever` that returns the lead section of each matching page of a MediaWiki site."""

    is_local = False

    def __init__(self, url: str, timeout: float, contact: str | None) -> None:
        """Create a client for the API at `url`. `contact`, an email address or URL, is sent in `User-Agent`."""
        if not contact:
            logger.warning(
                "Wikipedia applies a low rate limit to clients without contact information; "
                "set --contact to an email address or URL"
            )
        self.endpoint = Endpoint(
            "lookup",
            url,
            timeout,
            f"{USER_AGENT} ({contact})" if contact else USER_AGENT,
            _MAX_CONNECTIONS,
            send_api_key=False,
            default_retry_after=_RATE_LIMIT_PAUSE_SECONDS,
        )

    async def search(self, query: str, top_k: int) -> list[Source]:
        """Search for the keywords of `query`, and then for its entities alone if no page title mentions one.

        The second search is needed because MediaWiki only returns pages that contain every word. Its results come
        first, and the two searches together may return up to `2 * top_k` pages.
        """
        entities = extract_entities(query)
        query_words = _split_search_words(query)
        # `extract_entities` drops punctuation, so each entity is matched back to its spelling in the query.
        entity_tokens = {token for entity in entities for token in re.findall(r"\w+", entity.text.lower())}
        keyword_query = _join_search_words(
            word for word in query_words if word not in STOP_WORDS or word in entity_tokens
        )
        entity_query = _join_search_words(
            word for word in query_words if entity_tokens.intersection(re.findall(r"\w+", word))
        )
        pages = await self._search_pages(keyword_query, top_k)
        if entity_query == keyword_query:
            return pages
        if any(mentions_entities(Source(text=page.title or ""), entities, require_all=False) for page in pages):
            return pages
        entity_pages = await self._search_pages(entity_query, top_k)
        return list(dict.fromkeys(entity_pages + pages))

    def find_subject_names(self, query: str) -> list[str]:
        """Return no names, since the subject of a remote collection is unknown."""
        return []

    async def _search_pages(self, search_query: str, top_k: int) -> list[Source]:
        """Run one search, and return its pages by rank, without empty pages and disambiguation pages."""
        if not search_query:
            return []
        parameters = _SEARCH_PARAMETERS | {"gsrsearch": search_query, "gsrlimit": str(top_k)}
        response = await self.endpoint.request_json(_MediaWikiResponse, self.endpoint.url.copy_merge_params(parameters))
        if response.error == "ratelimited":
            self.endpoint.pause_requests(_RATE_LIMIT_PAUSE_SECONDS, 429)
        if response.error:
            raise self.endpoint.build_error(f"reported the error {response.error}")
        return [
            Source(title=page.title, text=page.extract, url=page.fullurl)
            for page in sorted(response.pages, key=lambda page: page.index)
            if page.extract.strip() and "disambiguation" not in page.pageprops
        ]


def _split_search_words(text: str) -> list[str]:
    """Split `text` into lowercase words, removing search operators but keeping the punctuation of names."""
    text = _CONTRACTION.sub(" ", unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'"))
    # Combining marks (category M) are part of words in many scripts, and `\w` does not match them.
    filtered_text = "".join(
        character if character in _NAME_PUNCTUATION or unicodedata.category(character)[0] in "LMN" else " "
        for character in text
    )
    return [word.rstrip(".&'") for word in _SEARCH_WORD.findall(filtered_text)]


def _join_search_words(words: Iterable[str]) -> str:
    """Join the unique `words` into a query, truncated at a word boundary to `_MAX_QUERY_CHARACTERS`."""
    return textwrap.shorten(" ".join(dict.fromkeys(words)), _MAX_QUERY_CHARACTERS, placeholder="")
