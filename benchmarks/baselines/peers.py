"""Starts the peer inference engines, llama.cpp and OpenVINO GenAI, and times their completions."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.servers import ServerProcess, start_server

LLAMA_CPP = "llama.cpp"
OPENVINO = "OpenVINO"

_OPENVINO_SERVER_PATH = Path(__file__).with_name("openvino_server.py")


class Completion(NamedTuple):
    """A request for exactly `token_count` greedy tokens."""

    prompt_token_ids: Sequence[int]
    token_count: int


@dataclass(frozen=True, eq=False)
class PeerServer:
    """One configuration of a peer. It serves llama.cpp's `/completion` and `/props` endpoints.

    Attributes:
        slot_count: The number of sequences that the server decodes at once, each with its own prompt cache. None if
            all sequences share one paged cache.
    """

    peer_name: str
    process: ServerProcess
    slot_count: int | None = None

    def __str__(self) -> str:
        return f"{self.peer_name}, slots: {self.slot_count}" if self.slot_count else self.peer_name

    def measure_seconds(self, completions: Sequence[Completion], concurrency: int) -> float:
        """Return the wall-clock time of `completions`, without streaming.

        Raises:
            RuntimeError: A response has another number of tokens than its `token_count`.
        """
        options = {"temperature": 0, "ignore_eos": True, "cache_prompt": True}
        bodies = [{"prompt": token_ids, "n_predict": token_count, **options} for token_ids, token_count in completions]
        responses = self.process.send_requests("/completion", bodies, concurrency)
        token_counts = [json.loads(body)["tokens_predicted"] for body in responses.bodies]
        expected_counts = [completion.token_count for completion in completions]
        if token_counts != expected_counts:
            raise RuntimeError(f"{self.peer_name} generated {token_counts} tokens, expected {expected_counts}")
        return responses.seconds

    def cache_prompt(self, prompt_token_ids: Sequence[int]) -> None:
        """Put `prompt_token_ids` in the prompt cache of every slot."""
        request_count = self.slot_count or 1
        self.measure_seconds([Completion(prompt_token_ids, 2)] * request_count, request_count)

    def fetch_version(self) -> str:
        return str(self.process.fetch_json("/props")["build_info"])


@contextmanager
def start_llama_server(
    executable: Path, gguf_path: Path, slot_count: int, slot_token_count: int, draft_gguf_path: Path | None = None
) -> Iterator[PeerServer]:
    """Start `llama-server` with `slot_count` parallel sequences of at most `slot_token_count` tokens each."""
    # --cache-ram 0 disables the copies of finished prompts, which cost time and memory. No prompt is sent twice.
    options = ["--parallel", slot_count, "--ctx-size", slot_count * slot_token_count, "--cache-ram", 0]
    if draft_gguf_path:
        options += ["--spec-type", "draft-simple", "--spec-draft-model", draft_gguf_path]
    with start_server(executable, "--model", gguf_path, *options) as process:
        yield PeerServer(LLAMA_CPP, process, slot_count)


@contextmanager
def start_openvino_server(python_executable: Path, model_directory: Path) -> Iterator[PeerServer]:
    """Start `openvino_server.py` with `python_executable`, whose environment has `openvino-genai`."""
    command = "env", "OPENVINO_TELEMETRY_OPTOUT=1", python_executable, "-I", _OPENVINO_SERVER_PATH, model_directory
    with start_server(*command) as process:
        yield PeerServer(OPENVINO, process)
