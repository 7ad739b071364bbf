"""Fuzzes both event-stream clients, with a mock transport that controls the chunk boundaries."""

import asyncio
import json
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import httpx2
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foreknow import AsyncClient, Client, GenerateResult
from foreknow.errors import RemoteError
from foreknow.protocol.generation import GenerationOptions, TextDelta
from foreknow.remote.chat import RemoteChatModel
from foreknow.remote.endpoint import Endpoint
from foreknow.text.stop_strings import truncate_at_stop
from tests.support.mock_servers import build_chunk, build_error_response

URL = "http://127.0.0.1"  # The mock transport opens no socket.
DECISION = {
    **{"question": "Who?", "model": "m", "probe": "knows", "score": 0.5, "threshold": 0.5, "verdict": "knows"},
    **{"action": "answered", "sources": [], "attempts": [], "in_scope": True, "signals": {}},
}
RESULT = DECISION | {"answer": "Maas", "finish_reason": "stop", "usage": {}}
JSON_KEYS = "choices delta message content reasoning finish_reason usage error text type thinking code param".split()  # noqa: SIM905

split_offsets = st.lists(st.integers(0, 600), max_size=12)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
keep_alives = st.sampled_from(["", ": hi\n\n", "retry: 5\n\n", "id: 1\n\n", "event: ping\ndata: x\n\n", "data:\n\n"])
text_delta_lists = st.lists(
    st.sampled_from(["a", "b", " ", "\n", "\u2028", "é", "😀", "<", "/", "think", ">"]), max_size=12
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "x", "stop", "\ud83d"]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(JSON_KEYS), children, max_size=3),
    max_leaves=6,
)
malformed_payloads = st.binary(max_size=12) | json_values.map(lambda value: json.dumps(value).encode())
content_types = st.sampled_from(["", "; charset=utf-16", "; charset=hex"]).map("text/event-stream{}".format)


class ChunkedStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, data, offsets):
        self.chunks = [data[start:end] for start, end in pairwise([0, *sorted(offsets), None])]

    def __iter__(self):
        yield from self.chunks

    async def __aiter__(self):
        for chunk in self.chunks:
            yield chunk


def build_transport(data, offsets, content_type):
    def handle_request(request):
        if "stop" in json.loads(request.content):
            return httpx2.Response(400, json=build_error_response("Unsupported parameter", "stop")[1])
        return httpx2.Response(200, headers={"Content-Type": content_type}, stream=ChunkedStream(data, offsets))

    return httpx2.MockTransport(handle_request)


def run_coroutine(coroutine):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(asyncio.wait_for(coroutine, 10))


def read_chat_stream(data, offsets=(), content_type="text/event-stream", stop=()):
    async def collect_text():
        model = RemoteChatModel(Endpoint("fallback", URL, 5), "big")
        events = model.generate_answer([], GenerationOptions(stream=True, stop=stop))
        return "".join([event.text async for event in events if isinstance(event, TextDelta)])

    client_factory = partial(httpx2.AsyncClient, transport=build_transport(data, offsets, content_type))
    with patch("foreknow.remote.endpoint.AsyncClient", client_factory):
        return run_coroutine(collect_text())


def read_generate_stream(data, offsets=(), content_type="text/event-stream", *, is_async):
    async def collect_events():
        async with AsyncClient(URL) as client:
            return [event async for event in client.stream("Who?")]

    class_name = "AsyncClient" if is_async else "Client"
    transport = build_transport(data, offsets, content_type)
    with patch.object(httpx2, class_name, partial(getattr(httpx2, class_name), transport=transport)):
        return run_coroutine(collect_events()) if is_async else list(Client(URL).stream("Who?"))


def format_event(value, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(value, ensure_ascii=False)}\n\n"


def format_chat_stream(text_deltas, keep_alive=""):
    return keep_alive.join(
        [*(format_event(build_chunk(content=text_delta)) for text_delta in text_deltas), "data: [DONE]\n\n"]
    )


def format_generate_stream(text_deltas, keep_alive=""):
    events = [format_event({"text": text_delta}, "text") for text_delta in text_deltas]
    return keep_alive.join([format_event(DECISION, "decision"), *events, format_event(RESULT, "result")])


