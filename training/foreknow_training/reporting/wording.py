"""The interface through which a probe kind supplies its terms to the report."""

from typing import Protocol

from foreknow_training.metrics.held_out import HeldOutMetrics


class ReportWording(Protocol):
    """The terms and the optional sections of one probe kind's part of the report.

    Attributes:
        class_names: The names of the positive and the negative class. They are also label keys in report.json.
        task_description: What the probe distinguishes, as the object of "separates".
        accepted_term: The term for a row whose confidence reaches the threshold.
        abstained_term: The term for a row whose confidence is below it.
        correct_term: The term for a correctly accepted row. None means the name of the positive class.
        probe_cost: What the model must compute for the probe.
        has_per_answer_labels: Whether each row's label is the grade of its own closed-book answer.
        has_error_bounds: Whether the probe gets error bounds for `max_error`.
    """

    class_names: tuple[str, str]
    task_description: str
    accepted_term: str
    abstained_term: str
    correct_term: str | None
    probe_cost: str
    has_per_answer_labels: bool
    has_error_bounds: bool

    def describe_default_threshold(self, metrics: HeldOutMetrics) -> list[str]:
        """Return the summary's sentences about the default threshold."""
