"""The configuration of a probe, an estimator fitted on every cross-validation split, and the probes built from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from foreknow.config import ProbeKind
from foreknow.core.features import FeatureSpec, TokenPosition
from foreknow.core.prompt import PromptConfig
from foreknow.probe.probe import DenseLayer, LabelType, ModelIdentity, Probe, ProbeHeader
from foreknow_training.estimators.calibration import CalibrationPolicy, QuestionSets, fit_calibration
from foreknow_training.metrics.diagnostics import SearchResult
from foreknow_training.metrics.types import IndexArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits


@dataclass(frozen=True)
class ProbeConfig:
    """What to fit. `model`, `prompt`, `kind` and `measures` are copied to the probe's header."""

    model: ModelIdentity
    prompt: PromptConfig
    kind: ProbeKind
    calibration_policy: CalibrationPolicy
    linear_probe_token: TokenPosition
    measures: LabelType = "correctness"
    method: Literal["network", "plain"] = "network"  # the values of --recipe; "plain" is the linear probe
    exclude_best_guesses: bool = False
    pca_components: int | None = None  # for the linear probe; None disables PCA
    loop: int | None = None  # restricts the sites to this zero-based pass of a looped model


@dataclass(frozen=True)
class FittedProbe:
    """A probe, with its variants from the cross-validation splits.

    Attributes:
        left_out_probes: For the name of each question set, the probe fitted without that set.
        search_results: The metrics of the layers or depths that were compared, for the report.
        fold_probes: For each fold, the probe fitted without it, and the fold's row indices.
    """

    probe: Probe
    left_out_probes: dict[str, Probe] = field(default_factory=dict)
    search_results: Sequence[SearchResult] = ()
    fold_probes: list[tuple[Probe, IndexArray]] = field(default_factory=list)


@dataclass(frozen=True)
class FittedEstimator:
    """An uncalibrated function from features to a logit, fitted once for each cross-validation split."""

    feature_spec: FeatureSpec
    get_layers: Callable[[int], tuple[DenseLayer, ...]]  # takes a split index; -1 is the fit on all rows
    logits: ScoreArray  # [splits, rows]
    search_results: Sequence[SearchResult] = ()

    def build_probe(self, name: str, splits: CrossValidationSplits, config: ProbeConfig) -> FittedProbe:
        """Calibrate on left-out sets or on out-of-fold logits, and build each split's probe with that calibration."""
        dataset, policy = splits.dataset, config.calibration_policy
        if policy.leaves_sets_out and splits.has_several_sets:
            calibration_mask = splits.primary_mask & np.isin(splits.set_names, list(splits.left_out_splits))
            logits = splits.select_left_out_logits(self.logits)[calibration_mask]
            left_out_sets = QuestionSets(splits.set_names[calibration_mask], splits.set_weights[calibration_mask])
        else:
            calibration_mask = policy.select_rows(dataset)[splits.row_indices]
            logits = splits.select_out_of_fold_logits(self.logits)[calibration_mask]
            left_out_sets = None
        labels = splits.labels[calibration_mask]
        calibration = fit_calibration(logits, labels, policy, left_out_sets=left_out_sets)
        header = ProbeHeader(
            kind=config.kind,
            measures=config.measures,
            model=config.model,
            prompt=config.prompt,
            numeric_mode=dataset.dtype,
            sites=self.feature_spec.sites,
            first_token=self.feature_spec.uses_first_token,
            calibration=calibration,
        )
        scores = calibration.compute_scores(logits).astype(np.float32)
        row_hashes = np.union1d(dataset.subject_hashes[splits.row_indices], dataset.text_hashes[splits.row_indices])

        def build_split_probe(split_index: int) -> Probe:
            return Probe(name, header, self.get_layers(split_index), scores, labels, row_hashes)

        return FittedProbe(
            probe=build_split_probe(-1),
            left_out_probes={set_name: build_split_probe(index) for set_name, index in splits.left_out_splits.items()},
            search_results=self.search_results,
            fold_probes=[(build_split_probe(index), rows) for index, rows in enumerate(splits.get_fold_test_rows())],
        )
