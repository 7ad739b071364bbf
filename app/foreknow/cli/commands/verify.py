"""`foreknow verify`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import foreknow
from foreknow.cli.options import DeviceOption, DTypeOption, JsonOption, ModelOption, ProbeOption, TrustOption
from foreknow.cli.service_factory import build_service_factory
from foreknow.errors import InvalidRequestError

if TYPE_CHECKING:
    from foreknow.service.gate_service import GateService


def verify(
    context: Context,
    statement: Annotated[str | None, Argument(help="The statement to classify. Omit it with --file.")] = None,
    file: Annotated[Path | None, Option(help="File of statements, in any format that `score` reads.")] = None,
    model: ModelOption = None,
    probe: ProbeOption = None,
    threshold: Annotated[
        float | None, Option(help="Minimum score for the verdict true. Default: the probe's threshold.")
    ] = None,
    as_json: JsonOption = False,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
) -> None:
    """Classify a statement as true, false or unsure."""
    from foreknow.cli.batch_scoring import print_scores
    from foreknow.cli.describe import format_score
    from foreknow.datafiles.questions import read_statements
    from foreknow.protocol.schemas import VerifyRequest

    if (statement is None) == (file is None):
        raise InvalidRequestError("Pass exactly one of a statement and --file", "statement")
    # Read the file and validate the request before the slow model load.
    rows = read_statements(file, require_labels=False) if file else []
    request = VerifyRequest.from_dict({"statement": rows[0].text if file else statement, "threshold": threshold})
    create_service = partial(build_service_factory(context, "truth"), threshold=None)  # --threshold is the request's
    if statement is None:

        def prepare_request(service: GateService, text: str) -> object:
            return service.input_processor.process_verify_request(request.model_copy(update={"statement": text}))[0]

        print_scores(create_service, rows, "statement", prepare_request, cluster=None)
        return
    service = create_service()  # before `foreknow.Gate`, so that the factory imports torch
    with foreknow.Gate.from_service(service) as gate:
        result = gate.verify(statement, threshold=threshold)
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    print(result.verdict, flush=True)
    print(f"({format_score(result.score, result.threshold, gate.probes[result.probe])})", file=sys.stderr)
