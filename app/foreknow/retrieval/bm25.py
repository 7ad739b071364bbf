"""The BM25 model of a corpus: its tantivy schema, the conversion of chunks to documents, and the search."""

import math
import re
from collections.abc import Iterable, Sequence

import xxhash
from tantivy import Document, Index, Occur, Query, SchemaBuilder, Searcher

from foreknow.protocol.schemas import Source
from foreknow.text.passages import join_title_and_text
from foreknow.text.words import (
    ANALYZER,
    append_camel_case_parts,
    extract_entities,
    extract_identifiers,
    extract_keywords,
    extract_stems,
)

SCHEMA_VERSION = 2  # Part of the index's cache key. Increment it when the schema or the tokenization changes.
FILE_FIELD = "file"  # identifies the file of a chunk, for deletion and filtering
SCHEMA = (
    SchemaBuilder()
    .add_text_field("title", tokenizer_name="words")
    .add_text_field("text", tokenizer_name="words")
    .add_text_field("identifiers", tokenizer_name="raw", index_option="basic")
    .add_text_field(FILE_FIELD, tokenizer_name="raw", index_option="basic")
    .add_unsigned_field("document_hash", indexed=True)
    .add_unsigned_field("chunk_hash", fast=True)
    .add_bytes_field("source", stored=True)
    .build()
)
_FIELD_WEIGHTS = {"text": 1, "title": 0.75}
_IDENTIFIER_WEIGHT = 3
_COMPOUND_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)+|\w(?:\.\w)+")  # may be prose: "read-only", "e.g."
_MAX_KEYWORDS = 32
_MAX_PHRASES = 4  # of entities, and of identifiers
_MIN_COVERAGE = 0.15
_MAX_COVERED_KEYWORDS = 4


def register_analyzers(index: Index) -> None:
    """Register the tokenizers that `SCHEMA` names. tantivy does not store them with the index."""
    index.register_tokenizer("words", ANALYZER)


def build_index_document(chunk: Source, file_term: str) -> Document:
    """Return the tantivy document of `chunk`, with `file_term` as the value of `FILE_FIELD`."""
    serialized_chunk = chunk.model_dump_json().encode()
    document = Document(
        title=append_camel_case_parts(chunk.title or ""),
        text=append_camel_case_parts(chunk.text),
        identifiers=extract_identifiers(join_title_and_text(chunk)),
        file=file_term,
        source=serialized_chunk,
    )
    document.add_unsigned("document_hash", _hash_document(chunk))
    document.add_unsigned("chunk_hash", xxhash.xxh32_intdigest(serialized_chunk))
    return document


def search_chunks(searcher: Searcher, text: str, top_k: int, excluded_files: Sequence[str] = ()) -> list[Source]:
    """Return those of the `top_k` chunks by BM25 score that pass the cutoff.

    Args:
        excluded_files: Values of `FILE_FIELD` whose chunks are not returned.
    """
    keywords = extract_keywords(append_camel_case_parts(text))[:_MAX_KEYWORDS]
    phrases = [[keyword] for keyword in keywords]
    phrases += [extract_stems(entity.text) for entity in extract_entities(text)[:_MAX_PHRASES]]
    identifiers, identifier_queries = [], []
    for identifier in extract_identifiers(text)[:_MAX_PHRASES]:
        if len(stems := extract_stems(identifier)) > 1:  # The phrase also matches other separators.
            phrases.append(stems)
        if not _COMPOUND_WORD.fullmatch(identifier):
            identifiers.append(identifier)
            identifier_queries.append(_build_identifier_query(searcher, identifier, stems))
    query = _build_query(phrases).or_should_match(*identifier_queries)
    if excluded_files:
        query = query.and_must_not_match(Query.term_set_query(SCHEMA, FILE_FIELD, list(excluded_files)))
    chunks = [read_chunk(searcher.doc(address)) for _, address in searcher.search(query, top_k, count=False).hits]
    return _apply_cutoff(searcher, keywords, identifiers, chunks)


