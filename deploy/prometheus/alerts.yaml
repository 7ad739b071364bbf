groups:
  - name: foreknow
    rules:
      - alert: ForeknowDown
        expr: up{job="foreknow"} == 0 or on (job, instance) foreknow_engine_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is unreachable or its engine has stopped"
      - alert: ForeknowErrors
        # Inference routes only: health checks and scrapes would dilute the error rate.
        expr: |
          sum by (job) (rate(foreknow_request_seconds_count{route=~"/score|/generate|/verify|/v1/chat/completions", status=~"5.."}[5m]))
            / sum by (job) (rate(foreknow_request_seconds_count{route=~"/score|/generate|/verify|/v1/chat/completions"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail"
      - alert: ForeknowSheddingLoad
        expr: sum by (job) (rate(foreknow_request_seconds_count{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are being rejected with 429. Add replicas
      - alert: ForeknowRouteFailing
        expr: |
          sum by (job, route) (rate(foreknow_attempts_total{outcome="failed"}[5m]))
            / sum by (job, route) (rate(foreknow_attempts_total[5m])) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts on route {{ $labels.route }} fail, which raises the abstention rate"
      - alert: ForeknowScoresDrift
        expr: max by (job, model, probe) (foreknow_score_drift) > 0.25
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The score distribution of {{ $labels.probe }} differs from its calibration data, so max_error may be exceeded. Recalibrate the probe"
      - alert: ForeknowErrorAbovePromise
        # The observed error rate, if there are 30 marks and the errors are two standard deviations above the promise.
        expr: |
          sum by (job) (increase(foreknow_feedback_promised_total{correct="false"}[1d]))
            / (sum by (job) (increase(foreknow_feedback_promised_total[1d])) >= 30)
          and
          sum by (job) (increase(foreknow_feedback_promised_total{correct="false"}[1d]))
            > sum by (job) (increase(foreknow_feedback_allowed_errors_total[1d]))
              + 2 * sqrt(sum by (job) (increase(foreknow_feedback_allowed_errors_total[1d])))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of marked answers are wrong, which exceeds max_error. Volunteered marks overstate the error rate, so mark a random sample before you recalibrate"
