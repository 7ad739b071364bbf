"""Tests of cancellation and shutdown in `EventLoopThread`."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from foreknow.errors import NotReadyError
from foreknow.event_loop import EventLoopThread

TIMEOUT = 10  # seconds


@pytest.fixture
def event_loop_thread():
    with closing(EventLoopThread()) as event_loop_thread:
        yield event_loop_thread


async def wait_for_cancellation(on_start, cleanup_event):
    """Call `on_start`, wait, and set `cleanup_event` after an asynchronous cleanup."""
    try:
        await asyncio.sleep(0.05)
        on_start()
        await asyncio.sleep(TIMEOUT)
    finally:
        await asyncio.sleep(0.01)
        cleanup_event.set()


async def generate_numbers(cleanup_event):
    try:
        yield 1
        yield 2
    finally:
        await asyncio.sleep(0.01)
        cleanup_event.set()


def test_keyboard_interrupt_cancels_the_task_and_lets_it_clean_up(event_loop_thread):
    def interrupt_main_thread():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    cleanup_event = threading.Event()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    try:
        with pytest.raises(KeyboardInterrupt):
            event_loop_thread.run_until_complete(wait_for_cancellation(interrupt_main_thread, cleanup_event))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert cleanup_event.wait(TIMEOUT / 2)
    assert event_loop_thread.run_until_complete(asyncio.sleep(0, "result")) == "result"


def test_close_fails_waiting_and_later_calls(event_loop_thread):
    start_event, cleanup_event = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            event_loop_thread.run_until_complete, wait_for_cancellation(start_event.set, cleanup_event)
        )
        assert start_event.wait(TIMEOUT)
        event_loop_thread.close()
        assert cleanup_event.is_set()
        assert isinstance(future.exception(TIMEOUT), NotReadyError)
    with pytest.raises(NotReadyError):
        event_loop_thread.run_until_complete(asyncio.sleep(0))


def test_abandoned_generator_is_closed(event_loop_thread):
    cleanup_event = threading.Event()
    assert next(event_loop_thread.iterate_blocking(generate_numbers(cleanup_event))) == 1
    assert cleanup_event.wait(TIMEOUT)


def test_close_finalizes_a_suspended_generator(event_loop_thread):
    cleanup_event = threading.Event()
    numbers = event_loop_thread.iterate_blocking(generate_numbers(cleanup_event))
    assert next(numbers) == 1
    event_loop_thread.close()
    assert cleanup_event.is_set()
    with pytest.raises(NotReadyError):
        next(numbers)


def test_process_exits_silently_without_close():
    script = (
        "import asyncio; from foreknow.event_loop import EventLoopThread; "
        "thread = EventLoopThread(); thread.run_until_complete(asyncio.sleep(0))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, check=True)
    assert process.stderr == b""