@given(text_delta_lists, split_offsets, line_ends, keep_alives, st.sampled_from(["utf-8", "utf-8-sig"]), content_types)
@example(["a"], [1], "\n", "", "utf-8-sig", "text/event-stream")
@example(["a"], [], "\n", "retry: 5\n\n", "utf-8", "text/event-stream")
@example(["é"], [], "\n", "", "utf-8", "Text/Event-Stream; charset=hex")
def test_stream_text_is_independent_of_framing(text_deltas, offsets, line_end, keep_alive, encoding, content_type):
    text_deltas = [text_delta.replace(">", "]") for text_delta in text_deltas]
    chat_stream, generate_stream = (
        format_stream(text_deltas, keep_alive).replace("\n", line_end).encode(encoding)
        for format_stream in (format_chat_stream, format_generate_stream)
    )
    assert read_chat_stream(chat_stream, offsets, content_type) == "".join(text_deltas)
    for is_async in (False, True):
        assert read_generate_stream(generate_stream, offsets, content_type, is_async=is_async)[1:] == [
            *text_deltas,
            GenerateResult(**RESULT),
        ]


@settings(max_examples=100)
@given(
    st.sampled_from(["", "<think>a<think>b</think>\n", " \n<think></think>", "a b\n</think>\n\n"]),
    text_delta_lists.map(lambda parts: "a" + "".join(parts).replace("</think>", "")),
    st.lists(st.text("ab <", min_size=1, max_size=3), max_size=2),
    st.lists(st.integers(0, 40), max_size=20),
)
@example("", "abab", ["bab", "a "], [1, 2, 3])
@example("", "aab b", ["ab b", "b"], [3])
def test_filters_are_independent_of_chunk_boundaries(reasoning, answer, stop, offsets):
    expected = truncate_at_stop(answer, stop)
    text_deltas = ChunkedStream(reasoning + answer, offsets).chunks
    assert read_chat_stream(format_chat_stream(text_deltas).encode(), stop=tuple(stop)) == expected


@settings(max_examples=100)
@given(malformed_payloads, st.sampled_from(["", "event: text\n", "event: error\n", "event: result\n"]), split_offsets)
@example(b"[" * 100_000, "event: text\n", [])
@example(b"", "event: text\n", [])
@example(b"[]", "event: text\n", [])
@example(b'{"text": null}', "event: text\n", [])
@example(b'{"text": "\\ud83d"}', "event: text\n", [])
@example(b'{"error": {"code": []}}', "event: error\n", [])
@example(b"{}", "event: result\n", [])
def test_malformed_event_is_ignored_or_raises_remote_error(data, event_header, offsets):
    event = event_header.encode() + b"data: " + data + b"\n\n"
    try:
        assert read_chat_stream(event + format_chat_stream(["Maas"]).encode(), offsets) == "Maas"
    except RemoteError as error:
        assert URL not in str(error)
    try:
        events = read_generate_stream(
            event + format_generate_stream(["Maas"]).encode(), offsets, is_async=len(data) % 2
        )
        assert [event for event in events if isinstance(event, str)] == ["Maas"]
    except RemoteError:
        pass


@settings(max_examples=100)
@given(st.integers(0, 700), st.integers(0, 700), malformed_payloads, split_offsets)
def test_corrupted_stream_raises_only_remote_error(start, length, data, offsets):
    for read_stream, text in (
        (read_chat_stream, format_chat_stream(["Dick", " Maas"])),
        (partial(read_generate_stream, is_async=False), format_generate_stream(["Maas"])),
    ):
        stream = text.encode()
        try:
            read_stream(stream[:start] + data + stream[start + length :], offsets)
        except Exception as error:
            assert isinstance(error, RemoteError)


def test_truncated_stream_raises_remote_error():
    stream = format_chat_stream(["é😀"]).encode()
    for length in range(0, len(stream), 3):
        with pytest.raises(RemoteError):
            read_chat_stream(stream[:length])


def test_client_reads_multi_megabyte_result_event():
    result = RESULT | {"answer": "x" * 2**21}
    assert read_generate_stream(format_event(result, "result").encode(), is_async=False) == [GenerateResult(**result)]


@pytest.mark.parametrize("method", ["score", "generate", "verify"])
def test_client_raises_remote_error_on_json_from_another_service(method):
    transport = build_transport(b'{"status": "ok"}', (), "application/json")
    with (
        patch.object(httpx2, "Client", partial(httpx2.Client, transport=transport)),
        pytest.raises(RemoteError, match="does not match foreknow's API"),
    ):
        getattr(Client(URL), method)("Who?")
