"""Generates the Grafana dashboard JSON.

Usage: python deploy/grafana/build_dashboard.py > deploy/grafana/dashboards/foreknow.json
"""

from itertools import count

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, StackingMode
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue, VariableRefresh
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

_DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")
_JOB_SELECTOR = 'job="$job"'
_PROBE_SELECTOR = f'{_JOB_SELECTOR}, probe="$probe"'
_INFERENCE_ROUTE_SELECTOR = f'{_JOB_SELECTOR}, route=~"/score|/generate|/verify|/v1/chat/completions"'


def build_rate_query(metric: str, group_by: str = "", selector: str = _JOB_SELECTOR) -> str:
    """Build PromQL for the per-second rate of `foreknow_<metric>`, summed by the labels in `group_by`."""
    return f"sum by ({group_by}) (rate(foreknow_{metric}{{{selector}}}[$__rate_interval]))"


def build_fraction_query(metric: str, group_by: str, selector: str = _JOB_SELECTOR) -> str:
    """Build PromQL for each group's fraction of the total rate of `foreknow_<metric>`."""
    return f"{build_rate_query(metric, group_by, selector)} / scalar({build_rate_query(metric, selector=selector)})"


def build_latency_query(quantile: float) -> str:
    """Build PromQL for a latency quantile of each inference route."""
    bucket_rates = build_rate_query("request_seconds_bucket", "le, route", _INFERENCE_ROUTE_SELECTOR)
    return f"histogram_quantile({quantile}, {bucket_rates})"


def build_timeseries_panel(
    title: str, description: str, unit: str, queries_by_legend: dict[str, str], is_stacked: bool = False
) -> timeseries.Panel:
    """Build a time series panel. With `is_stacked`, the series are fractions and the y axis ends at 1."""
    panel = timeseries.Panel().title(title).description(description).datasource(_DATA_SOURCE)
    panel.unit(unit).min(0).span(8).height(8).legend(common.VizLegendOptions().show_legend(True))
    for ref_id, (legend, query) in zip("ABCDEF", queries_by_legend.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(ref_id).expr(query).legend_format(legend))
    if is_stacked:
        panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(60).max(1)
    return panel


def build_query_variable(name: str, query: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).datasource(_DATA_SOURCE).query(query)
    return variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)


