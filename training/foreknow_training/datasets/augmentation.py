"""Data augmentation: adds synthetic entities, unknowable questions and paraphrases to the input."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from foreknow.datafiles.questions import Question
from foreknow_training.datasets.generation.paraphrases import generate_paraphrases
from foreknow_training.datasets.generation.synthetic_entities import generate_synthetic_questions
from foreknow_training.datasets.generation.unknowable import load_unknowable_questions
from foreknow_training.datasets.keys import (
    compute_question_key,
    compute_subject_key,
    compute_text_key,
    is_held_out,
)

# Values of `Question.style`, which are stored in grades.csv and report.json.
SYNTHETIC_ENTITY_STYLE = "invented twin"
MINIMAL_PAIR_STYLE = "minimal pair"
_INPUT_ROWS_PER_ADDED_ROW = 8  # for each type of added row


def generate_synthetic_rows(questions: Iterable[Question]) -> list[Question]:
    """Generate deduplicated rows about synthetic entities, in hash order so that any prefix mixes the datasets."""
    row_by_key = {
        compute_question_key(row): replace(row, style=SYNTHETIC_ENTITY_STYLE)
        for row in generate_synthetic_questions(questions)
    }
    return sorted(row_by_key.values(), key=compute_text_key)


class AugmentedDataset:
    """A growing list of rows, to which rows are added without leakage across the train/test split.

    Attributes:
        questions: The input rows, followed by the added ones.
        is_default: Whether the input is the kind's default data.
        max_added_rows: The usual limit on each type of added row, which is proportional to the input's size.
    """

    def __init__(self, input_questions: Sequence[Question], is_default: bool = False) -> None:
        self.is_default = is_default
        self.questions = list(input_questions)
        self.max_added_rows = len(input_questions) // _INPUT_ROWS_PER_ADDED_ROW
        self._held_out_by_subject = {compute_subject_key(question): question.held_out for question in input_questions}
        self._subject_by_question = {
            compute_question_key(question): compute_subject_key(question) for question in input_questions
        }

    def assign_split(self, question: Question) -> Question:
        """Return `question` with the `held_out` value that its subject has in the input, if the subject is there."""
        held_out = self._held_out_by_subject.get(compute_subject_key(question), question.held_out)
        return replace(question, held_out=held_out)

    def add_rows(self, candidates: Iterable[Question], max_count: int) -> list[Question]:
        """Append and return the first `max_count` candidates that don't duplicate an input question."""
        new_rows = (row for row in candidates if compute_question_key(row) not in self._subject_by_question)
        added_rows = [self.assign_split(row) for row in islice(new_rows, max_count)]
        self.questions += added_rows
        return added_rows

    def ensure_synthetic_entities(self) -> None:
        """Add synthetic entities if there are none. Their rows have no `style`, so they count as input rows."""
        if not any(question.invented for question in self.questions):
            synthetic_rows = generate_synthetic_rows(self.questions)
            self.add_rows((replace(row, style="") for row in synthetic_rows), len(self.questions))

    def iter_unknowable_questions(self) -> Iterator[Question]:
        """Yield candidates for `add_rows`. Test subjects get the held-out templates, and the others get the rest."""
        for row in map(self.assign_split, load_unknowable_questions()):
            if row.has_held_out_wording == is_held_out(row):
                yield row

    def add_paraphrases(self, questions: Iterable[Question]) -> None:
        """Append the paraphrases of `questions`."""
        # Materialized first, because `questions` may iterate over `self.questions`.
        paraphrases = [row for question in questions for row in generate_paraphrases(question, is_held_out(question))]
        for paraphrase in paraphrases:
            subject_key = compute_subject_key(paraphrase)
            # A paraphrase that duplicates another subject's question could leak that question across the split.
            if self._subject_by_question.setdefault(compute_question_key(paraphrase), subject_key) == subject_key:
                self.questions.append(paraphrase)
