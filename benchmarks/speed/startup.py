"""Measures the wall-clock time of `foreknow ask` and of a minimal transformers script, for `benchmarks.speed.suite`."""

import subprocess
import sys
from functools import partial
from statistics import mean
from typing import NamedTuple

from benchmarks.harness.servers import FOREKNOW_EXECUTABLE
from benchmarks.harness.timing import measure_seconds

_QUESTION = "What is the capital of France?"
_TRANSFORMERS_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
_, model_name, question = sys.argv
tokenizer = AutoTokenizer.from_pretrained(model_name, local_files_only=True)
model = AutoModelForCausalLM.from_pretrained(model_name, local_files_only=True)
with torch.inference_mode():
    model(**tokenizer(question, return_tensors="pt"))
"""


class StartupSeconds(NamedTuple):
    foreknow: float
    transformers: float


def measure_startup_seconds(model_name: str, round_count: int) -> StartupSeconds:
    """Run both commands in alternation, and return their mean times. An untimed first round fills the disk caches."""
    commands = (
        [FOREKNOW_EXECUTABLE, "ask", _QUESTION, "--model", model_name, "--device", "cpu"],
        [sys.executable, "-c", _TRANSFORMERS_SCRIPT, model_name, _QUESTION],
    )
    rounds = [[measure_seconds(partial(_run_command, command)) for command in commands] for _ in range(1 + round_count)]
    return StartupSeconds(*map(mean, zip(*rounds[1:], strict=True)))


def _run_command(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command!r} exited with code {result.returncode}:\n{result.stderr}")
