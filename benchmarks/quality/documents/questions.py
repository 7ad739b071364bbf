"""The model-written questions about the documentation sets."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from benchmarks.workloads.document_sets import DOCUMENTS_DIRECTORY

type QuestionType = Literal["fact", "table", "how_to", "yes_no", "unanswerable"]


class Evidence(BaseModel, extra="forbid"):
    """A verbatim `quote`, after name replacement, from a part of `file` that answers the question."""

    file: str
    quote: str


class DocumentQuestion(BaseModel, extra="forbid"):
    """One line of a `*_questions.jsonl` file.

    Attributes:
        answers: Groups of alternatives. A correct reply contains one alternative of every group.
        has_system_prompt: Whether the chat starts with a system message. True for every second line.
    """

    set_name: str = Field(alias="set")
    type: QuestionType
    text: str = Field(alias="question")
    answers: list[list[str]]
    evidence: list[Evidence]
    has_system_prompt: bool = False


def load_questions(split: str) -> list[DocumentQuestion]:
    """Return the questions of the split "dev" or "test"."""
    lines = (DOCUMENTS_DIRECTORY / f"{split}_questions.jsonl").read_text(encoding="utf-8").splitlines()
    return [
        DocumentQuestion.model_validate_json(line).model_copy(update={"has_system_prompt": index % 2 == 0})
        for index, line in enumerate(lines)
    ]


def sample_questions(questions: Sequence[DocumentQuestion], limit: int | None) -> list[DocumentQuestion]:
    """Return a seeded sample that is stratified by set and type. It is a prefix of every larger sample."""
    rng = random.Random(0)
    strata = defaultdict(list)
    for question in rng.sample(questions, len(questions)):
        strata[question.set_name, question.type].append(question)
    quantiles = {
        question.text: (index + rng.random()) / len(stratum)
        for stratum in strata.values()
        for index, question in enumerate(stratum)
    }
    return sorted(questions, key=lambda question: quantiles[question.text])[:limit]
