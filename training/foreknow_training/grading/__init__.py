"""Grading of the model's answers, and the editable grades.csv."""

from foreknow_training.metrics.answer_matching import is_answer_correct

__all__ = ["is_answer_correct"]
