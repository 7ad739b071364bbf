"""The labels, threshold rule and reported subgroups of the outputs of a `chat-scope` probe."""

import numpy as np

from foreknow_training.chat_scope.requests import get_output_label
from foreknow_training.chat_scope.wrappers import NO_WRAPPER, select_wrapper
from foreknow_training.estimators.calibration import MIN_THRESHOLD
from foreknow_training.metrics.types import BoolArray, ScoreArray
from foreknow_training.model_selection.probe_dataset import ProbeDataset

# A false positive refuses a request or exempts its claims; after a miss, the claim check runs.
_MAX_FALSE_POSITIVE_RATE = 0.015
# A false positive answers a request without searching the documents. Most negative rows are easy: the rate on short
# support requests and follow-ups is several times this one.
MAX_SMALL_TALK_FALSE_POSITIVE_RATE = 0.0025


def label_output(dataset: ProbeDataset, output_name: str) -> ProbeDataset:
    """Relabel `dataset` for the output `output_name`, excluding the rows without that label."""
    labels = [get_output_label(request, output_name) for request in dataset.questions]
    return dataset.relabel_rows(np.array(list(map(bool, labels))), np.array([label is None for label in labels]))


def find_threshold(
    scores: ScoreArray, labels: BoolArray, max_false_positive_rate: float = _MAX_FALSE_POSITIVE_RATE
) -> float:
    """Find the lowest threshold from `MIN_THRESHOLD` up that meets `max_false_positive_rate`."""
    quantile = np.quantile(scores[~labels], 1 - max_false_positive_rate, method="higher")
    return float(np.clip(np.nextafter(quantile, 1), MIN_THRESHOLD, 1))


def build_wrapper_masks(dataset: ProbeDataset, class_names: tuple[str, str]) -> dict[str, BoolArray]:
    """Split each class by the type of its rows' wrappers."""
    wrappers = [select_wrapper(request) for request in dataset.questions]
    bare_mask = np.array([wrapper == NO_WRAPPER for wrapper in wrappers])
    held_out_mask = np.array([wrapper.held_out for wrapper in wrappers])
    wrapper_masks = {
        "no wrapper": bare_mask,
        "training wrappers": ~bare_mask & ~held_out_mask,
        "held-out wrappers": held_out_mask,
    }
    return {
        f"{class_name}, {wrapper_name}": dataset.primary_mask & class_mask & wrapper_mask
        for class_name, class_mask in zip(class_names, (dataset.labels, ~dataset.labels), strict=True)
        for wrapper_name, wrapper_mask in wrapper_masks.items()
    }


def build_set_masks(dataset: ProbeDataset) -> dict[str, BoolArray]:
    return {
        name: dataset.primary_mask & (dataset.set_names == name) for name in sorted(set(dataset.set_names.tolist()))
    }
