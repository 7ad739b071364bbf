"""Batch scoring, and the release of a request's resources when its caller stops early."""

import pytest

from foreknow.errors import ModelError, NotReadyError
from foreknow.protocol.schemas import GenerateResult, ScoreRequest
from tests.support.servers import wait_until


def is_idle(gate):
    return gate.service.backend.get_stats().active_request_count == gate.service.queue_limiter.question_count == 0


def test_scores_are_in_input_order(gate, backend):
    backend.scores = lambda text: {"knows": int(text.removesuffix("?")) / 100}
    results = gate.score([f"{number}?" for number in range(1, 30)])
    assert [result.score for result in results] == pytest.approx([number / 100 for number in range(1, 30)], abs=1e-6)


def test_failed_question_fails_the_call_and_aborts_the_rest(gate, backend):
    backend.scores = lambda text: {} if text == "Who?" else {}[text]
    with pytest.raises(ModelError, match="KeyError"):
        gate.score(["Who?", "Why?", *["Who?"] * 30])
    assert is_idle(gate)
    assert len(backend.requests) <= backend.model_info.max_batch_size


def test_stream_releases_its_reservation_before_its_result(gate):
    events = gate.stream("Who?")
    assert any(isinstance(event, GenerateResult) for event in events)
    assert is_idle(gate)


def test_close_fails_a_suspended_stream(gate, backend):
    events = gate.stream("Who?")
    next(events)
    gate.close()
    with pytest.raises(NotReadyError):
        list(events)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_abandoned_iterators_are_closed_on_the_event_loop(gate, backend):
    backend.answer = "la " * 500
    next(gate.stream("Who?", max_tokens=1000))
    wait_until(lambda: is_idle(gate))
    states = gate.service.input_processor.process_score_request(ScoreRequest(questions=["Who?"] * 30))
    next(gate.service.iterate_scores(states))
    wait_until(lambda: is_idle(gate))
