"""The question datasets on the Hugging Face Hub that --data accepts by name."""

from pathlib import Path
from typing import Any

import polars

from foreknow.datafiles.questions import Question, parse_question
from foreknow.datafiles.tables.reader import Record
from foreknow_training.datasets.keys import compute_digest

# The repository and file of each dataset.
HUB_DATASETS = {
    "popqa": ("akariasai/PopQA", "test.tsv"),
    "triviaqa": ("mandarjoshi/trivia_qa", "rc.nocontext/validation-00000-of-00001.parquet"),
}


def read_hub_dataset(name: str, path: Path) -> list[Question]:
    """Read the questions that have reference answers from the downloaded file of the dataset `name`."""
    columns: dict[str, Any]
    if name == "popqa":
        frame = polars.read_csv(path, separator="\t", infer_schema=False)
        columns = {"answers": "possible_answers", "subject": "subj", "relation": "prop"}
    else:
        frame = polars.read_parquet(path)
        columns = {"answers": polars.col("answer").struct["aliases"], "answer": polars.col("answer").struct["value"]}
    questions = []
    for row_number, row in enumerate(frame.select("question", **columns).iter_rows(named=True), 1):
        record = Record(f"{name}, row {row_number}", {column: cell for column, cell in row.items() if cell})
        question = parse_question(record, name)
        if question.answers:
            questions.append(question)
    # Shuffle deterministically: PopQA is sorted by relation, and --limit takes the first rows.
    return sorted(questions, key=lambda question: compute_digest(question.text))
