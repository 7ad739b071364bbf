"""Drafts tokens by copying what followed an earlier occurrence of the text's last tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_MATCH_LENGTH = 8


class LookupResult(NamedTuple):
    token_ids: list[int]
    match_length: int


def find_continuation(token_ids: Sequence[int], token_count: int) -> LookupResult:
    """Return the `token_count` tokens after the latest of the longest matches, or none if the last token is new."""
    tokens = np.asarray(token_ids)
    match_ends, match_length = np.arange(1, len(tokens)), 0
    while match_length < min(_MAX_MATCH_LENGTH, len(tokens)):
        candidates = match_ends[match_ends > match_length]
        candidates = candidates[tokens[candidates - match_length - 1] == tokens[-match_length - 1]]
        if not len(candidates):
            break
        match_ends, match_length = candidates, match_length + 1
    # A continuation that reaches the end of the text repeats.
    continuation = np.resize(tokens[match_ends[-1] :], token_count).tolist() if match_length else []
    return LookupResult(continuation, match_length)
