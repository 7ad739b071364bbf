"""The queue limit and shutdown, as callers of `Gate` see them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from foreknow import GenerateResult, Limits
from foreknow.errors import NotReadyError, OverloadedError
from tests.support.fake_backend import FakeBackend, create_fake_gate
from tests.support.servers import wait_until


def test_full_queue_rejects_a_whole_call_and_close_fails_running_calls():
    backend = FakeBackend()
    with ThreadPoolExecutor() as pool:
        with create_fake_gate(backend, limits=Limits(max_queue=2, max_questions=2)) as gate:
            backend.is_running.clear()
            running_call = pool.submit(gate.generate, "Who?")
            wait_until(lambda: backend.requests)
            with pytest.raises(OverloadedError, match="max_queue is 2"):
                gate.score(["Who?", "Why?"])
            assert len(backend.requests) == gate.service.queue_limiter.question_count == 1
        assert isinstance(running_call.exception(60), NotReadyError)
    with pytest.raises(NotReadyError):
        gate.score("Who?")


def test_list_longer_than_the_queue_is_scored_and_releases_its_reservation():
    with create_fake_gate(limits=Limits(max_queue=2, max_questions=2)) as gate:
        assert len(gate.score(["Who?"] * 9)) == 9
        assert gate.service.queue_limiter.question_count == 0


def test_stream_releases_its_reservation_with_its_result():
    with create_fake_gate() as gate:
        events = gate.stream("Who?")
        while not isinstance(next(events), GenerateResult):
            assert gate.service.queue_limiter.question_count == 1
        assert gate.service.queue_limiter.question_count == 0
