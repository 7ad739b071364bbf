"""Runs foreknow or a peer as a subprocess, from its command line, and measures it over HTTP."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.timing import measure_seconds

FOREKNOW_EXECUTABLE = str(Path(sys.executable).with_name("foreknow"))
CHAT_COMPLETIONS_PATH = "/v1/chat/completions"
_RESPONSE_TIMEOUT_SECONDS = 600
_LOG_TAIL_BYTES = 2000


class TimedResponses(NamedTuple):
    seconds: float  # from the first request to the last response
    bodies: list[bytes]  # in the order of the requests


@dataclass
class ServerProcess:
    """A server subprocess that listens on a loopback port."""

    process: subprocess.Popen[bytes]
    port: int

    def send_requests(self, path: str, bodies: Sequence[object], concurrency: int) -> TimedResponses:
        """POST each of `bodies` to `path`.

        The load is closed-loop: each of `concurrency` clients sends its next request as soon as it has a response.

        Raises:
            RuntimeError: A response has a status other than 200.
        """
        pending_bodies = enumerate([json.dumps(body).encode() for body in bodies])
        response_bodies = [b""] * len(bodies)

        # http.client takes the least CPU time away from the server, which runs on the same cores.
        def run_client(_: int) -> None:
            with closing(self._open_connection()) as connection:
                for index, body in pending_bodies:
                    connection.request("POST", path, body, {"Content-Type": "application/json"})
                    response = connection.getresponse()
                    response_bodies[index] = response.read()
                    if response.status != 200:
                        raise RuntimeError(f"POST {path} returned status {response.status}: {response_bodies[index]!r}")

        with ThreadPoolExecutor(concurrency) as executor:
            seconds = measure_seconds(lambda: list(executor.map(run_client, range(concurrency))))
        return TimedResponses(seconds, response_bodies)

    def measure_throughput(self, path: str, bodies: Sequence[object], concurrency: int) -> float:
        """Return the requests per second of `send_requests`."""
        return len(bodies) / self.send_requests(path, bodies, concurrency).seconds

    def fetch_json(self, path: str) -> Any:
        with closing(self._open_connection()) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def read_rss_mb(self) -> float:
        """Return the current resident set size."""
        return self._read_status_field_mb("VmRSS")

    def read_peak_rss_mb(self) -> float:
        """Return the peak resident set size since the start or the last `reset_peak_rss`."""
        return self._read_status_field_mb("VmHWM")

    def reset_peak_rss(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def is_ready(self) -> bool:
        """Return whether `/health` responds with status 200.

        Raises:
            RuntimeError: The process has exited.
        """
        if self.process.poll() is not None:
            raise RuntimeError(f"Server {self.process.args!r} exited with code {self.process.returncode}")
        with suppress(ConnectionError), closing(self._open_connection()) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def _open_connection(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=_RESPONSE_TIMEOUT_SECONDS)

    def _read_status_field_mb(self, field: str) -> float:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        kibibytes = next(int(line.split()[1]) for line in lines if line.startswith(field))
        return kibibytes * 1024 / 1e6


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def start_server(*command: object) -> Iterator[ServerProcess]:
    """Run `command` with a free `--port`, yield the server once it is ready, and terminate it on exit.

    An exception that propagates through the context gets the end of the server's output as a note.
    """
    port = find_free_port()
    arguments = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            server = ServerProcess(process, port)
            while not server.is_ready():
                time.sleep(0.05)
            yield server
        except Exception as error:
            log.seek(0)
            error.add_note(f"Output of {arguments!r}:\n{log.read()[-_LOG_TAIL_BYTES:].decode(errors='replace')}")
            raise
        finally:
            process.terminate()
