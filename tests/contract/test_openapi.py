"""Fuzzes the server with valid and invalid requests that Schemathesis generates from the OpenAPI document."""

import subprocess
import sys
from pathlib import Path

from tests.support.fake_backend import create_fake_gate
from tests.support.servers import run_server_thread


def test_responses_conform_to_openapi_document_without_server_errors(tmp_path):
    with (
        create_fake_gate(probes=("knows", "truth"), log=tmp_path / "log.jsonl") as gate,
        run_server_thread(gate) as client,
    ):
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.url}/openapi.json", "--seed", "0"]
        command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
        command += ["--max-examples", "25", "--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr
        assert gate.service.backend.get_stats().generated_token_count > 0
        assert gate.service.backend.get_stats().is_alive
