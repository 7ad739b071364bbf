"""Helpers that run the CLI and the HTTP server, in a subprocess or in the test process."""

import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from foreknow.cli.main import create_cli
from foreknow.server.app import create_app
from foreknow.server.middleware.authentication import AccessPolicy

FOREKNOW_EXECUTABLE = str(Path(sys.executable).with_name("foreknow"))
TIMEOUT_SECONDS = 120


def run_cli_subprocess(*arguments):
    """Run the installed `foreknow` command and return its `CompletedProcess`, whatever the exit code."""
    return subprocess.run([FOREKNOW_EXECUTABLE, *map(str, arguments)], capture_output=True, text=True, timeout=900)


def invoke_cli(*arguments):
    """Run the CLI in this process, which is faster than a subprocess, and assert success. Exceptions propagate."""
    result = CliRunner().invoke(create_cli(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@contextmanager
def run_server_subprocess(*arguments, **environment):
    """Run `foreknow serve` on a free port, and yield an `httpx.Client` for it.

    The client has two extra attributes: `process`, and `startup_output` (stderr through the "Serving on" line).
    """
    command = [FOREKNOW_EXECUTABLE, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            startup_output = ""
            while "Serving on" not in startup_output:
                line = process.stderr.readline()
                assert line, startup_output
                startup_output += line
            url = startup_output.split()[-1]
            with _create_client(url) as client:
                client.process, client.startup_output = process, startup_output
                yield client
        finally:
            process.kill()


@contextmanager
def run_server_thread(gate, api_key=None, **access_options):
    """Serve `gate` with uvicorn in a thread, which avoids a process startup, and yield an `httpx.Client` for it.

    The client has two extra attributes: `url` and `gate`. `access_options` are passed to `AccessPolicy`.
    """
    app = create_app(gate.service, AccessPolicy(api_key, **access_options))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with _create_client(url) as client:
                client.url, client.gate = url, gate
                yield client
        finally:
            server.should_exit = True
            thread.join()


def parse_error(response):
    """Check that `response` has OpenAI's error format, and return its status and `param`."""
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return response.status_code, response.json()["error"]["param"]


def parse_event_stream(response):
    """Return the name and the decoded data of each server-sent event of a `/generate` response."""
    lines = list(response.iter_lines())
    names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    payloads = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    return list(zip(names, payloads, strict=True))


def get_metric_value(client, metric_name, **labels):
    """Scrape `/metrics` and sum the samples of `metric_name` that have all of `labels`."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == metric_name]
    assert samples, f"/metrics has no sample named {metric_name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition):
    """Poll `condition` until it returns a true value, or fail after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {TIMEOUT_SECONDS} seconds"
        time.sleep(0.01)


def _create_client(url):
    # The servers use plain HTTP, and loading the default certificates would be most of the cost of a client.
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=ssl_context)
