"""`foreknow ask`."""

import sys
from typing import Annotated

from typer import Argument, Context, Option

import foreknow
from foreknow.cli.options import (
    ContactOption,
    DeviceOption,
    DTypeOption,
    FallbackModelOption,
    FallbackOption,
    JsonOption,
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
)
from foreknow.cli.service_factory import build_service_factory
from foreknow.config import DEFAULT_MAX_TOKENS, DEFAULT_RERANKER, Routes


def ask(
    context: Context,
    question: Annotated[str, Argument(help="The question to answer.")],
    model: ModelOption = None,
    probe: ProbeOption = None,
    threshold: ThresholdOption = None,
    max_error: MaxErrorOption = None,
    max_tokens: Annotated[
        int | None, Option(help=f"Maximum number of tokens to generate. Default: {DEFAULT_MAX_TOKENS}.")
    ] = None,
    lookup: LookupOption = None,
    lookup_seconds: LookupSecondsOption = Routes.lookup_seconds,
    reranker: RerankerOption = DEFAULT_RERANKER,
    wikipedia_url: WikipediaOption = Routes.wikipedia_url,
    contact: ContactOption = None,
    fallback: FallbackOption = None,
    fallback_model: FallbackModelOption = None,
    remote_seconds: RemoteSecondsOption = Routes.remote_seconds,
    as_json: JsonOption = False,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
) -> None:
    """Score one question, then answer it, route it or abstain."""
    from foreknow.protocol.schemas import GenerateRequest

    # Validate before the slow model load.
    GenerateRequest.from_dict({"question": question, "max_tokens": max_tokens})
    from foreknow.service.events import get_reply_text

    service = build_service_factory(context, "knows")()  # before `foreknow.Gate`, so that the factory imports torch
    with foreknow.Gate.from_service(service) as gate:
        result = gate.generate(question, max_tokens=max_tokens)
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    print(get_reply_text(result), flush=True)
    print(f"({_format_decision(gate, result)})", file=sys.stderr)
    for attempt in result.attempts:
        print(f"{attempt.route}: {attempt.cause or attempt.outcome}", file=sys.stderr)
    for source in result.sources:
        citation = ", ".join(filter(None, [source.title, source.url]))
        print(f"source: {citation or source.text[:80]}", file=sys.stderr)


def _format_decision(gate: foreknow.Gate, result: foreknow.GenerateResult) -> str:
    """Summarize the score, the threshold and any caveats in one line."""
    from foreknow.cli.describe import format_score

    details = [format_score(result.score, result.threshold, gate.probes[result.probe])]
    if not result.in_scope:
        details.append("not a factual question")
    if result.reason:
        details.append(result.reason.replace("_", " "))
    if result.measures == "agreement":
        details.append("the score measures agreement among samples, not correctness")
    if result.finish_reason == "length":
        details.append("truncated at --max-tokens")
    return ", ".join(details)
