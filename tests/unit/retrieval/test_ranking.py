"""Tests of the search for passages: identifiers, the BM25 cutoff, the corpus's subject and the reranking cascade."""

import asyncio
from contextlib import ExitStack, closing

import pytest

from foreknow.protocol.schemas import Source
from foreknow.retrieval.corpus import CorpusRetriever
from foreknow.retrieval.ranking import find_relevant_passages
from foreknow.retrieval.remote import HttpRetriever
from tests.support.fake_backend import FakeReranker
from tests.support.mock_servers import run_mock_server

HANDBOOK = ["Alcohol is not reimbursed.", "SSH listens on port 2222.", "Employees get 27 days of holiday."]
TEXTS_BY_IDENTIFIER = {
    "max_connections": "Set max_connections before you start the server for the first time.",
    "--max-queue": "Pass --max-queue when you start the server for the first time.",
    "C++": "The bindings for C++ are in the directory of the same name.",
    "C#": "The bindings for C# are in the directory of the same name.",
    ".env": "Secrets are read from .env when the server starts for the first time.",
    "os.path.join": "Call os.path.join to build the name of a file in a directory.",
    "maxRetryCount": "Set maxRetryCount before you start the server for the first time.",
    "-v": "-v prints each request.",
    "-V": "-V prints the version.",
}
PARTIAL_MATCHES = [
    "Max connections.",
    "The max queue.",
    "Bindings for C.",
    "An env.",
    "Join OS path.",
    "Max retry count.",
]


@pytest.fixture
def open_corpus(tmp_path):
    """Return a function that indexes texts or `Source`s as the rows of a table."""
    with ExitStack() as stack:

        def open_rows(rows):
            sources = [Source(text=row) if isinstance(row, str) else row for row in rows]
            (tmp_path / "rows.jsonl").write_text("".join(f"{source.model_dump_json()}\n" for source in sources))
            return stack.enter_context(closing(CorpusRetriever(tmp_path / "rows.jsonl")))

        yield open_rows


def search_texts(corpus, query, top_k=3):
    return [source.text for source in corpus.search_sync(query, top_k)]


def build_manual(name, url_prefix=""):
    """Return 8 documents of 10 passages. Three passages of each document mention `name`."""
    return [
        Source(
            title=f"Chapter {chapter}" if chapter else f"About {name}",
            text=f"The server reads file {index}."
            if index > 2
            else f"At startup {name} reads the file over HTTP{index}.",
            url=f"{url_prefix}{chapter}.md#{index}",
        )
        for chapter in range(8)
        for index in range(10)
    ]


def test_exact_identifier_ranks_above_shorter_passages_with_its_parts(open_corpus):
    corpus = open_corpus([*PARTIAL_MATCHES, *TEXTS_BY_IDENTIFIER.values()])
    actual = {identifier: search_texts(corpus, f"What is {identifier}?", 1)[0] for identifier in TEXTS_BY_IDENTIFIER}
    assert actual == TEXTS_BY_IDENTIFIER


def test_identifier_is_found_by_its_parts_and_in_other_spellings(open_corpus):
    corpus = open_corpus(TEXTS_BY_IDENTIFIER.values())
    identifiers_by_query = {
        "connection": "max_connections",
        "MAX_QUEUE": "--max-queue",
        "path.join": "os.path.join",
        "retry count": "maxRetryCount",
        "maxretrycount": "maxRetryCount",
        "maxConnections": "max_connections",
    }
    for query, identifier in identifiers_by_query.items():
        assert search_texts(corpus, query, 1) == [TEXTS_BY_IDENTIFIER[identifier]], query


@pytest.mark.parametrize("filler_count", [0, 1000])
def test_cutoff_does_not_depend_on_the_corpus_size(open_corpus, filler_count):
    corpus = open_corpus([*HANDBOOK, *(f"Room {index} is open all day." for index in range(filler_count))])
    assert search_texts(corpus, "Can I expense alcohol?") == HANDBOOK[:1]
    assert search_texts(corpus, "What port does SSH listen on?") == HANDBOOK[1:2]
    message = "My team took a client to a long dinner downtown yesterday evening. Can I expense the alcohol?"
    assert search_texts(corpus, message) == HANDBOOK[:1]
    assert search_texts(corpus, "Who painted the Mona Lisa?") == []


def test_cutoff_drops_passages_that_match_only_a_frequent_word(open_corpus):
    corpus = open_corpus([*HANDBOOK, *(f"Room {index} is open all day." for index in range(20))])
    assert search_texts(corpus, "On which day did Napoleon reach Moscow?") == []
    assert len(search_texts(corpus, "Which room is open?")) == 3


