"""The int8 benchmark counts a changed decision by the rule of each probe kind."""

import numpy as np
import pytest

from benchmarks.quality.int8 import find_changed_decisions
from tests.support.fake_backend import make_fake_probe


@pytest.mark.parametrize(
    ("output_name", "expected"),
    [
        ("knows", [True, False, False, True, False]),
        ("truth", [True, True, False, True, False]),  # "false" is a verdict too
        ("chat-scope/fiction", [False, False, True, True, False]),  # by its own threshold, 0.5
    ],
)
def test_changed_decisions_follow_probe_kind(output_name, expected):
    probe = make_fake_probe(output_name.partition("/")[0], threshold=0.8)
    reference, quantized = np.array([(0.79, 0.8), (0.1, 0.3), (0.4, 0.6), (0.9, 0.1), (0.9, 0.99)]).T
    assert find_changed_decisions(probe, output_name, reference, quantized).tolist() == expected