def build_score_heatmap(title: str, description: str, metric: str, selector: str) -> heatmap.Panel:
    """Build a heatmap of the score histogram `foreknow_<metric>`."""
    return (
        heatmap.Panel()
        .title(title)
        .description(description)
        .datasource(_DATA_SOURCE)
        .calculate(False)
        .color(heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Blues").steps(64).exponent(0.5))
        .with_target(
            prometheus.Dataquery()
            .ref_id("A")
            .expr(build_rate_query(f"{metric}_bucket", "le", f'{selector}, le!="+Inf"'))
            .format(PromQueryFormat.HEATMAP)
            .legend_format("{{le}}")
        )
    )


def build_timeseries_panels() -> list[timeseries.Panel]:
    return [
        build_timeseries_panel(
            "Decisions",
            "Actions taken for /generate and chat requests.",
            "percentunit",
            {"{{action}}": build_fraction_query("decisions_total", "action")},
            is_stacked=True,
        ),
        build_timeseries_panel(
            "Reasons",
            "The reason for a doesnt_know verdict, or out_of_scope for input that is not a factual question.",
            "percentunit",
            {"{{reason}}": build_fraction_query("decisions_total", "reason", f'{_JOB_SELECTOR}, reason!="none"')},
            is_stacked=True,
        ),
        build_timeseries_panel(
            "Verdicts of $probe",
            "In shadow mode, verdicts are recorded but not enforced.",
            "percentunit",
            {"{{verdict}}": build_fraction_query("verdicts_total", "verdict", _PROBE_SELECTOR)},
            is_stacked=True,
        ),
        build_timeseries_panel(
            "Drift from the calibration data",
            "Over the latest 1,000 scores; requires at least 100. Above 0.25, recalibrate on your own traffic.",
            "percentunit",
            {"{{probe}}": f"max by (probe) (foreknow_score_drift{{{_JOB_SELECTOR}}})"},
        ),
        build_timeseries_panel(
            "Lookups and escalations",
            "failed: a remote server error. no_answer: the retrieved passages did not contain the answer.",
            "reqps",
            {"{{route}}: {{outcome}}": build_rate_query("attempts_total", "route, outcome")},
        ),
        build_timeseries_panel(
            "Latency",
            "Time until the response is complete.",
            "s",
            {"{{route}}, p50": build_latency_query(0.5), "{{route}}, p95": build_latency_query(0.95)},
        ),
        build_timeseries_panel(
            "Responses by status",
            "429: queue full. 499: client disconnected. 502: remote server error. 504: deadline exceeded.",
            "reqps",
            {"{{status}}": build_rate_query("request_seconds_count", "status", _INFERENCE_ROUTE_SELECTOR)},
        ),
        build_timeseries_panel(
            "Queue depth and batch size",
            "Questions waiting or running, and the mean number of sequences per forward pass.",
            "short",
            {
                "queue depth": f"sum(foreknow_queue_depth{{{_JOB_SELECTOR}}})",
                "batch size": f"{build_rate_query('batch_rows_sum')} / {build_rate_query('batch_rows_count')}",
            },
        ),
        build_timeseries_panel(
            "Tokens per second",
            "Tokens of the local engine. Excludes shared prefixes and an upstream server's tokens.",
            "short",
            {
                "prompt": build_rate_query("prompt_tokens_total"),
                "generated": build_rate_query("generated_tokens_total"),
            },
        ),
    ]


def build_claim_panels() -> list[heatmap.Panel | timeseries.Panel]:
    score_heatmap = build_score_heatmap(
        "Scores of returned claims",
        "Claims per second, by predicted probability of being correct. In shadow mode, this includes every claim.",
        "claim_score",
        _JOB_SELECTOR,
    )
    return [
        score_heatmap.span(8).height(8),
        build_timeseries_panel(
            "Claims",
            "Claims per second that were returned to the caller or withheld.",
            "short",
            {"{{outcome}}": build_rate_query("claims_total", "outcome")},
        ),
        build_timeseries_panel(
            "Replies by withheld text",
            "Replies whose claims were checked. all: a lookup, the fallback model or an abstention replaced the reply.",
            "percentunit",
            {"{{withheld}}": build_fraction_query("checked_replies_total", "withheld")},
            is_stacked=True,
        ),
    ]


def build_increase_query(metric: str, group_by: str = "", selector: str = _JOB_SELECTOR) -> str:
    """Build PromQL for the increase of `foreknow_<metric>` in the last day, summed by the labels in `group_by`."""
    return f"sum by ({group_by}) (increase(foreknow_{metric}{{{selector}}}[1d]))"


def build_error_rate_queries(marks_metric: str, errors_metric: str, group_by: str = "") -> tuple[str, str]:
    """Build PromQL for the observed error rate of `marks_metric`, and the rate that `errors_metric` predicts."""
    mark_count = build_increase_query(marks_metric, group_by)
    error_count = build_increase_query(marks_metric, group_by, f'{_JOB_SELECTOR}, correct="false"')
    return f"{error_count} / {mark_count}", f"{build_increase_query(errors_metric, group_by)} / {mark_count}"


def build_feedback_panels() -> list[timeseries.Panel]:
    bias_note = "Volunteered marks overstate the error rate; only a random sample measures it."
    observed_by_score, expected_by_score = build_error_rate_queries(
        "feedback_scored_total", "feedback_expected_errors_total", "score"
    )
    observed, promised = build_error_rate_queries("feedback_promised_total", "feedback_allowed_errors_total")
    dashed_line = [DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})]
    return [
        build_timeseries_panel(
            "Observed and expected error by score",
            f"Marked answers from memory in the last day. Expected is the mean of 1 - score. {bias_note}",
            "percentunit",
            {"{{score}} observed": observed_by_score, "{{score}} expected": expected_by_score},
        ).override_by_query("B", dashed_line),
        build_timeseries_panel(
            "Observed and promised error",
            f"Marked answers with a promise in the last day. Promised is their mean max_error. {bias_note}",
            "percentunit",
            {"observed": observed, "promised": promised},
        ).override_by_query("B", dashed_line),
        build_timeseries_panel(
            "Marks in the last day",
            "The sample size. An error rate from a few dozen marks is mostly noise.",
            "short",
            {"{{action}}, correct={{correct}}": build_increase_query("feedback_total", "action, correct")},
        ),
    ]


def build_dashboard_json() -> str:
    score_heatmap = build_score_heatmap(
        "Score distribution of $probe",
        "Questions per second, by predicted probability of a correct answer.",
        "score",
        _PROBE_SELECTOR,
    )
    panel_ids = count(1)
    builder = (
        dashboard.Dashboard("foreknow")
        .uid("foreknow")
        .refresh("30s")
        .time("now-3h", "now")
        .with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
        .with_variable(build_query_variable("job", "label_values(foreknow_engine_up, job)"))
        .with_variable(build_query_variable("probe", f"label_values(foreknow_score_count{{{_JOB_SELECTOR}}}, probe)"))
        .with_panel(score_heatmap.span(24).height(10).id(next(panel_ids)))
    )
    for panel in build_timeseries_panels():
        builder.with_panel(panel.id(next(panel_ids)))
    builder.with_row(dashboard.Row("Claims").id(next(panel_ids)))
    for claim_panel in build_claim_panels():
        builder.with_panel(claim_panel.id(next(panel_ids)))
    builder.with_row(dashboard.Row("Feedback").id(next(panel_ids)))
    for feedback_panel in build_feedback_panels():
        builder.with_panel(feedback_panel.id(next(panel_ids)))
    return JSONEncoder(sort_keys=True, indent=1).encode(builder.build())


if __name__ == "__main__":
    print(build_dashboard_json())
