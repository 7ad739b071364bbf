"""Server replicas and batch workers on a local Ray cluster.

Most of the time goes to importing torch and transformers in each new worker, so the tests start as few as they can.
"""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
import ray
import torch

from benchmarks.harness.local_ray import start_local_ray_cluster
from foreknow.cli.batch_scoring import print_scores
from foreknow.core.features import FeatureSpec
from foreknow.core.prompt import PromptConfig
from foreknow.datafiles.questions import Question
from foreknow.datafiles.text_files import read_bytes
from foreknow.distributed.cluster import RayCluster, compute_cores_per_worker
from foreknow.errors import ForeknowError
from foreknow.models.checkpoint import Checkpoint
from foreknow_training.extraction.extractor import DECODING_CONFIG, ActivationExtractor
from tests.support.mock_servers import build_chat_handler, run_mock_server
from tests.support.servers import (
    FOREKNOW_EXECUTABLE,
    get_metric_value,
    invoke_cli,
    run_cli_subprocess,
    run_server_subprocess,
    wait_until,
)

QUESTIONS = [f"Who won race {number}?" for number in range(500)]
AUTH_HEADERS = {"Authorization": "Bearer server-key"}


@pytest.fixture(scope="module")
def cluster():
    with start_local_ray_cluster(2) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield RayCluster(2, None, "cpu")
        ray.shutdown()


def find_worker_processes(title):
    """Return the processes with `title` in their command line. Only descendants of this process are searched."""
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if title in " ".join(process.as_dict(["cmdline"])["cmdline"] or ())
    ]


def test_cores_per_worker_divides_cores_evenly():
    nodes = [{"CPU": 8.0}, {"CPU": 16.0, "GPU": 2.0}, {}]
    assert [compute_cores_per_worker(count, 0, nodes) for count in (1, 2, 3, 4, 24)] == [16, 8, 8, 5, 1]
    assert compute_cores_per_worker(2, 1, nodes) == 8
    with pytest.raises(ForeknowError, match="capacity for 2 workers with a GPU, but --workers is 3"):
        compute_cores_per_worker(3, 1, nodes)
    with pytest.raises(ForeknowError, match="needs --workers"):
        invoke_cli("serve", "--worker-cores", 2)


def create_fake_cluster(monkeypatch, resources, platform="linux"):
    """Return a `RayCluster` of two workers on one node with `resources`, without starting Ray."""
    with monkeypatch.context() as patch:
        patch.setattr(ray, "is_initialized", lambda: True)
        patch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": resources}])
        patch.setattr(ray, "available_resources", lambda: resources)
        patch.setattr("sys.platform", platform)
        return RayCluster(2, None, "auto")


@pytest.mark.parametrize(
    ("resources", "platform", "expected_gpu_count"),
    [
        ({"GPU": 1.0, "accelerator_type:M3-Pro": 1.0}, "linux", 0),
        ({"GPU": 1.0}, "darwin", 0),
        ({"GPU": 2.0, "accelerator_type:M60": 1.0}, "darwin", 1),
        ({"GPU": 2.0}, "linux", 1),
    ],
)
def test_workers_reserve_any_gpu_except_apple_silicon(monkeypatch, resources, platform, expected_gpu_count):
    expected = {"num_cpus": 4, "num_gpus": expected_gpu_count}
    assert create_fake_cluster(monkeypatch, {"CPU": 8.0} | resources, platform).worker_resources == expected


def test_workers_receive_hub_token_and_no_unrelated_variable(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hub")
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-workers")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    pickled_task = pickle.dumps(
        create_fake_cluster(monkeypatch, {"CPU": 2.0}).bind_driver_environment(partial(os.getenv, "HF_TOKEN"))
    )
    monkeypatch.delenv("HF_TOKEN")
    assert pickle.loads(pickled_task)() == "hub"
    assert b"not-for-workers" not in pickled_task


def test_notice_printed_after_scoring_stays_out_of_stdout(monkeypatch, capsys):
    """Ray defers a duplicate notice, such as that of a second killed worker, until the command exits."""
    fake_cluster = SimpleNamespace(run_task=lambda function: "fp32", map_batches=lambda function, texts: texts)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", sys.stdout)  # undoes the redirection
        print_scores(None, [Question("Who?", ())], "question", None, fake_cluster)
        print("A worker died")
    assert capsys.readouterr().out == "Who?\n"


def test_distributed_scores_match_local_after_worker_restart(cluster, gate, probe_directory, tmp_path):
    """The only worker is killed, so the command can finish only by restarting it."""
    (tmp_path / "questions.txt").write_text("\n".join(QUESTIONS))
    probe_path = os.path.relpath(probe_directory(), tmp_path)
    options = ["--probe", probe_path, "--dtype", "fp32", "--workers", "1", "--worker-cores", "1"]
    command = [FOREKNOW_EXECUTABLE, "score", "questions.txt", *options]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        find_worker_processes("MapWorker")[0].kill()
        rows = list(map(json.loads, [first_line, *process.stdout]))
    assert (process.returncode, [row["question"] for row in rows]) == (0, QUESTIONS)
    assert [row["score"] for row in rows] == pytest.approx([result.score for result in gate.score(QUESTIONS)], abs=1e-3)


