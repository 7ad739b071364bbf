"""Batch inference for training: on a backend in this process, or on one for each worker of a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Protocol

from foreknow.backends.batch import IndexedOutput, run_batch
from foreknow.backends.pytorch.backend import PyTorchBackend
from foreknow.config import DType
from foreknow.core.backend import InferenceBackend, ModelInfo
from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest
from foreknow.errors import ModelError
from foreknow.event_loop import EventLoopThread
from foreknow.loading import find_differences, get_model_identity
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import resolve_device
from foreknow.probe.probe import ModelIdentity
from foreknow_training.extraction.token_costs import ThroughputMeter

if TYPE_CHECKING:
    from foreknow.distributed.cluster import RayCluster

# The KV cache budget reserves the maximum length of each completion, and few come near it.
_CACHE_MB = 2048


class BatchEngine(Protocol):
    """Runs any number of requests from synchronous code."""

    model_info: ModelInfo
    meter: ThroughputMeter

    def run_requests(self, requests: Iterable[EngineRequest]) -> Iterator[IndexedOutput]:
        """Yield the index and the final output of each of `requests`, in any order."""

    def close(self) -> None:
        """Release the model."""


class LocalEngine:
    """A `BatchEngine` on `backend`, which it closes."""

    def __init__(self, backend: InferenceBackend) -> None:
        self.backend = backend
        self.model_info = backend.model_info
        self.meter = ThroughputMeter()
        self._event_loop = EventLoopThread()

    def run_requests(self, requests: Iterable[EngineRequest]) -> Iterator[IndexedOutput]:
        return self.meter.measure_requests(partial(run_batch, self.backend, event_loop=self._event_loop), requests)

    def close(self) -> None:
        self._event_loop.close()
        self.backend.close()


class DistributedEngine:
    """A `BatchEngine` on the workers of a Ray cluster.

    A single worker resolves `dtype="auto"` for all workers, so that heterogeneous machines compute the same values.
    """

    def __init__(self, cluster: RayCluster, checkpoint: Checkpoint, device: str, dtype: DType) -> None:
        checkpoint_arguments = checkpoint.name, checkpoint.revision, checkpoint.trust_remote_code
        create_worker_engine = partial(
            _create_worker_engine, checkpoint_arguments, get_model_identity(checkpoint), device
        )
        self.model_info = cluster.run_task(partial(_read_model_info, partial(create_worker_engine, dtype)))
        self.meter = ThroughputMeter()
        self._cluster = cluster
        self._create_worker_engine = partial(create_worker_engine, self.model_info.dtype)

    def run_requests(self, requests: Iterable[EngineRequest]) -> Iterator[IndexedOutput]:
        return self.meter.measure_requests(self._run_on_workers, requests)

    def _run_on_workers(self, requests: Iterable[EngineRequest]) -> Iterator[IndexedOutput]:
        create_worker_engine = self._create_worker_engine  # The lambda is pickled, so it must not capture `self`.
        return enumerate(self._cluster.map_batches(lambda: partial(_run_in_order, create_worker_engine()), requests))

    def close(self) -> None:
        """Do nothing: the workers exit at the end of each list of requests."""


class LazyEngine:
    """Loads a model on first use, and keeps it loaded until `close()`. Several extractors can share one."""

    def __init__(self, cluster: RayCluster | None, checkpoint: Checkpoint, device: str, dtype: DType) -> None:
        self.dtype = dtype
        self._arguments = cluster, checkpoint, device, dtype
        self._engine: BatchEngine | None = None
        self._meter = ThroughputMeter()

    @property
    def seconds_per_token(self) -> float | None:
        """The inverse throughput of the model that was loaded last; None before any inference."""
        return self._meter.seconds_per_token

    def get_engine(self) -> BatchEngine:
        if self._engine is None:
            self._engine = create_engine(*self._arguments)
            self._meter = self._engine.meter
        return self._engine

    def close(self) -> None:
        """Unload the model. The next call of `get_engine` loads it again."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None


def create_engine(cluster: RayCluster | None, checkpoint: Checkpoint, device: str, dtype: DType) -> BatchEngine:
    """Load `checkpoint` on the workers of `cluster`, or in this process if it is None."""
    if cluster:
        return DistributedEngine(cluster, checkpoint, device, dtype)
    cache_mb = None if resolve_device(device).type == "cuda" else _CACHE_MB  # None: a share of the free GPU memory
    return LocalEngine(PyTorchBackend(checkpoint, device, dtype, cache_mb))


def _create_worker_engine(
    checkpoint_arguments: tuple[str, str | None, bool], expected_identity: ModelIdentity, device: str, dtype: DType
) -> BatchEngine:
    """Load the model on a worker, after checking that the worker's copy is the same as the driver's."""
    checkpoint = Checkpoint(*checkpoint_arguments)
    if differences := " and ".join(find_differences(expected_identity, checkpoint)):
        raise ModelError(f"A worker's {checkpoint.name} differs from this machine's in its {differences}", "model")
    return create_engine(None, checkpoint, device, dtype)


def _read_model_info(create_worker_engine: Callable[[], BatchEngine]) -> ModelInfo:
    with closing(create_worker_engine()) as engine:
        return engine.model_info


def _run_in_order(engine: BatchEngine, requests: list[EngineRequest]) -> list[EngineOutput]:
    return [output for _, output in sorted(engine.run_requests(requests))]
