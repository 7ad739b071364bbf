"""`GET /health`, `/ready`, `/info` and `/metrics`: health checks, configuration and Prometheus metrics."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from foreknow.errors import NotReadyError
from foreknow.server.metrics import SnapshotCollector
from foreknow.server.state import get_server_state

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    """Liveness check: return 200 while the engine is running, else 503."""
    if not get_server_state(request).service.backend.get_stats().is_alive:
        raise NotReadyError("The engine has stopped")
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    """Readiness check: return 200 while the engine is running, else 503. The port opens only after warm-up.

    A full queue still counts as ready. All replicas saturate together, so failing this check would remove all of them
    from the load balancer, and clients would get connection errors instead of 429.
    """
    return await health(request)


@router.get("/info")
async def info(request: Request) -> dict[str, Any]:
    """Describe the model, the probes with their held-out metrics, and the limits."""
    return {"version": request.app.version, **get_server_state(request).service.get_info()}


@router.get("/metrics", response_class=Response)
async def prometheus(request: Request) -> Response:
    """Return the metrics in the Prometheus text format."""
    state = get_server_state(request)
    collector = SnapshotCollector(await state.scrape_replicas()) if state.scrape_replicas else state.metrics.registry
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)