@pytest.mark.parametrize("name", ["Quillfrost", "quillfrost", "Beacon"])
def test_subject_name_is_found_in_any_letter_case(open_corpus, name):
    corpus = open_corpus(build_manual(name))
    query = f"Does {name.upper()}'s server read the file {name}.conf at startup, or does {name.lower()} not?"
    assert corpus.find_subject_names(query) == [name.upper(), name.lower()]


def test_small_corpus_has_a_subject_only_if_a_top_level_title_names_it(open_corpus):
    texts = [f"The VPN of Quillfrost has gateway {index}." for index in range(4)]
    corpus = open_corpus(Source(title="Quillfrost Handbook: VPN", text=text, url="a.md") for text in texts)
    assert corpus.find_subject_names("Is the VPN in the Quillfrost handbook?") == ["Quillfrost"]


@pytest.mark.parametrize(
    "rows",
    [
        build_manual("beacon"),
        build_manual("the Beacon"),
        build_manual("Quillfrost", "a") + build_manual("Brelvix", "b"),
        [
            Source(title=name, text=f"{name} has scene {index}.")
            for name in ("Quillfrost", "Brelvix")
            for index in range(30)
        ],
    ],
    ids=["common noun", "defined term", "two products", "two articles"],
)
def test_corpus_without_a_single_subject_has_no_subject_names(open_corpus, rows):
    assert open_corpus(rows).find_subject_names("Is Quillfrost, Brelvix or Beacon a server?") == []


def test_subject_name_is_searched_for_only_if_nothing_else_matches(open_corpus):
    corpus = open_corpus([*build_manual("Quillfrost"), Source(text="The timeout is 30 seconds.")])
    assert search_texts(corpus, "What is the timeout of Quillfrost?") == ["The timeout is 30 seconds."]
    assert "Quillfrost" in search_texts(corpus, "What is Quillfrost?")[0]


def test_reranker_orders_all_candidates_and_none_keeps_the_bm25_order(open_corpus):
    corpus = open_corpus(f"Alcohol {'is ' * index}{index}" for index in range(1, 9))
    reranker = FakeReranker(lambda _, passage: int(passage.text[-1]) / 10)
    ranked_passages = asyncio.run(find_relevant_passages(corpus, reranker, "alcohol"))
    assert [passage.relevance for passage in ranked_passages] == [index / 10 for index in range(8, 0, -1)]
    unranked_passages = asyncio.run(find_relevant_passages(corpus, None, "alcohol"))
    assert [passage.source for passage in unranked_passages] == [passage.source for passage in ranked_passages[::-1]]
    assert {passage.relevance for passage in unranked_passages} == {1}


@pytest.mark.parametrize(
    ("query", "expected_count"), [("Who is Mozart?", 0), ("What is a startup?", 3), ("Quillfrost at startup", 16)]
)
def test_reranking_stops_after_irrelevant_candidates_unless_the_query_names_the_subject(
    open_corpus, query, expected_count
):
    reranker = FakeReranker(lambda *_: 0.0)
    ranked_passages = asyncio.run(find_relevant_passages(open_corpus(build_manual("Quillfrost")), reranker, query))
    assert len(ranked_passages) == sum(len(passages) for _, passages in reranker.calls) == expected_count


def test_reranker_reads_the_subject_name_in_every_title_and_the_results_keep_theirs(open_corpus):
    manual = build_manual("Quillfrost")
    reranker = FakeReranker(lambda *_: 0.5)
    ranked_passages = asyncio.run(find_relevant_passages(open_corpus(manual), reranker, "Can quillfrost read file 7?"))
    titles = [passage.title for _, passages in reranker.calls for passage in passages]
    assert {title.lower().count("quillfrost") for title in titles} == {1} and "quillfrost: Chapter 1" in titles
    assert {passage.source for passage in ranked_passages} < set(manual)


def test_remote_passages_are_chunked_and_all_reranked():
    text = "\n\n".join([*(f"Part {index}. " + "Filler here. " * 60 for index in range(5)), "Wine is not reimbursed."])
    reranker = FakeReranker(lambda _, passage: float("Wine" in passage.text))

    async def search_server(url):
        retriever = HttpRetriever(url, 5)
        try:
            return await find_relevant_passages(retriever, reranker, "Can I expense alcohol?")
        finally:
            await retriever.endpoint.aclose()

    with run_mock_server(lambda _: {"passages": [{"text": text}]}) as server:
        ranked_passages = asyncio.run(search_server(server.url))
    assert [call.body for call in server.calls] == [{"query": "Can I expense alcohol?", "k": 3}]
    assert [passage.relevance for passage in ranked_passages[:2]] == [1, 0]
