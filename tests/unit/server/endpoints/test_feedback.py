"""Reply IDs, `POST /feedback`, its metrics, and `send_feedback`."""

import asyncio
import base64
import json
import os
import random
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from foreknow import AsyncClient, Client
from foreknow.datafiles.feedback_files import read_latest_marks
from foreknow.errors import InvalidRequestError, StorageError
from foreknow.probe.probe import ErrorBound, ErrorBounds
from foreknow.service.decision_log.reply_id import ReplyMetadata, create_reply_id, parse_reply_id
from tests.support.fake_backend import FakeBackend, create_fake_gate, make_fake_probe
from tests.support.file_limits import limit_file_size
from tests.support.servers import get_metric_value, parse_error, parse_event_stream, run_server_thread

REPLY_ID = create_reply_id(ReplyMetadata("answered", 0.9))
BOUNDS = ErrorBounds(data="data", subjects=100, numeric_mode="fp32", steps=[ErrorBound(0.5, 0.15, 0.5)])


@contextmanager
def run_replica(log_path, api_key=None):
    backend = FakeBackend(scores={"knows": 0.7505})
    with (
        create_fake_gate(backend, [make_fake_probe(error_bounds=BOUNDS)], log=log_path) as gate,
        run_server_thread(gate, api_key) as client,
    ):
        client.log_path, client.feedback_path = log_path, log_path.with_name("log.feedback.jsonl")
        yield client


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_replica(tmp_path_factory.mktemp("feedback") / "log.jsonl") as client:
        yield client


def read_rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


def post_mark(client, reply_id=REPLY_ID, correct=False, **fields):
    return client.post("/feedback", content=json.dumps({"id": reply_id, "correct": correct, **fields}))


def forge_reply_id(payload):
    return "fk_" + base64.b32encode(payload + zlib.crc32(payload).to_bytes(4)).decode().lower()


def test_each_reply_has_a_unique_id_that_is_logged(server):
    def post_chat(**fields):
        return server.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Who?"}], **fields})

    reply_ids = [server.post("/generate", json={"question": "Who?", "threshold": n}).json()["id"] for n in (0, 0, 1)]
    events = parse_event_stream(server.post("/generate", json={"question": "Who?", "stream": True}))
    assert events[0][1]["id"] == events[-1][1]["id"]
    completion = post_chat().json()
    chunks = [json.loads(line[6:]) for line in post_chat(stream=True).iter_lines() if line.startswith("data: {")]
    assert {chunk["id"] for chunk in chunks} == {f"chatcmpl-{chunks[0]['foreknow']['id']}"}
    reply_ids += [events[0][1]["id"], completion["foreknow"]["id"], chunks[-1]["foreknow"]["id"]]
    assert [row["id"] for row in read_rows(server.log_path)[-6:]] == reply_ids
    assert len(set(reply_ids)) == 6
    assert post_mark(server, completion["id"]).json() == {"id": completion["foreknow"]["id"], "correct": False}
    assert read_rows(server.feedback_path)[-1]["id"] == completion["foreknow"]["id"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("answered", 0.75, True, None)),
        ({"max_error": 0.2}, ("answered", 0.75, True, 0.2)),
        ({"max_error": 0.2, "temperature": 1}, ("answered", 0.75, False, None)),
        ({"max_error": 0.2, "max_tokens": 1}, ("answered", 0.75, True, None)),
        ({"threshold": 1}, ("abstained", 0.75, False, None)),
    ],
)
def test_id_encodes_the_decision(server, options, expected):
    assert parse_reply_id(server.gate.generate("Who?", **options).id) == expected


def test_id_with_any_changed_character_is_malformed():
    for index, character in enumerate(REPLY_ID):
        with pytest.raises(InvalidRequestError, match="id: is malformed"):
            parse_reply_id(REPLY_ID[:index] + ("b" if character == "a" else "a") + REPLY_ID[index + 1 :])


def test_mark_counts_after_restart_and_rotation_and_on_another_replica(tmp_path):
    with run_replica(tmp_path / "a/log.csv") as replica:
        reply_ids = [replica.gate.generate("Who?", max_error=0.2).id for _ in range(2)]
        abstention_id = replica.gate.generate("Who?", threshold=1).id
    replica.log_path.rename(tmp_path / "a/log.csv.1")
    for log_path in (replica.log_path, tmp_path / "b/log.jsonl"):
        with run_replica(log_path) as replica:
            marks = [(reply_ids[0], True), (reply_ids[1], False), (reply_ids[1], False), (abstention_id, False)]
            assert [post_mark(replica, *mark).status_code for mark in marks] == [200] * 4
            assert [(row["id"], row["correct"]) for row in read_rows(replica.feedback_path)] == marks
            assert stat.S_IMODE(replica.feedback_path.stat().st_mode) == 0o600
            for name, labels, expected in [
                ("total", {}, 4),
                ("total", {"action": "abstained", "correct": "false"}, 1),
                ("scored_total", {}, 2),
                ("scored_total", {"score": "0.6-0.8", "correct": "false"}, 1),
                ("expected_errors_total", {"score": "0.6-0.8"}, 0.5),
                ("promised_total", {"correct": "false"}, 1),
                ("allowed_errors_total", {}, 0.4),
            ]:
                assert get_metric_value(replica, f"foreknow_feedback_{name}", **labels) == pytest.approx(expected)


