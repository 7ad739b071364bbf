"""Compares foreknow on a CPU with llama.cpp, OpenVINO GenAI, transformers and the hardware's limits.

python -m benchmarks.speed.suite DATA PEER_MODELS LLAMA_SERVER [--openvino-python PATH] [--model MODEL]... [--save]
"""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoModelForCausalLM

from benchmarks.baselines.peers import LLAMA_CPP, PeerServer, start_llama_server, start_openvino_server
from benchmarks.harness.hardware import measure_matmul_throughput, measure_memory_bandwidth
from benchmarks.harness.results import RunResults, SaveOption, get_model_label, report_results, to_measurement
from benchmarks.harness.servers import FOREKNOW_EXECUTABLE, ServerProcess, start_server
from benchmarks.harness.timing import run_in_new_thread
from benchmarks.speed.http import CHAT, CLIENT_COUNT, PROBE_NAMES, REPLY_TOKENS, Comparison, HttpWorkloads
from benchmarks.speed.startup import measure_startup_seconds
from benchmarks.workloads.chat_prompts import load_dolly_prompts
from benchmarks.workloads.question_pool import LONG_PROMPT_TOKENS, QuestionPool
from foreknow.config import DEFAULT_MODEL
from foreknow.loading import open_checkpoint
from foreknow.models.checkpoint import Checkpoint

_DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", DEFAULT_MODEL)
_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DRAFT_PEER_NAME = f"{LLAMA_CPP} with a draft model"
_BATCH_SLOT_COUNTS = (4, 16)
_LONG_SLOT_TOKENS = 1280
_SHORT_SLOT_TOKENS = 256
_REPLIES_PER_ROUND = 2
_SCORES_PER_ROUND = 2 * CLIENT_COUNT
_CHATS_PER_ROUND = CLIENT_COUNT
_BYTES_PER_PARAMETER = {"int8": 1, "bf16": 2, "fp32": 4}


@dataclass(frozen=True)
class PeerPaths:
    """The peers' executables and converted models. If `openvino_python` is None, OpenVINO is not run."""

    models_directory: Path
    llama_server: Path
    openvino_python: Path | None

    def get_gguf_path(self, model_name: str) -> Path:
        return self.models_directory / f"{get_model_label(model_name)}-Q8_0.gguf"

    def get_openvino_directory(self, model_name: str) -> Path:
        return self.models_directory / f"{get_model_label(model_name)}-openvino"

    def check_models_exist(self, model_names: Sequence[str]) -> None:
        paths = list(map(self.get_gguf_path, [*model_names, _DRAFT_MODEL]))
        if self.openvino_python:
            paths += map(self.get_openvino_directory, model_names)
        if missing_names := [path.name for path in paths if not path.exists()]:
            raise typer.BadParameter(f"{self.models_directory} lacks {', '.join(missing_names)}")


class SpeedTable:
    """Adds the rows of one model, with a column for foreknow and one for each peer."""

    def __init__(self, run_name: str) -> None:
        self.results = RunResults("cpu_speed", run_name)

    def add_row(
        self, label: str, unit: str, value: float, peer_values: Mapping[str, float], baseline: float | None = None
    ) -> None:
        """Add foreknow's `value`, with its ratio to `baseline`, and the `peer_values` by peer name."""
        self.results.add_cell("speed", label, to_measurement(value, unit, baseline))
        for peer_name, peer_value in peer_values.items():
            column = f"{self.results.run_name}, {peer_name}"
            self.results.add_cell("speed", label, to_measurement(peer_value, unit), column)

    def add_rate_row(self, label: str, unit: str, amount: int, comparison: Comparison, key: str) -> float:
        """Add `amount` per second of each system, with the ratio to the fastest peer, and return foreknow's rate."""
        rate = amount / comparison.foreknow_seconds[key]
        peer_rates = {server.peer_name: amount / seconds for server, seconds in comparison.peer_seconds.items()}
        self.add_row(label, unit, rate, peer_rates, max(peer_rates.values()))
        return rate


