"""Tests of `WikipediaRetriever` and `HttpRetriever` against local mock servers."""

import asyncio
import time
from email.utils import formatdate

import pytest

from foreknow.errors import InvalidRequestError, RemoteError
from foreknow.protocol.schemas import Source
from foreknow.retrieval.remote import HttpRetriever, WikipediaRetriever
from tests.support.mock_servers import build_mediawiki_handler, run_mock_server

PAGES = {
    "Sint (disambiguation)": "Sint may refer to a film directed by someone.",
    "Sint": "Sint is a film directed by Dick Maas.",
    "Dick Maas": "Dick Maas directed Sint.",
    "Rose Beaudet": "Rose Beaudet was an actress.",
    "Stub": "",
}


def run_search(retriever, *queries):
    """Run `queries` concurrently, close the retriever's connections, and return the results of the first query."""

    async def search_concurrently():
        try:
            return await asyncio.gather(*(retriever.search(query, 3) for query in queries))
        finally:
            await retriever.endpoint.aclose()

    return asyncio.run(search_concurrently())[0]


def test_wikipedia_returns_ranked_pages_and_sends_contact_in_user_agent():
    with run_mock_server(build_mediawiki_handler(PAGES)) as server:
        wikipedia = WikipediaRetriever(server.url + "/w/api.php", 5, "ops@example.org")
        first_page, second_page = run_search(wikipedia, "Who directed Sint?")
        assert first_page == Source(title="Sint", text=PAGES["Sint"], url="https://wiki.example/Sint")
        assert second_page.title == "Dick Maas"
        (call,) = server.calls
        assert call.headers["User-Agent"].startswith("foreknow/") and "(ops@example.org)" in call.headers["User-Agent"]
        # No page contains "occupation", so this requires the entity-only search.
        assert [page.title for page in run_search(wikipedia, "What is Rose Beaudet's occupation?")] == ["Rose Beaudet"]
        for query in ("Who is Stub?", "Who is Nobody?", "???", "long " * 500 + "Sint"):
            assert all(page.title != "Stub" for page in run_search(wikipedia, query))
        run_search(wikipedia, 'insource:/x.*/ -film "a b" NOT intitle:z~')
        assert {call.query["gsrsearch"] for call in server.calls[-1:]} == {"insource x film b intitle z"}


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Who created C++?", ["created c++", "c++"]),
        ("Who designed C# for .net?", ["designed c# .net", "c#"]),
        ("Who wrote Node.js, and when...", ["wrote node.js", "node.js"]),
        ("What's AT&T's motto?", ["at&t motto"]),
        ("Where was Conan O\u2019Brien born?", ["conan o'brien born", "conan o'brien"]),
        ("Who discovered Vitamin A?", ["discovered vitamin a", "vitamin a"]),
        ("भारत की राजधानी?", ["भारत की राजधानी"]),
        ("+must -not 'quoted' && a*b", ["must quoted b"]),
    ],
)
def test_wikipedia_query_preserves_entity_punctuation(question, expected):
    with run_mock_server(build_mediawiki_handler({})) as server:
        run_search(WikipediaRetriever(server.url, 5, "x"), question)
    assert [call.query["gsrsearch"] for call in server.calls] == expected


def test_wikipedia_requests_full_text_search():
    with run_mock_server(build_mediawiki_handler({"Film": "Sint is a film."})) as server:
        assert [page.title for page in run_search(WikipediaRetriever(server.url, 5, "x"), "sint")] == ["Film"]


def test_wikipedia_does_not_receive_the_lookup_api_key(monkeypatch):
    monkeypatch.setenv("FOREKNOW_LOOKUP_API_KEY", "secret")
    with run_mock_server(lambda call: (403, "")) as server, pytest.raises(RemoteError) as raised:
        run_search(WikipediaRetriever(server.url, 5, "x"), "sint")
    assert "secret" not in str(server.calls[0].headers)
    assert "FOREKNOW_LOOKUP_API_KEY" not in str(raised.value)