def test_forged_ids_create_no_series(server):
    def count_series():
        return server.get("/metrics").text.count("\nforeknow_feedback")

    rng, series_count = random.Random(0), count_series()
    payloads = [bytes(10) + bytes(rng.randrange(limit) for limit in (6, 3, 5, 256, 5, 256)) for _ in range(40)]
    assert {post_mark(server, forge_reply_id(payload)).status_code for payload in payloads} == {200, 422}
    assert count_series() == series_count


@pytest.mark.parametrize(
    ("fields", "expected_param"),
    [
        *(({"id": value}, "id") for value in ("", "abc", REPLY_ID[:-1], REPLY_ID + "\n", "\ud800", 5, None)),
        *(({"correct": value}, "correct") for value in ("false", 0, None)),
        *(({"answers": value}, "answers") for value in ("Paris", ["a"] * 21)),
        *(({"answers": ["a", value]}, "answers[1]") for value in (1, " ", "a" * 1001, "\ud800")),
        ({"comment": "a"}, "comment"),
    ],
)
def test_invalid_mark_is_rejected_and_not_stored(server, fields, expected_param):
    post_mark(server)
    content = server.feedback_path.read_bytes()
    assert parse_error(post_mark(server, **fields)) == (422, expected_param)
    assert server.feedback_path.read_bytes() == content


def test_body_must_be_an_object_with_both_fields(server):
    assert parse_error(server.post("/feedback", json={"id": REPLY_ID})) == (422, "correct")
    assert "such as `id`" in server.post("/feedback", json=[]).text


def test_mark_requires_a_log_file(client, tmp_path):
    response = post_mark(client)
    assert response.status_code == 422 and "requires --log" in response.text
    os.mkfifo(tmp_path / "pipe")
    with create_fake_gate(log=tmp_path / "pipe") as gate, pytest.raises(InvalidRequestError, match="regular file"):
        gate.send_feedback(REPLY_ID, True)


def test_mark_is_accepted_while_the_queue_is_full(server):
    service = server.gate.service
    with service.queue_limiter.reserve_questions(service.limits.max_queue):
        assert server.post("/score", json={"question": "Who?"}).status_code == 429
        assert post_mark(server).status_code == 200


def test_send_feedback_in_all_python_classes_and_with_an_api_key(tmp_path):
    async def send_async_feedback(url):
        async with AsyncClient(url, api_key="key") as async_client:
            await async_client.send_feedback(REPLY_ID, False, answers=("Émile",))

    with run_replica(tmp_path / "log.jsonl", "key") as server, Client(server.url, api_key="key") as client:
        assert post_mark(server).status_code == 401
        server.gate.send_feedback(id=REPLY_ID, correct=True)
        client.send_feedback(REPLY_ID, correct=False, answers=["Paris"])
        asyncio.run(send_async_feedback(server.url))
        for sender in (client, server.gate):
            with pytest.raises(InvalidRequestError, match="id: is malformed"):
                sender.send_feedback("abc", True)
            with pytest.raises(InvalidRequestError, match="answers: "):
                sender.send_feedback(REPLY_ID, True, "Paris")
        with limit_file_size(server.feedback_path.stat().st_size + 20), pytest.raises(StorageError, match="not stored"):
            client.send_feedback(REPLY_ID, True)
        assert get_metric_value(server, "foreknow_feedback_total") == 2
    marks = [(row["correct"], row["answers"]) for row in read_rows(server.feedback_path)]
    assert marks == [(True, None), (False, ["Paris"]), (False, ["Émile"])]


def test_concurrent_marks_after_a_partial_row_are_all_stored(tmp_path, caplog):
    (tmp_path / "log.feedback.jsonl").write_bytes(b'{"time": "2027-01-08T10:43:01Z", "answers": ["\xc3')
    reply_ids = [create_reply_id(ReplyMetadata("answered", 0.9)) for _ in range(40)]
    with (
        create_fake_gate(log=tmp_path / "log.csv") as first_gate,
        create_fake_gate(log=tmp_path / "log.csv") as second_gate,
        ThreadPoolExecutor(4) as pool,
    ):
        gates = [first_gate, second_gate] * 20
        list(pool.map(lambda gate, reply_id: gate.send_feedback(reply_id, True, ["a" * 1000] * 10), gates, reply_ids))
    assert read_latest_marks([tmp_path]).keys() == set(reply_ids)
    assert "skipped 1 lines that are not complete marks (first: line 1)" in caplog.text
