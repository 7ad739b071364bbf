"""`foreknow serve` as a process: its environment variables, its exit status and its shutdown."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import get_metric_value, run_cli_subprocess, run_server_subprocess, wait_until

API_KEY = "correct-horse"


def test_server_configured_by_environment_matches_gate_and_hides_api_key(probe_directory, gate):
    environment = {"FOREKNOW_PROBE": str(probe_directory()), "FOREKNOW_MAX_QUESTIONS": "8"}
    # A key that is read from a secret file often ends in a newline.
    with run_server_subprocess("--dtype", "fp32", FOREKNOW_API_KEY=f"{API_KEY}\n", **environment) as client:
        assert client.base_url.host == "127.0.0.1"
        assert client.get("/info").status_code == 401
        client.headers["Authorization"] = f"Bearer {API_KEY}"
        info = client.get("/info").json()
        assert (info["model"], set(info["probes"]), info["dtype"]) == (gate.model, {"knows", "early"}, "fp32")
        # The default `max_prompt_tokens` is lowered to the model's context length.
        assert (info["limits"]["max_questions"], info["limits"]["max_prompt_tokens"]) == (8, 1024)

        options = {"threshold": 0, "max_tokens": 5}
        result = client.post("/generate", json={"question": "Who is Quillon?", **options}).json()
        expected = gate.generate("Who is Quillon?", **options).model_dump()
        assert result == expected | {"score": pytest.approx(expected["score"], abs=1e-3), "id": result["id"]}

        exposed_text = client.get("/metrics").text + client.startup_output + client.get("/info").text
    assert API_KEY not in exposed_text
    assert "Quillon" not in exposed_text


def test_sigterm_drains_in_flight_requests(probe_directory):
    with run_server_subprocess("--probe", probe_directory()) as client, ThreadPoolExecutor() as executor:
        future = executor.submit(client.post, "/generate", json={"question": "Who?", "threshold": 0, "max_tokens": 800})
        wait_until(lambda: get_metric_value(client, "foreknow_generated_tokens_total"))
        client.process.send_signal(signal.SIGTERM)
        assert future.result().json()["action"] == "answered"
        client.process.wait(60)


def test_port_conflict_is_reported_without_traceback_before_model_resolution():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli_subprocess("serve", "--port", listener.getsockname()[1], "--model", "someone/some-model")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot listen on")
    assert "already in use" in result.stderr
