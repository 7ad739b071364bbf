"""The questions and corpora of the lookup benchmarks."""

import json
import random
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.paths import BENCHMARK_DATA_DIRECTORY
from foreknow.datafiles.questions import Question, read_questions
from foreknow.parsers.documents import read_table_rows
from foreknow.probe.probe import Probe
from foreknow.protocol.schemas import Source
from foreknow.text.words import extract_keywords
from foreknow_training.datasets.keys import is_held_out
from foreknow_training.metrics.answer_matching import contains_reference
from foreknow_training.model_selection.probe_dataset import hash_questions

# Values of `Question.dataset_name`. The first is stored as `set` in the training rows of the `grounded` probes.
XQUAD_DATASET = "xquad"
LONG_TAIL_DATASET = "long tail"

# Model-labeled line numbers of the XQuAD questions that can be understood without their passage.
_SELF_CONTAINED_LINES_PATH = BENCHMARK_DATA_DIRECTORY / "xquad_self_contained.txt"
_MAX_ANSWER_WORDS = 5  # alias matching cannot grade longer answers


@dataclass(frozen=True)
class RetrievalDataset:
    """Questions and the corpus that answers them."""

    questions: list[Question]
    passages: list[Source]
    gold_passages: dict[str, Source]  # by question text, for the questions whose dataset names a passage

    def find_relevant_passages(self, question: Question) -> set[Source]:
        """Return the passages that answer `question`.

        These are its gold passage, and every passage that contains a reference answer together with either all
        keywords of the subject or at least half of the keywords of the question.
        """
        subject_keywords = set(extract_keywords(question.subject or ""))
        question_keywords = set(extract_keywords(question.text))
        relevant_passages = set()
        for passage, passage_keywords in zip(self.passages, self._passage_keywords, strict=True):
            mentions_subject = bool(subject_keywords) and subject_keywords <= passage_keywords
            is_on_topic = mentions_subject or 2 * len(question_keywords & passage_keywords) >= len(question_keywords)
            if is_on_topic and contains_reference(_join_title_and_text(passage), question.answers):
                relevant_passages.add(passage)
        if question.text in self.gold_passages:
            relevant_passages.add(self.gold_passages[question.text])
        return relevant_passages

    @cached_property
    def _passage_keywords(self) -> list[set[str]]:
        return [set(extract_keywords(_join_title_and_text(passage))) for passage in self.passages]


def load_real_dataset(data_directory: Path, self_contained_only: bool = True) -> RetrievalDataset:
    """Load XQuAD and RetrievalQA. The RetrievalQA questions that ask for an occupation are its long-tail subset.

    Args:
        self_contained_only: Exclude the XQuAD questions that cannot be understood without their passage.
    """
    directory = data_directory / "lookup"
    self_contained_lines = set(map(int, _SELF_CONTAINED_LINES_PATH.read_text().split()))
    xquad_passages = {
        row["id"]: Source(title=row["title"], text=row["text"])
        for row in read_jsonl(directory / "xquad_passages.jsonl")
    }
    gold_passages = {
        row["question"].strip(): xquad_passages[row["passage_id"]]
        for row in read_jsonl(directory / "xquad_questions.jsonl")
    }
    questions = [
        replace(question, dataset_name=XQUAD_DATASET)
        for line_number, question in enumerate(read_questions(directory / "xquad_questions.jsonl"), 1)
        if line_number in self_contained_lines or not self_contained_only
    ]
    for question in read_questions(directory / "retrievalqa_questions.jsonl"):
        if match := re.fullmatch(r"What is (.+)'s occupation\?", question.text):
            questions.append(replace(question, dataset_name=LONG_TAIL_DATASET, subject=match[1]))
        else:
            questions.append(replace(question, dataset_name="other", subject=None))
    gradable_questions = [
        question
        for question in questions
        if min(len(answer.split()) for answer in question.answers) <= _MAX_ANSWER_WORDS
    ]
    passages = [*xquad_passages.values(), *read_table_rows(directory / "retrievalqa_passages.jsonl")]
    return RetrievalDataset(gradable_questions, passages, gold_passages)


def select_test_questions(questions: Sequence[Question], probes: Iterable[Probe]) -> list[Question]:
    """Return the questions whose subject and text none of `probes` was fitted on, shuffled with a fixed seed."""
    fitted_hashes = np.concatenate([probe.fitted_row_hashes for probe in probes])
    fitted_mask = np.logical_or(*np.isin(hash_questions(questions), fitted_hashes))
    # Any XQuAD question about a training subject may have been sampled to train `grounded`.
    test_questions = [
        question
        for question, is_fitted in zip(questions, fitted_mask, strict=True)
        if not is_fitted and (is_held_out(question) or question.dataset_name != XQUAD_DATASET)
    ]
    return random.Random(0).sample(test_questions, len(test_questions))


@contextmanager
def create_temporary_corpus(passages: Iterable[Source]) -> Iterator[Path]:
    """Write `passages` to a temporary JSONL file and yield its path."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "corpus.jsonl")
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{passage.model_dump_json()}\n" for passage in passages)
        yield path


def _join_title_and_text(passage: Source) -> str:
    return f"{passage.title or ''} {passage.text}"


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))
