"""Probes at an `hf://` URI, on a mock Hub."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import constants

from foreknow import Gate
from foreknow.errors import ModelError, ProbeError
from foreknow.loading import load_checkpoint_and_probes
from foreknow.probe.file import load_probes, save_probe
from foreknow.probe.sources.loader import load_probe_source
from tests.support.models import tiny_models
from tests.support.models.mock_hub import compute_commit, read_files
from tests.support.servers import invoke_cli


@pytest.fixture
def hub(mock_hub, model_directory, probe_directory):
    """`ida/model` has only a model. `ida/probes` has that model, code, and probes that name a local directory."""
    model_files = read_files(Path(model_directory()))
    probe_files = read_files(probe_directory())
    mock_hub.repositories["ida/model"] = {"main": model_files | {"onnx/model.onnx": b"0"}}
    mock_hub.repositories["ida/probes"] = {
        "main": model_files
        | probe_files
        | {"setup.py": b"0", "fast/quick.safetensors": probe_files["early.safetensors"]},
        "v1": {"old.safetensors": probe_files["knows.safetensors"]},
    }
    return mock_hub


def publish_probe(hub, probe_directory, output_directory, revision):
    """Publish `ida/shared`, with a probe that records `revision` of `ida/model`."""
    (probe,) = load_probes(probe_directory() / "knows.safetensors")
    identity = probe.header.model.model_copy(update={"name": "ida/model", "revision": revision})
    save_probe(probe.replace_header(model=identity), output_directory)
    hub.repositories["ida/shared"] = {"main": read_files(output_directory)}


@pytest.mark.parametrize(
    ("uri", "expected_paths"),
    [
        ("hf://ida/probes", ["early", "knows"]),
        ("hf://ida/probes/knows.safetensors", ["knows"]),
        ("hf://ida/probes@v1", ["old"]),
        ("hf://datasets/ida/probes@main/fast/", ["fast/quick"]),
    ],
)
def test_uri_downloads_only_its_probe_files_once(hub, monkeypatch, uri, expected_paths):
    for is_offline in (False, False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        hub.calls.clear()
        assert [probe.name for probe in load_probe_source(uri)] == [Path(path).name for path in expected_paths]
        assert hub.downloads == [f"{path}.safetensors" for path in expected_paths]
    assert not hub.calls


def test_branch_follows_new_commit_and_survives_outage(hub):
    branches = hub.repositories["ida/probes"]
    load_probe_source("hf://ida/probes")
    branches["main"] = branches["v1"]
    assert [probe.name for probe in load_probe_source("hf://ida/probes")] == ["old"]
    hub.reply = lambda call: (503, {})
    assert [probe.name for probe in load_probe_source("hf://ida/probes")] == ["old"]


@pytest.mark.parametrize("uri", ["hf://ida/probes", "hf://ida/probes@v1"])
def test_offline_mode_rejects_incompletely_cached_directory(hub, monkeypatch, uri):
    load_probe_source("hf://ida/probes/knows.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ProbeError, match="offline mode"):
        load_probe_source(uri)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("hf://ida", "must have the form hf://OWNER/REPOSITORY"),
        ("hf://buckets/ida/probes", "is a bucket"),
        ("hf://ida/private", "doesn't exist, or is private.*HF_TOKEN"),
        ("hf://ida/probes@v2", "no such revision"),
        ("hf://ida/probes/slow", "no such directory"),
        ("hf://ida/probes/truth.safetensors", "no such file"),
        ("hf://ida/probes/model.safetensors", "no foreknow probe file"),
        ("hf://ida/model", "no foreknow probe file.*onnx"),
    ],
)
def test_invalid_uri_names_cause_and_downloads_nothing(hub, uri, message):
    with pytest.raises(ProbeError, match=message):
        load_probe_source(uri)
    assert not hub.downloads


def test_damaged_probe_is_not_skipped(hub):
    hub.repositories["ida/probes"]["main"]["claim.safetensors"] = b"cut"
    with pytest.raises(ProbeError, match=r"claim\.safetensors"):
        load_probe_source("hf://ida/probes")


def test_gate_scores_as_with_local_probe(hub, gate, probe_directory, tmp_path):
    publish_probe(hub, probe_directory, tmp_path / "shared", compute_commit(hub.repositories["ida/model"]["main"]))
    with Gate(probe="hf://ida/shared", device="cpu", dtype="fp32") as shared_gate:
        assert shared_gate.score("Who?").score == pytest.approx(gate.score("Who?").score, abs=1e-5)
    with pytest.raises(ProbeError, match="differs from that in its weights"):
        Gate(tiny_models.save_model(tmp_path / "other", seed=1), "hf://ida/shared")


def test_shared_probe_cannot_select_local_directory(hub):
    with pytest.raises(ProbeError, match=r"trained on the directory .* pass that model as --model"):
        load_checkpoint_and_probes(None, ["hf://ida/probes"])


def test_shared_probe_cannot_select_remote_code(hub, probe_directory, tmp_path):
    branches = hub.repositories["ida/model"]
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    branches["proposal"] = branches["main"] | {"config.json": json.dumps(config).encode(), "custom.py": b"0"}
    publish_probe(hub, probe_directory, tmp_path / "shared", compute_commit(branches["proposal"]))
    with pytest.raises(ModelError, match="requires custom Python code"):
        load_checkpoint_and_probes(None, ["hf://ida/shared"])
    with pytest.raises(ProbeError, match="requires --model"):
        load_checkpoint_and_probes(None, ["hf://ida/shared"], trust_remote_code=True)
    checkpoint, _ = load_checkpoint_and_probes("ida/model", ["hf://ida/shared"], trust_remote_code=True)
    assert checkpoint.revision == compute_commit(branches["main"])
    assert "custom.py" not in hub.downloads


def test_commands_accept_uri(hub, model_directory, tmp_path):
    assert json.loads(invoke_cli("inspect", "hf://ida/probes", "--json").stdout).keys() == {"early", "knows"}
    assert "Wrote old" in invoke_cli("export", "hf://ida/probes@v1", "--out", tmp_path / "probe.joblib").stdout
    options = "--probe", "hf://ida/probes", "--model", model_directory()
    with pytest.raises(ProbeError, match="kind `truth`"):
        invoke_cli("verify", "Yes.", *options)
    with pytest.raises(ProbeError, match="kind `truth`"):
        invoke_cli("evaluate", "--data", "example", "--kind", "truth", "--out", tmp_path / "out", *options)


def test_environment_variable_separates_uris_and_paths(monkeypatch):
    sources = ["my probes/knows.safetensors", "hf://ida/probes@v1", "truth", "hf://ida/other"]
    monkeypatch.setenv("FOREKNOW_PROBE", os.pathsep.join(sources))

    def raise_sources(config):
        raise ProbeError(json.dumps(config.probe_paths))

    monkeypatch.setattr("foreknow.cli.service_factory._load_service", raise_sources)
    for options, expected in [((), sources), (("--probe", "a:b c"), ["a:b c"])]:
        with pytest.raises(ProbeError) as exc_info:
            invoke_cli("ask", "Who?", *options)
        assert json.loads(str(exc_info.value)) == expected
