"""Combines the sources of span labels. By precedence: corrections, the judge, stored model labels, and rules."""

from collections.abc import Sequence
from pathlib import Path

from foreknow_training.claims.labels.judge import judge_replies
from foreknow_training.claims.labels.review import ReviewTable
from foreknow_training.claims.labels.rules import label_by_rule
from foreknow_training.claims.labels.span_label import LabelSource, SourcedLabel, SpanLabel
from foreknow_training.claims.labels.stored import MODEL_LABELS_FILE_NAME, LabelStore
from foreknow_training.claims.replies import Reply
from foreknow_training.extraction.extractor import ACTIVATIONS_DIRECTORY_NAME
from foreknow_training.grading.llm_judge import LLMJudge


def label_spans(replies: Sequence[Reply], judge: LLMJudge | None, output_directory: Path) -> dict[str, SpanLabel]:
    """Label every span, and write claims.csv. An unknown label defers to the next source.

    Returns:
        The labels, by span key.
    """
    model_labels = LabelStore(output_directory / MODEL_LABELS_FILE_NAME)
    labels_by_source: dict[LabelSource, Sequence[Sequence[SpanLabel | None]]] = {
        "rule": label_by_rule(replies, output_directory / ACTIVATIONS_DIRECTORY_NAME),
        "model": [model_labels.get_labels(reply) for reply in replies],
    }
    if judge:
        labels_by_source["judge"] = judge_replies(judge, replies, output_directory)

    labels: dict[str, SourcedLabel] = {}
    for source, source_labels in labels_by_source.items():
        for reply, reply_labels in zip(replies, source_labels, strict=True):
            for (span, _), label in zip(reply.spans, reply_labels, strict=True):
                key = reply.compute_span_key(span)
                if label and (label != SpanLabel.UNKNOWN or key not in labels):
                    labels[key] = SourcedLabel(label, source)

    review_table = ReviewTable(output_directory)  # It is read last, since the user may edit it during the run.
    review_table.write_rows(replies, labels)
    return {key: review_table.corrections.get(key, label) for key, (label, _) in labels.items()}
