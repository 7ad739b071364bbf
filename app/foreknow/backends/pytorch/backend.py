"""`InferenceBackend` on a PyTorch model that a background thread of this process owns."""

import atexit
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from foreknow.backends.output_collector import RequestFailure, RequestOutputCollector
from foreknow.backends.pytorch.engine_core import EngineCore
from foreknow.backends.pytorch.heap import HeapTrimmer
from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.speculation.draft_model import DraftModel
from foreknow.config import DType
from foreknow.core.backend import BackendCapabilities, EngineStats, ModelInfo
from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest
from foreknow.errors import RequestAbortedError
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import get_default_cache_mb

logger = logging.getLogger(__name__)


class PyTorchBackend:
    """Runs an `EngineCore` on its own thread. See `InferenceBackend` for the methods.

    The constructor returns once the model is loaded.

    Args:
        checkpoint: The model to load.
        device: A torch device, or "auto".
        dtype: The numeric type, or "auto".
        cache_mb: The KV cache budget in MiB, or None for `get_default_cache_mb`.
        draft_checkpoint: The draft model for speculative decoding.

    Raises:
        ModelError: The model can't be loaded or run.
        InvalidRequestError: `device` or `dtype` is unavailable.
    """

    capabilities = BackendCapabilities(token_level_decoding=True)
    model_info: ModelInfo
    model_runner: ModelRunner
    engine_core: EngineCore

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        dtype: DType,
        cache_mb: int | None = None,
        draft_checkpoint: Checkpoint | None = None,
    ) -> None:
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()  # run on the engine thread, between steps
        self._collector = RequestOutputCollector()
        loaded: Future[None] = Future()
        load_model = partial(self._load_model, checkpoint, device, dtype, cache_mb, draft_checkpoint)
        self._thread = threading.Thread(
            target=self._run_engine, args=(load_model, loaded), name="foreknow-engine", daemon=True
        )
        self._thread.start()
        # The interpreter aborts if it exits while another thread is inside torch.
        atexit.register(self.close)
        try:
            loaded.result()
        except BaseException:
            self.close()
            raise

    def generate_outputs(self, request: EngineRequest) -> AsyncGenerator[EngineOutput]:
        start_request = partial(self._start_request, request)
        return self._collector.collect_outputs(request.request_id, start_request, self.abort_request)

    def abort_request(self, request_id: str) -> None:
        self.engine_core.backlog.remove_request(request_id)
        if request_id in self._collector:
            self._commands.put(partial(self.engine_core.abort_request, request_id))
            self.engine_core.mark_abort_pending(request_id)
            self._collector.publish_results([RequestFailure(request_id, RequestAbortedError())])

    def reserve_request(self, request: EngineRequest) -> None:
        self.engine_core.backlog.add_request(request.request_id, request.prompt.suffix_length)

    def estimate_wait(self, token_count: int = 0) -> float:
        tokens_ahead = self.engine_core.backlog.count_tokens_ahead(token_count)
        return tokens_ahead * self.engine_core.throughput.seconds_per_token

    def get_stats(self) -> EngineStats:
        return replace(
            self.engine_core.get_stats(),
            is_alive=not self._collector.is_closed,
            active_request_count=len(self._collector),
        )

    def close(self) -> None:
        """Fail the running requests, and wait for the current step to end."""
        atexit.unregister(self.close)
        self._collector.close()
        self._commands.put(lambda: None)  # wakes an idle engine thread
        self._thread.join()

    def _start_request(self, request: EngineRequest) -> None:
        if not request.is_follow_up:
            self.reserve_request(request)
        self._commands.put(partial(self.engine_core.add_request, request))

    def _load_model(
        self,
        checkpoint: Checkpoint,
        device: str,
        dtype: DType,
        cache_mb: int | None,
        draft_checkpoint: Checkpoint | None,
    ) -> None:
        self.model_runner = ModelRunner(checkpoint, device, dtype)
        draft_model = DraftModel(draft_checkpoint, self.model_runner) if draft_checkpoint else None
        cache_mb = cache_mb or get_default_cache_mb(self.model_runner.device)
        max_cache_tokens = cache_mb * 2**20 // self.model_runner.bytes_per_token
        self.engine_core = EngineCore(self.model_runner, max_cache_tokens, draft_model)
        self.model_info = ModelInfo(
            device=str(self.model_runner.device),
            dtype=self.model_runner.dtype,
            sites=self.model_runner.sites,
            hidden_size=self.model_runner.hidden_size,
            first_token_feature_count=self.model_runner.first_token_feature_count,
            max_batch_size=self.model_runner.runner.max_batch_size,
            cache_mb=cache_mb,
        )

    def _run_engine(self, load_model: Callable[[], None], loaded: Future[None]) -> None:
        try:
            # The model is loaded on this thread, since each thread that computes gets its own OpenMP thread pool.
            load_model()
            loaded.set_result(None)
            heap_trimmer = HeapTrimmer()
            while not self._collector.is_closed:
                heap_trimmer.trim_if_due()
                self._run_commands()
                self._collector.publish_results(self.engine_core.run_step())
        except BaseException as error:
            if loaded.done():
                logger.exception("The engine thread crashed")
            else:
                loaded.set_exception(error)
        finally:
            self._collector.close()

    def _run_commands(self) -> None:
        """Run all queued commands. An idle engine blocks until there is one."""
        if not self.engine_core.has_unfinished_requests:
            self._commands.get()()
        with suppress(Empty):
            while True:
                self._commands.get_nowait()()
