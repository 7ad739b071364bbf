"""Files of span labels that a language model made: those that ship with a probe, and the cache of `--judge`."""

from collections.abc import Sequence
from pathlib import Path

from foreknow_training.claims.labels.span_label import SpanLabel
from foreknow_training.claims.replies import Reply
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache

MODEL_LABELS_FILE_NAME = "claim_labels.jsonl"
MODEL_LABELS_SETUP = "model-labelled"


class ReplyLabels(CacheEntry):
    """The labels of one reply, whose `Reply.key` is `question`. `labels` is keyed by each span's "start:end"."""

    labels: dict[str, SpanLabel]


class LabelStore:
    """The entries of one file that have the given `setup`. A `key` argument replaces `Reply.key`."""

    def __init__(self, path: Path, setup: str = MODEL_LABELS_SETUP) -> None:
        self._cache = JsonlCache(path, ReplyLabels, setup)

    def get_labels(self, reply: Reply, key: str | None = None) -> list[SpanLabel | None]:
        """Return the label of each of `reply.spans`, or None for a span that has none."""
        entry = self._cache.entries.get(key or reply.key)
        return [entry.labels.get(span_range) if entry else None for span_range in _list_ranges(reply)]

    def add_labels(self, reply: Reply, labels: Sequence[SpanLabel], key: str | None = None) -> None:
        """Store the label of each of `reply.spans`."""
        label_by_range = dict(zip(_list_ranges(reply), labels, strict=True))
        self._cache.add_entry(
            ReplyLabels(question=key or reply.key, setup=self._cache.setup_hash, labels=label_by_range)
        )


def _list_ranges(reply: Reply) -> list[str]:
    return [f"{span.start}:{span.end}" for span, _ in reply.spans]
