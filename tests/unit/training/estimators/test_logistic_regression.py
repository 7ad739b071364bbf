"""The batched logistic regression solver."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from foreknow_training.estimators.logistic_regression import fit_logistic_regressions


def test_batched_regressions_match_scikit_learn():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(300, 5)) @ rng.normal(size=(5, 40)) + rng.normal(size=(300, 40))).astype(np.float32)
    labels = features[:, 0] + rng.normal(size=300) > 1
    train_masks = rng.random((3, 300)) < 0.8
    parameters = fit_logistic_regressions(features, labels.astype(np.float32), train_masks.astype(np.float32), 10)
    for train_mask, actual in zip(train_masks, parameters, strict=True):
        expected = LogisticRegression(alpha=10, tol=1e-6, max_iter=1000).fit(features[train_mask], labels[train_mask])
        np.testing.assert_allclose(actual, [*expected.coef_[0], *expected.intercept_], atol=0.02)
