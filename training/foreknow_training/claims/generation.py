"""Generates the model's replies to the claim prompts, and caches their tokens and hidden states on disk."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from foreknow.core.features import LayerIndex
from foreknow.core.outputs import TokenOutput
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.datafiles.atomic_write import write_atomically
from foreknow.errors import DataError, PromptTooLongError
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.claims.prompts import ClaimPrompt
from foreknow_training.claims.replies import Reply
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.activation_store import compress_vectors, decompress_vectors
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache
from foreknow_training.extraction.loop_passes import list_layer_indices

GENERATIONS_FILE_NAME = "generations.jsonl"
# The layers to cache, as fractions of the model's depth. Published probes do best at 60 to 70%.
_LAYER_DEPTHS = (0.42, 0.58, 0.71, 0.83, 0.96)


class Generation(CacheEntry):
    """One line of generations.jsonl, whose `question` is `ClaimPrompt.key`. The field names are stored JSON keys."""

    text: str
    token_ids: list[int]

    def to_reply(self, prompt: ClaimPrompt) -> Reply:
        return Reply(prompt, self.text, is_truncated=len(self.token_ids) >= prompt.max_tokens)


class ReplyStore:
    """The replies of one model. A stored reply is never sampled again: its tokens are replayed for their states.

    Attributes:
        layers: The layers of `TokenOutput.hidden_states`.
        generations: The stored replies, by `ClaimPrompt.key`.
    """

    def __init__(self, extractor: ActivationExtractor, output_directory: Path) -> None:
        self._extractor = extractor
        setup_hash = compute_digest(extractor.model_and_prompt)
        self._cache = JsonlCache(output_directory / GENERATIONS_FILE_NAME, Generation, setup_hash)
        self.generations = self._cache.entries
        model_info = extractor.model_info
        all_layers = list_layer_indices(model_info.sites, None)
        depths = (round(depth * (len(all_layers) - 1)) for depth in _LAYER_DEPTHS)
        self.layers: tuple[LayerIndex, ...] = tuple(dict.fromkeys(all_layers[depth] for depth in depths))
        self._directory = extractor.cache_directory / compute_digest(extractor.cache_key, model_info.dtype, self.layers)
        self._directory.mkdir(exist_ok=True)

    def generate_replies(self, prompts: Sequence[ClaimPrompt]) -> None:
        """Compute what isn't cached for `prompts`. An interrupted run loses only the replies in progress.

        Raises:
            DataError: A prompt exceeds the length limit.
        """
        pending_prompts = [
            prompt for prompt in prompts if prompt.key not in self.generations or not self._get_path(prompt).exists()
        ]
        requests = [self._build_request(prompt) for prompt in pending_prompts]
        cached_count = len(prompts) - len(requests)
        for index, output in self._extractor.run_requests(requests, "Generating", len(prompts), cached_count):
            prompt, (completion,) = pending_prompts[index], output.completions
            self._save_tokens(prompt, output.tokens)
            if prompt.key not in self.generations:
                token_ids = list(completion.token_ids)
                self._cache.add_entry(
                    Generation(
                        question=prompt.key, setup=self._cache.setup_hash, text=completion.text, token_ids=token_ids
                    )
                )

    def load_tokens(self, prompt: ClaimPrompt) -> list[TokenOutput]:
        """Return the tokens of the reply to `prompt`, as the service receives them from the engine."""
        with np.load(self._get_path(prompt)) as arrays:
            statistics, token_states = arrays["statistics"].tolist(), decompress_vectors(arrays["hidden_states"])
        return [
            TokenOutput(int(text_end), logprob, entropy, logprob_gap, hidden_states)
            for (text_end, logprob, entropy, logprob_gap), hidden_states in zip(statistics, token_states, strict=True)
        ]

    def _get_path(self, prompt: ClaimPrompt) -> Path:
        return self._directory / f"{prompt.key}.npz"

    def _save_tokens(self, prompt: ClaimPrompt, tokens: Sequence[TokenOutput]) -> None:
        statistics = np.array([(token.text_end, token.logprob, token.entropy, token.logprob_gap) for token in tokens])
        hidden_states = np.array([token.hidden_states for token in tokens])
        with write_atomically(self._get_path(prompt)) as file:
            np.savez(file, statistics=statistics, hidden_states=compress_vectors(hidden_states))

    def _build_request(self, prompt: ClaimPrompt) -> EngineRequest:
        stored_token_ids = self.generations[prompt.key].token_ids if prompt.key in self.generations else ()
        builder = self._extractor.prompt_builder
        request = build_reply_request(builder, prompt, stored_token_ids, self.layers, prompt.max_tokens)
        free_positions = self._extractor.checkpoint.max_model_length - len(request.prompt.token_ids)
        return replace(request, max_tokens=min(prompt.max_tokens, free_positions))


def build_reply_request(
    builder: PromptBuilder,
    prompt: ClaimPrompt,
    stored_token_ids: Sequence[int],
    token_layers: tuple[LayerIndex, ...],
    max_tokens: int,
) -> EngineRequest:
    """Build the request that replays `stored_token_ids`, or samples a reply if there are none.

    Raises:
        DataError: `prompt` exceeds the length limit.
    """
    try:
        encoded_prompt = _encode_prompt(builder, prompt)
    except PromptTooLongError as error:
        raise DataError(f"{prompt.location}: {error}") from error
    sampling_params = SamplingParams(prompt.temperature, int(prompt.key, 16), tuple(stored_token_ids))
    return EngineRequest(
        encoded_prompt, sampling_params=(sampling_params,), max_tokens=max_tokens, token_layers=token_layers
    )


def _encode_prompt(builder: PromptBuilder, prompt: ClaimPrompt) -> EncodedPrompt:
    *earlier_messages, last_message = prompt.messages
    if prompt.style == "short":
        return builder.encode_question(last_message.content)
    if prompt.style == "passage" and earlier_messages:
        return builder.encode_messages(prompt.messages)  # Shared prefixes are never evicted, and this has a passage.
    return builder.encode_with_shared_prefix(prompt.messages)