def sample_chunks(searcher: Searcher, sample_size: int) -> list[Source]:
    """Return a uniform sample of the chunks, which depends only on their content."""
    hits = searcher.search(Query.all_query(), sample_size, count=False, order_by_field="chunk_hash").hits
    return [read_chunk(searcher.doc(address)) for _, address in hits]


def is_word_in_document(searcher: Searcher, word: str, chunk: Source) -> bool:
    """Return whether `word` occurs in any chunk of the document that `chunk` is part of."""
    document_query = Query.term_query(SCHEMA, "document_hash", _hash_document(chunk))
    query = document_query.and_must_match(_build_query([stem] for stem in extract_stems(word)))
    return bool(searcher.search(query, 1, count=False).hits)


def _hash_document(chunk: Source) -> int:
    """Return an identifier of the chunk's document: a file, or the rows of a table that share a URL or a title."""
    return xxhash.xxh32_intdigest(((chunk.url or "").partition("#")[0] or chunk.title or chunk.text).encode())


def read_chunk(document: Document) -> Source:
    """Return the chunk that `build_index_document` stored in `document`."""
    return Source.model_validate_json(document["source"][0])


def _build_query(phrases: Iterable[list[str]]) -> Query:
    """Build a disjunction of stem sequences. It is not parsed, so no input is interpreted as query syntax."""
    return Query.boolean_query(
        [
            (Occur.Should, Query.boost_query(_build_phrase_query(field, phrase), weight))
            for phrase in phrases
            for field, weight in _FIELD_WEIGHTS.items()
        ]
    )


def _build_identifier_query(searcher: Searcher, identifier: str, stems: Iterable[str]) -> Query:
    """Score an exact match of `identifier` so that it outranks a chunk that has only its `stems`."""
    score = _IDENTIFIER_WEIGHT * sum(_compute_idf(searcher, stem) for stem in stems)
    return Query.const_score_query(Query.term_query(SCHEMA, "identifiers", identifier, "basic"), score)


def _build_phrase_query(field: str, stems: list[str]) -> Query:
    if len(stems) == 1:  # tantivy's phrase query requires at least two terms.
        return Query.term_query(SCHEMA, field, stems[0], "freq")
    return Query.phrase_query(SCHEMA, field, list(stems))


def _apply_cutoff(
    searcher: Searcher, keywords: Sequence[str], identifiers: Sequence[str], chunks: Sequence[Source]
) -> list[Source]:
    """Keep the chunks that contain one of `identifiers`, or `_MIN_COVERAGE` of the IDF mass of `keywords`.

    Unlike a BM25 score, this ratio does not grow with the corpus. The mass is that of the `_MAX_COVERED_KEYWORDS`
    rarest keywords, so that the other words of a long message don't raise the cutoff.
    """
    idf_by_keyword = {keyword: _compute_idf(searcher, keyword) for keyword in keywords}
    min_mass = _MIN_COVERAGE * sum(sorted(idf_by_keyword.values())[-_MAX_COVERED_KEYWORDS:])

    def passes_cutoff(text: str) -> bool:
        stems = set(extract_stems(append_camel_case_parts(text)))
        mass = sum(idf for keyword, idf in idf_by_keyword.items() if keyword in stems)
        return mass >= min_mass or not set(identifiers).isdisjoint(extract_identifiers(text))

    return [chunk for chunk in chunks if passes_cutoff(join_title_and_text(chunk))]


def _compute_idf(searcher: Searcher, keyword: str) -> float:
    """Return BM25's inverse document frequency. An absent `keyword` has that of one that occurs in one chunk."""
    chunk_count = max(1, *(searcher.doc_freq(field, keyword) for field in _FIELD_WEIGHTS))
    return math.log((searcher.num_docs + 1) / (chunk_count + 0.5))
