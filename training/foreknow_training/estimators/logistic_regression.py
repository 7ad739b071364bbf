"""A batched solver for several L2-regularized logistic regressions that share one feature matrix."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.special import expit

from foreknow.core.features import FloatArray


def fit_logistic_regressions(
    features: FloatArray, targets: FloatArray, sample_weights: FloatArray, l2_penalty: float
) -> FloatArray:
    """Fit all regressions in one L-BFGS run.

    The fit is bound by memory bandwidth, so one regression alone would take as long as the whole batch.

    Args:
        features: [rows, features].
        targets: [regressions, rows], or [rows] if shared. Soft targets between 0 and 1 are allowed.
        sample_weights: [regressions, rows].
        l2_penalty: 1 / C of scikit-learn's `LogisticRegression`. The intercept is not penalized.

    Returns:
        [regressions, features + 1]: the coefficients of each regression, followed by its intercept.
    """
    row_count, feature_count = features.shape
    parameter_count = feature_count + 1
    # Hidden states are strongly correlated. Preconditioning with an approximate Hessian takes a tenth of the steps.
    curvature = float(sample_weights.mean()) * 0.05
    hessian = np.zeros((parameter_count, parameter_count), np.float32)
    hessian[:feature_count, :feature_count] = curvature * (features.T @ features)
    ridge = l2_penalty + 1e-5 * curvature * row_count
    hessian[np.diag_indices(parameter_count)] += [ridge] * feature_count + [curvature * row_count]
    preconditioner = solve_triangular(
        cholesky(hessian, overwrite_a=True), np.eye(parameter_count, dtype=np.float32), overwrite_b=True
    )

    def to_parameters(point: FloatArray) -> FloatArray:
        return np.asarray(point.reshape(len(sample_weights), -1).astype(np.float32) @ preconditioner.T)

    def compute_loss_and_gradient(point: FloatArray) -> tuple[float, FloatArray]:
        parameters = to_parameters(point)
        coefficients = parameters[:, :-1]
        logits = (features @ coefficients.T).T + parameters[:, -1:]
        residuals = expit(logits) - targets
        losses = np.logaddexp(0, logits) - targets * logits
        residuals *= sample_weights
        gradient = np.column_stack([residuals @ features + l2_penalty * coefficients, residuals.sum(1)])
        loss = (sample_weights * losses).sum(dtype=float) + l2_penalty / 2 * (coefficients**2).sum(dtype=float)
        return loss, (gradient @ preconditioner).ravel().astype(float)

    initial_point = np.zeros(len(sample_weights) * parameter_count)
    result = minimize(
        compute_loss_and_gradient, initial_point, jac=True, method="L-BFGS-B", options={"ftol": 1e-5, "maxiter": 200}
    )
    return to_parameters(result.x)
