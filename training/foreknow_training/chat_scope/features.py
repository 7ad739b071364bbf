"""Extracts and caches the hidden states of wrapped requests, from the same prompts that the service builds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError, InvalidRequestError
from foreknow.prompts.builder import PromptBuilder, get_common_prefix_length
from foreknow_training.chat_scope.requests import get_previous_turn
from foreknow_training.chat_scope.wrappers import build_chat, select_wrapper
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.model_selection.probe_dataset import ProbeDataset

# The engine keeps the KV cache of every shared prefix, so a rare one is not worth its memory.
_MIN_PROMPTS_PER_PREFIX = 4


def extract_requests(extractor: ActivationExtractor, requests: Sequence[Question]) -> ProbeDataset:
    """Compute the activations that are not cached yet, and return `requests` labeled by `one_fact`."""
    prompts = encode_requests(extractor.prompt_builder, requests)
    keys = [compute_digest([message.to_dict() for message in build_chat(request)]) for request in requests]
    model_info = extractor.model_info
    store = extractor.open_activation_store(extractor.feature_spec)
    pending_rows = [row for row, key in enumerate(keys) if key not in store]
    engine_requests = (EngineRequest(prompts[row], store.feature_spec) for row in pending_rows)
    cached_count = len(keys) - len(pending_rows)
    for index, output in extractor.run_requests(engine_requests, "Extracting", len(keys), cached_count):
        if output.features:
            store.add_record(keys[pending_rows[index]], output.features)
    labels = [bool(request.correct) for request in requests]
    dataset = ProbeDataset.from_labels(requests, labels, store, keys, model_info.dtype)
    # Cross-fitting trains on every subject, so the test set alone would not keep these rows out of fitting.
    unseen_wording_mask = np.array([select_wrapper(request).held_out for request in requests])
    unlabeled_mask = np.array([request.correct is None for request in requests])
    return replace(dataset, unseen_wording_mask=unseen_wording_mask, excluded_mask=unlabeled_mask)


def encode_requests(prompt_builder: PromptBuilder, requests: Sequence[Question]) -> list[EncodedPrompt]:
    """Tokenize the chat of each request. Chats with the same wrapper and previous turn share a prefix.

    Raises:
        DataError: A chat exceeds the prompt length limit, or the chat template rejects it.
    """
    prompts = []
    rows_by_group = defaultdict(list)
    for row, request in enumerate(requests):
        try:
            prompts.append(prompt_builder.encode_messages(build_chat(request)))
        except InvalidRequestError as error:
            raise DataError(f"{request.location}: {error}") from error
        rows_by_group[select_wrapper(request).name, get_previous_turn(request)].append(row)
    for rows in rows_by_group.values():
        if len(rows) >= _MIN_PROMPTS_PER_PREFIX:
            prefix = _find_shared_prefix([prompts[row] for row in rows])
            for row in rows:
                prompts[row] = replace(prompts[row], prefix_token_ids=prefix)
    return prompts


def _find_shared_prefix(prompts: Sequence[EncodedPrompt]) -> tuple[int, ...]:
    """Return the common prefix of `prompts`, up to the first token whose hidden state any of them pools."""
    first_token_ids = prompts[0].token_ids
    length = min(
        min(prompt.question_span.start, get_common_prefix_length(first_token_ids, prompt.token_ids))
        for prompt in prompts
    )
    return tuple(first_token_ids[:length])
