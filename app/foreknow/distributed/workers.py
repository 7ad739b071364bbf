"""Turns the `--workers` options into a Ray cluster connection. Ray is imported only if workers are requested."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from foreknow.errors import InvalidRequestError

if TYPE_CHECKING:
    from foreknow.distributed.cluster import RayCluster

_RAY_ENVIRONMENT_DEFAULTS = {
    # With Ray's defaults, connecting to an unreachable address takes ten minutes to fail.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "5",
    # Ray's backend logs Ray Data's normal use of workers at the error level.
    "RAY_BACKEND_LOG_LEVEL": "fatal",
}


def connect_to_cluster(worker_count: int | None, cores_per_worker: int | None, device: str) -> RayCluster | None:
    """Connect to a running Ray cluster, or return None if `worker_count` is not set."""
    if not worker_count:
        if cores_per_worker:
            raise InvalidRequestError("--worker-cores needs --workers", "worker_cores")
        return None
    if not find_spec("ray"):
        raise InvalidRequestError(
            "--workers requires foreknow's `ray` extra. In a checkout, run: pip install '.[ray]'", "workers"
        )
    for name, value in _RAY_ENVIRONMENT_DEFAULTS.items():  # Ray reads them at import time.
        os.environ.setdefault(name, value)
    from foreknow.distributed.cluster import RayCluster

    return RayCluster(worker_count, cores_per_worker, device)
