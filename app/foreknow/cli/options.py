"""Options that several commands share."""

import os
import re
from typing import Annotated

from typer import Context, Option

from foreknow.cli.help import HelpPanel
from foreknow.config import DEFAULT_MODEL, DType

_PROBE_VARIABLE = "FOREKNOW_PROBE"


def _split_probe_variable(context: Context, sources: list[str] | None) -> list[str] | None:
    """Split the variable as `PATH` is split, except within `hf://`. Typer has split it at whitespace."""
    origin = context.get_parameter_source("probe")
    if origin and origin.name == "ENVIRONMENT":
        return re.findall(f"(?:hf://)?[^{os.pathsep}]+", os.environ[_PROBE_VARIABLE])
    return sources


ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        envvar="FOREKNOW_MODEL",
        help=f"Hugging Face model ID or local directory. Default: the probe's model, or else {DEFAULT_MODEL}.",
        rich_help_panel=HelpPanel.MODEL,
    ),
]
DeviceOption = Annotated[
    str,
    Option(
        "--device",
        envvar="FOREKNOW_DEVICE",
        help="Device for the model: auto, cpu, cuda, cuda:N or mps.",
        rich_help_panel=HelpPanel.MODEL,
    ),
]
DTypeOption = Annotated[
    DType,
    Option(
        "--dtype",
        envvar="FOREKNOW_DTYPE",
        help="Numeric precision. auto selects the fastest that the hardware and the probes support.",
        rich_help_panel=HelpPanel.MODEL,
    ),
]
TrustOption = Annotated[
    bool,
    Option(
        "--trust-remote-code",
        envvar="FOREKNOW_TRUST_REMOTE_CODE",
        help="Allow the Python code in the model's repository to run.",
        rich_help_panel=HelpPanel.MODEL,
    ),
]

ProbeOption = Annotated[
    list[str] | None,  # `Path` would collapse the slashes of `hf://`.
    Option(
        "--probe",
        envvar=_PROBE_VARIABLE,
        callback=_split_probe_variable,
        help="Probe file, directory, hf://OWNER/REPOSITORY or bundled probe name; repeatable. "
        "Default: the model's bundled probes.",
        rich_help_panel=HelpPanel.GATING,
    ),
]
ThresholdOption = Annotated[
    float | None,
    Option(
        "--threshold",
        envvar="FOREKNOW_THRESHOLD",
        help="Minimum score at which the model answers. Default: the probe's threshold.",
        rich_help_panel=HelpPanel.GATING,
    ),
]
MaxErrorOption = Annotated[
    float | None,
    Option(
        "--max-error",
        envvar="FOREKNOW_MAX_ERROR",
        help="Maximum error rate among answered questions. Selects the threshold, instead of --threshold.",
        rich_help_panel=HelpPanel.GATING,
    ),
]

LookupOption = Annotated[
    str | None,
    Option(
        "--lookup",
        envvar="FOREKNOW_LOOKUP",
        help="Retriever for questions below the threshold: a directory, a table file, wikipedia or a URL.",
        rich_help_panel=HelpPanel.RETRIEVAL,
    ),
]
LookupSecondsOption = Annotated[
    float,
    Option(envvar="FOREKNOW_LOOKUP_SECONDS", help="Timeout for a retrieval.", rich_help_panel=HelpPanel.RETRIEVAL),
]
RerankerOption = Annotated[
    str,
    Option(
        envvar="FOREKNOW_RERANKER",
        help="Cross-encoder that ranks the passages of --lookup: a Hugging Face model ID, a directory or none.",
        rich_help_panel=HelpPanel.RETRIEVAL,
    ),
]
WikipediaOption = Annotated[
    str,
    Option(
        envvar="FOREKNOW_WIKIPEDIA_URL",
        help="URL of the MediaWiki api.php that --lookup wikipedia searches.",
        rich_help_panel=HelpPanel.RETRIEVAL,
    ),
]
ContactOption = Annotated[
    str | None,
    Option(
        envvar="FOREKNOW_CONTACT",
        help="Email address or URL for the User-Agent header, as Wikipedia's policy requires.",
        rich_help_panel=HelpPanel.RETRIEVAL,
    ),
]

FallbackOption = Annotated[
    str | None,
    Option(
        envvar="FOREKNOW_FALLBACK",
        help="OpenAI-compatible URL of a stronger model, for questions below the threshold. "
        "API key: FOREKNOW_FALLBACK_API_KEY.",
        rich_help_panel=HelpPanel.REMOTE_MODELS,
    ),
]
FallbackModelOption = Annotated[
    str | None,
    Option(
        envvar="FOREKNOW_FALLBACK_MODEL",
        help="Model name on the fallback server. Required if it serves several.",
        rich_help_panel=HelpPanel.REMOTE_MODELS,
    ),
]
RemoteSecondsOption = Annotated[
    float,
    Option(
        envvar="FOREKNOW_REMOTE_SECONDS",
        help="Timeout for a response, or for its next streamed text, from the fallback or upstream server.",
        rich_help_panel=HelpPanel.REMOTE_MODELS,
    ),
]

WorkersOption = Annotated[
    int | None,
    Option(
        min=1,
        help="Number of model replicas on a Ray cluster. Default: one model in this process, without Ray.",
        rich_help_panel=HelpPanel.SCALING,
    ),
]
WorkerCoresOption = Annotated[
    int | None,
    Option(
        min=1,
        help="CPU cores per worker. Default: the cluster's cores, divided evenly.",
        rich_help_panel=HelpPanel.SCALING,
    ),
]

JsonOption = Annotated[bool, Option("--json", help="Print the complete result as JSON.")]
