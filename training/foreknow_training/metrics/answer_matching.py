"""Alias matching: an answer is correct if it asserts a reference answer, as whole tokens or in an equivalent form."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow.text.normalization import NormalizedText
from foreknow_training.metrics.reference_answers import (
    Reference,
    Tokens,
    find_entity,
    normalize_answer,
    parse_reference,
)

logger = logging.getLogger(__name__)

_MAX_REFERENCE_WORDS = 12
MAX_MEDIAN_REFERENCE_WORDS = 5
_MAX_DROPPED_FRACTION = 0.001  # of a file's rows; so few overlong references don't justify rejecting the file

# Next to one of these, a reference is part of another name: West Virginia, Old English, C sharp, Rocky II.
_NAME_PREFIXES = re.compile(r"north|south|east|west|new|old|middle|non|anti|vice")
_NAME_SUFFIXES = re.compile(r"sharp|flat|ii|iii|iv|vi{1,3}|ix")
# In a sentence, the phrase that answers is delimited by these or by punctuation.
_LINKING_WORDS = frozenset({"is", "was", "are", "were", "in", "at", "on", "by", "from", "called", "but", "not"})
_ALTERNATIVE_SEPARATOR = re.compile(r"(?<=[^\s,]) or ")
_NUMBER_LIST = re.compile(r"\d+(?:, \d+)+\.?")


def is_answer_correct(answer: str, references: Sequence[str]) -> bool:
    """Return whether `answer` asserts one of `references` or an equivalent of it.

    Case, accents, articles and the notation of numbers and dates are ignored. A reference doesn't count where it is
    negated, is part of a longer name, or is offered together with an incorrect alternative.

    Raises:
        TypeError: `references` is a single string.
    """
    if isinstance(references, str):
        raise TypeError("references must be a sequence of strings, not a str")
    if is_exact_match(answer, references):
        return True
    parsed_references = list(map(parse_reference, references))
    alternatives = answer.split(", ") if _NUMBER_LIST.fullmatch(answer) else _ALTERNATIVE_SEPARATOR.split(answer)
    if len(alternatives) == 1:
        return _asserts_reference(normalize_answer(answer), parsed_references)
    # An answer with alternatives is correct only if each one is, unless the "or" belongs to the reference.
    compound_references = [reference for reference in parsed_references if "or" in reference.tokens]
    return _asserts_reference(normalize_answer(answer), compound_references) or all(
        _asserts_reference(normalize_answer(alternative), parsed_references) for alternative in alternatives
    )


def is_exact_match(answer: str, references: Sequence[str]) -> bool:
    """Return whether `answer` equals one of `references` after normalization."""
    tokens = normalize_answer(answer).tokens
    return bool(tokens) and any(tokens == normalize_answer(reference).tokens for reference in references)


def contains_reference(text: str, references: Sequence[str]) -> bool:
    """Return whether one of `references` occurs in `text`, even if negated. Use it for passages and questions."""
    spellings = [spelling for reference in references for spelling in parse_reference(reference).spellings]
    return any(_find_spans(normalize_answer(text), spellings))


def is_equivalent_answer(answer: str, other_answer: str) -> bool:
    """Return whether either of two model answers is correct with the other as its reference."""
    return (
        answer == other_answer or is_answer_correct(answer, [other_answer]) or is_answer_correct(other_answer, [answer])
    )


def _asserts_reference(answer: NormalizedText, references: Sequence[Reference]) -> bool:
    entities = {reference.entity for reference in references} - {None}
    if entities and (entity := find_entity(answer.tokens)):  # "Equatorial Guinea" is not "Guinea".
        return entity in entities
    phrase_by_end = dict(_split_phrases(answer))
    phrases = {answer.tokens, *phrase_by_end.values()}
    # Only the end of the first clause may be a shortened name: in "Cairns, Australia", the rest qualifies it.
    main_phrase = phrase_by_end.get(min(answer.boundaries - {0}, default=0), ())
    return any(
        _is_asserted(answer, reference.spellings, reference.starts_with_a)
        or (reference.list_items and all(_is_asserted(answer, [item]) for item in reference.list_items))
        or answer.tokens == reference.unqualified_tokens
        or any(map(reference.is_equivalent, phrases))
        or reference.is_same_person(main_phrase)
        for reference in references
    )


def _is_asserted(answer: NormalizedText, spellings: Sequence[Tokens], starts_with_a: bool = False) -> bool:
    """Return whether one of `spellings` occurs in `answer`, neither negated nor as part of another name."""
    for start, end in _find_spans(answer, spellings):
        previous_token = "" if start in answer.boundaries else answer.tokens[start - 1]
        next_token = "" if end in answer.boundaries else answer.tokens[end]
        # "B Block" is not "A Block".
        is_other_letter = starts_with_a and re.fullmatch("[b-rt-z]", previous_token)
        is_other_name = (
            _NAME_PREFIXES.fullmatch(previous_token) or _NAME_SUFFIXES.fullmatch(next_token) or is_other_letter
        )
        if not is_other_name and not answer.is_negated(start, end):
            return True
    return False


def _find_spans(text: NormalizedText, spellings: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Yield the token range of each occurrence. Substring search keeps this linear in the length of `text`."""
    if not (candidates := [spelling for spelling in spellings if spelling and spelling[0] in text.tokens]):
        return
    joined_tokens = f" {' '.join(text.tokens)} "
    offsets = accumulate((len(token) + 1 for token in text.tokens), initial=0)
    index_by_offset = {offset: index for index, offset in enumerate(offsets)}
    for spelling in candidates:
        substring, offset = f" {' '.join(spelling)} ", 0
        while (offset := joined_tokens.find(substring, offset)) >= 0:
            yield index_by_offset[offset], index_by_offset[offset] + len(spelling)
            offset += len(substring) - 1


