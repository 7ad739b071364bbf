"""Model workers on a running Ray cluster: resource sizing, single tasks, and an ordered map over batches."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import ray
import ray.data
from ray.cloudpickle import dumps, loads
from ray.exceptions import RayError

from foreknow.errors import ForeknowError

logger = logging.getLogger(__name__)

type BatchFunction[Item, Result] = Callable[[list[Item]], list[Result]]
type NodeResources = dict[str, float]  # Ray's resource name, such as "CPU", to its amount

_BATCH_SIZE = 64  # in items; a batch is the unit that Ray retries after a worker is killed
_HUB_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_APPLE_ACCELERATOR_PATTERN = re.compile(r"accelerator_type:M\d(?:-\w+)?")  # M2 or M3-Max, but not NVIDIA's M60


class RayCluster:
    """A connection to a Ray cluster, with the number and size of the workers to run on it."""

    def __init__(self, worker_count: int, cores_per_worker: int | None, device: str) -> None:
        """Connect to a running cluster. It never starts one, because Ray's ports execute any code that they receive.

        Args:
            worker_count: The number of model replicas.
            cores_per_worker: The CPU cores to reserve for each. None selects the most at which all workers fit.
            device: The `--device` option, which determines whether each worker reserves a GPU.
        """
        try:
            if not ray.is_initialized():
                ray.init(os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RayError, ValueError) as error:
            raise ForeknowError(
                "--workers can't connect to a Ray cluster. Start one with `ray start --head`, or set RAY_ADDRESS. "
                f"Ray's error: {error}"
            ) from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        uses_gpu = device.startswith("cuda") or (device == "auto" and any(map(_has_dedicated_gpu, nodes)))
        gpus_per_worker = 1 if uses_gpu else 0
        self.worker_count = worker_count
        self.cores_per_worker = cores_per_worker or compute_cores_per_worker(worker_count, gpus_per_worker, nodes)
        self.worker_resources: dict[str, Any] = {"num_cpus": self.cores_per_worker, "num_gpus": gpus_per_worker}
        available = ray.available_resources()
        if (
            available.get("CPU", 0) < worker_count * self.cores_per_worker
            or available.get("GPU", 0) < worker_count * gpus_per_worker
        ):
            logger.warning("The cluster lacks free resources for %d workers; the rest stay pending", worker_count)

    def bind_driver_environment[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Wrap `function` to run on a worker with this process's working directory, settings and API keys.

        Ray's `runtime_env` is not used, because Ray writes its variables to the logs.
        """
        environment = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("FOREKNOW_") or (name in _HUB_TOKEN_VARIABLES and value)
        }
        return partial(_run_in_environment, Path.cwd(), environment, self.cores_per_worker, function)

    def run_task[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on one worker and return its result."""
        # With max_calls=1 the worker process exits afterwards, which frees the model.
        task = ray.remote(max_calls=1, **self.worker_resources)(_call_and_serialize)
        try:
            result: Result = _deserialize_result(ray.get(task.remote(self.bind_driver_environment(function))))
        except RayError as error:
            raise ForeknowError(f"A Ray worker failed: {error}") from error
        return result

    def map_batches[Item, Result](
        self, initialize_worker: Callable[[], BatchFunction[Item, Result]], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Process `items` in batches on all workers, and yield the results in input order.

        `initialize_worker` returns the function that processes a batch. It runs once on each worker, and again when
        Ray restarts a killed one.
        """
        rows = [{"batch": dumps(list(batch))} for batch in batched(items, _BATCH_SIZE, strict=False)]
        if not rows:
            return
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        # Each actor runs two batches concurrently, so that its forward passes stay full at the end of a batch.
        actor_pool = ray.data.ActorPoolStrategy(
            size=min(self.worker_count, len(rows)),
            max_tasks_in_flight_per_actor=2,
            max_concurrent_calls_per_actor=2,
            enable_true_multi_threading=True,
        )
        output_dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            _BatchActor,
            fn_constructor_args=[self.bind_driver_environment(initialize_worker)],
            compute=actor_pool,
            **self.worker_resources,
        )
        try:
            for row in output_dataset.iter_rows():
                yield from _deserialize_result(row["results"])
        except RayError as error:
            raise ForeknowError(f"A Ray worker failed: {error}") from error


def _has_dedicated_gpu(node: NodeResources) -> bool:
    """Return whether `node` has a GPU to reserve. Ray also lists Apple's GPU, which all workers of a node share."""
    accelerator_types = [resource for resource in node if resource.startswith("accelerator_type:")]
    if accelerator_types:
        is_apple = any(map(_APPLE_ACCELERATOR_PATTERN.fullmatch, accelerator_types))
    else:
        is_apple = sys.platform == "darwin"
    return "GPU" in node and not is_apple


def compute_cores_per_worker(worker_count: int, gpus_per_worker: int, nodes: list[NodeResources]) -> int:
    """Return the highest core count at which `worker_count` workers fit on `nodes`.

    Raises:
        ForeknowError: They don't fit even with one core each.
    """

    def compute_capacity(core_count: int) -> float:
        return sum(
            min(node.get("CPU", 0) // core_count, node.get("GPU", 0) if gpus_per_worker else worker_count)
            for node in nodes
        )

    max_capacity = compute_capacity(1)
    if max_capacity < worker_count:
        gpu_note = " with a GPU" if gpus_per_worker else ""
        raise ForeknowError(
            f"The cluster has capacity for {max_capacity:.0f} workers{gpu_note}, but --workers is {worker_count}. "
            "If the cluster autoscales, set --worker-cores",
            "workers",
        )
    max_core_count = int(max(node.get("CPU", 0) for node in nodes))
    return next(count for count in range(max_core_count, 0, -1) if compute_capacity(count) >= worker_count)


class _BatchActor[Item, Result]:
    """The Ray Data actor of `RayCluster.map_batches`. Each row is one pickled batch."""

    def __init__(self, initialize_worker: Callable[[], BatchFunction[Item, Result]]) -> None:
        self._process_batch = initialize_worker()

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        return {"results": _call_and_serialize(lambda: self._process_batch(loads(row["batch"])))}


def _run_in_environment[Result](
    working_directory: Path, environment: dict[str, str], thread_count: int, function: Callable[[], Result]
) -> Result:
    import torch

    torch.set_num_threads(thread_count)
    os.environ.update(environment)
    with suppress(OSError):  # Another node may lack the directory, and may need no file from it.
        os.chdir(working_directory)
    return function()


def _call_and_serialize(function: Callable[[], object]) -> bytes:
    """Pickle the result of `function`, or its `ForeknowError`, so that Ray does not wrap the error in a traceback."""
    try:
        return bytes(dumps(function()))
    except ForeknowError as error:
        return bytes(dumps(error))


def _deserialize_result(data: bytes) -> Any:
    """Return the result, or raise the error, that `_call_and_serialize` pickled."""
    result = loads(data)
    if isinstance(result, ForeknowError):
        raise result
    return result
