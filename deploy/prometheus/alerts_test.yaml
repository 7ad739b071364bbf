rule_files: [alerts.yaml]
tests:
  - name: an unreachable target and a stopped engine
    interval: 1m
    input_series:
      - {series: 'up{job="foreknow", instance="a"}', values: 1x5 0x9}
      - {series: 'up{job="foreknow", instance="b"}', values: 1x15}
      - {series: 'foreknow_engine_up{job="foreknow", instance="b"}', values: 1x5 0x9}
    alert_rule_test:
      - {eval_time: 7m, alertname: ForeknowDown}
      - eval_time: 9m
        alertname: ForeknowDown
        exp_alerts:
          - exp_labels: {severity: critical, job: foreknow, instance: a}
            exp_annotations: {summary: "a is unreachable or its engine has stopped"}
          - exp_labels: {severity: critical, job: foreknow, instance: b}
            exp_annotations: {summary: "b is unreachable or its engine has stopped"}
  - name: 5xx and 429 responses among many health checks
    interval: 1m
    input_series:
      - {series: 'foreknow_request_seconds_count{job="f", route="/health", status="200"}', values: 0+9000x40}
      - {series: 'foreknow_request_seconds_count{job="f", route="/score", status="200"}', values: 0+80x40}
      - {series: 'foreknow_request_seconds_count{job="f", route="/score", status="504"}', values: 0+1x10 20+10x29}
      - {series: 'foreknow_request_seconds_count{job="f", route="/score", status="429"}', values: 0x10 10+10x29}
    alert_rule_test:
      - {eval_time: 10m, alertname: ForeknowErrors}
      - {eval_time: 15m, alertname: ForeknowSheddingLoad}
      - eval_time: 30m
        alertname: ForeknowErrors
        exp_alerts:
          - {exp_labels: {severity: critical, job: f}, exp_annotations: {summary: 10% of requests fail}}
      - eval_time: 30m
        alertname: ForeknowSheddingLoad
        exp_alerts:
          - {exp_labels: {severity: warning, job: f}, exp_annotations: {summary: Requests are being rejected with 429. Add replicas}}
  - name: a failing route, and a route that mostly returns no_answer
    interval: 1m
    input_series:
      - {series: 'foreknow_attempts_total{job="f", route="lookup", outcome="no_answer"}', values: 0+50x20}
      - {series: 'foreknow_attempts_total{job="f", route="lookup", outcome="failed"}', values: 0+1x20}
      - {series: 'foreknow_attempts_total{job="f", route="escalate", outcome="answered"}', values: 0+5x20}
      - {series: 'foreknow_attempts_total{job="f", route="escalate", outcome="failed"}', values: 0+5x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: ForeknowRouteFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: f, route: escalate}
            exp_annotations: {summary: "50% of attempts on route escalate fail, which raises the abstention rate"}
  - name: sustained score drift
    interval: 1m
    input_series:
      - {series: 'foreknow_score_drift{job="f", model="m", probe="knows"}', values: 0.1x10 0.4x90}
      - {series: 'foreknow_score_drift{job="f", model="m", probe="truth"}', values: 0.1x100}
    alert_rule_test:
      - {eval_time: 60m, alertname: ForeknowScoresDrift}
      - eval_time: 80m
        alertname: ForeknowScoresDrift
        exp_alerts:
          - exp_labels: {severity: info, job: f, model: m, probe: knows}
            exp_annotations:
              summary: The score distribution of knows differs from its calibration data, so max_error may be exceeded. Recalibrate the probe
  - name: marks on answers with a max_error of 0.25
    interval: 1m
    input_series:
      # Half are wrong, and each mark reaches one of two replicas.
      - {series: 'foreknow_feedback_promised_total{job="exceeded", instance="a", correct="false"}', values: 0+1x20 20x50}
      - {series: 'foreknow_feedback_promised_total{job="exceeded", instance="b", correct="true"}', values: 0+1x20 20x50}
      - {series: 'foreknow_feedback_allowed_errors_total{job="exceeded", instance="a"}', values: 0+0.25x20 5x50}
      - {series: 'foreknow_feedback_allowed_errors_total{job="exceeded", instance="b"}', values: 0+0.25x20 5x50}
      # All are wrong, but there are only 20.
      - {series: 'foreknow_feedback_promised_total{job="few_marks", correct="false"}', values: 0+1x20 20x50}
      - {series: 'foreknow_feedback_allowed_errors_total{job="few_marks"}', values: 0+0.25x20 5x50}
      # 25 of 80 are wrong, which is within the sampling error.
      - {series: 'foreknow_feedback_promised_total{job="noise", correct="false"}', values: 0+1.25x20 25x50}
      - {series: 'foreknow_feedback_promised_total{job="noise", correct="true"}', values: 0+2.75x20 55x50}
      - {series: 'foreknow_feedback_allowed_errors_total{job="noise"}', values: 0+1x20 20x50}
    alert_rule_test:
      - {eval_time: 30m, alertname: ForeknowErrorAbovePromise}
      - eval_time: 70m
        alertname: ForeknowErrorAbovePromise
        exp_alerts:
          - exp_labels: {severity: warning, job: exceeded}
            exp_annotations:
              summary: 50% of marked answers are wrong, which exceeds max_error. Volunteered marks overstate the error rate, so mark a random sample before you recalibrate