def test_distributed_labels_match_local_despite_killed_worker(cluster, model_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(DECODING_CONFIG, "max_tokens", 6)  # A random model never ends its answer.
    questions = [Question(text, ("a",)) for text in QUESTIONS[:260]]

    def label_questions(ray_cluster, output_directory):
        with closing(
            ActivationExtractor(
                Checkpoint(str(model_directory())), PromptConfig(), output_directory, "cpu", "fp32", ray_cluster
            )
        ) as extractor:
            extracted = extractor.extract_questions(questions)
        store = extracted.activations
        return [record.answers for record in extracted.answers], store.read_features(
            FeatureSpec(store.sites, True), store.get_record_indices(extracted.activation_keys)
        )

    with ThreadPoolExecutor() as pool:
        distributed_future = pool.submit(label_questions, cluster, tmp_path / "distributed")
        answers, features = label_questions(None, tmp_path / "local")
        wait_until(lambda: distributed_future.done() or (tmp_path / "distributed/answers.jsonl").exists())
        find_worker_processes("MapWorker")[0].kill()
    # Rounding differences may change an occasional sampled answer.
    assert np.mean(np.array(distributed_future.result()[0], object) == np.array(answers, object)) > 0.99
    np.testing.assert_allclose(distributed_future.result()[1], features, atol=1e-3)


def test_run_task_propagates_worker_error_unwrapped(cluster):
    with pytest.raises(ForeknowError, match=r"^Can't read /nowhere"):
        cluster.run_task(partial(read_bytes, Path("/nowhere")))


def test_replicas_serve_full_api_and_recover_from_kill(cluster, gate, probe_directory, tmp_path):
    long_request = {"question": "Who?", "threshold": 0, "max_tokens": 800}
    log_path = tmp_path / "log.csv"
    api_keys = {"FOREKNOW_API_KEY": "server-key", "FOREKNOW_FALLBACK_API_KEY": "fallback-key"}
    options = "--probe", probe_directory(), "--dtype", "fp32", "--workers", 2, "--log", log_path, "--fallback"
    with (
        run_mock_server(build_chat_handler("Maas")) as fallback,
        run_server_subprocess(*options, fallback.url, **api_keys) as client,
        ThreadPoolExecutor(32) as pool,
    ):
        post_generate = partial(client.post, "/generate", headers=AUTH_HEADERS)
        assert client.post("/generate", json=long_request).status_code == 401
        assert post_generate(json={"treshold": 1}).json()["error"]["param"] == "treshold"
        assert client.get("/").status_code == client.get("/static/playground.js").status_code == 200
        assert post_generate(json={"question": "Who?", "threshold": 1}).json()["answer"] == "Maas"
        assert fallback.calls[-1].headers["Authorization"] == "Bearer fallback-key"

        responses = list(
            pool.map(
                lambda text: post_generate(json=long_request | {"question": text, "max_tokens": 40}).json(),
                QUESTIONS[:64],
            )
        )
        expected = [result.score for result in gate.score(QUESTIONS[:64])]
        assert [response["score"] for response in responses] == pytest.approx(expected, abs=1e-3)
        wait_until(lambda: get_metric_value(client, "foreknow_score_count") == 65)
        assert all(get_metric_value(client, "foreknow_score_count", replica=rank) for rank in "01")
        assert get_metric_value(client, "foreknow_batch_rows_bucket", le="8.0") < get_metric_value(
            client, "foreknow_batch_rows_count"
        )
        assert log_path.read_text(errors="replace").count("from_memory") == 1

        initial_token_count = get_metric_value(client, "foreknow_generated_tokens_total")
        with client.stream("POST", "/generate", json=long_request | {"stream": True}, headers=AUTH_HEADERS) as stream:
            assert next(stream.iter_lines()) == "event: decision"
        wait_until(lambda: get_metric_value(client, "foreknow_request_seconds_count", route="/generate") == 68)
        assert get_metric_value(client, "foreknow_generated_tokens_total") < initial_token_count + 800

        find_worker_processes("ServeReplica:foreknow:GateReplica")[0].kill()
        wait_until(lambda: post_generate(json={"question": "Who?"}).status_code == 200)
        wait_until(lambda: len(find_worker_processes("ServeReplica:foreknow:GateReplica")) == 2)

        with client.stream("POST", "/generate", json=long_request | {"stream": True}, headers=AUTH_HEADERS) as stream:
            client.process.send_signal(signal.SIGTERM)
            assert "event: result" in stream.iter_lines()
        assert client.process.wait(120) == 0
        with pytest.raises(httpx.ConnectError):
            client.get("/health")


def test_serve_reports_unreachable_ray_address(monkeypatch):
    for name in ("NUM_REDIS_GET_RETRIES", "py_gcs_connect_timeout_s", "gcs_rpc_server_connect_timeout_s"):
        monkeypatch.setenv(f"RAY_{name}", "1")
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{non_listening_socket.getsockname()[1]}")
        result = run_cli_subprocess("serve", "--workers", 1, "--port", 0)
    assert (result.returncode, "can't connect to a Ray cluster" in result.stderr) == (1, True)
