"""The CLI on a tiny model, and the import cost of the CLI and the client in a new interpreter."""

import json
import subprocess
import sys

import pytest

from foreknow.errors import ProbeError
from foreknow.service.input_processor import InputProcessor
from tests.support.servers import invoke_cli

SLOW_IMPORTS = {"torch", "transformers", "sklearn", "fastapi", "numpy"}


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"], ["--version"]], ids=" ".join)
def test_help_and_version_avoid_slow_imports(arguments):
    code = "import sys; from foreknow.cli.main import create_cli; create_cli()(standalone_mode=False); "
    code += "print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    imported_modules = set(result.stderr.split())
    assert result.stdout and "typer" in imported_modules
    assert not SLOW_IMPORTS & imported_modules


def test_client_avoids_torch_import():
    code = "import sys; from foreknow import Client; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_missing_probe_error_names_the_training_command():
    with pytest.raises(ProbeError, match=r"^There is no probe for someone/some-model") as exc_info:
        invoke_cli("serve", "--port", 0, "--model", "someone/some-model")
    assert "foreknow train --model someone/some-model" in str(exc_info.value)


def test_ask_matches_gate_without_warmup(gate, probe_directory, monkeypatch):
    monkeypatch.delattr(InputProcessor, "build_warmup_requests")
    output = invoke_cli("ask", "Who?", "--probe", probe_directory(), "--dtype", "fp32", "--threshold", 0, "--json")
    result, expected = json.loads(output.stdout), gate.generate("Who?", threshold=0)
    assert (result["answer"], result["score"]) == (expected.answer, pytest.approx(expected.score))


def test_score_keeps_input_order_when_short_questions_finish_first(gate, probe_directory, tmp_path):
    questions = ["Why " * 100 + "not?", "Who?", "한국?"] * 100
    (tmp_path / "questions.txt").write_text("\n".join(questions), encoding="utf-8")
    output = invoke_cli("score", tmp_path / "questions.txt", "--probe", probe_directory(), "--dtype", "fp32")
    rows = list(map(json.loads, output.stdout.splitlines()))
    expected_scores = [result.score for result in gate.score(questions[:3])] * 100
    assert [row["question"] for row in rows] == questions
    assert [row["score"] for row in rows] == pytest.approx(expected_scores)
    assert "300/300" in output.stderr
