"""The decision log: one row per decision, with an empty `correct` column for manual labeling, and its marks."""

import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from foreknow.datafiles.feedback_files import Mark, get_feedback_path
from foreknow.errors import InvalidRequestError, StorageError
from foreknow.protocol.schemas import ClaimReport, Decision
from foreknow.service.decision_log.file import add_missing_columns, append_row, open_log
from foreknow.service.requests.conversation import Conversation

logger = logging.getLogger(__name__)

# New columns go last, so that those of earlier releases keep their indices.
_COLUMNS = (
    *("time", "question", "answer", "correct", "from_memory", "shadow", "score", "verdict", "threshold", "in_scope"),
    *("reason", "probe", "model", "action", "sources", "attempts", "history"),
    *("claims", "withheld_claim_count", "claim_threshold", "id"),
)


class DecisionLog:
    """An append-only JSON Lines or CSV file. Its keys are a stored format, which `foreknow calibrate` reads."""

    def __init__(self, path: Path, is_shadow: bool) -> None:
        """Create the file if it is missing, so that an unwritable `path` fails at startup."""
        self._path = path
        self._is_shadow = is_shadow
        self._can_add_columns = True
        if path.suffix.lower() in (".xlsx", ".parquet", ".tsv"):
            raise InvalidRequestError(
                f"--log can't write {path.suffix} files; it writes JSON Lines, or CSV if the name ends in .csv", "log"
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_log(path):
                pass
        except OSError as error:
            raise InvalidRequestError(f"Can't write the log {path}: {error.strerror}", "log") from error
        # Every row needs `id`, so an older CSV log is copied now, and not while requests wait.
        self._add_missing_columns(dict.fromkeys(_COLUMNS, True))

    def append_decision(
        self,
        conversation: Conversation,
        decision: Decision,
        answer: str | None,
        from_memory: bool,
        claim_report: ClaimReport,
    ) -> None:
        """Append one row. A write error is logged instead of raised, so that the request still succeeds.

        `from_memory` marks an answer that reflects only the model's own knowledge, which calibration can use.
        """
        cells: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "question": conversation.question,
            "answer": answer,
            "correct": None,
            "from_memory": from_memory,
            "shadow": self._is_shadow,
            **decision.model_dump(include=set(_COLUMNS)),
            "history": [turn._asdict() for turn in conversation.history],
            **claim_report.model_dump(),
        }
        row = {column: cells[column] for column in _COLUMNS}
        self._add_missing_columns(row)
        try:
            append_row(self._path, row)
        except OSError as error:
            logger.error("Can't append to the log %s, so a decision is missing from it: %s", self._path, error.strerror)

    def append_mark(self, reply_id: str, correct: bool, answers: list[str] | None) -> None:
        """Append one mark to the feedback file, which is created on first use.

        Raises:
            InvalidRequestError: The log is a pipe or a device, so that no file can be beside it.
            StorageError: The write failed, and was rolled back.
        """
        if self._path.exists() and not self._path.is_file():
            raise InvalidRequestError(
                "Feedback requires --log to be a regular file, because marks are stored beside it"
            )
        mark = Mark(time=datetime.now(UTC), id=reply_id, correct=correct, answers=answers)
        feedback_path = get_feedback_path(self._path)
        try:
            append_row(feedback_path, mark.model_dump(mode="json"))
        except OSError as error:
            logger.error("Can't append to the feedback file %s: %s", feedback_path, error.strerror)
            raise StorageError(f"The mark was not stored: {error.strerror}") from error

    def _add_missing_columns(self, row: dict[str, Any]) -> None:
        """Extend the header of an older CSV log. A failure isn't retried, because each attempt copies the file."""
        if not self._can_add_columns:
            return
        try:
            add_missing_columns(self._path, row)
        except OSError as error:
            self._can_add_columns = False
            logger.warning(
                "Can't add columns to the log %s (%s), so new rows have only its current columns. "
                "Move the file to start a log with all of them",
                self._path,
                error.strerror,
            )
