"""The `Probe` class, its header, and the scoring function that training and serving share.

The fields of the pydantic models here are keys of the stored probe header, and can't be renamed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, ValidationInfo, field_validator

from foreknow.config import ProbeKind
from foreknow.core.features import ActivationSite, FeatureSpec, FloatArray, ProbeFeatures
from foreknow.core.prompt import ModelFingerprint, PromptConfig
from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.kinds.base import CalibrationRows, ServingKind

FORMAT_VERSION = 1
_MAX_SHIFT_FROM_INT8 = 0.05  # the mean score shift up to which a probe that was trained in int8 runs without it

LabelType = Literal["correctness", "agreement"]
AGREEMENT_CAVEAT = "measures whether the model's samples agree, so a consistently incorrect answer scores as known"


class ModelIdentity(BaseModel, frozen=True):
    """The checkpoint that a probe was trained on."""

    name: str  # a Hub ID or a directory
    revision: str | None  # the Hub commit
    fingerprint: ModelFingerprint
    # These stay outside `fingerprint`, whose hash validates stored answers. Older probe files have neither.
    config: str | None = Field(default=None, exclude_if=lambda value: value is None)  # config.json, as JSON text
    weight_layout: str | None = Field(default=None, exclude_if=lambda value: value is None)


class Calibration(BaseModel, frozen=True):
    """Platt scaling parameters, and the default threshold with its error rate and coverage."""

    slope: FiniteFloat
    intercept: FiniteFloat
    threshold: float | None = Field(ge=0, le=1)
    error: float | None
    coverage: float

    def compute_scores(self, logits: Any) -> NDArray[np.float64]:
        """Compute sigmoid(slope * logits + intercept)."""
        return _compute_sigmoid(self.slope * logits + self.intercept)


def _compute_sigmoid(logits: Any) -> NDArray[np.float64]:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))  # This form can't overflow.


class ErrorBound(NamedTuple):
    threshold: float
    error: float  # the upper bound on the error rate among answers with a score at or above `threshold`
    coverage: float


class ErrorBounds(BaseModel, frozen=True):
    """Error bounds at several thresholds, which hold simultaneously with 95% confidence."""

    data: str  # the name of the calibration set
    subjects: int
    numeric_mode: str
    steps: tuple[ErrorBound, ...] = Field(min_length=1)  # sorted by ascending threshold


class Int8Check(BaseModel, frozen=True):
    """The difference between int8 and floating-point scores, measured on the probe's training rows."""

    passed: bool
    rows: int
    auroc_cost: float
    mean_shift: float


class ProbeHeader(BaseModel, frozen=True):
    """The JSON metadata of a probe file."""

    format_version: int = FORMAT_VERSION
    kind: ProbeKind = "knows"
    measures: LabelType = "correctness"
    model: ModelIdentity
    prompt: PromptConfig
    numeric_mode: str  # the dtype that it was trained in
    int8: Int8Check | None = None
    sites: tuple[ActivationSite, ...] = Field(min_length=1)
    first_token: bool  # whether it uses the first-token features, which rule out an early exit
    calibration: Calibration
    # The decision threshold of each of the kind's `extra_output_names`. A missing one is 0.5.
    output_thresholds: dict[str, FiniteFloat] = Field(default={}, exclude_if=lambda value: not value)
    # For a `claim` probe: the kinds of span whose AUROC was measured. No other kind causes text to be withheld.
    span_kinds: tuple[str, ...] = Field(default=(), exclude_if=lambda value: not value)
    error_bounds: ErrorBounds | None = None
    held_out: dict[str, Any] = {}  # metrics on the held-out rows
    made_by: dict[str, Any] = {}  # provenance, such as the training command

    @field_validator("prompt")
    @classmethod
    def _validate_prompt_date(cls, prompt: PromptConfig) -> PromptConfig:
        date.fromisoformat(prompt.date)
        return prompt

    @field_validator("sites")
    @classmethod
    def _validate_token_positions(
        cls, sites: tuple[ActivationSite, ...], info: ValidationInfo
    ) -> tuple[ActivationSite, ...]:
        positions = SERVING_KINDS[info.data.get("kind", "knows")].token_positions
        if not {site.token for site in sites} <= set(positions):
            raise ValueError(f"a site's token position must be one of {', '.join(positions)}")
        return sites


class DenseLayer(NamedTuple):
    """A fully connected layer. Its field names are also tensor names in probe files."""

    weights: FloatArray  # [outputs, inputs]
    bias: FloatArray  # [outputs]


