"""The interface that each probe kind implements for serving."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foreknow.core.features import PROMPT_TOKEN_POSITIONS, FloatArray, TokenPosition
from foreknow.protocol.schemas import AbstentionReason


class ProbeRole(Enum):
    """How the service uses a probe."""

    PRIMARY = auto()  # gates questions; the service's `threshold` and `max_error` apply to it
    AUXILIARY = auto()  # is scored in a primary probe's forward pass, and reported under `signals`
    PASSAGE_CHECK = auto()  # gates the excerpts of retrieved passages, on the passage prompt
    STATEMENT = auto()  # classifies a caller's statement in its own forward pass
    CLAIM_CHECK = auto()  # scores the spans of a reply, on the hidden states of its decode steps
    CHAT_ROUTING = auto()  # classifies a conversation, in the prefill of the caller's own prompt


class CalibrationRows(NamedTuple):
    """The out-of-sample scores that a probe was calibrated on, and their labels."""

    scores: FloatArray
    labels: NDArray[np.bool_]
    has_agreement_labels: bool

    def compute_acceptance_rates(self, threshold: float) -> tuple[float, float]:
        """Compute the true positive rate and the false positive rate of `threshold`."""
        accepted_mask = self.scores >= np.float32(threshold)
        return accepted_mask[self.labels].mean(), accepted_mask[~self.labels].mean()


class SignalFindings(NamedTuple):
    """What an auxiliary probe contributes to a `ScoreResult`, besides its score."""

    in_scope: bool = True
    abstention_reason: AbstentionReason | None = None  # reported only if the primary probe abstains


class ServingKind(ABC):
    """The serving behavior of one probe kind. The defaults describe a probe that accepts or rejects its input.

    Attributes:
        role: How the service uses the probe.
        extra_output_names: The names of its outputs after the first; see `Probe.compute_scores`.
        min_output_count: The number of outputs that a probe must have. It may lack those after them.
        token_positions: The token positions that its sites may have.
        verdicts: The `verdict` values of its results. Empty if no request returns a verdict of this probe.
        abstention_rate_label: The name of the fraction of inputs below the threshold, in `foreknow inspect`.
        missing_threshold_description: The description of a probe whose calibration found no threshold.
    """

    role: ClassVar[ProbeRole]
    extra_output_names: ClassVar[tuple[str, ...]] = ()
    min_output_count: ClassVar[int] = 1
    token_positions: ClassVar[tuple[TokenPosition, ...]] = PROMPT_TOKEN_POSITIONS
    verdicts: ClassVar[tuple[str, ...]] = ()
    abstention_rate_label: ClassVar[str] = "abstention rate"
    missing_threshold_description: ClassVar[str] = (
        "calibration found no safe threshold, so every result is unsure unless you set a threshold"
    )

    @abstractmethod
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        """Summarize how `threshold` performs on `rows`, as a clause that follows the probe's name."""

    def compute_confidence(self, scores: Any) -> Any:
        """Return the values to compare with a threshold. `scores` is a float or an array."""
        return scores

    def is_prediction_correct(self, scores: Any, labels: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return, for each row, whether accepting it would be correct."""
        return labels

    def interpret_signal(self, reaches_threshold: bool) -> SignalFindings:
        """Return what the decision of an auxiliary probe implies about a question."""
        return SignalFindings()

    def get_headline_rates(self, has_agreement_labels: bool) -> dict[str, str]:
        """Return the rates to print first, as a map from a key of `ProbeHeader.held_out` to its label."""
        return {}
