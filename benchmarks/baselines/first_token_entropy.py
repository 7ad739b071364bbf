"""The entropy of the first answer token, as an uncertainty baseline that needs no probe."""

from collections.abc import Iterable

import numpy as np

from foreknow.backends.batch import run_batch
from foreknow.core.features import LOGIT_FEATURE_NAMES
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest
from foreknow.service.gate_service import GateService
from foreknow_training.metrics.types import ScoreArray


def compute_first_token_entropies(service: GateService, prompts: Iterable[EncodedPrompt]) -> ScoreArray:
    """Return the entropy of the next-token distribution after each of `prompts`, in their order."""
    outputs = dict(run_batch(service.backend, map(EngineRequest, prompts), service.event_loop))
    entropy_index = LOGIT_FEATURE_NAMES.index("entropy")
    all_features = (outputs[index].features for index in sorted(outputs))
    return np.array([features.first_token_features[entropy_index] for features in all_features if features])
