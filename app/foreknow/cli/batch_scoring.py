"""Scores every row of a file, in this process or on Ray workers.

Functions that are sent to workers must be defined at module level. To pickle a closure, Ray evaluates its
annotations, and `GateService` is undefined there.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from foreknow.cli.service_factory import ServiceFactory
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError, PromptTooLongError
from foreknow.progress import track_progress

if TYPE_CHECKING:
    from foreknow.distributed.cluster import RayCluster
    from foreknow.service.gate_service import GateService

type RequestPreparer = Callable[
    [GateService, str], Any
]  # tokenizes a text into a request state for `GateService.iterate_scores`


def print_scores(
    create_service: ServiceFactory,
    rows: Sequence[Question],
    text_key: str,
    prepare_request: RequestPreparer,
    cluster: RayCluster | None,
) -> None:
    """Print one JSON line for each of `rows`, in order, with the row's text under `text_key` and its result.

    Raises:
        DataError: A row exceeds the maximum prompt length. This is checked before any row is scored.
    """
    texts = [row.text for row in rows]
    output = sys.stdout
    if cluster:
        sys.stdout = sys.stderr  # Ray prints notices to stdout, even at exit, which would corrupt the JSON Lines.
        dtype = cluster.run_task(partial(_validate_rows_and_get_dtype, create_service, rows, prepare_request))
        initialize_worker = partial(_initialize_worker, create_service, dtype, text_key, prepare_request)
        _print_lines(cluster.map_batches(initialize_worker, texts), len(rows), output)
    else:
        with create_service() as service:
            _validate_rows(service, rows, prepare_request)
            _print_lines(_score_texts(service, texts, text_key, prepare_request), len(rows), output)


def _validate_rows(service: GateService, rows: Sequence[Question], prepare_request: RequestPreparer) -> None:
    """Tokenize every row, so that an overlong one fails at the start instead of late in a long run."""
    for row in rows:
        try:
            prepare_request(service, row.text)
        except PromptTooLongError as error:
            raise DataError(f"{row.location}: {error}") from error


def _score_texts(
    service: GateService, texts: Sequence[str], text_key: str, prepare_request: RequestPreparer
) -> Iterator[str]:
    results = service.iterate_scores(prepare_request(service, text) for text in texts)
    for text, result in zip(texts, results, strict=True):
        yield json.dumps({text_key: text, **result.model_dump()})


def _print_lines(lines: Iterable[str], line_count: int, output: TextIO) -> None:
    for line in track_progress(lines, "Scoring", line_count):
        print(line, file=output)


def _validate_rows_and_get_dtype(
    create_service: ServiceFactory, rows: Sequence[Question], prepare_request: RequestPreparer
) -> str:
    """Validate `rows` on one worker, and return the dtype that it resolved, so that all workers use the same."""
    with create_service() as service:
        _validate_rows(service, rows, prepare_request)
        return service.backend.model_info.dtype


def _initialize_worker(
    create_service: ServiceFactory, dtype: str, text_key: str, prepare_request: RequestPreparer
) -> Callable[[list[str]], list[str]]:
    service = create_service(dtype=dtype)
    return lambda texts: list(_score_texts(service, texts, text_key, prepare_request))
