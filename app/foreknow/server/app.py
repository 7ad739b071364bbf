"""Assembles the FastAPI application from its middleware, error handlers and routers."""

from importlib.metadata import version

from fastapi import FastAPI

from foreknow.server.endpoints import api_docs, feedback, generate, monitoring, playground, scoring
from foreknow.server.endpoints.openai_api import chat, models
from foreknow.server.errors import add_error_handlers
from foreknow.server.inference import InferenceHandler
from foreknow.server.metrics import ServerMetrics
from foreknow.server.middleware.admission import AdmissionController, AdmissionMiddleware
from foreknow.server.middleware.authentication import AccessPolicy, add_authentication
from foreknow.server.middleware.latency import RequestLatencyMiddleware
from foreknow.server.middleware.prompt_cache import PromptCachePolicy
from foreknow.server.state import ReplicaMetricsScraper, ServerState
from foreknow.service.gate_service import GateService


def create_app(
    service: GateService,
    access: AccessPolicy | None = None,
    metrics: ServerMetrics | None = None,
    scrape_replicas: ReplicaMetricsScraper | None = None,
) -> FastAPI:
    """Create the ASGI application that serves `service`.

    Args:
        service: The loaded service. The caller closes it.
        access: The authentication settings. The default has no API key.
        metrics: The metrics to update. A Ray Serve replica passes its own, because it also publishes them.
        scrape_replicas: Returns the metrics of all replicas. If given, `/metrics` reports those instead of `metrics`.
    """
    access = access or AccessPolicy()
    metrics = metrics or ServerMetrics(service)
    admission = AdmissionController(service.backend, service.queue_limiter, service.limits)
    cache_policy = PromptCachePolicy(is_shared=access.share_prompt_cache or access.is_loopback_only)
    inference = InferenceHandler(service, admission, metrics, cache_policy)

    app = FastAPI(title="foreknow", version=version("foreknow"), docs_url=None, redoc_url=None)
    app.state.server = ServerState(service, inference, metrics, scrape_replicas)
    for endpoint_module in (playground, api_docs, scoring, generate, chat, feedback, models, monitoring):
        app.include_router(endpoint_module.router)
    api_docs.mount_swagger_assets(app)
    add_error_handlers(app)
    # The last middleware added is the outermost: a request is timed, then authenticated, then admitted.
    app.add_middleware(AdmissionMiddleware, admission=admission)
    add_authentication(app, access)
    app.add_middleware(RequestLatencyMiddleware, histogram=metrics.request_latency, routes=app.routes)
    return app
