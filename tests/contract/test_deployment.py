"""The files in `deploy/` that can be checked without running a service."""

import runpy

import yaml

from tests.support.paths import REPOSITORY


def test_compose_file_forwards_hf_token():
    compose = yaml.safe_load((REPOSITORY / "deploy/compose.yaml").read_text())
    assert "HF_TOKEN" in compose["services"]["foreknow"]["environment"]


def test_dashboard_json_matches_its_generator():
    grafana_directory = REPOSITORY / "deploy/grafana"
    build_dashboard_json = runpy.run_path(str(grafana_directory / "build_dashboard.py"))["build_dashboard_json"]
    assert build_dashboard_json() + "\n" == (grafana_directory / "dashboards/foreknow.json").read_text()
