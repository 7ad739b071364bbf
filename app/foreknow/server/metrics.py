"""Prometheus metrics. No label value contains client-supplied text."""

from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from itertools import product
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from foreknow.protocol.feedback import FeedbackResult
from foreknow.protocol.schemas import (
    AbstentionReason,
    Action,
    AttemptOutcome,
    AttemptRoute,
    Decision,
    GenerateResult,
    ScoreResult,
    VerifyResult,
)
from foreknow.service.decision_log.reply_id import parse_reply_id
from foreknow.service.gate_service import GateService

_SCORE_BUCKETS = [step / 20 for step in range(1, 21)]
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_BATCH_SIZE_BUCKETS = [2**exponent for exponent in range(10)]
_REASON_LABELS = (*get_args(AbstentionReason), "out_of_scope", "none")
_MIN_DRIFT_SAMPLE_COUNT = 100  # With fewer scores, sampling noise dominates the drift.
_DRIFT_WINDOW_SIZE = 1000
_MARK_SCORE_BOUNDS = (0.2, 0.4, 0.6, 0.8)  # Marks are scarce, so their buckets are wide.
_MARK_SCORE_LABELS = ("0.0-0.2", "0.2-0.4", "0.4-0.6", "0.6-0.8", "0.8-1.0")
_RECENT_MARK_COUNT = 10_000


