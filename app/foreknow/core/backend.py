"""The interface between the service and whatever runs the model."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from foreknow.config import DType
from foreknow.core.features import ActivationSite
from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The properties of a loaded model.

    Attributes:
        device: The device that it runs on, such as "cpu" or "cuda:0".
        dtype: The numeric type that it runs in; never "auto".
        sites: Every site that a probe can read, in execution order within each token position.
        hidden_size: The length of the vector at one site.
        first_token_feature_count: The length of `ProbeFeatures.first_token_features`, where they are requested.
        max_batch_size: The maximum number of sequences in one forward pass.
        cache_mb: The KV cache budget, in MiB.
    """

    device: str
    dtype: DType
    sites: tuple[ActivationSite, ...]
    hidden_size: int
    first_token_feature_count: int
    max_batch_size: int
    cache_mb: int


@dataclass(frozen=True, kw_only=True)
class BackendCapabilities:
    """The optional parts of the backend contract.

    Attributes:
        token_level_decoding: A request may have several `sampling_params`, `forced_token_ids` and `token_layers`,
            and completions report their token IDs and log-probabilities. Otherwise a request that decodes needs
            `messages`.
    """

    token_level_decoding: bool


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """A snapshot of a backend's state, and its totals since start-up.

    `/metrics` publishes `prompt_token_count` and `batch_size_counts`, so neither may reveal a prefix cache hit.

    Attributes:
        is_alive: False once the backend is closed or has crashed.
        active_request_count: The requests that have started and not finished.
        step_count: The forward passes.
        prompt_token_count: Excludes a probe's shared prefix. A cacheable prompt counts in full on arrival.
        generated_token_count: The tokens of all completions.
        batch_size_counts: The number of steps by batch size. A cacheable prompt counts only in its last prefill step.
    """

    is_alive: bool
    active_request_count: int = 0
    step_count: int = 0
    prompt_token_count: int = 0
    generated_token_count: int = 0
    batch_size_counts: Mapping[int, int] = field(default_factory=dict)


class InferenceBackend(Protocol):
    """Executes `EngineRequest`s. Every method may be called from any thread and any event loop.

    `tests/contract/test_backend.py` holds the tests that every implementation must pass.
    """

    @property
    def model_info(self) -> ModelInfo: ...

    @property
    def capabilities(self) -> BackendCapabilities: ...

    def generate_outputs(self, request: EngineRequest) -> AsyncGenerator[EngineOutput]:
        """Start `request` on the first iteration, and yield its outputs. Closing the generator aborts the request.

        The last output has `is_finished`, and it is the only one unless `request.stream` is set. An error affects
        no other request, except that a failed forward pass fails all requests in its batch.

        Raises:
            ModelError: The request failed.
            RemoteError: A remote server failed.
            RequestAbortedError: `abort_request` was called for it.
            NotReadyError: The backend is closed.
            ValueError: A request with the same ID is running.
        """

    def abort_request(self, request_id: str) -> None:
        """Stop a request and release its resources and its reservation. An unknown or finished ID is ignored."""

    def reserve_request(self, request: EngineRequest) -> None:
        """Count the prompt of `request` in `estimate_wait` before it starts. Abort it if it will never start."""

    def estimate_wait(self, token_count: int = 0) -> float:
        """Return the seconds until the prefill of a new prompt of `token_count` tokens would start."""

    def get_stats(self) -> EngineStats:
        """Return a snapshot of the counters. Works after `close` too."""

    def close(self) -> None:
        """Fail the running requests with `NotReadyError`, and release the model. May be called repeatedly."""