@dataclass(frozen=True, eq=False)
class Probe:
    """A calibrated binary classifier on a model's activations.

    Attributes:
        layers: Map `ProbeFeatures.to_vector()` to a logit for each output, with a ReLU between consecutive layers.
        calibration_scores: Out-of-sample scores of the calibration rows.
        calibration_labels: The label of each calibration row.
        fitted_row_hashes: Hashes of the subjects and questions that the probe was fitted on.
    """

    name: str
    header: ProbeHeader
    layers: tuple[DenseLayer, ...]
    calibration_scores: FloatArray
    calibration_labels: NDArray[np.bool_]
    fitted_row_hashes: NDArray[np.uint64]

    @property
    def serving_kind(self) -> ServingKind:
        return SERVING_KINDS[self.header.kind]

    @property
    def extra_output_names(self) -> tuple[str, ...]:
        """The kind's `extra_output_names` that this probe has an output for."""
        return self.serving_kind.extra_output_names[: self.layers[-1].bias.size - 1]

    @cached_property
    def feature_spec(self) -> FeatureSpec:
        return FeatureSpec(self.header.sites, self.header.first_token)

    def replace_header(self, **fields: Any) -> Self:
        """Return a copy with `fields` replaced in its header. The new values are not validated."""
        return replace(self, header=self.header.model_copy(update=fields))

    def supports_dtype(self, dtype: str) -> bool:
        """Return whether the probe is valid in `dtype`.

        fp32 and bf16 are interchangeable. Switching to int8 requires a passed `Int8Check`. Switching from int8 has a
        wider tolerance, because most devices have no int8 kernels and could not run the probe at all.
        """
        if (dtype == "int8") == (self.header.numeric_mode == "int8"):
            return True
        if not (check := self.header.int8):
            return False
        return check.passed or (dtype != "int8" and check.mean_shift < _MAX_SHIFT_FROM_INT8)

    def compute_logit(self, feature_vector: FloatArray) -> float:
        """Return the uncalibrated logit of the first output."""
        return float(self.compute_logits(feature_vector)[0])

    def compute_logits(self, feature_vector: FloatArray) -> FloatArray:
        """Return the uncalibrated logit of each output."""
        values = feature_vector
        for layer_index, (weights, bias) in enumerate(self.layers):
            if layer_index:
                values = np.maximum(values, 0)
            # `@` would start BLAS threads, which then compete with the model's.
            values = np.einsum("oi,i->o", weights, values) + bias
        return values

    def compute_score(self, features: ProbeFeatures) -> float:
        """Return the probability of the positive class; for `knows`, that the greedy answer is correct."""
        return float(self.header.calibration.compute_scores(self.compute_logit(features.to_vector())))

    def compute_scores(self, features: ProbeFeatures) -> list[float]:
        """Return `compute_score`, followed by the probability of each of `extra_output_names`."""
        vector = features.to_vector() if self.header.first_token else features.hidden_states.ravel()
        logit, *extra_logits = self.compute_logits(vector).tolist()
        return [float(self.header.calibration.compute_scores(logit)), *map(float, map(_compute_sigmoid, extra_logits))]

    def get_output_threshold(self, output_name: str) -> float:
        """Return the decision threshold of one of the kind's `extra_output_names`."""
        return self.header.output_thresholds.get(output_name, 0.5)

    def get_output_score(self, output_name: str, scores: Sequence[float]) -> float:
        """Return the probability of one of `extra_output_names` in `scores`, a result of `compute_scores`."""
        return scores[1 + self.extra_output_names.index(output_name)]

    def list_positive_outputs(self, scores: Sequence[float]) -> list[str]:
        """Return the `extra_output_names` that reach their threshold in `scores`, a result of `compute_scores`."""
        named_scores = zip(self.extra_output_names, scores[1:], strict=True)
        return [name for name, score in named_scores if score >= self.get_output_threshold(name)]

    def describe_threshold(self, threshold_override: float | None = None) -> str:
        """Summarize how `threshold_override`, or else the calibrated threshold, performs on the calibration rows."""
        threshold = self.header.calibration.threshold if threshold_override is None else threshold_override
        if not len(self.calibration_scores):
            consequence = ", so it abstains on everything unless you set a threshold"
            if threshold_override is not None:
                consequence = ""
            return f"{self.name}: not calibrated{consequence}. Run `foreknow calibrate`"
        if threshold is None:
            return f"{self.name}: {self.serving_kind.missing_threshold_description}"
        rows = CalibrationRows(self.calibration_scores, self.calibration_labels, self.header.measures == "agreement")
        description = f"{self.name}: {self.serving_kind.describe_threshold(threshold, rows)}"
        return f"{description}. It {AGREEMENT_CAVEAT}" if rows.has_agreement_labels else description
