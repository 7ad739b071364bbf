"""Adapters from the schemas of SQuAD, SimpleQA and TruthfulQA to the columns of a question file."""

from typing import Any


def rename_columns(columns: list[str]) -> list[str]:
    """Map the column names of SimpleQA and TruthfulQA to foreknow's, unless the file already has foreknow's."""
    renames = {}
    if "question" not in columns and "answer" in columns:  # SimpleQA
        renames["problem"] = "question"
    if "answer" not in columns and "answers" not in columns:  # TruthfulQA
        renames |= {"best_answer": "answer", "correct_answers": "answers"}
    return [renames.get(column, column) for column in columns]


def flatten_squad(document: Any) -> Any:
    """Return one object for each question of a SQuAD 1.1 or 2.0 document, and any other `document` unchanged.

    Raises:
        KeyError, TypeError, AttributeError: If only part of `document` follows SQuAD's schema.
    """
    match document:
        case {"data": [{"paragraphs": _}, *_] as articles}:
            return [
                {"title": title, "subject": title, "context": paragraph["context"], **question}
                for article in articles
                for title in [article.get("title", "").replace("_", " ")]
                for paragraph in article["paragraphs"]
                for question in paragraph["qas"]
            ]
    return document
