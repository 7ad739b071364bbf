"""The request and result schemas, shared by the HTTP API and the Python API.

The names of the pydantic classes and their fields are public: they appear in the OpenAPI document.
"""

from typing import Annotated, Literal, Self, TypedDict

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from foreknow.errors import InvalidRequestError

AbstentionReason = Literal["unknown_subject", "missing_fact"]
Action = Literal["answered", "abstained", "looked_up", "escalated"]
AttemptRoute = Literal["messages", "lookup", "escalate"]
AttemptOutcome = Literal["answered", "no_answer", "failed"]
OnUnsure = Literal["abstain", "lookup", "escalate", "answer"]


def _validate_not_blank(text: str) -> str:
    if not text.strip():
        raise PydanticCustomError("blank", "must not be blank")
    return text


NonBlankText = Annotated[str, Field(min_length=1), AfterValidator(_validate_not_blank)]


class VerifyOptions(TypedDict, total=False):
    """The keyword arguments of `verify`; see `VerifyRequest`."""

    threshold: float | None
    probe: str | None


class ScoreOptions(VerifyOptions, total=False):
    """The keyword arguments of `score`; see `ScoreRequest`."""

    max_error: float | None


class GenerateOptions(ScoreOptions, total=False):
    """The keyword arguments of `generate` and `stream`; see `GenerateRequest`."""

    on_unsure: OnUnsure | None
    claim_threshold: float | None
    max_tokens: int | None
    temperature: float | None
    seed: int | None


class BaseRequest(BaseModel):
    """The base class of all requests, with strict validation."""

    # Ignoring a misspelled or mistyped `threshold` would silently gate at another threshold.
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def from_arguments(cls, text: object, **options: object) -> Self:
        """Build a request from a Python method's arguments. `text` is a question or statement, or a list of them."""
        field_name = "statement" if "statement" in cls.model_fields else "question"
        if isinstance(text, list | tuple) and f"{field_name}s" in cls.model_fields:
            return cls.from_dict({f"{field_name}s": list(text), **options})
        return cls.from_dict({field_name: text, **options})

    @classmethod
    def from_dict(cls, values: object) -> Self:
        """Validate `values`, or raise an `InvalidRequestError` that names the invalid field but never its value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            all_details = error.errors()
            # An unknown field is reported first, since a misspelling also causes a "missing field" error.
            details = next((item for item in all_details if item["type"] == "extra_forbidden"), all_details[0])
            field_path = _format_field_path(details["loc"])
            message = details["msg"]
            if details["type"] == "extra_forbidden":
                message = "no such field"
                if "." not in field_path:
                    message += f"; the fields are {', '.join(cls.model_fields)}"
            raise InvalidRequestError(f"{field_path or 'body'}: {message}", field_path or None) from None


def _format_field_path(location: tuple[int | str, ...]) -> str:
    """Format a pydantic error location, such as `("messages", 0, "role")`, as `messages[0].role`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in location)[1:]


class GateOptions(BaseRequest):
    """The fields that select the probe and the decision threshold."""

    probe: str | None = Field(default=None, max_length=255, description="The name of the probe. Default: `knows`.")
    threshold: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The minimum score for the verdict `knows`. Default: the server's threshold, or else the probe's.",
    )
    max_error: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The maximum error rate among answered questions. It selects the threshold, so omit `threshold`.",
    )

    @model_validator(mode="after")
    def _validate_threshold_options(self) -> Self:
        if self.threshold is not None and self.max_error is not None:
            raise InvalidRequestError("max_error: set either `threshold` or `max_error`, not both", "max_error")
        return self


class ScoreRequest(GateOptions):
    """A request to score one question or a batch, without generating an answer."""

    question: NonBlankText | None = Field(
        default=None, description="One question.", examples=["What is the capital of France?"]
    )
    questions: Annotated[list[NonBlankText], Field(fail_fast=True)] | None = Field(
        default=None, description="A batch of questions, instead of `question`.", examples=[None]
    )

    @model_validator(mode="after")
    def _validate_exactly_one_input(self) -> Self:
        if (self.question is None) == (self.questions is None):
            raise InvalidRequestError("question: set exactly one of `question` and `questions`", "question")
        return self


class AnswerOptions(GateOptions):
    """The routing and sampling fields that `/generate` and `/v1/chat/completions` share."""

    on_unsure: OnUnsure | None = Field(
        default=None,
        description="The route for a score below the threshold. "
        "Default: the first of `lookup`, `escalate` and `abstain` that is configured.",
    )
    claim_threshold: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The minimum score of a claim in the reply; a sentence with a lower one is withheld. "
        "Default: the server's, or else the `claim` probe's.",
    )
    max_tokens: int | None = Field(default=None, ge=1, description="The maximum number of tokens to generate.")
    temperature: float | None = Field(
        default=None, ge=0, le=2, description="The sampling temperature. Default: 0, which is greedy decoding."
    )
    seed: int | None = Field(default=None, description="The random seed for sampling.")
    stream: bool = Field(default=False, description="Whether to stream the response as server-sent events.")


class GenerateRequest(AnswerOptions):
    """A request to score a question and then answer it, route it or abstain."""

    question: NonBlankText = Field(description="The question to answer.", examples=["What is the capital of France?"])

    @classmethod
    def from_non_streaming_arguments(cls, question: object, **options: object) -> Self:
        """Build a request from the arguments of a `generate` method, which rejects `stream=True`."""
        request = cls.from_arguments(question, **options)
        if request.stream:
            raise InvalidRequestError("stream: call `stream` instead of `generate`", "stream")
        return request


