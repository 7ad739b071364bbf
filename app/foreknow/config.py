"""Default values, limits and routing options. It has no slow imports, because `--help` reads it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Literal

from foreknow.errors import InvalidRequestError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_PROBE = "knows"
DEFAULT_MAX_TOKENS = 32
DEFAULT_CHAT_MAX_TOKENS = 1024
MIN_SAMPLING_TEMPERATURE = 1e-3  # Lower temperatures decode greedily, since dividing by them risks overflow.
ABSTENTION_MESSAGE = "I don't know."
OMISSION_NOTICE = "(I left out some details that I am not sure of.)"
QUOTATION_LEAD_IN = "The source says:"

ProbeKind = Literal["knows", "recognition", "fact", "truth", "scope", "grounded", "claim", "chat-scope"]
DType = Literal["auto", "bf16", "fp32", "int8"]

# Each `Routes` field here is valid only together with the field that it maps to.
_REQUIRED_OPTIONS = {"shadow": "log", "fallback_model": "fallback", "upstream_model": "upstream"}


@dataclass(frozen=True)
class Limits:
    """Resource limits. Each field is also a `foreknow serve` option and a key in `/info`.

    Attributes:
        max_body_bytes: The maximum size of an HTTP request body.
        max_questions: The maximum number of questions or statements in one HTTP request.
        max_prompt_tokens: The maximum prompt length.
        max_answer_tokens: The maximum value of a request's `max_tokens`.
        max_queue: The maximum number of queued and running questions.
        max_wait_seconds: The maximum estimated queueing delay at which a request is admitted.
        cache_mb: The KV cache budget for running generations, or None for 1,024 MiB; on CUDA, 40% of the memory that
            is free once the model is loaded.
        deadline_seconds: The timeout for an HTTP request, or None for no timeout.
    """

    max_body_bytes: int = 2 * 1024 * 1024
    max_questions: int = 256
    max_prompt_tokens: int = 4096
    max_answer_tokens: int = 4096
    max_queue: int = 2048
    max_wait_seconds: float = 30.0
    cache_mb: int | None = None
    deadline_seconds: float | None = None

    def __post_init__(self) -> None:
        _validate_positive(self, vars(self))
        if self.max_queue < self.max_questions:
            raise InvalidRequestError(
                f"max_queue ({self.max_queue}) must be at least max_questions ({self.max_questions}), "
                "or a request of the maximum size would never be admitted",
                "max_queue",
            )


@dataclass(frozen=True)
class Routes:
    """Options for retrieval, remote models and the decision log. Each is also a CLI option and a `Gate` keyword.

    Attributes:
        lookup: The retriever for questions below the threshold: a directory, a table, "wikipedia" or a URL.
        lookup_seconds: The timeout for a retrieval.
        wikipedia_url: The `api.php` URL of a MediaWiki site.
        contact: An email address or URL for the `User-Agent` header, as Wikipedia's policy requires.
        fallback: The OpenAI-compatible URL of a stronger model, for questions below the threshold.
        fallback_model: The model name on the fallback server.
        upstream: The OpenAI-compatible URL of a server that runs the same model and generates the answers.
        upstream_model: The model name on the upstream server.
        remote_seconds: The idle timeout for the fallback and upstream servers.
        log: The path of the decision log.
        shadow: Whether to answer every question regardless of its score, and only log the decision.
    """

    lookup: str | PathLike[str] | None = None
    lookup_seconds: float = 10.0
    wikipedia_url: str = "https://en.wikipedia.org/w/api.php"
    contact: str | None = None
    fallback: str | None = None
    fallback_model: str | None = None
    upstream: str | None = None
    upstream_model: str | None = None
    remote_seconds: float = 60.0
    log: str | PathLike[str] | None = None
    shadow: bool = False

    def __post_init__(self) -> None:
        _validate_positive(self, ("lookup_seconds", "remote_seconds"))
        for option, required_option in _REQUIRED_OPTIONS.items():
            if getattr(self, option) and not getattr(self, required_option):
                raise InvalidRequestError(f"--{option.replace('_', '-')} needs --{required_option}", option)


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    """Everything that determines a `GateService`. The fields are as the arguments of `Gate` and `GateService`."""

    model: str | None = None
    probe_paths: Sequence[str | PathLike[str]] = ()
    required_kind: ProbeKind | None = None  # Without a probe of this kind, loading fails before the weights are read.
    threshold: float | None = None
    max_error: float | None = None
    claim_threshold: float | None = None
    device: str = "auto"
    dtype: DType = "auto"
    draft_model: str = "auto"
    reranker: str = DEFAULT_RERANKER
    trust_remote_code: bool = False
    limits: Limits = field(default_factory=Limits)
    routes: Routes = field(default_factory=Routes)
    warms_up: bool = True


def _validate_positive(config: object, field_names: Iterable[str]) -> None:
    for name in field_names:
        value = getattr(config, name)
        if value is not None and not 0 < value < float("inf"):
            raise InvalidRequestError(f"{name} must be a finite number above 0, not {value}", name)
