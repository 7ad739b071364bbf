"""Grading of a reply by its answer and its sources."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal

import xxhash
from pydantic import BaseModel

from benchmarks.quality.documents.questions import DocumentQuestion
from benchmarks.quality.reply_cache import Reply
from benchmarks.workloads.document_sets import DOCUMENTS_DIRECTORY, contains_quote
from foreknow.protocol.schemas import Source
from foreknow_training.metrics.answer_matching import contains_reference

type Verdict = Literal["right", "wrong", "abstained"]

_LABELS_PATH = DOCUMENTS_DIRECTORY / "reply_labels.jsonl"
_ABSTENTION = re.compile(r"[^.\n]*\bI (don['\u2019]t|do not) know\b", re.IGNORECASE)  # in the first sentence
_POLARITY = re.compile(r"\W*(yes|no)\b", re.IGNORECASE)
_PLAIN_WORDS = re.compile(r"[^\W_]{2,}( [^\W_]+)*|\d")
_LIST_NUMBER = re.compile(r"^\s*\d+[.)] (?=\S)", re.MULTILINE)
# Such as `--max-size`, `max_size` or `1.2.3`, whose parts are not words.
_COMPOUND_TOKEN = re.compile(r"(?<!\w)--?\w[\w-]*|\w+(?:[_.]\w+)+")


class ReplyLabel(BaseModel):
    """One line of reply_labels.jsonl: a model-labelled verdict on the text of a reply, regardless of its sources."""

    key: str
    verdict: Verdict


def load_reply_labels() -> dict[str, Verdict]:
    """Return the model-labelled verdicts by `compute_label_key`. The file is optional."""
    lines = _LABELS_PATH.read_text(encoding="utf-8").splitlines() if _LABELS_PATH.exists() else []
    return {label.key: label.verdict for label in map(ReplyLabel.model_validate_json, lines)}


def compute_label_key(question: DocumentQuestion, reply: Reply) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([question.text, reply.answer]).encode())


def grade_reply(question: DocumentQuestion, reply: Reply, labels: Mapping[str, Verdict]) -> Verdict:
    """Return the verdict on `reply`. An entry of `labels` overrides `grade_answer`, but not the source check."""
    verdict = labels.get(compute_label_key(question, reply)) or grade_answer(question, reply.answer)
    if verdict == "right" and not any(is_supporting_source(question, source) for source in reply.sources):
        return "wrong"
    return verdict


def grade_answer(question: DocumentQuestion, answer: str | None) -> Verdict:
    """Grade the text of a reply by string matching. Every answer to an unanswerable question is wrong."""
    if answer is None or _ABSTENTION.match(answer):
        return "abstained"
    if question.type == "yes_no":
        polarity = _POLARITY.match(answer)
        is_right = polarity is not None and [[polarity[1].lower()]] == question.answers
    else:
        is_right = contains_answer_groups(_LIST_NUMBER.sub("", answer), question.answers)
    return "right" if is_right else "wrong"


def is_supporting_source(question: DocumentQuestion, source: Source) -> bool:
    """Return whether `source` contains an evidence quote or, unless the answer is yes or no, the whole answer."""
    text = f"{source.title or ''}\n{source.text}"
    if any(contains_quote(text, evidence.quote) for evidence in question.evidence):
        return True
    return question.type != "yes_no" and contains_answer_groups(text, question.answers)


def contains_answer_groups(text: str, groups: Sequence[Sequence[str]]) -> bool:
    """Return whether there are `groups`, and `text` contains an alternative of each."""
    return bool(groups) and all(any(_contains_alternative(text, item) for item in group) for group in groups)


def _contains_alternative(text: str, alternative: str) -> bool:
    """Match plain words and numbers in any notation, and anything else literally.

    A literal is not part of a longer identifier or number. Its case matters only if it has one letter, as `-k` does.
    """
    if _PLAIN_WORDS.fullmatch(alternative) and contains_reference(_COMPOUND_TOKEN.sub(";", text), [alternative]):
        return True
    pattern = re.escape(alternative)
    if re.match(r"[\w-]", alternative):
        pattern = rf"(?<!\w)(?<!\w-)(?<!-(?=-))(?<!\d[.,](?=\d)){pattern}"
    if re.search(r"\w$", alternative):
        pattern += r"(?!-?\w)(?!(?<=\d)[.,]\d)"
    is_single_letter = sum(map(str.isalnum, alternative)) == 1
    return re.search(pattern, text, re.NOFLAG if is_single_letter else re.IGNORECASE) is not None
