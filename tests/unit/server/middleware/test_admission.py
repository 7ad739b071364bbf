"""Admission control: which requests get a 429, and how long a request holds its reservation."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from foreknow import Limits
from tests.support.fake_backend import create_fake_gate
from tests.support.mock_servers import run_mock_server
from tests.support.servers import get_metric_value, parse_error, run_server_thread, wait_until

UNSURE_REQUEST = {"question": "Who directed Sint?", "threshold": 1}


@pytest.fixture(scope="module")
def client():
    """A server whose lookups block until `client.resume_lookups` is set."""
    resume_lookups = threading.Event()
    limits = Limits(max_questions=1, max_queue=40, max_body_bytes=1000, deadline_seconds=50)
    with (
        run_mock_server(lambda call: resume_lookups.wait(60) and {"passages": []}) as retriever,
        create_fake_gate(lookup=retriever.url, lookup_seconds=60, limits=limits) as gate,
        run_server_thread(gate) as client,
    ):
        client.resume_lookups, client.retriever = resume_lookups, retriever
        yield client


@pytest.mark.parametrize(("body_size", "capacity", "cause"), [(0, 40, "40 questions"), (1000, 32, "large requests")])
def test_request_holds_its_reservation_during_a_lookup(client, body_size, capacity, cause):
    client.resume_lookups.clear()
    client.retriever.calls.clear()
    body = json.dumps(UNSURE_REQUEST).ljust(body_size)
    with ThreadPoolExecutor(capacity) as pool:
        futures = [pool.submit(client.post, "/generate", content=body) for _ in range(capacity)]
        wait_until(lambda: len(client.retriever.calls) == capacity)
        rejected_response = client.post("/generate", content=body)
        queue_depth = get_metric_value(client, "foreknow_queue_depth")
        client.resume_lookups.set()
    assert queue_depth == capacity
    assert rejected_response.status_code == 429 and cause in rejected_response.json()["error"]["message"]
    assert {future.result().json()["action"] for future in futures} == {"abstained"}
    assert client.post("/generate", content=body).status_code == 200
    assert get_metric_value(client, "foreknow_request_seconds_count", route="/generate", status="429")


@pytest.mark.parametrize(("wait_seconds", "expected_statuses"), [(24, (200, 200)), (26, (429, 200))])
def test_estimated_wait_over_half_the_deadline_is_rejected(client, monkeypatch, wait_seconds, expected_statuses):
    monkeypatch.setattr(client.gate.service.backend, "estimate_wait", lambda *_: wait_seconds)
    responses = client.post("/score", json=UNSURE_REQUEST), client.get("/ready")
    assert tuple(response.status_code for response in responses) == expected_statuses
    wait_until(lambda: get_metric_value(client, "foreknow_queue_depth") == 0)


def test_stalled_uploads_get_408_and_release_their_reservations(client, monkeypatch):
    monkeypatch.setattr("foreknow.server.middleware.request_body._BODY_TIMEOUT_SECONDS", 0.2)
    with ExitStack() as stack:
        address = "127.0.0.1", client.base_url.port
        uploads = [stack.enter_context(socket.create_connection(address)) for _ in range(40)]
        for upload in uploads:
            upload.sendall(b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 20\r\n\r\n{")
        assert {upload.recv(12) for upload in uploads} == {b"HTTP/1.1 408"}
        assert client.post("/score", json=UNSURE_REQUEST).status_code == 200


def test_full_queue_returns_429_with_retry_after():
    with (
        create_fake_gate(limits=Limits(max_queue=2, max_questions=2)) as gate,
        run_server_thread(gate) as client,
        ThreadPoolExecutor() as executor,
    ):
        backend = gate.service.backend
        backend.is_running.clear()
        queued_future = executor.submit(client.post, "/score", json={"questions": ["a", "b"]})
        wait_until(lambda: backend.get_stats().active_request_count == 2)
        rejected_response = client.post("/score", json={"question": "c"})
        backend.is_running.set()
        assert parse_error(rejected_response) == (429, None)
        assert rejected_response.headers["Retry-After"] == "1"
        assert queued_future.result().status_code == 200


def test_few_short_requests_are_admitted_despite_wrong_throughput_estimate(shared_client, backend):
    backend.seconds_per_token = 10
    backend.is_running.clear()
    futures = []
    with ThreadPoolExecutor(4) as executor:
        for _ in range(4):
            futures.append(executor.submit(shared_client.post, "/score", json={"question": "Who?"}))
            wait_until(lambda: backend.get_stats().active_request_count == len(futures) or futures[-1].done())
        backend.is_running.set()
    assert [future.result().status_code for future in futures] == [200] * 4
