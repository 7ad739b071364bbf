"""`foreknow serve`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from foreknow.cli.help import HelpPanel
from foreknow.cli.options import (
    ContactOption,
    DeviceOption,
    DTypeOption,
    FallbackModelOption,
    FallbackOption,
    LookupOption,
    LookupSecondsOption,
    MaxErrorOption,
    ModelOption,
    ProbeOption,
    RemoteSecondsOption,
    RerankerOption,
    ThresholdOption,
    TrustOption,
    WikipediaOption,
    WorkerCoresOption,
    WorkersOption,
)
from foreknow.cli.service_factory import build_service_factory
from foreknow.config import DEFAULT_RERANKER, Limits, Routes
from foreknow.distributed.workers import connect_to_cluster


def serve(
    context: Context,
    model: ModelOption = None,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    draft_model: Annotated[
        str,
        Option(
            help="Small model with the same tokenizer, for speculative decoding in int8; or auto, or none. "
            "It never changes a reply.",
            rich_help_panel=HelpPanel.MODEL,
        ),
    ] = "auto",
    trust_remote_code: TrustOption = False,
    probe: ProbeOption = None,
    threshold: ThresholdOption = None,
    max_error: MaxErrorOption = None,
    claim_threshold: Annotated[
        float | None,
        Option(
            help="Minimum score of a claim in a reply; a sentence with a lower one is withheld. "
            "Default: the claim probe's threshold.",
            rich_help_panel=HelpPanel.GATING,
        ),
    ] = None,
    host: Annotated[
        str,
        Option(
            help="Address to bind. A non-loopback address requires --api-key or --without-key.",
            rich_help_panel=HelpPanel.NETWORK,
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="Port to bind; 0 selects a free port.", rich_help_panel=HelpPanel.NETWORK)
    ] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            help="Bearer token that callers must send. Prefer FOREKNOW_API_KEY, which `ps` doesn't show.",
            rich_help_panel=HelpPanel.NETWORK,
        ),
    ] = None,
    without_key: Annotated[
        bool,
        Option(
            "--without-key",
            help="Allow unauthenticated requests on a non-loopback --host.",
            rich_help_panel=HelpPanel.NETWORK,
        ),
    ] = False,
    allowed_host: Annotated[
        list[str] | None,
        Option(
            help="Host name that browser requests may use when there is no API key; repeatable.",
            rich_help_panel=HelpPanel.NETWORK,
        ),
    ] = None,
    share_prompt_cache: Annotated[
        bool,
        Option(
            "--share-prompt-cache",
            help="Share the prefix cache of chat messages among all callers.",
            rich_help_panel=HelpPanel.NETWORK,
        ),
    ] = False,
    lookup: LookupOption = None,
    lookup_seconds: LookupSecondsOption = Routes.lookup_seconds,
    reranker: RerankerOption = DEFAULT_RERANKER,
    wikipedia_url: WikipediaOption = Routes.wikipedia_url,
    contact: ContactOption = None,
    fallback: FallbackOption = None,
    fallback_model: FallbackModelOption = None,
    upstream: Annotated[
        str | None,
        Option(
            help="OpenAI-compatible URL of a server that runs the same model and generates the answers. "
            "API key: FOREKNOW_UPSTREAM_API_KEY.",
            rich_help_panel=HelpPanel.REMOTE_MODELS,
        ),
    ] = None,
    upstream_model: Annotated[
        str | None,
        Option(
            help="Model name on the upstream server. Required if it serves several.",
            rich_help_panel=HelpPanel.REMOTE_MODELS,
        ),
    ] = None,
    remote_seconds: RemoteSecondsOption = Routes.remote_seconds,
    log: Annotated[
        Path | None,
        Option(
            help="File to append each question, answer and decision to: CSV if it ends in .csv, else JSON Lines.",
            rich_help_panel=HelpPanel.DECISION_LOG,
        ),
    ] = None,
    shadow: Annotated[
        bool,
        Option(
            "--shadow",
            help="Answer every question regardless of its score, and only log the verdict. Requires --log.",
            rich_help_panel=HelpPanel.DECISION_LOG,
        ),
    ] = False,
    workers: WorkersOption = None,
    worker_cores: WorkerCoresOption = None,
    max_body_bytes: Annotated[
        int, Option(help="Maximum size of a request body.", rich_help_panel=HelpPanel.LIMITS)
    ] = Limits.max_body_bytes,
    max_questions: Annotated[
        int, Option(help="Maximum number of questions or statements per request.", rich_help_panel=HelpPanel.LIMITS)
    ] = Limits.max_questions,
    max_prompt_tokens: Annotated[
        int, Option(help="Maximum prompt length.", rich_help_panel=HelpPanel.LIMITS)
    ] = Limits.max_prompt_tokens,
    max_answer_tokens: Annotated[
        int, Option(help="Maximum value of a request's max_tokens.", rich_help_panel=HelpPanel.LIMITS)
    ] = Limits.max_answer_tokens,
    max_queue: Annotated[
        int,
        Option(
            help="Maximum number of queued and running questions; further requests get HTTP 429.",
            rich_help_panel=HelpPanel.LIMITS,
        ),
    ] = Limits.max_queue,
    max_wait_seconds: Annotated[
        float,
        Option(
            help="Maximum estimated queueing delay; further requests get HTTP 429.", rich_help_panel=HelpPanel.LIMITS
        ),
    ] = Limits.max_wait_seconds,
    cache_mb: Annotated[
        int | None,
        Option(
            help="KV cache budget for running generations. Default: 1024; on CUDA, 40% of the free memory.",
            rich_help_panel=HelpPanel.LIMITS,
        ),
    ] = Limits.cache_mb,
    deadline_seconds: Annotated[
        float | None,
        Option(
            help="Timeout for a request, after which it gets HTTP 504. Default: none.", rich_help_panel=HelpPanel.LIMITS
        ),
    ] = Limits.deadline_seconds,
) -> None:
    """Run the HTTP server.

    Each option can also be set as an environment variable: --max-queue is FOREKNOW_MAX_QUEUE.
    """
    from foreknow.server.middleware.authentication import AccessPolicy
    from foreknow.server.run import run_replicas, run_server

    create_service = build_service_factory(context, warms_up=True)
    access_policy = AccessPolicy(
        api_key and api_key.strip(), without_key, tuple(allowed_host or ()), share_prompt_cache
    )
    if cluster := connect_to_cluster(workers, worker_cores, device):
        run_replicas(create_service, host, port, access_policy, cluster)
    else:
        run_server(create_service, host, port, access_policy)
