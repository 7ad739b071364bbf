"""Replays a sample of stored replies on another engine, for the int8 check."""

from collections.abc import Mapping, Sequence

import numpy as np

from foreknow.claims.features import list_token_layers
from foreknow.probe.group import ProbeGroup
from foreknow.progress import track_progress
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.claims.dataset import ClaimDataset, scan_reply
from foreknow_training.claims.generation import build_reply_request
from foreknow_training.extraction.engines import BatchEngine

_MAX_REPLY_TOKENS = 64


def rescore_replies(
    engine: BatchEngine,
    prompt_builder: PromptBuilder,
    dataset: ClaimDataset,
    probes_by_row: Mapping[int, ProbeGroup],
    token_budget: int,
) -> dict[int, Sequence[float]]:
    """Score the rows of the first short replies up to `token_budget`: a random sample, as they are in hash order."""
    reply_indices = np.unique(dataset.reply_indices[list(probes_by_row)]).tolist()
    reply_indices.sort(key=lambda index: len(dataset.reply_token_ids[index]) > _MAX_REPLY_TOKENS)
    sites = next(iter(probes_by_row.values())).feature_spec.sites
    layers = list_token_layers(sites)
    requests = []
    for index in reply_indices:
        token_ids = dataset.reply_token_ids[index]
        requests.append(
            build_reply_request(prompt_builder, dataset.replies[index].prompt, token_ids, layers, len(token_ids))
        )
        token_budget -= requests[-1].prompt.suffix_length + len(token_ids)
        if token_budget <= 0:
            break
    scores_by_row: dict[int, Sequence[float]] = {}
    for position, output in track_progress(engine.run_requests(requests), "Checking int8", len(requests)):
        reply_index = reply_indices[position]
        rows = np.flatnonzero(dataset.reply_indices == reply_index).tolist()
        spans = scan_reply(dataset.replies[reply_index], output.tokens, sites, layers)
        for row, span_features in zip(rows, spans, strict=True):
            if row in probes_by_row:
                scores_by_row[row] = probes_by_row[row].compute_scores(span_features.features)
    return scores_by_row
