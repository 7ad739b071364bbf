"""`foreknow score`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from foreknow.cli.options import (
    DeviceOption,
    DTypeOption,
    MaxErrorOption,
    ModelOption,
    ProbeOption,
    ThresholdOption,
    TrustOption,
    WorkerCoresOption,
    WorkersOption,
)
from foreknow.cli.service_factory import build_service_factory
from foreknow.distributed.workers import connect_to_cluster

if TYPE_CHECKING:
    from foreknow.service.gate_service import GateService


def score(
    context: Context,
    file: Annotated[
        Path, Argument(help="File of questions: JSON Lines, JSON, CSV, TSV, Parquet, xlsx, or text with one per line.")
    ],
    model: ModelOption = None,
    probe: ProbeOption = None,
    threshold: ThresholdOption = None,
    max_error: MaxErrorOption = None,
    device: DeviceOption = "auto",
    dtype: DTypeOption = "auto",
    trust_remote_code: TrustOption = False,
    workers: WorkersOption = None,
    worker_cores: WorkerCoresOption = None,
) -> None:
    """Score every question in a file, and print JSON Lines."""
    from foreknow.cli.batch_scoring import print_scores
    from foreknow.datafiles.questions import read_questions

    create_service = build_service_factory(context, "knows")
    rows = read_questions(file)
    cluster = connect_to_cluster(workers, worker_cores, device)
    print_scores(create_service, rows, "question", _prepare_score_request, cluster)


def _prepare_score_request(service: GateService, question: str) -> object:
    """Tokenize `question`. It is sent to Ray workers, so it must stay at module level; see `batch_scoring`."""
    from foreknow.protocol.schemas import ScoreRequest

    return service.input_processor.process_score_request(ScoreRequest(question=question))[0]
