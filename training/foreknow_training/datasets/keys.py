"""Hash keys of questions and subjects, and the deduplication and train/test split that they define."""

import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow_training.datasets.frozen_normalization import normalize_for_split_v1

logger = logging.getLogger(__name__)

TEST_FRACTION = 0.3

_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"))
# A symbol that can change a question's meaning, and the next character: "-5 times 3" is not "5 times -3".
_SIGNIFICANT_SYMBOL = re.compile(
    r"""(
        [^\w\s.,;:?!'"()\-\u2018-\u201f\u2026¿¡«»\u0300-\u036f\u060c\u061f\u3001-\u300f\uff01\uff0c\uff1f]
        | [_⁰¹²³⁴-⁹]
        | (?<![^\W\d]{2})- | -(?=\s+\d)  # a sign or an operator, but no hyphen after a word
        | (?<![^\W\d])\.(?=\d) | (?<=\d):(?=\d) | (?<=\d)[!)] | \((?=[\d(-]|\w\b) | '(?=\()
        | (?<=['"\u2018\u201c])[.,;:?!()]+(?=['"\u2019\u201d])  # quoted punctuation
        | (?<=\s)[.,;:?!]+(?=\s+\w)
    )(?=\s*(\w?))""",
    re.VERBOSE,
)


def compute_digest(*parts: object) -> str:
    """Hash JSON-serializable values to 16 hexadecimal digits. Digests are stored, so this must never change."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def merge_questions(question_lists: Iterable[Sequence[Question]], limit: int | None = None) -> list[Question]:
    """Interleave the lists, so that the first `limit` questions come from all of them, and merge duplicates.

    A merged question has the references of all its duplicates. Duplicates with conflicting labels are dropped.

    Raises:
        DataError: An invented or unknowable question has a reference, or duplicates disagree on `invented`.
    """
    question_by_key: dict[tuple[str, bool | None], Question] = {}
    conflict_locations = {}
    for question in (row for rows in zip_longest(*question_lists) for row in rows if row):
        if question.answers and question.invented:
            raise DataError(f"{question.location}: a question about an invented subject can't have an answer")
        if question.is_unknowable and (question.answers or question.correct):
            raise DataError(f"{question.location}: 'unknowable' is true, so no answer can be correct")
        # Duplicates that the input assigns to both sides of the split stay separate, so that the audit reports them.
        key = compute_question_key(question), question.held_out
        if first := question_by_key.get(key):
            if first.invented != question.invented:
                raise DataError(
                    f"{question.location}: 'invented' is {str(question.invented).lower()}, "
                    f"but {str(first.invented).lower()} for the same question at {first.location}"
                )
            if {first.correct, question.correct} == {True, False} or first.is_unknowable != question.is_unknowable:
                conflict_locations[key] = f"{first.location} and {question.location}"
            question_by_key[key] = replace(first, answers=tuple(dict.fromkeys(first.answers + question.answers)))
        elif limit is None or len(question_by_key) < limit:
            question_by_key[key] = question
    if conflict_locations:
        logger.warning(
            "Skipped %d questions whose duplicates have conflicting labels (first: %s)",
            len(conflict_locations),
            next(iter(conflict_locations.values())),
        )
    # An explicit `held_out` on one row also applies to the rows of the same subject that have none.
    held_out_by_subject = {
        compute_subject_key(question): question.held_out
        for question in question_by_key.values()
        if question.held_out is not None
    }
    return [
        replace(question, held_out=held_out_by_subject.get(compute_subject_key(question)))
        if held_out_by_subject and question.held_out is None
        else question
        for key, question in question_by_key.items()
        if key not in conflict_locations
    ]


def compute_question_key(question: Question) -> str:
    """Compute the deduplication key, which ignores case, accents, articles and sentence punctuation.

    Unlike `compute_text_key`, it distinguishes operators, signs and symbols. It is never stored.
    """
    text = unicodedata.normalize("NFC", question.text).translate(_DASHES).casefold()
    return compute_digest(normalize_for_split_v1(question.text), _SIGNIFICANT_SYMBOL.findall(text))


def compute_text_key(question: Question) -> str:
    """Compute the stored hash of a question, as in `Probe.fitted_row_hashes`.

    It ignores operators, so use `compute_question_key` to find duplicates.
    """
    return compute_digest(normalize_for_split_v1(question.text))


def compute_subject_key(question: Question) -> str:
    """Compute the group key: rows that share it are on the same side of every split."""
    return compute_digest(normalize_for_split_v1(question.subject or question.original_text or question.text))


def is_held_out(question: Question) -> bool:
    """Return whether the question is in the test set.

    Without an explicit `held_out`, this depends only on the subject's hash, so adding data never moves a subject.
    """
    if question.held_out is not None:
        return question.held_out
    return int(compute_subject_key(question), 16) < TEST_FRACTION * 16**16
