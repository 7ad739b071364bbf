"""Parsing of chat messages into the question to score, its history, and the caller's context documents."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from foreknow.core.messages import Message, Turn, find_request_indices
from foreknow.protocol.schemas import Source
from foreknow.retrieval.evidence import mentions_entities
from foreknow.text.dates import has_date_conflict
from foreknow.text.passages import join_title_and_text, split_sentences
from foreknow.text.words import Entity, extract_entities, extract_keywords

_MAX_QUESTION_CHARACTERS = 300  # including a short preamble; also limits each text in the history
_MAX_CANDIDATE_CHARACTERS = 600
_MAX_HISTORY_TURNS = 2
# Each candidate costs a prefill. Users put a question at the start or the end, and templates mark one in between.
_LEADING_CANDIDATE_COUNT, _MARKED_CANDIDATE_COUNT, _TRAILING_CANDIDATE_COUNT = 2, 3, 3
_MIN_QUESTION_SCORE = 0.5
_SCORE_TOLERANCE = 0.05  # Candidates this close to the highest score are tied.
_MARKUP_TAG = re.compile(r"<(?P<slash>/?)(?P<name>[A-Za-z][\w:.-]{0,40})(?:\s[^<>]{0,200})?>")
_FIELD_LABEL = re.compile(r"\w+(?: \w+)?:(?:\s+|$)")
_ELLIPTICAL_FOLLOW_UP = re.compile(
    r"\W*(?:(?:ok|okay|so|but)\W+)?(?:and|what about|how about|same for)\b", re.IGNORECASE
)
_PRONOUN = re.compile(r"\b(?:he|she|it|they|him|her|them|his|its|their|there|that|this|those|these)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Conversation:
    """A question and its context.

    Attributes:
        question: The text that is scored and used for retrieval. It may include a short preamble.
        history: The most recent turns. Empty unless `question` may refer to them.
        documents: Texts from the system and user messages that may contain the answer.
        extracted_question: `question` without its preamble, which is in `documents`.
        has_inline_context: Whether the request contains text in addition to `question`.
    """

    question: str
    history: tuple[Turn, ...] = ()
    documents: tuple[Source, ...] = ()
    extracted_question: str = ""
    has_inline_context: bool = False

    @classmethod
    def from_messages(cls, messages: Sequence[Message], question: str | None = None) -> Self:
        """Parse `messages`. The request is the text of the user messages after the last assistant message.

        Args:
            question: One of `list_question_candidates(messages)`, or None for the whole request.
        """
        request_indices = set(find_request_indices(messages))
        other_messages = [message for index, message in enumerate(messages) if index not in request_indices]
        request_text = _extract_request_text(messages)
        extracted_question = request_text if question is None else question
        question = _prepend_preamble(extracted_question, request_text)
        return cls(
            question=question,
            history=_extract_history(other_messages) if _may_refer_to_earlier_text(question) else (),
            documents=_extract_documents(other_messages, inline_context=request_text.replace(extracted_question, "")),
            extracted_question=extracted_question,
            has_inline_context=question != request_text,
        )

    def normalize_questions(self, normalize_question: Callable[[str], str]) -> Self:
        """Return a copy with `normalize_question` applied to the current question and those in `history`."""
        return replace(
            self,
            history=tuple(Turn(normalize_question(turn.question), turn.answer) for turn in self.history),
            question=normalize_question(self.question),
            extracted_question=normalize_question(self.extracted_question),
        )

    @property
    def retrieval_query(self) -> str:
        """A self-contained search query: `question`, extended with the parts of `history` that it refers to."""
        if not self.history:
            return self.question
        if _ELLIPTICAL_FOLLOW_UP.match(self.question) and extract_entities(self.question):
            # "And Amsterdamned?" repeats the previous question about a different entity.
            previous_question = self.history[-1].question
            for entity in extract_entities(previous_question):
                previous_question = previous_question.replace(entity.text, "")
            return f"{self.question} {previous_question}"
        return " ".join([self.question, *(f"({entity.text})" for entity in self._extract_history_entities())])

    def is_passage_relevant(
        self, passage: Source, require_all_entities: bool, implied_names: Sequence[str] = ()
    ) -> bool:
        """Return whether `passage` matches the dates and mentions the entities of the question.

        A question without entities inherits those of `history`, unless it has no pronoun and `passage` is untitled
        or shares a title keyword with it. `implied_names` count as mentioned, since the whole corpus is about them.
        """
        passage = passage.model_copy(update={"text": "\n".join([passage.text, *implied_names])})
        if has_date_conflict(self.question, join_title_and_text(passage)):
            return False
        if entities := extract_entities(self.question):
            return mentions_entities(passage, entities, require_all_entities)
        question_keywords = set(extract_keywords(self.question))
        matches_topic = not passage.title or not question_keywords.isdisjoint(extract_keywords(passage.title))
        if matches_topic and not _PRONOUN.search(self.question):
            return True
        return mentions_entities(passage, self._extract_history_entities(), require_all=False)

    def _extract_history_entities(self) -> list[Entity]:
        """Return the entities of the most recent turn that has any."""
        for turn in reversed(self.history):
            if entities := extract_entities(f"{turn.question}\n{turn.answer}"):
                return entities
        return []


def list_question_candidates(messages: Sequence[Message]) -> list[str]:
    """Return the texts that may be the question of the request, in their order. The list is never empty.

    They are selected by form alone: the whole request if it is short, then a bounded number of its sentences, without
    a leading label such as "Query:".
    """
    request_text = _extract_request_text(messages)
    sentences = [sentence.strip() for sentence in split_sentences(request_text)]
    sentences = [sentence for sentence in sentences if any(map(str.isalnum, _remove_label(sentence)))]
    inner_indices = range(_LEADING_CANDIDATE_COUNT, len(sentences) - _TRAILING_CANDIDATE_COUNT)
    marked_indices = sorted(
        (index for index in inner_indices if sentences[index].endswith("?") or _FIELD_LABEL.match(sentences[index])),
        key=lambda index: (not sentences[index].endswith("?"), min(index, len(sentences) - index)),
    )[:_MARKED_CANDIDATE_COUNT]
    candidates = [
        _remove_label(sentence)[-_MAX_CANDIDATE_CHARACTERS:]
        for index, sentence in enumerate(sentences)
        if index not in inner_indices or index in marked_indices
    ]
    if len(request_text) <= _MAX_QUESTION_CHARACTERS or not candidates:
        candidates.insert(0, request_text[-_MAX_CANDIDATE_CHARACTERS:])
    return list(dict.fromkeys(candidates))


def select_question(candidates: Sequence[str], scores: Sequence[float]) -> str:
    """Select among `list_question_candidates`, given the probability that each candidate asks for one fact.

    The highest score wins, and the last candidate wins a tie. The whole request is selected only if none of its
    sentences is a question on its own.
    """
    scored_candidates = list(zip(candidates, scores, strict=True))
    (first_candidate, _), *others = scored_candidates
    if any(score >= _MIN_QUESTION_SCORE and candidate in first_candidate for candidate, score in others):
        scored_candidates = others
    min_score = max(score for _, score in scored_candidates) * (1 - _SCORE_TOLERANCE)
    return next(candidate for candidate, score in reversed(scored_candidates) if score >= min_score)


def _extract_request_text(messages: Sequence[Message]) -> str:
    """Join the user messages after the last assistant message, without their markup."""
    return "\n".join(_remove_markup(messages[index].content) for index in find_request_indices(messages)).strip()


def _remove_markup(content: str) -> str:
    """Convert a JSON object to one line a field, and replace paired XML tags with line breaks.

    An unpaired tag is kept, because it may be the subject, as in "vector<int>". So is markup without any text.
    """
    text = content.strip()
    if text.startswith("{"):
        with suppress(ValueError, RecursionError):
            text = "\n".join(_iter_json_fields(json.loads(text)))
    closed_names = {tag["name"] for tag in _MARKUP_TAG.finditer(text) if tag["slash"]}
    text = _MARKUP_TAG.sub(lambda tag: "\n" if tag["name"] in closed_names else tag[0], text)
    return text.strip() or content.strip()


def _iter_json_fields(value: object, key: str = "") -> Iterator[str]:
    """Yield "key: value" for each scalar in `value`. An escaped unpaired surrogate raises `ValueError`."""
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from _iter_json_fields(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from _iter_json_fields(child, key)
    else:
        yield f"{key}: {value}".encode().decode()


def _remove_label(sentence: str) -> str:
    label = _FIELD_LABEL.match(sentence)
    return sentence[label.end() :] if label else sentence


def _prepend_preamble(question: str, request_text: str) -> str:
    """Return `question` with the text before it, if it may refer to that text and the result is short."""
    preamble = request_text.rpartition(question)[0] if question else ""
    is_short = len(preamble) + len(question) <= _MAX_QUESTION_CHARACTERS
    return preamble + question if is_short and _may_refer_to_earlier_text(question) else question


def _may_refer_to_earlier_text(question: str) -> bool:
    return bool(_ELLIPTICAL_FOLLOW_UP.match(question) or _PRONOUN.search(question)) or not extract_entities(question)


def _extract_history(messages: Sequence[Message]) -> tuple[Turn, ...]:
    """Return the most recent turns, each reduced to the question and the first sentence of the reply."""
    message_pairs = list(pairwise(message for message in messages if message.role != "system"))
    turns = []
    for message, reply in message_pairs[-2 * _MAX_HISTORY_TURNS :]:
        if message.role == "user" and reply.role == "assistant":
            candidates = list_question_candidates([message])
            question = next((text for text in reversed(candidates) if text.endswith("?")), candidates[0])
            answer = "".join(split_sentences(reply.content)[:1]).strip()
            turns.append(Turn(question[-_MAX_QUESTION_CHARACTERS:], answer[:_MAX_QUESTION_CHARACTERS]))
    return tuple(turns)


def _extract_documents(messages: Sequence[Message], inline_context: str) -> tuple[Source, ...]:
    """Return the caller's non-empty texts. Assistant messages are excluded, because they may be hallucinated."""
    texts = [
        message.content if message.role == "system" else _remove_trailing_questions(message.content)
        for message in messages
        if message.role != "assistant"
    ]
    return tuple(Source(text=text.strip()) for text in [*texts, inline_context] if text.strip())


def _remove_trailing_questions(content: str) -> str:
    """Remove the questions at the end of `content`. An earlier one is kept: it may head an answer, as in an FAQ."""
    sentences = split_sentences(content)
    while sentences and sentences[-1].rstrip().endswith("?"):
        sentences.pop()
    return "".join(sentences)
