"""Detection of a corpus's subject: the name of the product or company that all of its documents are about."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache

from spellchecker import SpellChecker
from tantivy import Searcher

from foreknow.protocol.schemas import Source
from foreknow.retrieval.bm25 import is_word_in_document, sample_chunks
from foreknow.text.passages import join_title_and_text
from foreknow.text.words import STOP_WORDS

_SAMPLE_SIZE = 300
_MIN_CHUNK_SHARE = 0.1
_MIN_CHUNK_COUNT = 20
_MIN_CHUNK_COUNT_WITH_TITLE = 3  # for a word that is in a top-level title
_MIN_DOCUMENT_SHARE = 2 / 3  # Above a half, so that the manuals of two products have no subject.
_MIN_RELATIVE_CHUNK_COUNT = 0.7  # to the most frequent name; excludes related names, such as that of a protocol
# A name that is also an English word must be in a top-level title, and reach these shares.
_MIN_ENGLISH_CHUNK_SHARE = 0.2
_MIN_PROPER_NOUN_SHARE = 0.25
# A word that is not part of an identifier or a path, unlike in "acme.conf", "acme-cli" or "/etc/acme".
_WORD = re.compile(r"(?<![\w./-])[^\W\d_][^\W_]*+(?![./-]?\w)")
_MID_SENTENCE_WORD = re.compile(rf"\b([a-z]+),? (?=({_WORD.pattern}))")
_ARTICLES = frozenset({"a", "an", "the"})


def detect_subject_names(searcher: Searcher) -> frozenset[str]:
    """Return the case-folded words that name the subject of the indexed corpus. An encyclopedia has none.

    Such a word is a name, is frequent, and occurs in the documents that make up most of the corpus.
    """
    chunks = sample_chunks(searcher, _SAMPLE_SIZE)
    chunk_counts = Counter(word for chunk in chunks for word in _extract_words(join_title_and_text(chunk)))
    title_words = {word for chunk in chunks for word in _extract_words((chunk.title or "").partition(": ")[0])}
    proper_nouns = _find_proper_nouns(chunks) & title_words

    def is_frequent_name(word: str, chunk_count: int) -> bool:
        min_chunk_count = _MIN_CHUNK_COUNT_WITH_TITLE if word in title_words else _MIN_CHUNK_COUNT
        if chunk_count < max(min_chunk_count, _MIN_CHUNK_SHARE * len(chunks)):
            return False
        if word in proper_nouns and chunk_count >= _MIN_ENGLISH_CHUNK_SHARE * len(chunks):
            return True
        return word not in _load_english_dictionary()

    name_counts = {word: count for word, count in chunk_counts.items() if is_frequent_name(word, count)}
    min_count = _MIN_RELATIVE_CHUNK_COUNT * max(name_counts.values(), default=0)
    return frozenset(
        name
        for name, count in name_counts.items()
        if count >= min_count
        and sum(is_word_in_document(searcher, name, chunk) for chunk in chunks) >= _MIN_DOCUMENT_SHARE * len(chunks)
    )


def find_names(text: str, names: Collection[str]) -> list[str]:
    """Return the unique words of `text`, as they are spelled there, that are among the case-folded `names`."""
    return list(dict.fromkeys(word for word in _WORD.findall(text) if word.casefold() in names))


def remove_names(text: str, names: Collection[str]) -> str:
    """Remove the words that `find_names` returned from `text`."""
    return _WORD.sub(lambda match: "" if match[0] in names else match[0], text)


def _extract_words(text: str) -> set[str]:
    return set(map(str.casefold, _WORD.findall(text))) - STOP_WORDS


def _find_proper_nouns(chunks: Sequence[Source]) -> set[str]:
    """Return the case-folded words that are often capitalized in mid-sentence, without an article before them."""
    total_counts, proper_noun_counts = Counter[str](), Counter[str]()
    for chunk in chunks:
        for previous_word, word in _MID_SENTENCE_WORD.findall(chunk.text):
            total_counts[word.casefold()] += 1
            proper_noun_counts[word.casefold()] += word[0].isupper() and previous_word not in _ARTICLES
    return {word for word, count in total_counts.items() if proper_noun_counts[word] >= _MIN_PROPER_NOUN_SHARE * count}


@cache
def _load_english_dictionary() -> SpellChecker:
    return SpellChecker("en")
