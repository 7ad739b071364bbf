"""Decides which prefix cache entries a chat request may reuse.

A hit is faster than a miss, so an unrestricted cache is a timing side channel that reveals other clients' prompts.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from foreknow.core.messages import Message

_MAX_CONVERSATIONS = 4096
_SHARED_KEY = "shared"


class CacheKeys(NamedTuple):
    """The prefix cache keys that a request may read from, and those under which its prompt is stored."""

    read_keys: tuple[str, ...]
    write_keys: tuple[str, ...]


class PromptCachePolicy:
    """Assigns prefix cache keys to chat requests. Stores only hashes. Use it from the event loop only.

    Unless `is_shared`, a request can reuse a prompt only if it has the same `prompt_cache_key`, or if it continues
    that prompt's conversation with the reply that this server returned.
    """

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        # Hash of a conversation that ends in this server's reply -> hash of its last prefilled prompt. Oldest first.
        self._prompt_hashes: dict[str, str] = {}

    def get_cache_keys(self, messages: Sequence[Message], prompt_cache_key: str | None) -> CacheKeys:
        if self._is_shared:
            return CacheKeys((_SHARED_KEY,), (_SHARED_KEY,))
        client_keys = (_hash_json(prompt_cache_key),) if prompt_cache_key else ()
        previous_prompt_hash = self._find_previous_prompt_hash(messages)
        read_keys = (*client_keys, previous_prompt_hash) if previous_prompt_hash else client_keys
        return CacheKeys(read_keys, (*client_keys, _hash_messages(messages)))

    def record_reply(self, messages: Sequence[Message], reply: str, was_prefilled: bool) -> None:
        """Allow a request that continues `messages` and `reply` to reuse their cache entries.

        If the prompt was not prefilled, as in an abstention, the continuation gets only the entries that this request
        could read. Otherwise a client could guess another client's messages, force an abstention and read their cache.
        """
        if self._is_shared:  # `get_cache_keys` never looks up a conversation.
            return
        prompt_hash = _hash_messages(messages) if was_prefilled else self._find_previous_prompt_hash(messages)
        if not prompt_hash:
            return
        conversation_hash = _hash_messages([*messages, Message("assistant", reply)])
        self._prompt_hashes.pop(conversation_hash, None)  # Reinsert it as the newest entry.
        self._prompt_hashes[conversation_hash] = prompt_hash
        if len(self._prompt_hashes) > _MAX_CONVERSATIONS:
            del self._prompt_hashes[next(iter(self._prompt_hashes))]

    def _find_previous_prompt_hash(self, messages: Sequence[Message]) -> str | None:
        """Look up the conversation up to and including its last assistant message."""
        end = max((index for index, message in enumerate(messages, 1) if message.role == "assistant"), default=0)
        return self._prompt_hashes.get(_hash_messages(messages[:end]))


def _hash_messages(messages: Sequence[Message]) -> str:
    """Hash roles and contents. Assistant content is stripped, because clients may trim a reply before resending it."""
    normalized_messages = [
        (message.role, message.content.strip() if message.role == "assistant" else message.content)
        for message in messages
    ]
    return _hash_json(normalized_messages)


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