class ServerMetrics(Collector):
    """The metrics of one server process. Engine and probe metrics are read from the service at scrape time."""

    def __init__(self, service: GateService) -> None:
        self._service = service
        self.registry = registry = CollectorRegistry()
        self._scores = Histogram(
            "foreknow_score", "Probe scores.", ["model", "probe"], buckets=_SCORE_BUCKETS, registry=registry
        )
        self._verdicts = Counter(
            "foreknow_verdicts", "Probe verdicts.", ["model", "probe", "verdict"], registry=registry
        )
        self._decisions = Counter(
            "foreknow_decisions", "Gate decisions by action and reason.", ["action", "reason"], registry=registry
        )
        self._attempts = Counter(
            "foreknow_attempts", "Route attempts by outcome.", ["route", "outcome"], registry=registry
        )
        self._claims = Counter("foreknow_claims", "Claims by outcome.", ["outcome"], registry=registry)
        self._claim_scores = Histogram(
            "foreknow_claim_score", "Scores of returned claims.", buckets=_SCORE_BUCKETS, registry=registry
        )
        self._checked_replies = Counter(
            "foreknow_checked_replies",
            "Replies whose claims were checked, by how much of their text was withheld.",
            ["withheld"],
            registry=registry,
        )
        self.request_latency = Histogram(
            "foreknow_request_seconds",
            "Request latency, until the response is complete.",
            ["route", "status"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.feedback = FeedbackMetrics(registry)
        self._recent_scores: dict[str, deque[float]] = {
            probe_name: deque(maxlen=_DRIFT_WINDOW_SIZE)
            for probe_name, probe in service.registry.probes.items()
            if probe.serving_kind.verdicts
        }
        self._initialize_series()
        ProcessCollector(registry=registry)
        registry.register(self)

    def record_result(self, result: ScoreResult | VerifyResult) -> None:
        """Record the score and verdict of `result` and, if it is a `Decision`, its action and route attempts."""
        self._scores.labels(result.model, result.probe).observe(result.score)
        self._verdicts.labels(result.model, result.probe, result.verdict).inc()
        # Scores of out-of-scope input, such as small talk, are irrelevant to calibration.
        if isinstance(result, VerifyResult) or result.in_scope:
            self._recent_scores[result.probe].append(result.score)
        if isinstance(result, Decision):
            reason = result.reason or ("none" if result.in_scope else "out_of_scope")
            self._decisions.labels(result.action, reason).inc()
            for attempt in result.attempts:
                self._attempts.labels(attempt.route, attempt.outcome).inc()

    def record_claims(self, result: GenerateResult) -> None:
        """Record the returned and withheld claims of `result`, if a claim check ran."""
        if result.claims is None and not result.withheld_claim_count:
            return
        returned_claims = result.claims or []
        for claim in returned_claims:
            self._claim_scores.observe(claim.score)
        self._claims.labels("returned").inc(len(returned_claims))
        self._claims.labels("withheld").inc(result.withheld_claim_count)
        if not result.withheld_claim_count:
            self._checked_replies.labels("none").inc()
        else:
            self._checked_replies.labels("part" if result.action == "answered" else "all").inc()

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_engine_metrics()
        yield from self._collect_probe_metrics()

    def _initialize_series(self) -> None:
        """Create every label combination with the value 0, so that PromQL's `rate()` counts the first request."""
        for probe_name, probe in self._service.registry.probes.items():
            for verdict in probe.serving_kind.verdicts:
                self._scores.labels(self._service.model_name, probe_name)
                self._verdicts.labels(self._service.model_name, probe_name, verdict)
        for labels in product(get_args(Action), _REASON_LABELS):
            self._decisions.labels(*labels)
        for labels in product(get_args(AttemptRoute), get_args(AttemptOutcome)):
            self._attempts.labels(*labels)
        for outcome in ("returned", "withheld"):
            self._claims.labels(outcome)
        for extent in ("none", "part", "all"):
            self._checked_replies.labels(extent)

    def _collect_engine_metrics(self) -> Iterator[Metric]:
        stats = self._service.backend.get_stats()
        yield GaugeMetricFamily("foreknow_engine_up", "1 if the engine is running, else 0.", stats.is_alive)
        yield GaugeMetricFamily(
            "foreknow_queue_depth",
            "Questions that are admitted and unfinished.",
            self._service.queue_limiter.question_count,
        )
        yield GaugeMetricFamily("foreknow_queue_limit", "Maximum queue depth.", self._service.limits.max_queue)
        yield CounterMetricFamily("foreknow_prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_token_count)
        yield CounterMetricFamily("foreknow_generated_tokens", "Generated tokens.", stats.generated_token_count)
        yield _build_batch_size_histogram(stats.batch_size_counts)

    def _collect_probe_metrics(self) -> Iterator[Metric]:
        threshold_gauge = GaugeMetricFamily(
            "foreknow_threshold", "The effective default threshold.", labels=["model", "probe"]
        )
        drift_gauge = GaugeMetricFamily(
            "foreknow_score_drift",
            "Distance between the distributions of recent scores and calibration scores.",
            labels=["model", "probe"],
        )
        for probe_name, recent_scores in self._recent_scores.items():
            labels = [self._service.model_name, probe_name]
            probe = self._service.registry.probes[probe_name]
            if (threshold := self._service.get_default_threshold(probe)) is not None:
                threshold_gauge.add_metric(labels, threshold)
            calibration_scores = probe.calibration_scores
            if len(recent_scores) >= _MIN_DRIFT_SAMPLE_COUNT and len(calibration_scores):
                drift_gauge.add_metric(labels, compute_score_drift(list(recent_scores), calibration_scores))
        yield threshold_gauge
        yield drift_gauge


class FeedbackMetrics:
    """Counts marks, and the errors that their replies' scores and promises predicted. All series exist from startup."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._marks = Counter("foreknow_feedback", "Stored marks.", ["action", "correct"], registry=registry)
        self._scored_marks = Counter(
            "foreknow_feedback_scored", "Marks on answers from memory.", ["score", "correct"], registry=registry
        )
        self._expected_errors = Counter(
            "foreknow_feedback_expected_errors",
            "The sum of 1 - score over the marks on answers from memory.",
            ["score"],
            registry=registry,
        )
        self._promised_marks = Counter(
            "foreknow_feedback_promised", "Marks on answers with a promise.", ["correct"], registry=registry
        )
        self._allowed_errors = Counter(
            "foreknow_feedback_allowed_errors",
            "The sum of max_error over the marks on answers with a promise.",
            registry=registry,
        )
        self._recent_marks: OrderedDict[tuple[str, bool], None] = OrderedDict()
        for correct_label in ("true", "false"):
            self._promised_marks.labels(correct_label)
            for action in get_args(Action):
                self._marks.labels(action, correct_label)
            for score_label in _MARK_SCORE_LABELS:
                self._scored_marks.labels(score_label, correct_label)
                self._expected_errors.labels(score_label)

    def record_mark(self, mark: FeedbackResult) -> None:
        """Count `mark`. A repeat of a recent mark, such as a retry, doesn't count toward the error rates."""
        metadata = parse_reply_id(mark.id)
        correct_label = str(mark.correct).lower()
        self._marks.labels(metadata.action, correct_label).inc()
        if (mark.id, mark.correct) in self._recent_marks:
            return
        self._recent_marks[mark.id, mark.correct] = None
        if len(self._recent_marks) > _RECENT_MARK_COUNT:
            self._recent_marks.popitem(last=False)
        if metadata.is_from_memory:
            score_label = _MARK_SCORE_LABELS[bisect_right(_MARK_SCORE_BOUNDS, metadata.score)]
            self._scored_marks.labels(score_label, correct_label).inc()
            self._expected_errors.labels(score_label).inc(1 - metadata.score)
        if metadata.max_error:
            self._promised_marks.labels(correct_label).inc()
            self._allowed_errors.inc(metadata.max_error)


class SnapshotCollector(Collector):
    """Exposes a fixed list of already collected metrics."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def merge_replica_metrics(metrics_by_replica: Mapping[str, list[Metric]]) -> list[Metric]:
    """Merge the metric families of all replicas, adding a `replica` label to each sample.

    Samples are not summed: a sum decreases when one replica restarts, which Prometheus treats as a reset of the total.
    """
    families: dict[str, Metric] = {}
    for replica, metrics in metrics_by_replica.items():
        for metric in metrics:
            family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            for sample in metric.samples:
                family.samples.append(sample._replace(labels=sample.labels | {"replica": replica}))
    return list(families.values())


def compute_score_drift(live_scores: ArrayLike, calibration_scores: ArrayLike) -> float:
    """Compute the largest difference in coverage between two score samples, over thresholds in steps of 0.05.

    This is the Kolmogorov-Smirnov statistic on a coarse grid. A finer grid would count shifts among scores near 0,
    which change no decision.
    """
    return float(np.abs(_compute_coverage(live_scores) - _compute_coverage(calibration_scores)).max())


def _compute_coverage(scores: ArrayLike) -> NDArray[np.float64]:
    """Compute the fraction of `scores` at or above each threshold from 0.05 to 0.95."""
    coverage: NDArray[np.float64] = (np.asarray(scores)[:, None] >= _SCORE_BUCKETS[:-1]).mean(axis=0)
    return coverage


def _build_batch_size_histogram(step_counts: Mapping[int, int]) -> HistogramMetricFamily:
    """Build a cumulative histogram from `step_counts`, the number of engine steps at each batch size."""
    buckets = []
    for upper_bound in _BATCH_SIZE_BUCKETS:
        cumulative_count = sum(count for batch_size, count in step_counts.items() if batch_size <= upper_bound)
        buckets.append((str(float(upper_bound)), cumulative_count))
    buckets.append(("+Inf", sum(step_counts.values())))
    batch_size_sum = sum(batch_size * count for batch_size, count in step_counts.items())
    return HistogramMetricFamily("foreknow_batch_rows", "Sequences per forward pass.", buckets, batch_size_sum)
