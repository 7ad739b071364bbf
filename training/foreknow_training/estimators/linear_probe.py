"""The linear probe (`--recipe plain`): logistic regression on the standardized hidden state at one token and layer."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from foreknow.core.features import ActivationSite, FeatureSpec
from foreknow.probe.probe import DenseLayer
from foreknow.progress import track_progress
from foreknow_training.estimators.fitted_estimator import FittedEstimator, ProbeConfig
from foreknow_training.estimators.logistic_regression import fit_logistic_regressions
from foreknow_training.estimators.pca import standardize_in_place
from foreknow_training.extraction.loop_passes import list_layer_indices
from foreknow_training.metrics.diagnostics import SiteSearchResult
from foreknow_training.metrics.types import BoolArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits

_L2_PENALTY = 10.0  # C = 0.1 in scikit-learn


def fit_linear_probe(splits: CrossValidationSplits, config: ProbeConfig, progress_label: str) -> FittedEstimator:
    """Fit a linear probe at every stored layer of `config.linear_probe_token`, and return the best.

    If that token is not stored, the candidates are the stored sites of the other tokens.
    """
    store = splits.dataset.store
    layer_indices = list_layer_indices(store.model_sites, config.loop)
    stored_sites = [site for site in store.model_sites if site in store.sites]
    block_sites = [site for site in stored_sites if (site.layer, site.loop) in layer_indices]
    sites = [site for site in block_sites if site.token == config.linear_probe_token] or block_sites or stored_sites
    if config.loop is None and (embedding_site := ActivationSite(config.linear_probe_token, 0)) in stored_sites:
        sites = [embedding_site, *sites]
    return fit_best_site(splits, track_progress(sites, progress_label, len(sites)), config.pca_components)


def fit_best_site(
    splits: CrossValidationSplits, sites: Iterable[ActivationSite], pca_components: int | None = None
) -> FittedEstimator:
    """Fit a linear probe at each of `sites`, and return the one with the highest out-of-fold AUROC."""
    estimators = {site: fit_site(splits, site, pca_components) for site in sites}
    results = {
        site: SiteSearchResult(**site._asdict(), **dict(splits.evaluate_logits(estimator.logits)))
        for site, estimator in estimators.items()
    }
    best_site = max(results, key=lambda site: results[site].auroc)
    return replace(estimators[best_site], search_results=list(results.values()))


def fit_site(splits: CrossValidationSplits, site: ActivationSite, pca_components: int | None = None) -> FittedEstimator:
    """Fit a linear probe at `site`. The standardization and any PCA are fused into its single layer."""
    feature_spec = FeatureSpec((site,), uses_first_token=False)
    training_mask = get_linear_training_mask(splits)
    features = splits.dataset.load_features(feature_spec, splits.row_indices[training_mask])
    mean, scale = standardize_in_place(features)
    components = None
    if pca_components:
        _, _, components = randomized_svd(features, min(pca_components, *features.shape), random_state=0)
        features = features @ components.T
    elif 2 * len(features) < features.shape[1]:
        # The L2-regularized solution is in the span of the rows, and the solver's cost is cubic in the dimension.
        basis, coordinates = np.linalg.qr(features.T)
        components, features = basis.T, coordinates.T
    targets = splits.labels[training_mask].astype(np.float32)
    sample_weights = splits.train_masks[:, training_mask].astype(np.float32)
    parameters = fit_logistic_regressions(features, targets, sample_weights, _L2_PENALTY)
    del features  # frees the memory before the features are read again in chunks

    coefficients = parameters[:, :-1] if components is None else parameters[:, :-1] @ components
    weights = coefficients * scale
    biases = (parameters[:, -1:] - weights.astype(float) @ mean[:, None]).astype(np.float32)
    chunks = splits.dataset.iter_feature_chunks(feature_spec, splits.row_indices)
    logits = np.vstack([chunk @ weights.T for chunk in chunks]).T + biases

    def get_layers(split_index: int) -> tuple[DenseLayer]:
        return (DenseLayer(weights[split_index][None], biases[split_index]),)

    return FittedEstimator(feature_spec, get_layers, logits)


def get_linear_training_mask(splits: CrossValidationSplits) -> BoolArray:
    """Select the primary rows, without those graded `best_guess` unless that leaves too few of a class."""
    unambiguous_mask = splits.primary_mask & splits.dataset.unambiguous_mask[splits.row_indices]
    return unambiguous_mask if splits.has_both_classes(unambiguous_mask) else splits.primary_mask
