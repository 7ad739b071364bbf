"""Runs the HTTP server with out-of-memory errors injected into random forward passes, for `benchmarks.load.soak`."""

import random

import torch
import typer

from foreknow import Gate, Limits
from foreknow.backends.pytorch.backend import PyTorchBackend
from foreknow.server.middleware.authentication import AccessPolicy
from foreknow.server.run import run_server
from foreknow.service.gate_service import GateService

_FAILURE_PROBABILITY = 0.002  # for each forward pass
_FAILING_LAYER_INDEX = 3  # in the middle of a pass, after earlier layers have written to the KV cache
_CACHE_MB = 128  # small, so that the cache fills early and its growth is not mistaken for a memory leak


def main(model: str, lookup_url: str, port: int = 0) -> None:
    """Serve MODEL on a loopback port, with LOOKUP_URL as its retriever."""
    rng = random.Random(0)

    def inject_fault(*_: object) -> None:
        if rng.random() < _FAILURE_PROBABILITY:
            raise torch.OutOfMemoryError("Injected fault")

    def create_service() -> GateService:
        service = Gate(
            model, lookup=lookup_url, lookup_seconds=1, reranker="none", limits=Limits(cache_mb=_CACHE_MB)
        ).service
        assert isinstance(service.backend, PyTorchBackend)
        modules = service.backend.model_runner.model.modules()
        layers = next(module for module in modules if type(module) is torch.nn.ModuleList)
        layers[_FAILING_LAYER_INDEX].register_forward_hook(inject_fault)
        return service

    run_server(create_service, "127.0.0.1", port, AccessPolicy())


if __name__ == "__main__":
    typer.run(main)