def add_reply_rows(table: SpeedTable, comparison: Comparison, draft_server: PeerServer) -> float:
    """Add a row for `draft_server` and one for the other servers, and return foreknow's tokens per second."""
    peer_seconds = dict(comparison.peer_seconds)
    draft_seconds = {replace(draft_server, peer_name=LLAMA_CPP): peer_seconds.pop(draft_server)}
    token_count = sum(completion.token_count for completion in comparison.completions)
    for label, seconds in (
        (f"One reply of {REPLY_TOKENS} tokens, with the claim check", peer_seconds),
        (f"The same, against {_DRAFT_PEER_NAME}", draft_seconds),
    ):
        rate = table.add_rate_row(label, " tokens/s", token_count, replace(comparison, peer_seconds=seconds), CHAT)
    return rate


def add_memory_rows(table: SpeedTable, server: ServerProcess, peer_servers: Sequence[PeerServer]) -> None:
    for label, read_mb in (("Resident", ServerProcess.read_rss_mb), ("Peak", ServerProcess.read_peak_rss_mb)):
        peer_mb = {peer_server.peer_name: read_mb(peer_server.process) for peer_server in peer_servers}
        table.add_row(f"{label} memory (lower is better)", " MB", read_mb(server), peer_mb, min(peer_mb.values()))


