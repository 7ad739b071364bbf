"""Serves OpenVINO GenAI's continuous batching pipeline over the subset of llama.cpp's HTTP API that the suite uses.

OpenVINO requires an older numpy than foreknow, so this script runs in its own environment and imports nothing from
the repository.

python openvino_server.py MODEL_DIRECTORY --port PORT
"""

import argparse
import json
import queue
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import openvino
import openvino_genai

_KV_CACHE_GIGABYTES = 1
# The maximum group size selects one scale for each token's activations, the cheapest dynamic quantization.
_PROPERTIES = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": str(2**64 - 1)}


class CompletionRequest(NamedTuple):
    prompt_token_ids: list[int]
    token_count: int
    generated_token_count: Future[int]


class CompletionServer(ThreadingHTTPServer):
    request_queue_size = 128  # the listen backlog

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), CompletionHandler)
        self.requests: queue.SimpleQueue[CompletionRequest] = queue.SimpleQueue()


class CompletionHandler(BaseHTTPRequestHandler):
    """A GET returns the build's version. A POST greedily generates `n_predict` tokens after the token IDs `prompt`."""

    server: CompletionServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._send_json({"build_info": openvino_genai.__version__})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = CompletionRequest(body["prompt"], body["n_predict"], Future())
        self.server.requests.put(request)
        self._send_json({"tokens_predicted": request.generated_token_count.result()})

    def _send_json(self, body: object) -> None:
        payload = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)


def run_engine_loop(pipeline: Any, requests: queue.SimpleQueue[CompletionRequest]) -> None:
    """Step `pipeline` forever, adding the queued `requests` before each step. Blocks while no request is running."""
    request_ids = count()
    running: list[tuple[Any, CompletionRequest]] = []
    while True:
        while not (running and requests.empty()):
            request = requests.get()
            input_ids = openvino.Tensor(np.array([request.prompt_token_ids], dtype=np.int64))
            config = openvino_genai.GenerationConfig(max_new_tokens=request.token_count, ignore_eos=True)
            running.append((pipeline.add_request(next(request_ids), input_ids, config), request))
        pipeline.step()
        for handle, request in list(running):
            if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                running.remove((handle, request))
                request.generated_token_count.set_result(sum(len(output.generated_ids) for output in handle.read_all()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    scheduler_config = openvino_genai.SchedulerConfig()
    scheduler_config.enable_prefix_caching = True
    scheduler_config.cache_size = _KV_CACHE_GIGABYTES
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        arguments.model_directory, scheduler_config, "CPU", _PROPERTIES
    )
    server = CompletionServer(arguments.port)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    run_engine_loop(pipeline, server.requests)


if __name__ == "__main__":
    main()
