"""Literal checks that a passage names a question's subject, and has the names and numbers of an answer.

What a passage means, such as a negation or a condition, is judged by the `grounded` probe.
"""

import re
from collections.abc import Iterable, Sequence

from foreknow.protocol.schemas import Source
from foreknow.text.answer_terms import extract_answer_terms
from foreknow.text.normalization import is_number
from foreknow.text.passages import join_title_and_text
from foreknow.text.words import Entity, extract_entities, extract_keywords, extract_stems

_UNKNOWN_ANSWER_TERMS = extract_answer_terms("Unknown").terms  # what `ABSTAINING_PASSAGE_PROMPT` asks for
# A command-line option, or a name with an underscore.
_IDENTIFIER = re.compile(r"(?<![\w-])--[a-z][\w-]*|\b[A-Za-z][^\W_]*_\w+")
_ORDERED_LIST_MARKER = re.compile(r"^ *\d+[.)](?!\d)", re.MULTILINE)
# In prose, these number words are usually pronouns or discourse markers: "one of our blends", "First, pack it".
_NON_NUMERIC_NUMBER_WORD = re.compile(
    r"(?<!ty[ -])(?<!hundred and )\b(?:one(?=[,.!?]| (?:of|that|is|moment|more)\b)|first|second(?=,)|third(?=,))\b",
    re.IGNORECASE,
)
_REGION_SUFFIX = re.compile(r"(?:, (?:the )?[A-Z][^\W\d]*(?: [A-Z][^\W\d]*)*)+\.?$")  # ", Estonia"
_SEQUEL_SUFFIX = re.compile(r"[ -](?:\d|[IVX]{2,4})(?![\w.,]\w|\w)")  # " 2", " II"
_NAME_CONTINUATION = re.compile(rf"{_SEQUEL_SUFFIX.pattern}|:? (?:(?:of|the|and|in|to) )*[A-Z]")
_TITLE_AND_QUALIFIER = re.compile(r"(.*?)(?: \(([^()]+)\))?", re.DOTALL)  # "Ann Lee (singer)"
_ARTICLE_STEMS = frozenset(extract_stems("a an the"))
_MAX_NAME_GAP_TOKENS = 4  # allows middle names between the words of a name


def mentions_entities(passage: Source, entities: Sequence[Entity], require_all: bool) -> bool:
    """Return whether `passage` mentions `entities`. True if there are none.

    Every quoted title must be mentioned. Beyond that, any one entity suffices unless `require_all` is set.
    """
    text = join_title_and_text(passage)
    title_matches = [_mentions_quoted_title(text, entity.text) for entity in entities if entity.is_quoted]
    name_matches = [
        _mentions_name(passage.title or "", text, entity.text) for entity in entities if not entity.is_quoted
    ]
    if not all(title_matches):
        return False
    if require_all:
        return all(name_matches)
    return not entities or any(title_matches + name_matches)


def find_homonym_passages(passage: Source, candidates: Iterable[Source], question: str) -> list[Source]:
    """Return the `candidates` whose title differs from that of `passage` only in its parenthesized qualifier.

    "Ann Lee" and "Ann Lee (judge)" are homonyms of "Ann Lee (singer)", unless `question` disambiguates them by
    containing "singer".
    """
    name_stems, qualifier_stems = _parse_title(passage)
    question_stems = set(extract_stems(question))
    homonyms = []
    for candidate in candidates:
        candidate_name_stems, candidate_qualifier_stems = _parse_title(candidate)
        if (
            candidate_name_stems == name_stems
            and candidate_qualifier_stems != qualifier_stems
            and question_stems.isdisjoint(qualifier_stems - candidate_qualifier_stems)
        ):
            homonyms.append(candidate)
    return homonyms


def extract_supported_answer(passage: Source, question: str, answer: str, require_all_words: bool) -> str:
    """Return `answer` if its names, numbers and identifiers are in `passage` or `question`, or else "".

    A model may append a location's region from memory ("Tartu, Estonia"). The answer is then returned without it.

    Args:
        require_all_words: Whether that applies to every keyword, because no probe will check the answer.
    """
    answer = answer.strip()
    candidates = [answer]
    if region_match := _REGION_SUFFIX.search(answer):
        candidates.append(answer[: region_match.start()])
    return next((text for text in candidates if _is_answer_literal(passage, question, text, require_all_words)), "")


def contains_answer(reply: str, answer: str) -> bool:
    """Return whether `reply` has every keyword of the short `answer`."""
    answer_terms = extract_answer_terms(answer)
    return (answer_terms.keywords or answer_terms.terms) <= extract_answer_terms(reply).terms


