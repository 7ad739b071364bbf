"""The CPU speed benchmark gives each system the same work, and compares foreknow with the fastest peer."""

import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import typer

from benchmarks.baselines.peers import LLAMA_CPP, OPENVINO, Completion, PeerServer
from benchmarks.harness.servers import ServerProcess, start_server
from benchmarks.report.markdown import format_cell
from benchmarks.speed.http import (
    CHAT,
    REPLY_TOKENS,
    Comparison,
    ForeknowRound,
    HttpWorkloads,
    compare_systems,
    parse_completion_token_count,
)
from benchmarks.speed.suite import PeerPaths, SpeedTable, add_reply_rows
from tests.support.fake_backend import FakeBackend, create_fake_gate
from tests.support.mock_servers import run_mock_server
from tests.support.servers import run_server_thread


class ScriptedPeer:
    """A peer whose rounds take the given `round_seconds`, in order."""

    def __init__(self, peer_name, *round_seconds):
        self.peer_name = peer_name
        self.remaining_seconds = list(round_seconds)

    def measure_seconds(self, completions, concurrency):
        return self.remaining_seconds.pop(0)


def create_peer(mock_server):
    return PeerServer(LLAMA_CPP, ServerProcess(None, mock_server.server_port))


@pytest.fixture
def mock_peer():
    with run_mock_server(lambda call: {"tokens_predicted": call.body["n_predict"]}) as server:
        yield server


@pytest.fixture
def create_workloads():
    """A function from a backend, questions and open-ended prompts to `HttpWorkloads` on a running server."""
    with ExitStack() as stack:

        def build_workloads(backend, questions=(), open_prompts=()):
            gate = stack.enter_context(create_fake_gate(backend))
            server = ServerProcess(None, stack.enter_context(run_server_thread(gate)).base_url.port)
            question_pool = SimpleNamespace(take_questions=lambda count: questions[:count])
            return HttpWorkloads(server, backend.tokenizer, question_pool, iter(open_prompts))

        yield build_workloads


def format_rows(table):
    rows = table.results.cells["speed"].values()
    return [{column: format_cell(cell) for column, cell in row.items()} for row in rows]


def test_compare_systems_sums_rounds_of_each_peers_fastest_server():
    slow_server, fast_server = ScriptedPeer(LLAMA_CPP, 3), ScriptedPeer(LLAMA_CPP, 2, 5)
    openvino_server = ScriptedPeer(OPENVINO, 9, 9)
    foreknow_round = ForeknowRound({CHAT: 1.5}, [Completion([1], 4)])
    comparison = compare_systems(lambda: foreknow_round, [slow_server, fast_server, openvino_server], 2, 1)
    assert comparison == Comparison({CHAT: 3}, {fast_server: 7, openvino_server: 18}, [Completion([1], 4)] * 2)


def test_reply_rows_compare_with_fastest_peer_and_separately_with_draft_server():
    draft_server = PeerServer("draft", None)
    peer_seconds = {PeerServer(LLAMA_CPP, None): 8, PeerServer(OPENVINO, None): 6, draft_server: 3}
    table = SpeedTable("small")
    assert add_reply_rows(table, Comparison({CHAT: 4}, peer_seconds, [Completion([1], 96)]), draft_server) == 24
    assert format_rows(table) == [
        {"small": "24.0 tokens/s, **1.50x**", "small, llama.cpp": "12.0 tokens/s", "small, OpenVINO": "16.0 tokens/s"},
        {"small": "24.0 tokens/s, **0.750x**", "small, llama.cpp": "32.0 tokens/s"},
    ]


def test_compare_replies_skips_refused_and_short_replies(create_workloads, mock_peer):
    backend = FakeBackend(
        answer=lambda prompt: "yes" if "short" in prompt else "yes " * 200,
        scores=lambda text: {"knows": 0.1 if "unknown" in text else 0.9},
    )
    workloads = create_workloads(backend, open_prompts=["Who is unknown?", "What is short?", "What is long?"])
    comparison = workloads.compare_replies([create_peer(mock_peer)], 1)
    assert workloads.skipped_prompt_count == 2
    assert [completion.token_count for completion in comparison.completions] == [REPLY_TOKENS]
    assert mock_peer.calls[-1].body["n_predict"] == REPLY_TOKENS
    assert "What is long?" in backend.tokenizer.decode_tokens(mock_peer.calls[-1].body["prompt"])
    with pytest.raises(RuntimeError, match="Fewer than 1 prompts"):
        workloads.compare_replies([], 1)


def test_compare_chats_requests_foreknows_token_count_for_each_prompt(create_workloads, mock_peer):
    answers = {f"Who is number {index}?": "x" * index for index in range(1, 21)}
    backend = FakeBackend(answer=lambda question: answers.get(question, "x"), scores={"knows": 0.1})
    create_workloads(backend, questions=list(answers)).compare_chats([create_peer(mock_peer)], 1, len(answers))
    token_counts = {
        question: call.body["n_predict"]
        for call in mock_peer.calls
        for question in answers
        if question in backend.tokenizer.decode_tokens(call.body["prompt"])
    }
    # The end-of-sequence token is generated too.
    encode_answer = backend.tokenizer.encode_answer
    assert token_counts == {question: len(encode_answer(answer)) + 1 for question, answer in answers.items()}


def test_peer_rejects_response_with_too_few_tokens(mock_peer):
    mock_peer.reply = lambda call: {"tokens_predicted": 3}
    with pytest.raises(RuntimeError, match=r"generated \[3\] tokens, expected \[96\]"):
        create_peer(mock_peer).measure_seconds([Completion([1], 96)], 1)


def test_parse_completion_token_count_rejects_stream_that_ends_with_error():
    events = [{"choices": [], "usage": None}, {"error": {"message": "engine stopped"}}]
    with pytest.raises(RuntimeError, match="engine stopped"):
        parse_completion_token_count("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())


def test_check_models_exist_names_every_missing_file(tmp_path):
    (tmp_path / "small-Q8_0.gguf").touch()
    with pytest.raises(typer.BadParameter, match=r"lacks SmolLM2-135M-Q8_0\.gguf, small-openvino$"):
        PeerPaths(tmp_path, tmp_path, openvino_python=tmp_path).check_models_exist(["owner/small-Instruct"])


def test_start_server_reports_output_of_process_that_exits():
    command = sys.executable, "-c", "raise SystemExit('no model'.upper())"
    with pytest.raises(RuntimeError, match=r"(?s)exited with code 1.*NO MODEL"), start_server(*command):
        pass