def _split_phrases(answer: NormalizedText) -> Iterator[tuple[int, Tokens]]:
    """Split the clauses of `answer` at linking words, and yield the end index and tokens of each affirmed part."""
    link_indices = {index for index, token in enumerate(answer.tokens) if token in _LINKING_WORDS}
    for start, end in pairwise(sorted(answer.boundaries | link_indices | {index + 1 for index in link_indices})):
        if start not in link_indices and not answer.is_negated(start, end):
            yield end, answer.tokens[start:end]


def filter_alias_gradable(questions: Sequence[Question]) -> list[Question]:
    """Drop the questions of one file whose references are too long for alias matching.

    A short answer never contains a whole sentence, so every answer to such a question would be graded incorrect.

    Raises:
        DataError: The median reference is too long, or more than `_MAX_DROPPED_FRACTION` of the rows would be dropped.
    """
    # The word count of each question's shortest reference, or 0 if it has none.
    word_counts = [min((len(answer.split()) for answer in question.answers), default=0) for question in questions]
    remedy = "Provide short reference answers, or grade with --judge URL"
    if any(word_counts) and median(filter(None, word_counts)) > MAX_MEDIAN_REFERENCE_WORDS:
        raise DataError(
            f"Most answers in {questions[0].dataset_name!r} have over {MAX_MEDIAN_REFERENCE_WORDS} words, which is "
            f"too long for alias matching. {remedy}"
        )
    overlong_indices = [index for index, word_count in enumerate(word_counts) if word_count > _MAX_REFERENCE_WORDS]
    if overlong_indices:
        first_index = overlong_indices[0]
        problem = (
            f"{questions[first_index].location}: its shortest answer has {word_counts[first_index]} words, and the "
            f"limit for alias matching is {_MAX_REFERENCE_WORDS}. Rows over the limit: {len(overlong_indices)}"
        )
        if len(overlong_indices) > _MAX_DROPPED_FRACTION * len(questions):
            raise DataError(f"{problem}. {remedy}")
        logger.warning("%s, which are skipped", problem)
    return [
        question
        for question, word_count in zip(questions, word_counts, strict=True)
        if word_count <= _MAX_REFERENCE_WORDS
    ]
