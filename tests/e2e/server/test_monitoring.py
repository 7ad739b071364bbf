"""Tests the dashboard and the alert rules against a real Prometheus."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
from string import Template

import httpx
import pytest

from foreknow.probe.probe import ErrorBound, ErrorBounds
from tests.support.fake_backend import FakeBackend, create_fake_gate, make_fake_probe
from tests.support.mock_servers import run_mock_server
from tests.support.paths import REPOSITORY
from tests.support.servers import get_metric_value, run_server_thread, wait_until

DEPLOY_DIRECTORY = REPOSITORY / "deploy"
PROMETHEUS_DIRECTORY = DEPLOY_DIRECTORY / "prometheus"
DASHBOARD_JSON = (DEPLOY_DIRECTORY / "grafana/dashboards/foreknow.json").read_text()


def require_executable(name):
    """Return the path of `name`. If it is missing, fail in CI and skip elsewhere."""
    if path := shutil.which(name):
        return path
    if "CI" in os.environ:
        pytest.fail(f"requires {name} on the PATH")
    return pytest.skip(f"requires {name} on the PATH")


def extract_dashboard_queries():
    """Return the PromQL of all panels and template variables, with the variables substituted."""
    dashboard = json.loads(DASHBOARD_JSON)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"]:
        queries += re.findall(r"label_values\((.*), \w+\)", variable["query"])
    return {Template(query).substitute(job="foreknow", probe="knows", __rate_interval="5s") for query in queries}


def test_prometheus_config_and_alert_rules_pass_promtool():
    for arguments in (("check", "config", "prometheus.yaml"), ("test", "rules", "alerts_test.yaml")):
        command = [require_executable("promtool"), *arguments]
        result = subprocess.run(command, cwd=PROMETHEUS_DIRECTORY, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_dashboard_queries_return_data_under_traffic(tmp_path):
    pending_queries = extract_dashboard_queries()
    assert len(pending_queries) > 12
    bounds = ErrorBounds(data="data", subjects=100, numeric_mode="fp32", steps=[ErrorBound(0, 0.15, 1)])
    probes = [make_fake_probe(error_bounds=bounds), "recognition", "claim"]
    with (
        run_mock_server(lambda request: (500, "")) as lookup_server,
        create_fake_gate(FakeBackend("In 1756."), probes, lookup=lookup_server.url, log=tmp_path / "log.csv") as gate,
        run_server_thread(gate) as client,
    ):
        config = (PROMETHEUS_DIRECTORY / "prometheus.yaml").read_text().replace("15s", "200ms")
        (tmp_path / "prometheus.yaml").write_text(config.replace("foreknow:8000", client.url.removeprefix("http://")))
        shutil.copy(PROMETHEUS_DIRECTORY / "alerts.yaml", tmp_path)
        with socket.create_server(("127.0.0.1", 0)) as free_port_socket:
            prometheus_address = f"127.0.0.1:{free_port_socket.getsockname()[1]}"

        def has_data(query):
            try:
                response = client.get(f"http://{prometheus_address}/api/v1/query", params={"query": query})
            except httpx.ConnectError:
                return False
            if response.status_code == 503:  # Prometheus is still starting.
                return False
            assert response.status_code == 200, response.text
            values = [float(series["value"][1]) for series in response.json()["data"]["result"]]
            return any(math.isfinite(value) and (value > 0 or "queue" in query) for value in values)

        def send_traffic_and_check_queries():
            client.post("/score", json={"questions": [f"Who is {index}?" for index in range(20)]})
            for threshold in (0, 1, 2):  # an answer, a failed lookup and a 422
                client.post("/generate", json={"question": "Who?", "threshold": threshold})
            client.post("/feedback", json={"id": gate.generate("Who?", max_error=0.2).id, "correct": False})
            pending_queries.difference_update(list(filter(has_data, pending_queries)))
            return not pending_queries

        command = [
            require_executable("prometheus"),
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={prometheus_address}",
        ]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
            try:
                wait_until(send_traffic_and_check_queries)
            finally:
                prometheus.kill()
                print("Queries without data:", pending_queries)
        assert get_metric_value(client, "foreknow_attempts_total", route="lookup", outcome="failed") > 0
        assert get_metric_value(client, "foreknow_batch_rows_count") == gate.service.backend.get_stats().step_count
        alert_metric_names = set(re.findall(r"foreknow_\w+", (PROMETHEUS_DIRECTORY / "alerts.yaml").read_text()))
        assert alert_metric_names <= set(re.findall(r"(?m)^\w+", client.get("/metrics").text))