def has_unsupported_literals(reply: str, texts: Iterable[str]) -> bool:
    """Return whether `reply` has a number or an identifier that is in none of `texts`. List markers are ignored."""
    text = "\n".join(texts)
    numbers = _extract_numbers(_NON_NUMERIC_NUMBER_WORD.sub("", _ORDERED_LIST_MARKER.sub("", reply)))
    return _has_unsupported_identifiers(reply, text) or bool(numbers and numbers - extract_answer_terms(text).terms)


def extract_entity_terms(text: str) -> set[str]:
    """Return the numbers in `text` and the terms of its named entities."""
    terms = _extract_numbers(text)
    for entity in extract_entities(text):
        terms |= extract_answer_terms(entity.text).terms
    return terms


def _is_answer_literal(passage: Source, question: str, answer: str, require_all_words: bool) -> bool:
    passage_text, answer_terms = join_title_and_text(passage), extract_answer_terms(answer)
    if answer_terms.terms <= _UNKNOWN_ANSWER_TERMS or _has_unsupported_identifiers(answer, passage_text):
        return False
    passage_terms = extract_answer_terms(passage_text).terms
    # A demonym supports its country: "Korean" supports "Korea".
    passage_terms |= {term[:-1] for term in passage_terms if term.endswith("an")}
    content_terms = answer_terms.terms if require_all_words and not answer_terms.keywords else answer_terms.keywords
    novel_terms = content_terms - extract_answer_terms(question).terms
    unsupported_terms = novel_terms - passage_terms
    # With the prefix, a first word such as "Tartu" does not start a sentence, so it can be a name.
    if not unsupported_terms.isdisjoint(extract_entity_terms(f"as {answer}" if answer.istitle() else answer)):
        return False
    if not require_all_words:
        return True
    if not novel_terms:  # Only a choice between alternatives can be answered with the question's words alone.
        return " or " in question
    return len(unsupported_terms) <= any(map(is_number, novel_terms))  # A number's unit may be spelled out.


def _has_unsupported_identifiers(reply: str, text: str) -> bool:
    return not set(_IDENTIFIER.findall(reply.casefold())) <= set(_IDENTIFIER.findall(text.casefold()))


def _extract_numbers(text: str) -> set[str]:
    return set(filter(is_number, extract_answer_terms(text).terms))


def _parse_title(passage: Source) -> tuple[list[str], set[str]]:
    """Return the stems of the title of `passage` without its parenthesized qualifier, and those of the qualifier."""
    match = _TITLE_AND_QUALIFIER.fullmatch(passage.title or "")
    if not match:
        return [], set()
    return extract_stems(match[1]), set(extract_stems(match[2] or ""))


def _mentions_name(passage_title: str, text: str, name: str) -> bool:
    """Return whether the keywords of `name` occur within one window of `text`, in any order.

    False if `name` only occurs as the prefix of a sequel's name, or of the longer name in `passage_title`.
    """
    name_keywords, text_stems = set(extract_keywords(name)), extract_stems(text)
    window_size = len(extract_stems(name)) + _MAX_NAME_GAP_TOKENS
    has_matching_window = any(
        name_keywords.issubset(text_stems[index : index + window_size])
        for index, stem in enumerate(text_stems)
        if stem in name_keywords
    )
    title_extends_name = len(name_keywords) > 1 and passage_title.casefold().startswith(f"{name} ".casefold())
    suffix_pattern = _NAME_CONTINUATION if title_extends_name else _SEQUEL_SUFFIX
    return has_matching_window and not _occurs_only_as_prefix(text, name, suffix_pattern)


def _mentions_quoted_title(text: str, title: str) -> bool:
    """Return whether `title` occurs in `text` as a phrase, and not only as the prefix of a longer title."""
    title_stems = extract_stems(title)
    if len(title_stems) > 1 and title_stems[0] in _ARTICLE_STEMS:  # A leading "The" is often omitted.
        title_stems = title_stems[1:]
    has_phrase = f" {' '.join(title_stems)} " in f" {' '.join(extract_stems(text))} "
    return has_phrase and not _occurs_only_as_prefix(text, title, _NAME_CONTINUATION)


def _occurs_only_as_prefix(text: str, name: str, suffix_pattern: re.Pattern[str]) -> bool:
    """Return whether `name` occurs in `text` and `suffix_pattern` follows each occurrence, as in "Rocky II"."""
    occurrences = list(re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE))
    return bool(occurrences) and all(suffix_pattern.match(text, occurrence.end()) for occurrence in occurrences)