def add_limit_rows(
    table: SpeedTable, checkpoint: Checkpoint, dtype: str, decode_rate: float, prefill_rate: float
) -> None:
    """Compare `decode_rate` and `prefill_rate`, in tokens per second, with the hardware's limits."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(checkpoint.config)
    cpu = torch.device("cpu")
    bandwidth = run_in_new_thread(partial(measure_memory_bandwidth, cpu))
    bytes_per_second = decode_rate * model.num_parameters() * _BYTES_PER_PARAMETER[dtype]
    label = "One reply: weight bytes times tokens/s, against memory bandwidth"
    table.add_row(label, " GB/s", bytes_per_second / 1e9, {}, bandwidth / 1e9)
    matmul_throughput = run_in_new_thread(partial(measure_matmul_throughput, cpu, dtype))
    operations_per_second = 2 * prefill_rate * model.num_parameters(exclude_embeddings=True)
    label = "One prompt: linear layers, against an isolated matrix multiplication"
    table.add_row(label, " GOP/s", operations_per_second / 1e9, {}, matmul_throughput / 1e9)


def measure_model(model_name: str, data_directory: Path, paths: PeerPaths, round_count: int, table: SpeedTable) -> str:
    """Add every row of `model_name` to `table`, and return the dtype that foreknow ran in."""
    start_time = time.perf_counter()

    def print_stage(stage: str) -> None:
        print(f"{table.results.run_name}, {time.perf_counter() - start_time:.0f} s: {stage}", file=sys.stderr)

    checkpoint = open_checkpoint(model_name)
    question_pool = QuestionPool(sorted((data_directory / "questions").glob("*.jsonl")), checkpoint)
    open_prompts = chain.from_iterable(zip(*load_dolly_prompts(data_directory).values(), strict=False))
    print_stage("start-up times")
    startup_seconds = measure_startup_seconds(model_name, round_count)

    with ExitStack() as stack:
        print_stage("starting the servers")
        server = stack.enter_context(start_server(FOREKNOW_EXECUTABLE, "serve", "--model", model_name, "--device=cpu"))
        workloads = HttpWorkloads(server, checkpoint.tokenizer, question_pool, open_prompts)
        start_llama = partial(start_llama_server, paths.llama_server, paths.get_gguf_path(model_name))
        single_slot_server = stack.enter_context(start_llama(1, _LONG_SLOT_TOKENS))
        single_client_servers = [single_slot_server]
        batch_servers = [stack.enter_context(start_llama(count, _SHORT_SLOT_TOKENS)) for count in _BATCH_SLOT_COUNTS]
        if paths.openvino_python:
            model_directory = paths.get_openvino_directory(model_name)
            openvino_server = stack.enter_context(start_openvino_server(paths.openvino_python, model_directory))
            single_client_servers.append(openvino_server)
            batch_servers.append(openvino_server)

        print_stage("replies")
        with start_llama(1, _SHORT_SLOT_TOKENS, paths.get_gguf_path(_DRAFT_MODEL)) as draft_server:
            draft_server = replace(draft_server, peer_name=_DRAFT_PEER_NAME)
            replies = workloads.compare_replies(
                [*single_client_servers, draft_server], _REPLIES_PER_ROUND * round_count
            )
        decode_rate = add_reply_rows(table, replies, draft_server)

        print_stage("long prompts")
        long_prompts = workloads.compare_long_prompts(single_client_servers, round_count)
        token_count = workloads.count_uncached_tokens(long_prompts.completions)
        label = f"One prompt of {LONG_PROMPT_TOKENS:,} tokens, `knows`"
        prefill_rate = table.add_rate_row(label, " tokens/s", token_count, long_prompts, "knows")

        print_stage("scores")
        scores = workloads.compare_scores([single_slot_server, *batch_servers], round_count, _SCORES_PER_ROUND)
        for probe_name in PROBE_NAMES:
            label = f"`/score`, {CLIENT_COUNT} clients, `{probe_name}`"
            table.add_rate_row(label, "/s", len(scores.completions), scores, probe_name)

        print_stage("chats")
        chats = workloads.compare_chats(batch_servers, round_count, _CHATS_PER_ROUND)
        table.add_rate_row(f"Chat, {CLIENT_COUNT} clients, all answered", "/s", len(chats.completions), chats, CHAT)

        label = "`foreknow ask`, second start, against transformers (lower is better)"
        table.add_row(label, " s", startup_seconds.foreknow, {}, startup_seconds.transformers)
        add_memory_rows(table, server, single_client_servers)
        dtype: str = server.fetch_json("/info")["dtype"]
        versions = [f"{peer.peer_name} {peer.fetch_version()}" for peer in single_client_servers]

    print_stage("hardware limits")
    add_limit_rows(table, checkpoint, dtype, decode_rate, prefill_rate)
    table.results.notes += [
        f"Versions: {', '.join(versions)}, transformers {version('transformers')}.",
        f"{table.results.run_name}: the transformers script took {startup_seconds.transformers:.1f} s. "
        f"Replies timed: {len(replies.completions)}; skipped as too short: {workloads.skipped_prompt_count}. "
        f"Slots of {LLAMA_CPP}: {_get_slot_count(scores)} for `/score`, and {_get_slot_count(chats)} for chat.",
    ]
    print_stage("finished")
    return dtype


def _get_slot_count(comparison: Comparison) -> int | None:
    return next(server.slot_count for server in comparison.peer_seconds if server.peer_name == LLAMA_CPP)


def main(
    data_directory: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    peer_models_directory: Annotated[
        Path, typer.Argument(help="Has NAME-Q8_0.gguf and NAME-openvino/, where NAME is such as SmolLM2-360M.")
    ],
    llama_server: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="llama.cpp's server executable.")],
    openvino_python: Annotated[
        Path | None, typer.Option(exists=True, help="A Python with openvino-genai. Omit it to skip OpenVINO.")
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: SmolLM2-360M and 1.7B.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The rounds of each workload.")] = 2,
    variant: Annotated[str | None, typer.Option(help="Names a separate set of columns, for another CPU.")] = None,
    save: SaveOption = False,
) -> None:
    """Measure each model in turn. With --save, a model's columns are stored as soon as they are complete."""
    model_names = model or _DEFAULT_MODELS
    paths = PeerPaths(peer_models_directory, llama_server.absolute(), openvino_python)
    paths.check_models_exist(model_names)
    for model_name in model_names:
        model_label = get_model_label(model_name)
        table = SpeedTable(f"{model_label} ({variant})" if variant else model_label)
        dtype = measure_model(model_name, data_directory, paths, rounds, table)
        report_results(table.results, save=save, dtype=dtype)


if __name__ == "__main__":
    typer.run(main)