@pytest.mark.parametrize("response", [(429, ""), {"error": {"code": "ratelimited"}}])
def test_wikipedia_rate_limit_without_retry_after_pauses_queued_requests(response):
    async def search_concurrently(wikipedia):
        errors = await asyncio.gather(*(wikipedia.search("sint", 3) for _ in range(9)), return_exceptions=True)
        await wikipedia.endpoint.aclose()
        return errors

    with run_mock_server(lambda call: response) as server:
        errors = asyncio.run(search_concurrently(WikipediaRetriever(server.url, 30, "x")))
    assert len(server.calls) == 3
    assert str(errors[3]).endswith(("paused for 5 s", "paused for 4 s"))


def test_wikipedia_limits_concurrent_requests_to_three():
    active_calls, concurrency_samples = [], []

    def handle_request(call):
        active_calls.append(call)
        concurrency_samples.append(len(active_calls))
        time.sleep(0.05)
        active_calls.pop()
        return {"batchcomplete": True}

    with run_mock_server(handle_request) as server:
        assert run_search(WikipediaRetriever(server.url, 30, "x"), *["sint"] * 12) == []
    assert len(concurrency_samples) == 12 and max(concurrency_samples) <= 3


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ((200, {"error": {"code": "maxlag", "info": "Waiting for a database"}}, {"Retry-After": "50"}), "error maxlag"),
        ((429, "Too many requests", {"Retry-After": "50"}), "returned HTTP 429"),
        ((503, "Down", {"Retry-After": formatdate(time.time() + 9999, usegmt=True)}), "returned HTTP 503"),
    ],
)
def test_wikipedia_honors_retry_after(response, expected_message):
    with run_mock_server(lambda call: response) as server:
        wikipedia = WikipediaRetriever(server.url, 5, "x")
        for expected in (expected_message, "requested a backoff"):
            with pytest.raises(RemoteError, match=expected):
                run_search(wikipedia, "sint")
        assert len(server.calls) == 1


def test_http_retriever_follows_the_lookup_protocol(monkeypatch):
    monkeypatch.setenv("FOREKNOW_LOOKUP_API_KEY", "secret\n")
    with run_mock_server(lambda call: {"passages": [{"text": "A film.", "score": 3}], "took": 1}) as server:
        assert run_search(HttpRetriever(f"{server.url}/find?index=2", 5), 'Who? "é"') == [Source(text="A film.")]
    (call,) = server.calls
    assert (call.path, call.query, call.body) == ("/find", {"index": "2"}, {"query": 'Who? "é"', "k": 3})
    assert call.headers["Authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ((401, "the key hunter2 is wrong"), "401; its key comes from FOREKNOW_LOOKUP_API_KEY"),
        ((302, "", {"Location": "/hunter2"}), "returned HTTP 302"),
        ((200, "<html>hunter2"), "unexpected format"),
        ((200, ""), "unexpected format"),
        ({"results": []}, "passages: missing"),
        ({"passages": [{"text": None}]}, "passages.0.text"),
        ((200, '{"passages": [{"text": "\\ud83d"}]}'), "unexpected format"),
        ({"passages": [{"text": "x" * 5_000_000}]}, "more than"),
    ],
)
def test_http_retriever_error_names_the_cause_without_secrets(response, expected_message):
    with run_mock_server(lambda call: response) as server, pytest.raises(RemoteError, match=expected_message) as raised:
        run_search(HttpRetriever(f"{server.url}/?key=hunter2", 5), "Who?")
    assert "hunter2" not in str(raised.value) and "127.0.0.1" not in str(raised.value)
    assert len(server.calls) == 1


@pytest.mark.parametrize("url", ["ftp://example.org", "http://", "localhost:8080", "http://x:99999"])
def test_http_retriever_rejects_invalid_url(url):
    with pytest.raises(InvalidRequestError, match="--lookup must be a URL"):
        HttpRetriever(url, 5)


def test_http_retriever_strips_markup_and_comments():
    with run_mock_server(lambda call: {"passages": [{"text": "<!-- Baas -->\nBy **Dick** [Maas](a)."}]}) as server:
        assert run_search(HttpRetriever(server.url, 5), "Who directed Sint?") == [Source(text="By Dick Maas.")]
