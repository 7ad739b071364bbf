"""The per-application objects that endpoints depend on."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from fastapi import Request
from prometheus_client import Metric

from foreknow.server.inference import InferenceHandler
from foreknow.server.metrics import ServerMetrics
from foreknow.service.gate_service import GateService

type ReplicaMetricsScraper = Callable[[], Awaitable[list[Metric]]]


@dataclass(frozen=True)
class ServerState:
    """Stored by `create_app` as `app.state.server`."""

    service: GateService
    inference: InferenceHandler
    metrics: ServerMetrics
    scrape_replicas: ReplicaMetricsScraper | None
    start_timestamp: int = field(default_factory=lambda: int(time.time()))


def get_server_state(request: Request) -> ServerState:
    state: ServerState = request.app.state.server
    return state
