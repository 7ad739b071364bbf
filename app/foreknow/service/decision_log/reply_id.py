"""The `id` of a reply. It encodes what the feedback metrics need, so that any replica can count a mark without the log.

IDs are stored in logs, so their layout must stay readable. The checksum detects a mistyped ID, not a forged one.
"""

import base64
import math
import re
import secrets
import struct
import zlib
from typing import NamedTuple

from foreknow.errors import InvalidRequestError
from foreknow.protocol.schemas import Action

_PREFIX = "fk_"  # It keeps a spreadsheet from converting an ID to a number or a date.
_ID_PATTERN = re.compile(f"{_PREFIX}([a-z2-7]{{32}})")
# Random bytes come first, so that sorting a log by `id` shuffles it.
_PAYLOAD = struct.Struct(">10sB?HH")
_RANDOM_BYTE_COUNT = 10
_ACTIONS: tuple[Action, ...] = ("answered", "abstained", "looked_up", "escalated")
_SCALE = 1000


class ReplyMetadata(NamedTuple):
    """The content of an ID. The caller can derive all of it from the request and the reply.

    Attributes:
        score: The probe's score. An ID rounds it down to three decimals.
        is_from_memory: Whether the reply is the answer that `score` predicts, as far as is known before generation.
        max_error: The error rate that was promised for the answer, if any. An ID rounds it up to three decimals.
    """

    action: Action
    score: float
    is_from_memory: bool = False
    max_error: float | None = None


def create_reply_id(metadata: ReplyMetadata) -> str:
    """Create a unique ID that encodes `metadata`."""
    payload = _PAYLOAD.pack(
        secrets.token_bytes(_RANDOM_BYTE_COUNT),
        _ACTIONS.index(metadata.action),
        metadata.is_from_memory,
        math.floor(metadata.score * _SCALE),
        math.ceil((metadata.max_error or 0) * _SCALE),
    )
    return _PREFIX + base64.b32encode(payload + _compute_checksum(payload)).decode().lower()


def parse_reply_id(reply_id: str) -> ReplyMetadata:
    """Decode the result of `create_reply_id`.

    Raises:
        InvalidRequestError: `reply_id` has another format, a wrong checksum or a value that is out of range.
    """
    if match := _ID_PATTERN.fullmatch(reply_id):
        data = base64.b32decode(match[1].upper())
        payload, checksum = data[: _PAYLOAD.size], data[_PAYLOAD.size :]
        _, action_index, is_from_memory, score, max_error = _PAYLOAD.unpack(payload)
        if checksum == _compute_checksum(payload) and action_index < len(_ACTIONS) and max(score, max_error) <= _SCALE:
            return ReplyMetadata(_ACTIONS[action_index], score / _SCALE, is_from_memory, max_error / _SCALE or None)
    raise InvalidRequestError(
        f"id: is malformed; send the unchanged `id` of a reply, which starts with {_PREFIX}", "id"
    )


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(4)
