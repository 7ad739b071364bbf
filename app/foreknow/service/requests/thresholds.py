"""Selection of the score threshold of a request, and of the error bound that it guarantees."""

import math
from functools import lru_cache
from typing import NamedTuple

from foreknow.errors import InvalidRequestError
from foreknow.probe.probe import AGREEMENT_CAVEAT, Probe
from foreknow.probe.ranking import is_chance_level
from foreknow.protocol.schemas import GateOptions, Promise


class DecisionThreshold(NamedTuple):
    """The lowest score that is answered, or None to abstain always; and the error bound, if `max_error` chose it."""

    threshold: float | None
    promise: Promise | None = None

    @property
    def min_score(self) -> float:
        """The threshold as an `EngineRequest` takes it."""
        return math.inf if self.threshold is None else self.threshold


def resolve_threshold(probe: Probe, *options_by_priority: GateOptions) -> DecisionThreshold:
    """Apply the first of `options_by_priority` that sets `threshold` or `max_error`, or else the probe's default.

    Raises:
        InvalidRequestError: `probe` has no threshold that guarantees `max_error`.
    """
    for options in options_by_priority:
        if options.threshold is not None:
            return DecisionThreshold(options.threshold)
        if options.max_error is not None:
            return _find_threshold_for_error(probe, options.max_error)
    return DecisionThreshold(probe.header.calibration.threshold)


def _find_threshold_for_error(probe: Probe, max_error: float) -> DecisionThreshold:
    def create_error(cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"max_error: the probe {probe.name!r} {cause}", "max_error")

    if probe.header.measures == "agreement":
        raise create_error(f"{AGREEMENT_CAVEAT}. It can promise no error rate; set threshold instead")
    if _is_uninformative(probe):
        raise create_error("ranks its calibration answers no better than chance, so it can promise no error rate")
    if not (bounds := probe.header.error_bounds):
        raise create_error("has no error bounds. Run `foreknow calibrate` on questions about held-out subjects")
    for threshold, error_bound, _ in bounds.steps:
        if error_bound <= max_error:
            conditions = f"greedy answers, on data like {bounds.data} (measured in {bounds.numeric_mode})"
            promise = Promise(max_error=max_error, error_bound=error_bound, holds_for=conditions)
            return DecisionThreshold(threshold, promise)
    lowest_bound = math.ceil(round(1000 * min(step.error for step in bounds.steps), 6)) / 1000
    raise create_error(f"can't promise {max_error:g}; the lowest rate that it can promise is {lowest_bound:g}")


@lru_cache(maxsize=32)
def _is_uninformative(probe: Probe) -> bool:
    """Return whether scores don't predict correctness, so the bounds hold only for the calibration data's mix."""
    # Bounds from a gated log start above 0. The rows of such a log all scored high, so their ranking says little.
    is_from_gated_log = (bounds := probe.header.error_bounds) and bounds.steps[0].threshold > 0
    return not is_from_gated_log and is_chance_level(probe.calibration_scores, probe.calibration_labels)
