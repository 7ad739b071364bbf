"""Out-of-sample predictions of probes, and the baselines that need no additional inference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.special import logit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from foreknow.core.features import LOGIT_FEATURE_NAMES, FeatureSpec
from foreknow.probe.probe import Probe
from foreknow_training.estimators.fitted_estimator import FittedEstimator, FittedProbe, ProbeConfig
from foreknow_training.estimators.fitting import EMBEDDING_SITE
from foreknow_training.estimators.linear_probe import fit_linear_probe, fit_site
from foreknow_training.metrics.types import BoolArray, IndexArray, ScoreArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import MIN_SUBJECTS_PER_CLASS, ProbeDataset

# The keys are stored in report.json and probe headers.
BASELINE_DISPLAY_NAMES = {
    "plain_recipe": "the linear probe",
    "question_text": "the TF-IDF baseline",
    "layer_0": "the embedding baseline",
    "recognition": "the recognition probe",
    "statement_log_probability": "the statement's mean log-probability",
    "first_token_entropy": "the first token's entropy",
    "mean_log_probability": "the answer's mean log-probability",
    "total_log_probability": "the answer's total log-probability",
    "mean_token_entropy": "the answer's mean token entropy",
    "probe_and_log_probability": "the probe with log-probability",
    "span_log_probability": "the span's log-probability",
    "span_max_entropy": "the span's maximum entropy",
    "p_true": "P(True)",
    "stated_confidence": "stated confidence",
    "semantic_entropy": "semantic entropy",
}


@dataclass(frozen=True)
class Predictions:
    """The output of a probe or a baseline for each row of a dataset, from a fit that excluded that row.

    Attributes:
        scores: Higher means more likely positive. NaN for a row that was not scored.
        left_out_scores: Likewise, from a fit that excluded the row's whole question set.
        accepted_mask: The rows that reach the default threshold, or are exempt.
        exempt_mask: The rows that the service accepts whatever their score.
        left_out_accepted_mask: The rows whose `left_out_scores` reach the default threshold.
        extra_tokens: The mean number of tokens that the model processes for a row, in addition to the prompt.
        extra_outputs: The predictions of a probe's outputs after the first, by name.
    """

    scores: ScoreArray
    left_out_scores: ScoreArray
    accepted_mask: BoolArray
    exempt_mask: BoolArray
    left_out_accepted_mask: BoolArray
    extra_tokens: float = 0
    extra_outputs: dict[str, Predictions] = field(default_factory=dict)

    @classmethod
    def create_empty(cls, dataset: ProbeDataset, extra_tokens: float = 0) -> Self:
        """Create predictions in which no row is scored yet."""
        row_count = len(dataset)
        scores, left_out_scores = np.full((2, row_count), np.nan)
        accepted_mask, exempt_mask, left_out_accepted_mask = np.zeros((3, row_count), bool)
        return cls(scores, left_out_scores, accepted_mask, exempt_mask, left_out_accepted_mask, extra_tokens)

    @classmethod
    def from_scores(cls, scores: ScoreArray, extra_tokens: float = 0) -> Self:
        """Wrap the scores of a baseline that is not fitted, and so has no threshold and no training sets."""
        accepted_mask, exempt_mask, left_out_accepted_mask = np.zeros((3, len(scores)), bool)
        return cls(scores, scores, accepted_mask, exempt_mask, left_out_accepted_mask, extra_tokens)

    @property
    def scored_mask(self) -> BoolArray:
        return ~np.isnan(self.scores)

    def record_probe_scores(self, dataset: ProbeDataset, fitted_probe: FittedProbe, test_rows: IndexArray) -> None:
        """Score `test_rows` with `fitted_probe`, and store the results in place."""
        probe = fitted_probe.probe
        scores = dataset.compute_scores(probe, test_rows)
        self.scores[test_rows] = scores
        self.accepted_mask[test_rows] = _apply_default_threshold(probe, scores)
        self.exempt_mask[test_rows] = dataset.select_exempt_rows(probe, test_rows)
        self.accepted_mask[test_rows] |= self.exempt_mask[test_rows]
        for name, extra_scores in dataset.compute_extra_scores(probe, test_rows).items():
            output = self.extra_outputs.setdefault(name, Predictions.create_empty(dataset))
            output.scores[test_rows] = extra_scores
            output.accepted_mask[test_rows] = extra_scores >= probe.get_output_threshold(name)
        for set_name, left_out_probe in fitted_probe.left_out_probes.items():
            set_rows = _select_set_rows(dataset, test_rows, set_name)
            self.left_out_scores[set_rows] = dataset.compute_scores(left_out_probe, set_rows)
            self.left_out_accepted_mask[set_rows] = _apply_default_threshold(
                left_out_probe, self.left_out_scores[set_rows]
            )


class FittedBaselines:
    """Accumulates the predictions of the baselines that are fitted on the same rows as the probe."""

    def __init__(self, dataset: ProbeDataset, config: ProbeConfig) -> None:
        self._dataset = dataset
        self._config = config
        self.predictions = {name: Predictions.create_empty(dataset) for name in ("plain_recipe", "question_text")}
        if EMBEDDING_SITE in dataset.store.sites:
            self.predictions["layer_0"] = Predictions.create_empty(dataset)

    def fit_split(self, splits: CrossValidationSplits, test_rows: IndexArray, progress_label: str) -> FittedEstimator:
        """Fit the baselines on `splits`, and record their predictions for `test_rows`.

        Returns:
            The linear probe's estimator, which `--recipe plain` reuses as the main probe.
        """
        linear_estimator = fit_linear_probe(splits, self._config, f"{progress_label} linear probe")
        estimators = {"plain_recipe": linear_estimator}
        if "layer_0" in self.predictions:
            estimators["layer_0"] = fit_site(splits, EMBEDDING_SITE)
        for name, estimator in estimators.items():
            fitted_probe = estimator.build_probe(name, splits, self._config)
            self.predictions[name].record_probe_scores(self._dataset, fitted_probe, test_rows)

        tfidf_predictions = self.predictions["question_text"]
        tfidf_predictions.scores[test_rows] = self._fit_predict_tfidf(
            splits.row_indices[splits.primary_mask], test_rows
        )
        for set_name, split_index in splits.left_out_splits.items():
            set_rows = _select_set_rows(self._dataset, test_rows, set_name)
            if len(set_rows):
                train_rows = splits.row_indices[splits.train_masks[split_index] & splits.primary_mask]
                tfidf_predictions.left_out_scores[set_rows] = self._fit_predict_tfidf(train_rows, set_rows)
        return linear_estimator

    def _fit_predict_tfidf(self, train_rows: IndexArray, test_rows: IndexArray) -> ScoreArray:
        texts = np.array([question.text for question in self._dataset.questions], object)
        vectorizer = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S")
        pipeline = make_pipeline(vectorizer, LogisticRegression(max_iter=1000))
        pipeline.fit(texts[train_rows], self._dataset.labels[train_rows])
        return np.asarray(pipeline.predict_proba(texts[test_rows])[:, 1])


def compute_logprob_baselines(dataset: ProbeDataset) -> dict[str, Predictions]:
    """Compute the entropy and log-probability baselines from the values that extraction cached.

    The baselines over the whole answer are omitted unless every primary row has a generated answer.
    """
    chunks = dataset.iter_feature_chunks(FeatureSpec((), uses_first_token=True), np.arange(len(dataset)))
    entropy_column = LOGIT_FEATURE_NAMES.index("entropy")
    first_token_entropies = np.concatenate([chunk[:, entropy_column].astype(float) for chunk in chunks])
    baselines = {"first_token_entropy": Predictions.from_scores(-first_token_entropies)}
    answer_totals = [
        (answers.tokens, answers.log_probability, answers.entropy) if answers else (np.nan, np.nan, np.nan)
        for answers in dataset.answers
    ]
    token_counts, log_probabilities, entropies = np.array(answer_totals).T
    if not np.isnan(token_counts[dataset.primary_mask]).any():
        mean_length = float(token_counts[dataset.primary_mask].mean())
        baselines["mean_log_probability"] = Predictions.from_scores(log_probabilities / token_counts, mean_length)
        baselines["total_log_probability"] = Predictions.from_scores(log_probabilities, mean_length)
        baselines["mean_token_entropy"] = Predictions.from_scores(-entropies / token_counts, mean_length)
    return baselines


def stack_predictions(dataset: ProbeDataset, base_predictions: Sequence[Predictions]) -> Predictions:
    """Combine a probe with baselines in a logistic regression, cross-fitted over subject-grouped folds.

    Args:
        base_predictions: The probe's predictions, which enter as logits, followed by those of the baselines.

    Returns:
        Scores for the primary rows that the probe scored; for no row, if there are too few subjects to form folds.
    """
    probe_predictions, *baselines = base_predictions
    stacked = Predictions.create_empty(dataset, max(predictions.extra_tokens for predictions in base_predictions))
    if dataset.count_minority_subjects(probe_predictions.scored_mask) < MIN_SUBJECTS_PER_CLASS:
        return stacked
    row_indices = np.flatnonzero(probe_predictions.scored_mask & dataset.primary_mask)
    probe_logits = logit(probe_predictions.scores.clip(1e-9, 1 - 1e-9))
    features = np.column_stack([probe_logits, *(baseline.scores for baseline in baselines)])[row_indices]
    for train, test in dataset.make_folds(row_indices):
        regression = LogisticRegression().fit(features[train], dataset.labels[row_indices[train]])
        stacked.scores[row_indices[test]] = regression.predict_proba(features[test])[:, 1]
    return stacked


def _apply_default_threshold(probe: Probe, scores: ScoreArray) -> BoolArray:
    """Return whether each of `scores` reaches the default threshold. Without a threshold, none does."""
    threshold = probe.header.calibration.threshold
    return np.asarray(probe.serving_kind.compute_confidence(scores) >= (np.inf if threshold is None else threshold))


def _select_set_rows(dataset: ProbeDataset, row_indices: IndexArray, set_name: str) -> IndexArray:
    """Select the primary rows of `row_indices` that belong to the question set `set_name`."""
    return row_indices[(dataset.set_names[row_indices] == set_name) & dataset.primary_mask[row_indices]]
