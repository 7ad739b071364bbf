"""Joins the marks in feedback files to the rows of decision logs."""

import logging
from collections.abc import Mapping

from foreknow.datafiles.feedback_files import Mark
from foreknow.datafiles.questions import parse_boolean_cell, parse_text_cell
from foreknow.datafiles.tables.reader import Record
from foreknow_training.metrics.answer_matching import MAX_MEDIAN_REFERENCE_WORDS

logger = logging.getLogger(__name__)


class MarkJoiner:
    """Fills the empty `correct` and `answers` cells of log rows from their marks.

    Args:
        marks: The latest mark of each reply, by ID.
        by_alias: Whether references are graded by alias matching. Long ones are then ignored, because a sentence in
            one mark would make its whole log ungradable.

    Attributes:
        labeled_locations: The rows whose `correct` comes from a mark.
    """

    def __init__(self, marks: Mapping[str, Mark], by_alias: bool) -> None:
        self.labeled_locations: set[str] = set()
        self._marks = marks
        self._by_alias = by_alias
        self._matched_ids: set[str] = set()
        self._conflict_locations: list[str] = []
        self._unusable_locations: list[str] = []
        self._long_answer_locations: list[str] = []

    def apply_mark(self, record: Record) -> Record:
        """Return `record` with its mark, if it has one. A label or a reference in the log takes precedence."""
        mark = self._marks.get(parse_text_cell(record, "id") or "")
        if not mark:
            return record
        self._matched_ids.add(mark.id)
        logged_label = parse_boolean_cell(record, "correct")
        if logged_label not in (None, mark.correct):
            self._conflict_locations.append(record.location)
            return record
        if record.values.keys() & {"answers", "invented", "unknowable"}:
            return record
        values = dict(record.values)
        if references := self._select_references(mark, record.location):
            values["answers"] = references
        if not parse_boolean_cell(record, "from_memory"):
            if not references:
                self._unusable_locations.append(record.location)
        elif logged_label is None:
            values["correct"] = mark.correct
            self.labeled_locations.add(record.location)
        return Record(record.location, values)

    def log_summary(self) -> None:
        """Report the marks that matched no row, and those that were not applied."""
        if unmatched_ids := [reply_id for reply_id in self._marks if reply_id not in self._matched_ids]:
            logger.warning(
                "%d of %d marks match no row (first: %s). To use them, add the rotated logs and those of the other "
                "replicas to --data, decompressed",
                len(unmatched_ids),
                len(self._marks),
                unmatched_ids[0],
            )
        for locations, description in (
            (self._conflict_locations, "marks that conflict with the log's 'correct' column, which takes precedence"),
            (self._unusable_locations, "marks without references on replies that are not answers from memory"),
            (self._long_answer_locations, "references in marks that are too long to grade without --judge"),
        ):
            if locations:
                logger.warning("Ignored %d %s (first: %s)", len(locations), description, locations[0])

    def _select_references(self, mark: Mark, location: str) -> list[str]:
        references = []
        for answer in mark.answers or ():
            if self._by_alias and len(answer.split()) > MAX_MEDIAN_REFERENCE_WORDS:
                self._long_answer_locations.append(location)
            else:
                references.append(answer)
        return references
