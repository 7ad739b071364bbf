"""The exception hierarchy. Each class carries the HTTP status and the error `code` that the server returns for it."""

NOT_FINITE_MESSAGE = "The model's activations are not finite; try the fp32 dtype"


class ForeknowError(Exception):
    """The base class of every error that foreknow raises deliberately.

    Attributes:
        param: The request field or option that caused the error, if there is one.
        retry_after: The seconds to wait before a retry, if another server sent a `Retry-After` header.
    """

    status = 500
    code = "internal_error"
    retry_after: float | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequestError(ForeknowError):
    """A request field, argument or option has an invalid value."""

    status = 422
    code = "invalid_value"


class PromptTooLongError(InvalidRequestError):
    """The prompt exceeds `max_prompt_tokens` or the model's context length."""

    code = "context_length_exceeded"


class AuthenticationError(ForeknowError):
    """The API key is missing or invalid."""

    status = 401
    code = "invalid_api_key"


class ForbiddenError(ForeknowError):
    """A browser request uses a host name that is not allowed."""

    status = 403
    code = "forbidden"


class BodyTimeoutError(ForeknowError):
    """The request body did not arrive within the timeout."""

    status = 408
    code = "body_too_slow"


class BodyTooLargeError(ForeknowError):
    """The request body exceeds `max_body_bytes`."""

    status = 413
    code = "body_too_large"


class OverloadedError(ForeknowError):
    """Admission control rejected the request. A later retry may succeed."""

    status = 429
    code = "queue_full"


class RequestAbortedError(ForeknowError):
    """`InferenceBackend.abort_request` ended the request."""

    def __init__(self, message: str = "The request was aborted") -> None:
        super().__init__(message)


class NotReadyError(ForeknowError):
    """The gate or the server is starting, shutting down or closed."""

    status = 503
    code = "not_ready"


class DeadlineExceededError(ForeknowError):
    """The request ran for longer than `deadline_seconds`."""

    status = 504
    code = "deadline_exceeded"


class RemoteError(ForeknowError):
    """A request to another server failed. The message has no URL and no response text, so callers may see it."""

    status = 502
    code = "remote_error"


class UpstreamBadRequestError(RemoteError, InvalidRequestError):
    """The upstream server rejected this request, so a retry would fail too."""

    status = 400
    code = "upstream_bad_request"


class UpstreamRateLimitError(RemoteError, OverloadedError):
    """The upstream server returned HTTP 429."""

    status = 429
    code = "upstream_rate_limited"


class ModelError(ForeknowError):
    """The model can't be loaded, or a forward pass failed."""

    code = "model_error"


class StorageError(ForeknowError):
    """A mark can't be written to the feedback file."""

    code = "storage_error"


class ProbeError(ForeknowError):
    """A probe is missing, unreadable or trained for another model."""


class DataError(ForeknowError):
    """A data file can't be read, or is unsuitable for training a probe."""


class AuditError(DataError):
    """The dataset audit found a flaw that would inflate the probe's metrics."""


class TooFewRowsError(DataError):
    """A label class has too few rows to fit a probe. `count_summary` states the row counts."""

    def __init__(self, count_summary: str, advice: str) -> None:
        super().__init__(f"{count_summary}. {advice}")
        self.count_summary = count_summary