class VerifyRequest(BaseRequest):
    """A request to classify one statement or a batch as true, false or unsure."""

    statement: NonBlankText | None = Field(
        default=None, description="One statement.", examples=["Paris is the capital of France."]
    )
    statements: Annotated[list[NonBlankText], Field(fail_fast=True)] | None = Field(
        default=None, description="A batch of statements, instead of `statement`.", examples=[None]
    )
    probe: str | None = Field(default=None, max_length=255, description="The name of the probe. Default: `truth`.")
    threshold: float | None = Field(
        default=None,
        gt=0.5,
        le=1,
        description="The verdict is `true` if score >= threshold, and `false` if score <= 1 - threshold. "
        "Default: the probe's threshold.",
    )

    @model_validator(mode="after")
    def _validate_exactly_one_input(self) -> Self:
        if (self.statement is None) == (self.statements is None):
            raise InvalidRequestError("statement: set exactly one of `statement` and `statements`", "statement")
        return self


class Signals(BaseModel):
    """The auxiliary probes' scores. Each is null if its probe is not loaded, or reads deeper than the main probe."""

    recognition: float | None = Field(default=None, description="The probability that the model knows the subject.")
    fact: float | None = Field(
        default=None, description="The probability that the model knows the fact, given that it knows the subject."
    )
    scope: float | None = Field(default=None, description="The probability that the text is a factual question.")


class Promise(BaseModel, frozen=True):
    """A statistical upper bound on the error rate among answered questions."""

    max_error: float = Field(description="The requested maximum error rate.")
    error_bound: float = Field(description="The upper bound at the selected threshold; never above `max_error`.")
    confidence: float = Field(default=0.95, description="The confidence level of the bound.")
    holds_for: str = Field(description="The answers and the data distribution to which the bound applies.")


class ScoreResult(BaseModel):
    """The score and the verdict for one question."""

    score: float = Field(description="The probability that the model's greedy answer is correct.")
    verdict: Literal["knows", "doesnt_know"] = Field(description="`knows` if `score` is at least `threshold`.")
    threshold: float | None = Field(
        description="The threshold applied. Null if the probe has none, in which case every verdict is `doesnt_know`."
    )
    promise: Promise | None = Field(
        default=None, description="The error bound, if `max_error` selected the threshold and a bound was measured."
    )
    measures: Literal["correctness", "agreement"] = Field(
        default="correctness",
        description="What `score` predicts. With `agreement`, it is whether sampled answers agree, correct or not.",
    )
    in_scope: bool = Field(default=True, description="False if the text is not a request for one fact.")
    reason: AbstentionReason | None = Field(
        default=None, description="The cause of a `doesnt_know` verdict; null if the auxiliary probes identify none."
    )
    signals: Signals = Field(default_factory=Signals)
    probe: str = Field(description="The name of the probe.")
    model: str = Field(description="The name of the model.")


class ScoreResults(BaseModel):
    """The results for `questions`, in request order."""

    results: list[ScoreResult]


class VerifyResult(BaseModel):
    """The score and the verdict for one statement."""

    score: float = Field(description="The probability that the statement is true.")
    verdict: Literal["true", "false", "unsure"]
    threshold: float | None = Field(
        description="The threshold applied. Null if the probe has none, in which case every verdict is `unsure`."
    )
    probe: str = Field(description="The name of the probe.")
    model: str = Field(description="The name of the model.")


class VerifyResults(BaseModel):
    """The results for `statements`, in request order."""

    results: list[VerifyResult]


class Source(BaseModel, frozen=True):
    """A retrieved passage."""

    title: str | None = None
    text: str
    url: str | None = None


class Usage(BaseModel):
    """Token counts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0


class Attempt(BaseModel):
    """One attempt to get an answer from the caller's messages, the retriever or the fallback model."""

    route: AttemptRoute
    outcome: AttemptOutcome
    cause: str | None = Field(default=None, description="Why the attempt produced no answer.")
    support: float | None = Field(default=None, description="The `grounded` probe's score for the passage.")
    tokens: int = Field(default=0, description="The prompt and completion tokens spent on reading passages.")


class Decision(ScoreResult):
    """A score with the routing decision. It is the first event of a stream."""

    id: str = Field(default="", description="The unique ID of the reply, for `/feedback` and the decision log.")
    action: Action = Field(description="How the question was handled.")
    sources: list[Source] = Field(default=[], description="The passage from which the answer was extracted.")
    attempts: list[Attempt] = Field(
        default=[], description="The routes that were tried other than the model's own knowledge, in order."
    )


class Claim(BaseModel, frozen=True):
    """A span of the answer that can be false: a name, date, number, citation or API identifier."""

    text: str
    start: int = Field(description="The offset of `text` in the answer, in Unicode code points.")
    end: int = Field(description="The offset after its last character.")
    score: float = Field(description="The probability that the span is correct.")


class ClaimReport(BaseModel):
    """The outcome of the claim check."""

    claims: list[Claim] | None = Field(
        default=None, description="The claims in the answer, in order. Null if the answer was not checked."
    )
    withheld_claim_count: int = Field(
        default=0, description="The number of unsure claims in the model's own reply, whose sentences were withheld."
    )
    claim_threshold: float | None = Field(
        default=None, description="The minimum score of a claim. Null if the server can't check claims."
    )


class GenerateResult(ClaimReport, Decision):
    """A decision with the complete answer. It is the last event of a stream."""

    answer: str | None = Field(description="The answer, or null after an abstention.")
    finish_reason: Literal["stop", "length"] | None = Field(
        description="`length` if the answer was truncated at the token limit."
    )
    usage: Usage


StreamEvent = Decision | str | GenerateResult  # in stream order: the decision, text deltas, the final result
