"""`--help` and `--version`."""

import re
from importlib.metadata import version

from tests.support.servers import invoke_cli


def test_help_lists_all_commands():
    commands = "serve ask verify score inspect train evaluate calibrate questions statements study import export"
    assert set(commands.split()) <= set(invoke_cli("--help").stdout.split())


def test_version_prints_package_version():
    assert invoke_cli("--version").stdout == f"foreknow {version('foreknow')}\n"


def test_serve_help_groups_every_option_by_topic():
    sections = re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", invoke_cli("serve", "--help").stdout, re.MULTILINE)
    options_by_title = {title: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for title, text in sections}
    assert [(title, options[0]) for title, options in options_by_title.items()] == [
        ("Model", "--model"),
        ("Gating", "--probe"),
        ("Network and authentication", "--host"),
        ("Retrieval", "--lookup"),
        ("Remote models", "--fallback"),
        ("Decision log", "--log"),
        ("Scaling", "--workers"),
        ("Limits", "--max-body-bytes"),
        ("Other options", "--help"),
    ]
    assert options_by_title["Gating"] == ["--probe", "--threshold", "--max-error", "--claim-threshold"]
    assert options_by_title["Other options"] == ["--help"]
