"""Deploys replicas of the application on Ray Serve, behind one port."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from foreknow.config import Limits
from foreknow.distributed.cluster import RayCluster
from foreknow.errors import ForeknowError, NotReadyError
from foreknow.server.app import create_app
from foreknow.server.metrics import ServerMetrics, merge_replica_metrics
from foreknow.server.middleware.authentication import AccessPolicy
from foreknow.service.gate_service import GateService

_PUBLISH_INTERVAL_SECONDS = 2
_METRICS_TTL_SECONDS = 20
_HEALTH_CHECK_INTERVAL_SECONDS = 2
_MIN_SHUTDOWN_TIMEOUT_SECONDS = 120


class MetricsStore:
    """Stores each replica's latest metrics, because a scrape reaches only one replica but must report all of them."""

    def __init__(self) -> None:
        self._snapshots_by_rank: dict[int, tuple[float, list[Metric]]] = {}

    async def put_metrics(self, rank: int, metrics: list[Metric]) -> None:
        self._snapshots_by_rank[rank] = time.monotonic(), metrics

    async def get_merged_metrics(self) -> list[Metric]:
        """Return the metrics of every replica that has published within the TTL."""
        cutoff_time = time.monotonic() - _METRICS_TTL_SECONDS
        metrics_by_replica = {
            str(rank): metrics
            for rank, (publish_time, metrics) in self._snapshots_by_rank.items()
            if publish_time > cutoff_time
        }
        return merge_replica_metrics(metrics_by_replica)


class GateReplica:
    """A Ray Serve ingress deployment with its own `GateService`, which publishes its metrics to the `MetricsStore`."""

    def __init__(
        self, service_factory: Callable[[], GateService], access: AccessPolicy, metrics_store: DeploymentHandle[Any]
    ) -> None:
        self._service = service_factory()
        self._access = access
        self._metrics_store = metrics_store
        self._metrics = ServerMetrics(self._service)
        gc.freeze()  # Avoids long garbage collection pauses, as in `run_server`.
        self._publisher_task = asyncio.ensure_future(self._publish_metrics_periodically())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._access, self._metrics, self._scrape_replicas)

    async def check_health(self) -> None:
        """Raise if the engine has stopped, which makes Ray Serve replace this replica."""
        if not self._service.backend.get_stats().is_alive:
            raise NotReadyError("The engine has stopped")

    async def _publish_metrics(self) -> None:
        rank = serve.get_replica_context().rank.rank
        await self._metrics_store.put_metrics.remote(rank, list(self._metrics.registry.collect()))

    async def _publish_metrics_periodically(self) -> None:
        while True:
            with suppress(RayError):  # Ray restarts a failed store, so a later attempt succeeds.
                await self._publish_metrics()
            await asyncio.sleep(_PUBLISH_INTERVAL_SECONDS)

    async def _scrape_replicas(self) -> list[Metric]:
        await self._publish_metrics()
        return list(await self._metrics_store.get_merged_metrics.remote())


@contextmanager
def deploy_replicas(
    cluster: RayCluster,
    service_factory: Callable[[], GateService],
    limits: Limits,
    access: AccessPolicy,
    host: str,
    port: int,
) -> Iterator[None]:
    """Run one replica per worker of `cluster`. On exit, drain the in-flight requests and release the port.

    Raises:
        ForeknowError: Ray Serve is already running on the cluster, or a replica failed to start.
    """
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    # A running Serve instance keeps its bind address, which may be more exposed than the `host` validated here.
    if serve.status().proxies:
        raise ForeknowError(
            "Ray Serve is already running on this cluster. Stop it with `serve shutdown`, or use another cluster"
        )
    logging_config = {"enable_access_log": False, "log_level": "WARNING"}
    gate_deployment = serve.deployment(
        serve.ingress()(GateReplica),
        num_replicas=cluster.worker_count,
        ray_actor_options=cluster.worker_resources,
        # Ray's default of 5 would cap the batch size. This exceeds `max_queue`, so that the app returns the 429.
        max_ongoing_requests=2 * limits.max_queue + 16,
        graceful_shutdown_timeout_s=max(_MIN_SHUTDOWN_TIMEOUT_SECONDS, limits.deadline_seconds or 0),
        health_check_period_s=_HEALTH_CHECK_INTERVAL_SECONDS,
    )
    store_deployment = serve.deployment(MetricsStore, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1000)
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=logging_config)
        try:
            serve.run(
                gate_deployment.bind(cluster.bind_driver_environment(service_factory), access, store_deployment.bind()),
                name="foreknow",
                logging_config=logging_config,
            )
        except RuntimeError as error:
            raise ForeknowError(f"A replica failed to start: {error}") from error
        yield
        serve.delete("foreknow")
    finally:
        serve.shutdown()
