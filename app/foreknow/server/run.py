"""Entry points of `foreknow serve`: bind the socket, load the service and serve until a termination signal."""

import gc
import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import uvicorn

from foreknow.config import DType, Limits
from foreknow.errors import ForeknowError, InvalidRequestError
from foreknow.probe.bundled import format_training_advice
from foreknow.server.middleware.authentication import AccessPolicy

if TYPE_CHECKING:
    from foreknow.distributed.cluster import RayCluster
    from foreknow.probe.probe import Probe
    from foreknow.service.gate_service import GateService

# Exceeds the idle timeout of common proxies (60 or 90 seconds). If the server closes first, the proxy can return 502.
_KEEP_ALIVE_SECONDS = 120
_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run_server(service_factory: Callable[[], GateService], host: str, port: int, access: AccessPolicy) -> None:
    """Serve with uvicorn in this process. The port accepts connections only after the service has loaded."""
    # Bind first, so that a port conflict is reported before a long model download.
    with _bind_socket(host, port, access) as listener, service_factory() as service:
        from foreknow.server.app import create_app

        config = uvicorn.Config(
            create_app(service, access),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        gc.freeze()  # Otherwise each full collection traverses torch's objects and pauses the server for about 0.5 s.
        listener.listen(config.backlog)
        _print_startup_banner(_describe_service(service), host, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


def run_replicas(
    service_factory: Callable[..., GateService], host: str, port: int, access: AccessPolicy, cluster: RayCluster
) -> None:
    """Serve one replica per worker of `cluster` with Ray Serve.

    One worker first loads the service, to validate the configuration and resolve the dtype `auto`. Every replica then
    calls `service_factory(dtype=...)` with that dtype, so that their scores agree.
    """
    from foreknow.server.replicas import deploy_replicas

    def resolve_config() -> tuple[list[str], DType, Limits]:
        with service_factory() as service:
            return _describe_service(service), service.backend.model_info.dtype, service.limits

    with _bind_socket(host, port, access) as listener:
        address, port = listener.getsockname()[:2]
        banner_lines, dtype, limits = cluster.run_task(resolve_config)
    shutdown_requested = threading.Event()
    # During startup both signals raise KeyboardInterrupt, so that a partial deployment is torn down too.
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    with deploy_replicas(cluster, partial(service_factory, dtype=dtype), limits, access, address, port):
        for signal_number in _TERMINATION_SIGNALS:
            signal.signal(signal_number, lambda *_: shutdown_requested.set())
        banner_lines.append(f"Replicas: {cluster.worker_count}. Cores per replica: {cluster.cores_per_worker}")
        _print_startup_banner(banner_lines, host, port)
        shutdown_requested.wait()


def _print_startup_banner(lines: list[str], host: str, port: int) -> None:
    url_host = f"[{host}]" if ":" in host else host
    print(*lines, f"Serving on http://{url_host}:{port}", sep="\n", file=sys.stderr, flush=True)


def _describe_service(service: GateService) -> list[str]:
    """Return the banner lines that describe the model, each probe's threshold and the routes."""
    model_info = service.backend.model_info
    return [
        f"{service.model_name} on {model_info.device} in {model_info.dtype}",
        *(_describe_threshold(service, probe) for probe in service.registry.probes.values()),
        *_describe_routes(service),
    ]


def _describe_threshold(service: GateService, probe: Probe) -> str:
    try:
        threshold, promise = service.registry.resolve_threshold(probe)
    except InvalidRequestError as error:
        return str(error)
    description = probe.describe_threshold(threshold)
    if promise:
        description += f". The error rate is at most {promise.error_bound:.1%} for {promise.holds_for}"
    return description


def _describe_routes(service: GateService) -> Iterator[str]:
    connections = service.connections
    routes = connections.routes
    if routes.upstream:
        yield "The upstream server's outputs match this model's; it generates the answers"
    if routes.log:
        yield f"Questions and answers are logged to {routes.log}"
    if routes.shadow:
        yield "Shadow mode: verdicts are not enforced, and the model answers every question"
    elif routes.lookup or routes.fallback:
        route_names = []
        if routes.lookup:
            route_names.append(f"the {connections.get_route_info()['lookup']} lookup")
        if routes.fallback:
            route_names.append("the fallback model")
        yield f"Questions below the threshold are routed to {', then '.join(route_names)}"
    if routes.lookup and not service.registry.grounded_probe:
        advice = format_training_advice(service.model_name)
        yield f"No grounded probe is loaded, so answers from passages are less reliable. {advice}"


def _bind_socket(host: str, port: int, access: AccessPolicy) -> socket.socket:
    """Bind a TCP socket without listening on it.

    Raises:
        ForeknowError: The address cannot be bound.
        InvalidRequestError: `host` is not a loopback address, and `access` permits loopback only.
    """
    # asyncio sets TCP_NODELAY only on sockets whose `proto` is explicitly IPPROTO_TCP.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ForeknowError(f"Cannot listen on {host}:{port}: {error.strerror}") from error
    if access.is_loopback_only and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise InvalidRequestError(
            f"--host {host!r} is not a loopback address, so other machines could connect. Set --api-key "
            "(FOREKNOW_API_KEY), or pass --without-key if a proxy or firewall restricts access",
            "host",
        )
    return listener
