"""Running many requests with bounded concurrency."""

from contextlib import closing

import pytest

from foreknow.backends.batch import run_batch
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import ModelError
from foreknow.event_loop import EventLoopThread
from tests.support.fake_backend import FakeBackend

PROMPT = EncodedPrompt([1, 2], (), range(2))


@pytest.fixture
def event_loop_thread():
    with closing(EventLoopThread()) as event_loop:
        yield event_loop


def test_requests_are_consumed_lazily_within_the_concurrency_limit(event_loop_thread):
    backend = FakeBackend()
    requests = (EngineRequest(PROMPT, scorer=lambda features, index=index: [index]) for index in range(50))
    scores = {}
    for index, output in run_batch(backend, requests, event_loop_thread, max_concurrency=4):
        assert len(backend.requests) <= len(scores) + 4
        scores[index] = output.score
    assert scores == {index: index for index in range(50)}


def test_first_error_aborts_the_running_requests(event_loop_thread):
    backend = FakeBackend(answer="z" * 500)
    long_request = EngineRequest(PROMPT, sampling_params=(SamplingParams(),), max_tokens=500)
    failing_request = EngineRequest(PROMPT, scorer=lambda features: 1 / 0)
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        list(run_batch(backend, [long_request, failing_request], event_loop_thread))
    stats = backend.get_stats()
    assert stats.active_request_count == 0 and stats.generated_token_count < 500
