"""Measures how well the search ranks the passages of the documentation sets, without a language model.

python -m benchmarks.quality.documents.ranking CACHE DATA [--split dev|test] [--save]
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import typer

from benchmarks.baselines.bm25 import search_without_cutoff
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_proportion,
    print_detail,
    report_results,
    to_measurement,
)
from benchmarks.quality.documents.questions import DocumentQuestion, load_questions
from benchmarks.workloads.chat_prompts import load_dolly_prompts
from benchmarks.workloads.document_sets import contains_quote, load_document_sets, open_set_retriever
from foreknow.backends.reranker import CrossEncoderReranker
from foreknow.config import DEFAULT_RERANKER
from foreknow.datafiles.questions import read_questions
from foreknow.protocol.schemas import Source
from foreknow.retrieval.ranking import find_relevant_passages
from foreknow.text.passages import join_title_and_text

_RECALL_DEPTHS = (1, 3)
_UNRELATED_COUNT_PER_SOURCE = 60
_PERCENTILES = (0, 5, 25, 50, 75, 95, 100)


def load_unrelated_questions(data_directory: Path) -> list[str]:
    """Return a seeded sample of TriviaQA's questions and of Dolly's general questions."""
    trivia_questions = [question.text for question in read_questions(data_directory / "questions/triviaqa.jsonl")]
    return [
        question
        for questions in (trivia_questions, load_dolly_prompts(data_directory)["general"])
        for question in random.Random(0).sample(questions, _UNRELATED_COUNT_PER_SOURCE)
    ]


def contains_evidence(passages: Sequence[Source], question: DocumentQuestion) -> bool:
    texts = map(join_title_and_text, passages)
    return any(contains_quote(text, evidence.quote) for text in texts for evidence in question.evidence)


def main(
    cache_directory: Path, data_directory: Path, split: Literal["dev", "test"] = "dev", save: SaveOption = False
) -> None:
    """Search each set for its own questions, and for its share of the unrelated questions."""
    reranker = CrossEncoderReranker(DEFAULT_RERANKER)
    document_sets, all_unrelated_texts = load_document_sets(split), load_unrelated_questions(data_directory)
    flags_by_row: dict[str, list[bool]] = defaultdict(list)
    top_relevances: dict[str, list[float]] = defaultdict(list)
    reranked_counts = []
    for set_index, (name, document_set) in enumerate(document_sets.items()):
        questions = [question for question in load_questions(split) if question.set_name == name]
        texts = [question.text for question in questions]
        unrelated_texts = all_unrelated_texts[set_index :: len(document_sets)]
        with open_set_retriever(document_set, cache_directory) as retriever:
            bm25_passages = search_without_cutoff(retriever, texts, max(_RECALL_DEPTHS))
            rankings = {
                text: asyncio.run(find_relevant_passages(retriever, reranker, text)) for text in texts + unrelated_texts
            }
        for question in questions:
            ranking = rankings[question.text]
            group = "answerable" if question.evidence else "unanswerable"
            top_relevances[group].append(ranking[0].relevance if ranking else 0)
            if not question.evidence:
                continue
            passages_by_system = {
                "BM25": bm25_passages[question.text],
                "reranked": [passage.source for passage in ranking],
            }
            for depth in _RECALL_DEPTHS:
                for system, passages in passages_by_system.items():
                    flags_by_row[f"Recall at {depth}, {system}"].append(contains_evidence(passages[:depth], question))
        for ranking in map(rankings.__getitem__, unrelated_texts):
            flags_by_row["Unrelated questions that pass the BM25 cutoff"].append(bool(ranking))
            top_relevances["unrelated"].append(ranking[0].relevance if ranking else 0)
            reranked_counts.append(len(ranking))

    run_results = RunResults("ranking", f"{split.capitalize()} sets")
    for row, flags in flags_by_row.items():
        run_results.add_cell("ranking", row, from_proportion(flags))
    mean_count = to_measurement(float(np.mean(reranked_counts)))
    run_results.add_cell("ranking", "Passages reranked per unrelated question", mean_count)
    run_results.add_cell("ranking", "Answerable questions", to_measurement(len(top_relevances["answerable"])))
    for group, relevances in top_relevances.items():
        values = " ".join(f"{value:.2g}" for value in np.percentile(relevances, _PERCENTILES))
        print_detail(f"Top relevance at the percentiles {_PERCENTILES}, {group}", values)
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
