"""The features of a span."""

import numpy as np
import pytest

from foreknow.claims.features import SPAN_STATISTIC_NAMES, ReplyScanner
from foreknow.core.features import SPAN_TOKEN_POSITIONS, ActivationSite
from foreknow.core.messages import Message
from foreknow.core.outputs import TokenOutput

SITES = [ActivationSite(position, 3) for position in SPAN_TOKEN_POSITIONS]
PIECES = ["Ann", " met", " Bo", "b", " Lee", ".", " Ann", " left", " in", " 19", "99"]
# The hidden state that comes with token n is n, and its log-probability is -n / 10.
TOKENS = [
    TokenOutput(len("".join(PIECES[: index + 1])), -index / 10, 1.0, 0.0, np.array([[index]], np.float32))
    for index in range(len(PIECES))
]


def scan_reply(outputs, messages=()):
    scanner = ReplyScanner(SITES, messages)
    results = [result for text, tokens in outputs for result in scanner.add_output(text, tokens)]
    return [span for _, spans in results + scanner.add_output("", (), is_last=True) for span in spans]


def get_statistic(span_features, name):
    return span_features.features.first_token_features[SPAN_STATISTIC_NAMES.index(name)]


@pytest.mark.parametrize(
    "outputs", [[("".join(PIECES), TOKENS)], [(piece, [token]) for piece, token in zip(PIECES, TOKENS, strict=True)]]
)
def test_span_reads_the_states_before_over_and_at_the_end_of_its_tokens(outputs):
    spans = scan_reply(outputs)
    assert [(span.span.text, span.features.hidden_states.ravel().tolist()) for span in spans] == [
        ("Ann", [0, 1, 1]),
        ("Bob Lee", [2, 4, 5]),
        ("Ann", [6, 7, 7]),
        ("1999", [9, 10, 10]),  # The state of the very last token was never computed.
    ]
    assert get_statistic(spans[1], "logprob") == pytest.approx(-0.9)
    assert [get_statistic(span, "is_repeated") for span in spans] == [0, 0, 1, 0]


def test_only_whole_words_of_system_and_user_messages_supply_a_span():
    messages = [Message("system", "bob  LEE is here"), Message("assistant", "1999"), Message("user", "Who is Anna?")]
    spans = scan_reply([("".join(PIECES), TOKENS)], messages)
    assert [span.is_supplied for span in spans] == [False, True, False, False]
