apiVersion: 1
providers:
  - name: foreknow
    type: file
    options:
      path: /etc/grafana/dashboards
