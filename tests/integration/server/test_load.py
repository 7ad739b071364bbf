"""Tests that long prompts do not block other requests, and that admission uses the engine's throughput."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from foreknow import Gate, Limits
from tests.support.servers import get_metric_value, run_server_thread, wait_until

PREFILL_CHUNK_SIZE = 256


def submit_long_chat(executor, client, index):
    """Send a chat of about 900 tokens, whose prefill takes four steps, and return its future."""
    messages = [{"role": "system", "content": f"{index} {'z' * 850}"}, {"role": "user", "content": "Who?"}]
    body = {"messages": messages, "on_unsure": "answer", "max_tokens": 1}
    return executor.submit(client.post, "/v1/chat/completions", json=body)


@contextmanager
def pause_long_prefill(gate):
    """Block the first full prefill chunk until an event is set. Yield the event and each step's token count."""
    resume_event, step_token_counts = threading.Event(), []

    def record_step(module, args, kwargs):
        step_token_counts.append(kwargs["input_ids"].numel())
        if step_token_counts[-1] >= PREFILL_CHUNK_SIZE:
            resume_event.wait(60)

    with gate.service.backend.model_runner.model.register_forward_pre_hook(record_step, with_kwargs=True):
        try:
            yield resume_event, step_token_counts
        finally:
            resume_event.set()


@pytest.mark.parametrize("path", ["/score", "/generate"])
def test_short_request_waits_only_one_step_behind_long_prefills(probe_directory, path):
    limits = Limits(cache_mb=1, max_wait_seconds=1000)  # The KV cache fits two of the chats.
    with (
        Gate(probe=probe_directory(), dtype="fp32", limits=limits) as gate,
        run_server_thread(gate) as client,
        ThreadPoolExecutor(4) as executor,
        pause_long_prefill(gate) as (resume_event, step_token_counts),
    ):
        chat_futures = [submit_long_chat(executor, client, index) for index in range(3)]
        wait_until(
            lambda: (
                PREFILL_CHUNK_SIZE in step_token_counts and gate.service.backend.get_stats().active_request_count == 3
            )
        )
        question = "Which year " * 8
        short_future = executor.submit(client.post, path, json={"question": question})
        wait_until(lambda: gate.service.backend.get_stats().active_request_count == 4)
        step_token_counts.clear()
        resume_event.set()
        assert {future.result().status_code for future in [*chat_futures, short_future]} == {200}
        short_prompt = gate.service.registry.get_prompt_builder(gate.probes["knows"]).encode_question(question)
        # The step can also contain the scoring prompts of chats that were not scored before the pause.
        assert short_prompt.suffix_length <= step_token_counts[0] < 120


def test_admission_rejects_excess_long_chats_but_admits_short_score(probe_directory):
    with (
        Gate(probe=probe_directory(), dtype="fp32") as gate,
        run_server_thread(gate) as client,
        ThreadPoolExecutor(13) as executor,
        pause_long_prefill(gate) as (resume_event, _),
    ):
        throughput = gate.service.backend.engine_core.throughput
        assert throughput.seconds_per_token > 0  # Measured during warm-up, so that the first burst is limited too.
        throughput.seconds_per_token = 0.02  # 18 s per chat, against a `max_wait_seconds` of 30
        throughput.record_step = lambda *_: None
        chat_futures = [submit_long_chat(executor, client, index) for index in range(12)]
        wait_until(lambda: sum(future.done() for future in chat_futures) == 10)
        score_future = executor.submit(client.post, "/score", json={"question": "Who?"})
        wait_until(lambda: get_metric_value(client, "foreknow_queue_depth") == 3)
        resume_event.set()
        assert sorted(future.result().status_code for future in chat_futures) == [200] * 2 + [429] * 10
        assert score_future.result().status_code == 200
        wait_until(lambda: get_metric_value(client, "foreknow_queue_depth") == 0)
        assert gate.service.backend.estimate_wait(900) == 0


def test_streaming_and_health_check_do_not_wait_for_tokenizer_lock(gate):
    body = {"question": "Who?", "threshold": 0, "max_tokens": 60, "stream": True}
    with (
        run_server_thread(gate) as client,
        client.stream("POST", "/generate", json=body, timeout=5) as response,
        gate.service.backend.model_runner.tokenizer._lock,
    ):
        assert "event: result" in list(response.iter_lines())
        assert client.get("/health", timeout=5).status_code == 200
