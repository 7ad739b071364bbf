"""A minimal asyncio HTTP client. Raw sockets take little CPU time away from a server on the same machine."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_MAX_IDLE_SECONDS = 2  # well below the server's keep-alive timeout


class Response(NamedTuple):
    status: int
    body: bytes
    start_time: float  # time.monotonic()
    end_time: float

    @property
    def latency(self) -> float:
        """Seconds from the start of the request to the end of the response body."""
        return self.end_time - self.start_time


class IdleConnection(NamedTuple):
    idle_since: float  # time.monotonic()
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


async def send_request(
    port: int, path: str, body: object = None, connection_pool: list[IdleConnection] | None = None
) -> Response:
    """Send one request to a loopback port. Cancelling the call closes its connection.

    Args:
        body: Bytes or a JSON value to POST, or None for a GET.
        connection_pool: Keep-alive connections, the most recently used last. The call reuses one and returns it there.

    Returns:
        The response. The body of a streamed response keeps its chunked transfer encoding.
    """
    payload = _encode_body(body)
    method = "POST" if payload else "GET"
    request_head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n"
    start_time = time.monotonic()
    if connection_pool and start_time - connection_pool[-1].idle_since < _MAX_IDLE_SECONDS:
        _, reader, writer = connection_pool.pop()
    else:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
    with ExitStack() as stack:
        stack.callback(writer.close)
        writer.write(request_head.encode() + payload)
        response_head = await reader.readuntil(b"\r\n\r\n")
        if content_length := response_head.partition(b"content-length: ")[2].partition(b"\r")[0]:
            response_body = await reader.readexactly(int(content_length))
        else:
            response_body = await reader.readuntil(b"\r\n0\r\n\r\n")
        if connection_pool is not None:
            stack.pop_all()
            connection_pool.append(IdleConnection(time.monotonic(), reader, writer))
    return Response(int(response_head.split()[1]), response_body, start_time, time.monotonic())


async def fetch_metric(port: int, name: str, **labels: str) -> float:
    """Return the sum of the Prometheus samples called `name` whose labels include `labels`."""
    response = await send_request(port, "/metrics")
    samples = (sample for family in text_string_to_metric_families(response.body.decode()) for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def count_statuses(responses: Iterable[Response]) -> dict[int, int]:
    return dict(Counter(response.status for response in responses))


def _encode_body(body: object) -> bytes:
    if isinstance(body, bytes):
        return body
    return b"" if body is None else json.dumps(body).encode()
