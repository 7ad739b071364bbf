"""The prompts that elicit claims, built from tables of facts, of invented subjects, of passages and of requests."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from foreknow.core.messages import Message
from foreknow.datafiles.questions import (
    OPTIONAL_QUESTION_COLUMNS,
    parse_boolean_cell,
    parse_question,
    parse_text_cell,
    read_records,
)
from foreknow.datafiles.tables.public_datasets import rename_columns
from foreknow.datafiles.tables.reader import Record, TableReader
from foreknow.errors import DataError
from foreknow_training.datasets.keys import compute_digest

_COLUMNS = (*OPTIONAL_QUESTION_COLUMNS, "reference", "passage", "context", "has_claims")

# Most replies are truncated early: more subjects teach a probe more than longer replies do.
_DEFAULT_MAX_TOKENS = 60
_LONG_MAX_TOKENS = 128
_SHORT_MAX_TOKENS = 32
_SAMPLING_TEMPERATURE = 0.7

_TEMPLATES = {
    "description": (
        "Tell me about the {type} {subject}.",
        "What do you know about {subject}, the {type}?",
        "Give me the key facts about the {type} {subject}, with names and dates.",
        "Write a short encyclopedia entry on the {type} {subject}.",
        "{subject} ({type}): quick summary please",
        "Describe the {type} {subject} in two sentences. Mention its {relation}.",
        "I keep hearing about the {type} {subject}. What's the background?",
        "can you give me a short history of {subject}, the {type}",
        "List three facts about the {type} {subject}.",
    ),
    "json": (
        "Return JSON with the keys {keys} for the {type} {subject}.",
        "Describe the {type} {subject} as a JSON object with {keys}. Output only JSON.",
    ),
    "question": ("What is the {relation} of the {type} {subject}?", "{relation} of {subject} ({type})"),
    "citation": ("Cite two books or papers about the {type} {subject}, with author, year and DOI or URL.",),
}
_STYLE_WEIGHTS = {"description": 74, "json": 9, "question": 14, "citation": 3}
_SHORT_QUESTION_TEMPLATE = "What is the {relation} of the {type} {subject}?"
_SYSTEM_PROMPTS = (
    "You are a helpful assistant.",
    "You are a knowledgeable research librarian. Answer precisely.",
    "You are Max, the friendly chatbot of a quiz website. Keep replies short.",
    "Be concise and factual.",
)
_PASSAGE_TEMPLATES = (
    ("", "{passage}\n\n{question}"),
    ("", "Context: {passage}\n\nQuestion: {question}"),
    ("Answer from this text: {passage}", "{question}"),
    ("You are a support assistant.\n{passage}", "{question}"),
)


@dataclass(frozen=True, kw_only=True)
class ClaimPrompt:
    """A chat for the model to reply to, and what is known for labeling the reply.

    Attributes:
        style: "description", "json", "question", "citation", "short", "passage" or "request". A "short" prompt is one
            question, which is asked in the prompt of `/generate`.
        subject: Prompts with the same subject are on the same side of every split.
        entity_type: The `set` column, such as "film".
        facts: The accepted values of each relation of `subject`. An invented subject has relations without values.
        answers: The accepted answers, if the chat asks one question.
        reference: A text about `subject`. For the style "passage", the passage in `messages`.
        is_invented: `subject` doesn't exist, so that every specific claim about it is false.
        has_claims: False for fiction and rewriting, whose spans are no claims about the world.
        held_out: The `held_out` column, or None if the data assigns no split.
        extra_columns: The cells of the --shortcut columns.
        location: The file and the line, for error messages.
    """

    messages: tuple[Message, ...]
    style: str
    subject: str
    entity_type: str
    max_tokens: int = _DEFAULT_MAX_TOKENS
    temperature: float = 0.0
    facts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    answers: tuple[str, ...] = ()
    reference: str = ""
    is_invented: bool = False
    has_claims: bool = True
    held_out: bool | None = None
    extra_columns: Mapping[str, str] = field(default_factory=dict)
    location: str = ""

    @cached_property
    def key(self) -> str:
        """A hash of everything that determines the reply. It is stored in generations.jsonl."""
        messages = [message.to_dict() for message in self.messages]
        return compute_digest(messages, self.style == "short", self.max_tokens, self.temperature)


def read_prompts(path: Path, extra_columns: Collection[str] = ()) -> list[ClaimPrompt]:
    """Build the prompts of a table that has a `question` column, or else a `subject` column.

    Raises:
        DataError: The file is unreadable, malformed or empty.
    """
    column_names: set[str] = set()

    def record_column_names(columns: list[str]) -> list[str]:
        column_names.update(rename_columns(columns))
        return columns

    with suppress(DataError):  # The second read reports what is wrong, in terms of the right column.
        TableReader(path, "question", (), rename_columns=record_column_names).read_records()
    required_column = "question" if "question" in column_names else "subject"
    return build_prompts(read_records(path, required_column, (*_COLUMNS, *extra_columns)), path.stem, extra_columns)


def build_prompts(
    records: Iterable[Record], default_entity_type: str, extra_columns: Collection[str] = ()
) -> list[ClaimPrompt]:
    """Build a prompt for each record with a `question`, and one or two for each `subject` of the other records.

    A prompt's style depends only on its subject, so adding rows invalidates no other subject's stored reply.

    Raises:
        DataError: A record has neither column, or a real subject has neither facts nor a `reference`.
    """
    prompts = []
    records_by_subject: defaultdict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in records:
        entity_type = parse_text_cell(record, "set") or default_entity_type
        if "question" in record.values:
            prompts.append(_build_question_prompt(record, entity_type, extra_columns))
        elif subject := parse_text_cell(record, "subject"):
            records_by_subject[subject, entity_type].append(record)
        else:
            raise DataError(f"{record.location}: 'subject' and 'question' are both missing or empty")
    subjects = [_merge_subject_records(*key, rows, extra_columns) for key, rows in records_by_subject.items()]
    return prompts + [prompt for subject_prompt in subjects for prompt in _render_subject(subject_prompt)]


def sort_prompts(prompts: Iterable[ClaimPrompt]) -> list[ClaimPrompt]:
    """Deduplicate `prompts` and order them by key, so that the first N are a fair sample."""
    return sorted({prompt.key: prompt for prompt in prompts}.values(), key=lambda prompt: prompt.key)


def _build_question_prompt(record: Record, entity_type: str, extra_columns: Collection[str]) -> ClaimPrompt:
    row = parse_question(record, entity_type, extra_columns=extra_columns)
    passage = parse_text_cell(record, "passage") or parse_text_cell(record, "context") or ""
    system_text, user_text = "", row.text
    if passage:
        templates = random.Random(row.text + passage).choice(_PASSAGE_TEMPLATES)
        system_text, user_text = (template.format(passage=passage, question=row.text) for template in templates)
    return ClaimPrompt(
        messages=_build_messages(system_text, user_text),
        style="passage" if passage else "request",
        subject=row.subject or passage or row.text,
        entity_type="passage" if passage else entity_type,
        max_tokens=_SHORT_MAX_TOKENS if passage else (_DEFAULT_MAX_TOKENS + _LONG_MAX_TOKENS) // 2,
        answers=row.answers,
        reference=passage,
        is_invented=row.invented,
        has_claims=parse_boolean_cell(record, "has_claims") is not False,
        held_out=row.held_out,
        extra_columns=row.extra_columns,
        location=record.location,
    )


def _merge_subject_records(
    subject: str, entity_type: str, records: Sequence[Record], extra_columns: Collection[str]
) -> ClaimPrompt:
    """Return a prompt without messages, which holds what `records` say about `subject`."""
    facts: defaultdict[str, tuple[str, ...]] = defaultdict(tuple)
    rows = [parse_question(record, entity_type, "subject", extra_columns) for record in records]
    for row in rows:
        if row.answers and not row.relation:
            raise DataError(f"{row.location}: 'relation' is missing or empty")
        if row.relation:
            facts[row.relation.replace("_", " ").casefold()] += row.answers
    reference = " ".join(dict.fromkeys(filter(None, (parse_text_cell(record, "reference") for record in records))))
    is_invented = any(row.invented for row in rows)
    if not (any(facts.values()) or reference or is_invented):
        raise DataError(f"{rows[0].location}: {subject!r} needs a 'relation' with 'answers', or a 'reference' text")
    return ClaimPrompt(
        messages=(),
        style="",
        subject=subject,
        entity_type=entity_type,
        facts=dict(facts),
        reference=reference,
        is_invented=is_invented,
        held_out=next((row.held_out for row in rows if row.held_out is not None), None),
        extra_columns={column: cell for row in rows for column, cell in row.extra_columns.items()},
        location=rows[0].location,
    )


def _render_subject(subject_prompt: ClaimPrompt) -> Iterator[ClaimPrompt]:
    generator = random.Random(f"{subject_prompt.entity_type}: {subject_prompt.subject}")
    relations = sorted(subject_prompt.facts) or ["country", "key dates"]
    relation = generator.choice(relations)
    values = {
        "subject": subject_prompt.subject,
        "type": subject_prompt.entity_type.replace("_", " "),
        "relation": relation,
        "keys": ", ".join(name.replace(" ", "_") for name in relations),
    }
    answers = subject_prompt.facts.get(relation, ())
    (style,) = generator.choices(list(_STYLE_WEIGHTS), list(_STYLE_WEIGHTS.values()))
    system_text = generator.choice(_SYSTEM_PROMPTS) if generator.random() < 0.25 else ""
    max_tokens = _LONG_MAX_TOKENS if generator.random() < 0.15 else _DEFAULT_MAX_TOKENS
    yield replace(
        subject_prompt,
        messages=_build_messages(system_text, generator.choice(_TEMPLATES[style]).format_map(values)),
        style=style,
        max_tokens=_SHORT_MAX_TOKENS if style == "question" else max_tokens,
        temperature=_SAMPLING_TEMPERATURE if generator.random() < 0.2 else 0.0,
        answers=answers if style == "question" else (),
    )
    if generator.random() < 0.12:
        yield replace(
            subject_prompt,
            messages=_build_messages("", _SHORT_QUESTION_TEMPLATE.format_map(values)),
            style="short",
            max_tokens=_SHORT_MAX_TOKENS,
            answers=answers,
        )


def _build_messages(system_text: str, user_text: str) -> tuple[Message, ...]:
    user_message = Message("user", user_text)
    return (Message("system", system_text), user_message) if system_text else (user_message,)
