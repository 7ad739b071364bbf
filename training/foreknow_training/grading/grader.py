"""Grades the model's answers by alias matching, an LLM judge or self-agreement, and applies manual corrections."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from foreknow.datafiles.questions import Question
from foreknow.errors import DataError, ForeknowError
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.extractor import ExtractionResult, ModelAnswers
from foreknow_training.grading.llm_judge import GradingCase, LLMJudge
from foreknow_training.metrics.answer_matching import is_answer_correct, is_equivalent_answer

logger = logging.getLogger(__name__)

KnowledgeLabel = Literal["knows", "doesnt_know", "best_guess", "ungraded"]
# Whether each answer is correct: the greedy answer first, then the samples. None if the judge request failed.
AnswerVerdicts = tuple[bool | None, ...]

_MIN_CONSISTENT_FRACTION = 0.8  # of the samples
_MAX_UNGRADED_FRACTION = 0.1  # of the questions


class Correction(NamedTuple):
    """The manual edits to one row of grades.csv."""

    verdicts: Mapping[int, bool]  # by answer index; 0 is the greedy answer
    references: tuple[str, ...] | None  # None if they were not edited


@dataclass(frozen=True, slots=True)
class Grade:
    """The verdicts on all answers to one question, and the references that they were graded against."""

    verdicts: AnswerVerdicts
    uncorrected_verdicts: AnswerVerdicts = ()
    references: tuple[str, ...] = ()

    @property
    def correct_fraction(self) -> float:
        """The fraction of the graded answers that are correct, or 0 if none is graded."""
        graded_verdicts = [verdict for verdict in self.verdicts if verdict is not None]
        return sum(graded_verdicts) / max(len(graded_verdicts), 1)

    @property
    def label(self) -> KnowledgeLabel:
        greedy_verdict, *sample_verdicts = self.verdicts
        if greedy_verdict is None:
            return "ungraded"
        graded_samples = [verdict for verdict in sample_verdicts if verdict is not None]
        if greedy_verdict and sum(graded_samples) >= _MIN_CONSISTENT_FRACTION * len(graded_samples):
            return "knows"
        return "best_guess" if any(self.verdicts) else "doesnt_know"


@dataclass(frozen=True)
class Grader:
    """Grades by alias matching, unless it has a `judge` or `by_agreement` is set.

    With `by_agreement` no references are needed: the greedy answer counts as correct if enough samples match it.
    """

    judge: LLMJudge | None = None
    by_agreement: bool = False

    @property
    def name(self) -> str:
        if self.by_agreement:
            return "agreement"
        return f"judge: {self.judge.model_name}" if self.judge else "alias"

    def validate_questions(self, questions: Sequence[Question]) -> None:
        """Raise DataError for a question that can't be graded. This needs no model, so it can run before loading."""
        if self.by_agreement:
            return
        for question in questions:
            if not question.answers and not question.is_unanswerable and question.correct is None:
                raise DataError(
                    f"{question.location}: no 'answer' or 'answers' to grade the model against. "
                    "To train without reference answers, use --label-by agreement"
                )

    def grade_answers(self, extraction: ExtractionResult, corrections: Mapping[str, Correction]) -> list[Grade]:
        """Return one grade per question of `extraction`.

        Args:
            corrections: Manual edits, indexed by `compute_answers_key`. Each also applies to the paraphrases of its
                question, wherever the model gave the same answer.
        """
        reference_overrides: dict[str, tuple[str, ...]] = {}  # by question
        verdict_overrides: dict[tuple[str, str], bool] = {}  # by question and answer
        for question, answers in zip(extraction.questions, extraction.answers, strict=True):
            if answers and (correction := _find_correction(corrections, answers, extraction)):
                text = _get_original_text(question)
                for index, verdict in correction.verdicts.items():
                    verdict_overrides[text, answers.answers[index]] = verdict
                if correction.references:
                    reference_overrides[text] = correction.references

        cases_per_question = []
        for question, answers in zip(extraction.questions, extraction.answers, strict=True):
            text = _get_original_text(question)
            references = reference_overrides.get(text, question.answers)
            cases_per_question.append(
                [GradingCase(text, references, answer) for answer in answers.answers] if answers else []
            )
        judge_verdicts = None
        if self.judge:
            judge_verdicts = self.judge.grade_cases([case for cases in cases_per_question for case in cases])

        grades = []
        for question, cases in zip(extraction.questions, cases_per_question, strict=True):
            if not cases:  # The label comes from the data, or the question is unanswerable.
                grades.append(Grade((bool(question.correct),)))
                continue
            uncorrected_verdicts = self._compute_verdicts(cases, judge_verdicts)
            verdicts = tuple(
                verdict_overrides.get((case.question, case.answer), verdict)
                for case, verdict in zip(cases, uncorrected_verdicts, strict=True)
            )
            grades.append(Grade(verdicts, uncorrected_verdicts, cases[0].references))
        return grades

    def _compute_verdicts(
        self, cases: Sequence[GradingCase], judge_verdicts: Mapping[GradingCase, bool] | None
    ) -> AnswerVerdicts:
        """Grade the answers to one question, without corrections."""
        if self.by_agreement:
            agreements = [is_equivalent_answer(cases[0].answer, case.answer) for case in cases[1:]]
            return sum(agreements) >= _MIN_CONSISTENT_FRACTION * len(agreements), *agreements
        if judge_verdicts is not None:
            return tuple(map(judge_verdicts.get, cases))
        alias_verdicts = {case: is_answer_correct(case.answer, case.references) for case in set(cases)}
        return tuple(alias_verdicts[case] for case in cases)


def check_ungraded_fraction(grades: Sequence[Grade]) -> None:
    """Warn if any greedy answer is ungraded, and raise ForeknowError if over `_MAX_UNGRADED_FRACTION` of them are."""
    ungraded_count = sum(grade.verdicts[0] is None for grade in grades)
    problem = f"The judge returned no verdict on {ungraded_count} of {len(grades)} questions"
    remedy = "Rerun the command to retry only those questions, or set their 'correct' column in grades.csv"
    if ungraded_count > _MAX_UNGRADED_FRACTION * len(grades):
        raise ForeknowError(f"{problem}, and the limit is {_MAX_UNGRADED_FRACTION:.0%}. {remedy}")
    if ungraded_count:
        logger.warning("%s, which are skipped. %s", problem, remedy)


def compute_answers_key(answers: ModelAnswers) -> str:
    """Hash a question together with its answers, so that a correction never applies to different answers."""
    return compute_digest(answers.question, answers.answers)


def _find_correction(
    corrections: Mapping[str, Correction], answers: ModelAnswers, extraction: ExtractionResult
) -> Correction | None:
    """Find the correction of `answers`, or else that of the same greedy answer in a run with or without samples."""
    greedy_only = answers.model_copy(update={"answers": answers.answers[:1]})
    for variant in (answers, greedy_only, extraction.cached_answers.get(answers.question, answers)):
        if correction := corrections.get(compute_answers_key(variant)):
            verdicts = {
                index: verdict for index, verdict in correction.verdicts.items() if index < len(answers.answers)
            }
            return correction._replace(verdicts=verdicts)
    return None


def _get_original_text(question: Question) -> str:
    """Return the text of the input question that `question` paraphrases, or else its own text."""
    return question.original_text or question.text
