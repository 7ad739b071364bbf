"""The dataset of the `claim` probe, which has one row for each span of the model's replies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, override

import numpy as np
from numpy.typing import NDArray

from foreknow.claims.features import SPAN_STATISTIC_NAMES, ReplyScanner, SpanFeatures
from foreknow.claims.spans import SPAN_KINDS, Span
from foreknow.core.features import SPAN_TOKEN_POSITIONS, ActivationSite, FeatureSpec, LayerIndex
from foreknow.core.outputs import TokenOutput
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError
from foreknow.probe.probe import Probe
from foreknow.progress import track_progress
from foreknow_training.claims.generation import ReplyStore
from foreknow_training.claims.labeling import label_spans
from foreknow_training.claims.labels.review import ReviewTable
from foreknow_training.claims.labels.span_label import SpanLabel
from foreknow_training.claims.prompts import ClaimPrompt
from foreknow_training.claims.replies import LocatedSpan, Reply
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.activation_store import ActivationStore, FeatureSizes
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.grading.llm_judge import LLMJudge
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset

IS_CLAIM_OUTPUT = "is_claim"
MIN_KIND_ROWS_PER_CLASS = 5  # for the AUROC of a kind of span


@dataclass(frozen=True, slots=True)
class PromptQuestion(Question):
    """A prompt, in the form in which the workflows load and filter their input."""

    prompt: ClaimPrompt = field(kw_only=True)

    @classmethod
    def from_prompt(cls, prompt: ClaimPrompt) -> Self:
        text = "\n".join(message.content for message in prompt.messages)
        return cls(
            text,
            subject=prompt.subject,
            invented=prompt.is_invented,
            dataset_name=prompt.entity_type,
            location=prompt.location,
            extra_columns=prompt.extra_columns,
            style=prompt.style,
            prompt=prompt,
        )


@dataclass(frozen=True, kw_only=True)
class ClaimDataset(ProbeDataset):
    """The spans of `replies`, in order. Only true and false ones are not excluded.

    A row's set is its entity type, and its relation is its kind of span.

    Attributes:
        reply_indices: Each row's index in `replies`.
        segment_indices: A number that identifies each row's segment, and increases with the row index.
        span_labels: The `SpanLabel` value of each row.
    """

    replies: Sequence[Reply]
    reply_token_ids: Sequence[Sequence[int]]
    spans: Sequence[Span]
    reply_indices: IndexArray
    segment_indices: IndexArray
    span_kinds: NDArray[np.str_]
    span_labels: NDArray[np.str_]

    @override
    def select_exempt_rows(self, probe: Probe, row_indices: IndexArray) -> BoolArray:
        is_claim_scores = self.compute_extra_scores(probe, row_indices).get(IS_CLAIM_OUTPUT)
        if is_claim_scores is None:  # a baseline
            return super().select_exempt_rows(probe, row_indices)
        is_checked_kind = np.isin(self.span_kinds[row_indices], probe.header.span_kinds)
        return np.asarray(~is_checked_kind | (is_claim_scores < probe.get_output_threshold(IS_CLAIM_OUTPUT)))

    def load_statistic(self, name: str) -> ScoreArray:
        """Read one of `SPAN_STATISTIC_NAMES` for every row."""
        statistics = self.load_features(FeatureSpec((), uses_first_token=True), np.arange(len(self)))
        return statistics[:, SPAN_STATISTIC_NAMES.index(name)].astype(float)

    def find_measurable_kinds(self, mask: BoolArray) -> tuple[str, ...]:
        """Find the kinds of span that have enough true and false rows in `mask` for an AUROC."""
        mask = mask & self.primary_mask
        return tuple(
            kind
            for kind in SPAN_KINDS
            if np.bincount(self.labels[mask & (self.span_kinds == kind)], minlength=2).min() >= MIN_KIND_ROWS_PER_CLASS
        )


def build_claim_dataset(
    prompts: Sequence[ClaimPrompt], extractor: ActivationExtractor, judge: LLMJudge | None, output_directory: Path
) -> ClaimDataset:
    """Generate or replay the replies to `prompts`, and label their spans.

    Raises:
        DataError: claims.csv is malformed, or no reply has a span.
    """
    ReviewTable(output_directory)  # A malformed file fails before inference.
    reply_store = ReplyStore(extractor, output_directory)
    reply_store.generate_replies(prompts)
    all_replies = (reply_store.generations[prompt.key].to_reply(prompt) for prompt in prompts)
    replies = [reply for reply in all_replies if reply.spans]
    if not replies:
        raise DataError(f"None of the {len(prompts)} replies has a name, a date, a number or an identifier")
    label_by_key = label_spans(replies, judge, output_directory)

    rows = [(index, reply, located_span) for index, reply in enumerate(replies) for located_span in reply.spans]
    keys = [reply.compute_span_key(span) for _, reply, (span, _) in rows]
    span_labels = np.array([label_by_key[key].value for key in keys])
    dataset = ProbeDataset.from_labels(
        [_build_span_question(reply, located_span) for _, reply, located_span in rows],
        (span_labels == SpanLabel.TRUE).tolist(),
        _store_span_features(replies, reply_store, extractor),
        keys,
        extractor.model_info.dtype,
    )
    segment_keys = [(index, segment.start) for index, _, (_, segment) in rows]
    return ClaimDataset(
        **vars(replace(dataset, excluded_mask=~np.isin(span_labels, [SpanLabel.TRUE, SpanLabel.FALSE]))),
        replies=replies,
        reply_token_ids=[reply_store.generations[reply.prompt.key].token_ids for reply in replies],
        spans=[span for _, _, (span, _) in rows],
        reply_indices=np.array([index for index, _, _ in rows]),
        segment_indices=np.unique(segment_keys, axis=0, return_inverse=True)[1],
        span_kinds=np.array([span.kind for _, _, (span, _) in rows]),
        span_labels=span_labels,
    )


def scan_reply(
    reply: Reply, tokens: Sequence[TokenOutput], sites: Sequence[ActivationSite], token_layers: Sequence[LayerIndex]
) -> Iterator[SpanFeatures]:
    """Yield the features of each of `reply.spans`, as the service computes them."""
    scanner = ReplyScanner(sites, reply.prompt.messages, token_layers)
    for _, spans in scanner.add_output(reply.text, tokens, is_last=True):
        yield from spans


def _store_span_features(
    replies: Sequence[Reply], reply_store: ReplyStore, extractor: ActivationExtractor
) -> ActivationStore:
    sites = tuple(ActivationSite(token, *layer) for token in SPAN_TOKEN_POSITIONS for layer in reply_store.layers)
    model_info = extractor.model_info
    path_prefix = extractor.cache_directory / compute_digest(
        extractor.cache_key, model_info.dtype, SPAN_STATISTIC_NAMES
    )
    sizes = FeatureSizes(model_info.hidden_size, len(SPAN_STATISTIC_NAMES), embedding_size=0)
    store = ActivationStore(path_prefix, FeatureSpec(sites, uses_first_token=True), sizes, sites)
    pending_replies = [
        reply for reply in replies if any(reply.compute_span_key(span) not in store for span, _ in reply.spans)
    ]
    for reply in track_progress(pending_replies, "Pooling spans", len(pending_replies)):
        for span_features in scan_reply(reply, reply_store.load_tokens(reply.prompt), sites, reply_store.layers):
            store.add_record(reply.compute_span_key(span_features.span), span_features.features)
    return store


def _build_span_question(reply: Reply, located_span: LocatedSpan) -> Question:
    """Describe a span. The text includes the subject, because replies about different subjects can share a sentence."""
    prompt = reply.prompt
    return Question(
        f"{located_span.mark_span()} [{prompt.subject}]",
        subject=prompt.subject,
        relation=located_span.span.kind,
        invented=prompt.is_invented,
        dataset_name=prompt.entity_type,
        location=prompt.location,
        held_out=prompt.held_out,
        extra_columns=prompt.extra_columns,
    )
