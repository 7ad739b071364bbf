"""Disconnects, deadlines and engine failures, while the PyTorch engine runs on its own thread."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from foreknow import Gate, Limits
from tests.support.clients.openai_chat import MESSAGES
from tests.support.servers import get_metric_value, parse_error, run_server_thread, wait_until

LONG_GENERATION_BODY = {"question": "Who?", "threshold": 0, "max_tokens": 800}


def wait_until_idle(backend):
    """Wait for the engine too, which learns of an abort only after the request has left `get_stats`."""
    wait_until(lambda: not (backend.get_stats().active_request_count or backend.engine_core.has_unfinished_requests))


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
def test_client_disconnect_aborts_stream(gate, path):
    backend = gate.service.backend
    body = {"question": "Who?"} if path == "/generate" else {"messages": MESSAGES}
    initial_token_count = backend.get_stats().generated_token_count
    with run_server_thread(gate) as client:
        with client.stream("POST", path, json=body | {"threshold": 0, "max_tokens": 800, "stream": True}) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            next(response.iter_lines())
        wait_until_idle(backend)
    assert backend.get_stats().generated_token_count - initial_token_count < 800


def test_abandoned_gate_stream_is_aborted(gate):
    backend = gate.service.backend
    initial_token_count = backend.get_stats().generated_token_count
    next(gate.stream("Who?", threshold=0, max_tokens=800))
    wait_until_idle(backend)
    assert backend.get_stats().generated_token_count - initial_token_count < 800


def test_stream_failure_after_first_chunk_is_recorded_as_500(probe_directory):
    resume_event, step_indices = threading.Event(), itertools.count()

    def fail_later_steps(module, args):
        if next(step_indices) > 10 and resume_event.wait(60):
            raise MemoryError

    with Gate(probe=probe_directory(), dtype="fp32") as gate, run_server_thread(gate) as client:
        gate.service.backend.model_runner.eos_token_ids = set()
        gate.service.backend.model_runner.model.register_forward_pre_hook(fail_later_steps)
        with client.stream("POST", "/generate", json={"question": "Who?", "threshold": 0, "stream": True}) as response:
            resume_event.set()
            assert response.status_code == 200
            assert "event: error" in list(response.iter_lines())
        wait_until(lambda: 'route="/generate"' in client.get("/metrics").text)
        assert get_metric_value(client, "foreknow_request_seconds_count", route="/generate", status="500") == 1


class TestPausedEngine:
    """Forward passes block until the test sets an event."""

    @pytest.fixture
    def paused_server(self, probe_directory, request):
        """Yield a client, the backend and the event that resumes it. The fixture's parameter is the deadline."""
        limits = Limits(max_queue=2, max_questions=2, deadline_seconds=getattr(request, "param", None))
        resume_event = threading.Event()

        def block_forward_pass(module, args):
            resume_event.wait(120)

        with Gate(probe=probe_directory(), limits=limits) as gate, run_server_thread(gate) as client:
            gate.service.backend.model_runner.model.register_forward_pre_hook(block_forward_pass)
            yield client, gate.service.backend, resume_event
            resume_event.set()

    def test_event_loop_stays_responsive_and_full_queue_returns_429(self, paused_server):
        client, backend, resume_event = paused_server
        with ThreadPoolExecutor() as executor:
            queued_future = executor.submit(client.post, "/score", json={"questions": ["a", "b"]})
            wait_until(lambda: backend.get_stats().active_request_count == 2)
            assert (client.get("/health").status_code, client.get("/ready").status_code) == (200, 200)
            rejected_response = client.post("/score", json={"question": "c"})
            assert parse_error(rejected_response) == (429, None)
            assert rejected_response.headers["Retry-After"] == "1"
            resume_event.set()
            assert queued_future.result().status_code == 200

    def test_client_disconnect_cancels_engine_request(self, paused_server):
        client, backend, resume_event = paused_server
        with pytest.raises(httpx.ReadTimeout):
            client.post("/generate", json=LONG_GENERATION_BODY, timeout=1)
        wait_until(lambda: 'status="499"' in client.get("/metrics").text)
        resume_event.set()
        wait_until(lambda: not backend.engine_core.has_unfinished_requests)
        stats = backend.get_stats()
        assert (stats.active_request_count, stats.generated_token_count) == (0, 0)

    @pytest.mark.parametrize("paused_server", [0.1], indirect=True)
    def test_deadline_returns_504_during_forward_pass(self, paused_server):
        client, _, _ = paused_server
        assert parse_error(client.post("/generate", json=LONG_GENERATION_BODY)) == (504, None)

    def test_engine_crash_returns_503_for_requests_and_health_checks(self, paused_server):
        client, backend, resume_event = paused_server

        def crash_engine():
            raise RuntimeError("Injected engine failure")

        backend.engine_core.run_step = crash_engine
        resume_event.set()
        assert parse_error(client.post("/generate", json=LONG_GENERATION_BODY)) == (503, None)
        assert [parse_error(client.get(path)) for path in ("/health", "/ready")] == [(503, None)] * 2
