"""Prints the training rows of the `grounded` probes as JSONL.

python -m benchmarks.workloads.grounded_examples DATA CACHE > grounded.jsonl
"""

import gzip
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from benchmarks.workloads.document_sets import (
    DOCUMENTS_DIRECTORY,
    contains_quote,
    load_document_sets,
    read_set_passages,
)
from benchmarks.workloads.retrieval import read_jsonl
from foreknow.protocol.schemas import Source

type Row = dict[str, Any]

_HELD_OUT_PERIOD = 7  # One in this many documentation sets and Wikipedia leads is held out.


def build_rows(passage: Source, questions: list[Row], **columns: object) -> Iterator[Row]:
    """Yield a row for each model-written question. Only a sample keeps its sentences, each of which costs a prefill."""
    for question in questions:
        row = {"question": question["question"], "title": passage.title, "passage": passage.text, **columns}
        is_answerable = "answers" in question
        row |= {"answers": question["answers"]} if is_answerable else {"answerable": False}
        generator = random.Random(question["question"])
        for column, probability in (("supported", 1), ("unsupported", 0.75 if is_answerable else 0.2)):
            if column in question and generator.random() < probability:
                row[column] = question[column]
        yield row


def generate_documentation_rows(cache_directory: Path) -> Iterator[Row]:
    """Pair the questions on each part of a documentation set with the chunk that has their quotes."""
    lines = [
        line for path in sorted(DOCUMENTS_DIRECTORY.glob("training_?_questions.jsonl")) for line in read_jsonl(path)
    ]
    for set_index, (name, document_set) in enumerate(load_document_sets("training").items()):
        chunks_by_file = read_set_passages(document_set, cache_directory)
        for line in (line for line in lines if line["set"] == name):
            quotes = [question["quote"] for question in line["questions"] if "quote" in question]
            chunk = max(
                chunks_by_file[line["file"]], key=lambda chunk: sum(contains_quote(chunk.text, q) for q in quotes)
            )
            missing_quotes = {quote for quote in quotes if not contains_quote(chunk.text, quote)}
            if len(missing_quotes) == len(quotes):
                continue
            # An answer that has no quote of its own may lie next to either quote.
            questions = [
                question
                for question in line["questions"]
                if "answers" not in question
                or not missing_quotes
                or question.get("quote") in set(quotes) - missing_quotes
            ]
            yield from build_rows(chunk, questions, set="documentation", held_out=set_index % _HELD_OUT_PERIOD == 3)


def generate_wikipedia_rows(data_directory: Path) -> Iterator[Row]:
    with gzip.open(data_directory / "sources/2wikimultihopqa_corpus.json.gz") as file:
        texts_by_title = {lead["title"]: lead["text"] for lead in json.load(file)}
    for index, line in enumerate(read_jsonl(DOCUMENTS_DIRECTORY / "training_wikipedia_questions.jsonl")):
        passage = Source(title=line["title"], text=texts_by_title[line["title"]])
        yield from build_rows(passage, line["questions"], set="wikipedia", held_out=index % _HELD_OUT_PERIOD == 0)


def main(data_directory: Path, cache_directory: Path) -> None:
    """Print the rows, from the datasets in DATA_DIRECTORY and packages that are downloaded to CACHE_DIRECTORY."""
    for rows in (
        generate_documentation_rows(cache_directory),
        generate_wikipedia_rows(data_directory),
    ):
        for row in rows:
            print(json.dumps(row))


if __name__ == "__main__":
    typer.run(main)
