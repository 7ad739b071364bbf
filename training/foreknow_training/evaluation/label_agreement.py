"""Validation of `--label-by agreement` labels against grades, on the rows that also have reference answers."""

import numpy as np

from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import Predictions
from foreknow_training.metrics.answer_matching import is_answer_correct
from foreknow_training.metrics.bootstrap import to_estimate
from foreknow_training.metrics.held_out import LabelAgreementMetrics


def compare_agreement_with_grades(evaluator: Evaluator, predictions: Predictions) -> LabelAgreementMetrics | None:
    """Compare the labels and the scores with the grades, or return None if no test row can be graded."""
    dataset, bootstrap = evaluator.dataset, evaluator.bootstrap
    rows = list(zip(dataset.questions, dataset.answers, strict=True))
    mask = evaluator.primary_mask & np.array([bool(question.answers and output) for question, output in rows])
    if not mask.any():
        return None
    correct_mask = np.array(
        [bool(output and is_answer_correct(output.answers[0], question.answers)) for question, output in rows]
    )
    return LabelAgreementMetrics(
        row_count=int(mask.sum()),
        match_rate=to_estimate(bootstrap.compute_mean(dataset.labels == correct_mask, mask)),
        consistent_error_rate=to_estimate(bootstrap.compute_mean(~correct_mask, mask & dataset.labels)),
        auroc=to_estimate(bootstrap.compute_auroc(predictions.scores, correct_mask, mask)),
    )
