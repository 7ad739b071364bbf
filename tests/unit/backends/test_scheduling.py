"""The order of prefills, and the throughput estimate."""

import pytest

from foreknow.backends.pytorch.scheduling.scheduler import Scheduler
from foreknow.backends.pytorch.scheduling.sequence import RequestState, SequenceState
from foreknow.backends.pytorch.scheduling.throughput import ThroughputEstimator
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest


def test_throughput_estimate_follows_recent_steps():
    estimator = ThroughputEstimator()
    estimator.record_step(0.5, admitted_tokens=100, computed_tokens=100)
    assert estimator.seconds_per_token == pytest.approx(0.005)
    for _ in range(200):
        estimator.record_step(1, admitted_tokens=100, computed_tokens=200)
    assert estimator.seconds_per_token == pytest.approx(0.01, rel=0.01)
    for _ in range(200):
        estimator.record_step(1, admitted_tokens=0, computed_tokens=200)
    assert estimator.seconds_per_token == pytest.approx(8 * 0.005, rel=0.01)


def test_follow_up_requests_pass_new_requests_but_not_each_other():
    scheduler = Scheduler(max_batch_size=1, max_prefill_tokens=10, max_cache_tokens=100)
    prompt = EncodedPrompt(token_ids=[1, 2, 3], prefix_token_ids=(), question_span=range(3))
    sequences = [
        SequenceState(RequestState(EngineRequest(prompt, is_follow_up=is_follow_up)), scoring_position=3)
        for is_follow_up in (False, True, False, True)
    ]
    for sequence in sequences:
        scheduler.add_sequence(sequence)
    assert [sequences.index(scheduler.schedule_step().sequences[0]) for _ in sequences] == [1, 3, 0, 2]
