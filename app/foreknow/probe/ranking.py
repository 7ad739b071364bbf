"""A significance test of whether scores rank correct answers above incorrect ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MIN_ROWS_PER_CLASS = 10
_Z_95 = 1.96


def is_chance_level(scores: NDArray[Any], labels: NDArray[np.bool_]) -> bool:
    """Return whether the AUROC of `scores` fails to exceed 0.5 significantly (Mann-Whitney, 2.5% one-sided).

    Returns False if either class has fewer than `_MIN_ROWS_PER_CLASS` rows, which is too few for the test.
    """
    positives, negatives = scores[labels], np.sort(scores[~labels])
    if min(len(positives), len(negatives)) < _MIN_ROWS_PER_CLASS:
        return False
    pair_count = len(positives) * len(negatives)
    u_statistic = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right")) / 2
    return bool(u_statistic - pair_count / 2 < _Z_95 * np.sqrt(pair_count * (len(scores) + 1) / 12))
