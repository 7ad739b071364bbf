"""Selects the labeled rows of all decision logs in one run, and checks them as one sample."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from foreknow.datafiles.feedback_files import read_latest_marks
from foreknow.datafiles.questions import parse_boolean_cell, parse_text_cell
from foreknow.datafiles.tables.reader import Record
from foreknow_training.datasets.decision_logs.marks import MarkJoiner
from foreknow_training.datasets.decision_logs.sampling_bias import LoggedAnswer, describe_sampling_bias
from foreknow_training.datasets.labeled_answers import NoUsableRowsError, find_gating_probes, select_labeled_records

logger = logging.getLogger(__name__)

SAMPLING_ADVICE = (
    "Volunteered marks lean to errors. Draw rows at random instead, such as the first 300 after sorting the log by "
    "'id'; save only those in a new file, label every answer in it, and pass only that file to --data"
)


class LogSample(NamedTuple):
    """How the rows from decision logs were selected.

    Attributes:
        is_biased: Whether they are plainly not a random sample.
        rejected_locations: The used rows whose scores the gate rejected. They don't represent all such rows.
    """

    is_biased: bool = False
    rejected_locations: frozenset[str] = frozenset()


class LogReader:
    """Reads logs together, because a mark can be beside another replica's log, and a rotated log may have none.

    Args:
        paths: All data files of the run. The feedback files in their directories are read if one of them is a log.
        by_alias: Whether references are graded by alias matching.
    """

    def __init__(self, paths: Iterable[Path], by_alias: bool) -> None:
        self._directories = list(dict.fromkeys(path.parent.resolve() for path in paths))
        self._by_alias = by_alias
        self._has_log = False
        self._errors: list[NoUsableRowsError] = []
        self._answers: dict[tuple[str | None, ...], LoggedAnswer] = {}
        self._rejected_locations: set[str] = set()

    def select_records(self, records: list[Record], path: Path, model: str | None) -> tuple[list[Record], set[str]]:
        """Join the marks to one log, and return its usable records and the probes that gated it."""
        self._has_log = True
        records = list(map(self._joiner.apply_mark, records))
        try:
            selected_records = select_labeled_records(records, path, model)
        except NoUsableRowsError as error:
            self._errors.append(error)
            return [], set()
        gating_probes = find_gating_probes(records)
        self._add_answers(records, selected_records, is_gated=bool(gating_probes))
        return selected_records, gating_probes

    def check_sample(self, has_questions: bool) -> LogSample:
        """Report on the marks and test the sample, after all files are read.

        Raises:
            DataError: A log has no usable row, and `has_questions` says that no other file has one.
        """
        if not self._has_log:
            return LogSample()
        self._joiner.log_summary()
        if self._errors and not has_questions:
            raise self._errors[0]
        for error in self._errors:
            logger.warning("Skipped a log. %s", error)
        evidence = describe_sampling_bias(list(self._answers.values()))
        if evidence:
            logger.warning(
                "The labeled rows of the log are not a random sample: %s. Error rates measured on them are biased, and "
                "support no error bounds. %s",
                evidence,
                SAMPLING_ADVICE,
            )
        return LogSample(bool(evidence), frozenset(self._rejected_locations))

    @cached_property
    def _joiner(self) -> MarkJoiner:
        return MarkJoiner(read_latest_marks(self._directories), self._by_alias)

    def _add_answers(self, records: list[Record], selected_records: list[Record], is_gated: bool) -> None:
        """Add the rows of one log to the population from which `selected_records` are a sample."""
        labels = {record.location: parse_boolean_cell(record, "correct") for record in selected_records}
        models = {parse_text_cell(record, "model") for record in selected_records}
        for record in records:
            is_labeled = record.location in labels
            if is_gated and parse_text_cell(record, "verdict") == "doesnt_know":
                if is_labeled:
                    self._rejected_locations.add(record.location)
                continue
            is_eligible = parse_boolean_cell(record, "from_memory") and parse_text_cell(record, "model") in models
            if not (is_labeled or is_eligible) or (score := _parse_score(record)) is None:
                continue
            time = parse_text_cell(record, "time")
            # A copy of a log repeats its rows.
            key = time or record.location, parse_text_cell(record, "id"), parse_text_cell(record, "question")
            if is_labeled or key not in self._answers:
                is_marked = record.location in self._joiner.labeled_locations
                self._answers[key] = LoggedAnswer(time or "", score, is_labeled, labels.get(record.location), is_marked)


def _parse_score(record: Record) -> float | None:
    """Return the logged score, which a spreadsheet may have saved with a decimal comma; or None if it is invalid."""
    with suppress(ValueError):
        if 0 <= (score := float(str(record.values.get("score")).replace(",", "."))) <= 1:
            return round(score, 3)  # Equal scores stay tied if a spreadsheet rounded some of them.
    return None
