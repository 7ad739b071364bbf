"""The KV caches of recent chat prompts, reusable by requests that hold one of their cache keys."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foreknow.backends.pytorch.runners.base import KVCache, Runner
from foreknow.core.prompt import EncodedPrompt
from foreknow.prompts.builder import get_common_prefix_length

_MAX_ENTRIES = 32
_MAX_KEYS_PER_ENTRY = 64


class PrefixMatch(NamedTuple):
    kv_cache: KVCache
    token_count: int


@dataclass
class _Entry:
    kv_cache: KVCache
    prompt_lengths: dict[str, int]  # cache key -> token count of the prompt stored under it, oldest first
    token_count: int  # without the shared prefix, whose KV cache is kept anyway


class PrefixCache:
    """Stores the KV caches of up to `max_tokens` prompt tokens, and evicts the oldest first.

    A hit covers whole messages only, so that its latency can't confirm a guess at part of a message.
    """

    def __init__(self, runner: Runner, max_tokens: int, control_token_ids: Collection[int]) -> None:
        self._runner = runner
        self._max_tokens = max_tokens
        self._control_token_ids = control_token_ids
        self._entries: dict[tuple[int, ...], _Entry] = {}  # oldest first

    def match_prefix(self, token_ids: Sequence[int], keys: Collection[str], max_length: int) -> PrefixMatch | None:
        """Fork the longest cached prefix of `token_ids` stored under one of `keys`, or return None on a miss.

        At most `max_length` tokens are matched. The caller must release the returned cache.
        """
        best_count, best_entry = 0, None
        for cached_ids, entry in self._entries.items():
            if prompt_length := max((entry.prompt_lengths.get(key, 0) for key in keys), default=0):
                count = get_common_prefix_length(cached_ids, token_ids)
                count = prompt_length if count >= prompt_length else self._find_message_boundary(token_ids, count)
                if (count := min(count, max_length)) > best_count:
                    best_count, best_entry = count, entry
        return (
            PrefixMatch(self._runner.fork_prefix(best_entry.kv_cache, best_count), best_count) if best_entry else None
        )

    def insert_prompt(self, prompt: EncodedPrompt, kv_cache: KVCache, keys: Collection[str]) -> None:
        """Store a fork of `kv_cache` under `keys`, replacing the entries that are prefixes of `prompt`."""
        token_ids, is_within_budget = prompt.token_ids, prompt.suffix_length <= self._max_tokens
        new_ids = tuple(
            token_ids if is_within_budget else token_ids[: self._find_message_boundary(token_ids, self._max_tokens)]
        )
        if not new_ids or (fork := self._runner.fork_prefix(kv_cache, len(new_ids))) is None:
            return
        prompt_lengths: dict[str, int] = {}
        for cached_ids in [cached_ids for cached_ids in self._entries if cached_ids == new_ids[: len(cached_ids)]]:
            prompt_lengths |= self._evict_entry(cached_ids).prompt_lengths
        items = [*prompt_lengths.items(), *((key, len(new_ids)) for key in keys)]
        self._entries[new_ids] = _Entry(
            fork, dict(items[-_MAX_KEYS_PER_ENTRY:]), min(len(new_ids), prompt.suffix_length)
        )
        while (
            len(self._entries) > _MAX_ENTRIES
            or sum(entry.token_count for entry in self._entries.values()) > self._max_tokens
        ):
            self._evict_entry(next(iter(self._entries)))

    def _evict_entry(self, cached_ids: tuple[int, ...]) -> _Entry:
        entry = self._entries.pop(cached_ids)
        self._runner.release_cache(entry.kv_cache)
        return entry

    def _find_message_boundary(self, token_ids: Sequence[int], limit: int) -> int:
        """Return the length of the longest prefix, up to `limit`, that ends in a control token; no message has one."""
        return next((end for end in range(limit, 0, -1) if token_ids[end - 1] in self._control_token_ids), 0)
