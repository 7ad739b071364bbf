"""Tests of `CorpusRetriever`: file formats, index caching and search."""

import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foreknow.errors import DataError
from foreknow.protocol.schemas import Source
from foreknow.retrieval.corpus import CorpusRetriever

SINT_PASSAGE = Source(title="Sint", text="Sint is a film, directed by Dick Maas.", url="https://example.org/sint")


def search_corpus(path, query="Who directed Sint?"):
    with closing(CorpusRetriever(path)) as corpus:
        return corpus.search_sync(query, 3)


@pytest.mark.parametrize(
    ("file_name", "text", "encoding"),
    [
        ("a.jsonl", SINT_PASSAGE.model_dump_json() + '\n\n{"text": "", "title": "Empty"}\n', "utf-8"),
        ("a.json", json.dumps({"passages": [SINT_PASSAGE.model_dump() | {"id": 4}]}), "utf-8"),
        (
            "a.csv",
            f"My corpus\r\n\r\nURL;Title ;Text\r\n{SINT_PASSAGE.url};Sint;{SINT_PASSAGE.text}\r\n;;\r\nx;Stub;\r\n",
            "utf-8-sig",
        ),
        ("a.TSV", f"title\ttext\turl\nSint\t{SINT_PASSAGE.text}\t{SINT_PASSAGE.url}\n", "utf-16"),
    ],
)
def test_corpus_reads_table_formats_and_encodings(tmp_path, file_name, text, encoding):
    (tmp_path / file_name).write_bytes(text.encode(encoding))
    assert search_corpus(tmp_path / file_name) == [SINT_PASSAGE]


def test_corpus_chunks_a_long_table_cell(tmp_path):
    (tmp_path / "a.csv").write_text(f'title,text\n1917,"{"Filler here. " * 20000}Sam Mendes directed it."\n')
    assert [(hit.title, hit.text[-12:]) for hit in search_corpus(tmp_path / "a.csv")] == [("1917", "directed it.")]


def test_corpus_splits_markdown_at_headings_and_skips_hidden_files(tmp_path):
    (tmp_path / "films/.git").mkdir(parents=True)
    (tmp_path / "films/.git/sint.txt").write_text("Sint is secret.")
    (tmp_path / "films/poster.png").write_bytes(b"\xff Sint")
    (tmp_path / "Sint_notes.TXT").write_text("Released\xa0in 2010.", "utf-8")
    text = "---\ntitle: 'Sint'\n---\nA film.\n## Crew\n```\n# no heading\n```\nDirected by Dick Maas.\n## Cast\nEgbert."
    (tmp_path / "films/a.md").write_text(text)
    with closing(CorpusRetriever(tmp_path)) as corpus:
        hits = corpus.search_sync("Who directed Sint?", 9) + corpus.search_sync("Sint", 9)
    expected_text = "```\n# no heading\n```\n\nDirected by Dick Maas."
    assert hits[0] == Source(title="Sint: Crew", text=expected_text, url="films/a.md")
    assert Source(title="Sint notes", text="Released in 2010.", url="Sint_notes.TXT") in hits
    assert {hit.title for hit in hits} == {"Sint", "Sint: Crew", "Sint: Cast", "Sint notes"}


@pytest.mark.parametrize(
    ("file_name", "data", "expected_message"),
    [
        ("a.csv", b"title,body\nSint,A film", "no column named 'text'"),
        ("a.jsonl", b'{"body": "A film"}', "line 1: 'text' is missing"),
        ("a.md", b"# Only a heading\n", "contains no text"),
        ("a.txt", b"\xef\xbb\xbfcaf\xe9 au lait", "line 1: the text is not UTF-8"),
        ("a.pdf", b"%PDF", "is not a PDF"),
    ],
)
def test_corpus_error_names_the_cause(tmp_path, file_name, data, expected_message):
    with pytest.raises(DataError, match="does not exist"):
        CorpusRetriever(tmp_path / file_name)
    with pytest.raises(DataError, match=r"contains no \.pdf"):
        CorpusRetriever(tmp_path)
    (tmp_path / file_name).write_bytes(data)
    with pytest.raises(DataError, match=expected_message):
        CorpusRetriever(tmp_path / file_name)


def test_index_is_cached_until_a_file_changes(tmp_path, caplog):
    file = tmp_path / "sint.txt"
    file.write_text("Directed by Dick Maas.")
    assert search_corpus(tmp_path) == search_corpus(tmp_path)
    assert caplog.text.count("Indexing") == 1
    file.write_text("Directed by Dick Baas.")
    assert search_corpus(tmp_path)[0].text == "Directed by Dick Baas."
    assert [path.name for path in tmp_path.iterdir()] == ["sint.txt"]


def test_corpus_joins_wrapped_lines_and_logs_unsupported_files(tmp_path, caplog):
    text = "Sint is a Dutch film of horror and comedy, directed by\nDick Maas and released in\n2010.\n\n- Cast\n- Crew"
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.odt").touch()
    assert search_corpus(tmp_path)[0].text == text.replace("by\n", "by ")
    assert "Skipped 1 files" in caplog.text and "b.odt" in caplog.text


def test_search_boosts_entity_phrases_and_ignores_query_syntax(tmp_path):
    rows = ["Lives of Others", "Other Lives", "Lives and Lives", "Amélie"]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": f"{row} is a film."}) + "\n" for row in rows))
    with closing(CorpusRetriever(tmp_path / "a.jsonl")) as corpus:
        assert corpus.search_sync("Who directed Lives of Others?", 1)[0].text.startswith("Lives of")
        assert corpus.search_sync("-amelie NOT text:(", 1)[0].text.startswith("Amélie")

        @given(st.text())
        def check_result_count(query):
            assert len(corpus.search_sync(query, 2)) <= 2

        check_result_count()
