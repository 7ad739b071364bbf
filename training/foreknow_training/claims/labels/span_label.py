"""The label of a span."""

from enum import StrEnum
from typing import Literal, NamedTuple

type LabelSource = Literal["rule", "model", "judge"]


class SpanLabel(StrEnum):
    """The values are stored in label files."""

    TRUE = "T"
    FALSE = "F"
    NOT_A_CLAIM = "N"
    UNKNOWN = "U"

    @classmethod
    def from_boolean(cls, is_true: bool) -> SpanLabel:
        return cls.TRUE if is_true else cls.FALSE

    @property
    def display_name(self) -> str:
        return self.name.lower().replace("_", " ")


class SourcedLabel(NamedTuple):
    label: SpanLabel
    source: LabelSource
