"""The compatibility check between probes and checkpoints."""

import shlex
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from foreknow import Gate
from foreknow.config import DEFAULT_MODEL
from foreknow.errors import ForeknowError, ModelError, ProbeError
from foreknow.models.checkpoint import Checkpoint
from foreknow.probe.bundled import find_bundled_model, format_missing_kind_advice, load_bundled_probes
from foreknow.probe.file import save_probe
from tests.support.models import tiny_models
from tests.support.servers import invoke_cli


@pytest.fixture
def forbid_model_loading(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_model", lambda *_: pytest.fail("the weights were loaded"))


def perturb_one_weight(model):
    model.model.layers[2].mlp.up_proj.weight[7, 5] += 0.05


@pytest.mark.parametrize(
    ("model_options", "component"),
    [
        ({"seed": 1}, "weights"),
        ({"edit_model": perturb_one_weight}, "weights"),
        ({"chat_template": tiny_models.CHAT_TEMPLATE + " "}, "chat template"),
        ({"architecture": "gpt2"}, "weights and chat template"),
    ],
)
def test_gate_rejects_probe_for_different_model(
    probe_directory, tmp_path, forbid_model_loading, model_options, component
):
    with pytest.raises(ProbeError, match=rf"differs from that in its {component}\."):
        Gate(tiny_models.save_model(tmp_path, **model_options), probe_directory())


def test_gate_rejects_probe_for_different_tokenizer(probe_directory, tmp_path, forbid_model_loading):
    tiny_models.save_model(tmp_path)
    tokenizer = tiny_models.make_tokenizer(tiny_models.CHAT_TEMPLATE)
    tokenizer.add_tokens(["Paris"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ProbeError, match=r"in its tokenizer\."):
        Gate(tmp_path, probe_directory())


def test_gate_accepts_resharded_copy_in_different_dtype(gate, model_directory, probe_directory, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_directory(), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    tiny_models.make_tokenizer(tiny_models.CHAT_TEMPLATE).save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with Gate(tmp_path, probe_directory(), dtype="bf16") as copy_gate:
        assert copy_gate.score("Who?").score == pytest.approx(gate.score("Who?").score, abs=0.02)


def test_gate_without_probe_suggests_training_command(model_directory, forbid_model_loading):
    for model in (model_directory(), "someone/some-model"):
        with pytest.raises(ProbeError, match=f"foreknow train --model {model} "):
            Gate(model)


@pytest.mark.parametrize(
    "command",
    [
        "ask Who? --model {model}",
        "inspect {model}",
        "export knows --out {out} --model {model}",
        "evaluate --data example --out {out} --model {model}",
        "verify Yes. --probe {probes} --model {model}",
        "serve --port 0 --claim-threshold 0.5 --probe {probes} --model {model}",
        "calibrate --data example --out {out} --kind truth --probe {probes} --model {model}",
    ],
)
def test_command_without_probe_prints_quoted_training_command(
    model_directory, probe_directory, tmp_path, forbid_model_loading, command
):
    model = str(shutil.copytree(model_directory(), tmp_path / "Ida's model"))
    values = {"model": model, "probes": probe_directory(), "out": tmp_path / "out"}
    with pytest.raises(ForeknowError, match=r"(?s)--quick.*bundled for .*SmolLM2-360M-Instruct") as exc_info:
        invoke_cli(*(argument.format(**values) for argument in command.split()))
    suggested_command = shlex.split(str(exc_info.value).splitlines()[1])
    assert suggested_command == ["foreknow", "train", "--model", model, "--kind", "all", "--out", "my-probes"]


def test_missing_kind_error_names_bundled_probe():
    model = find_bundled_model(DEFAULT_MODEL)
    advice = format_missing_kind_advice("truth", DEFAULT_MODEL, model.load_probes(["knows"]))
    assert advice.startswith("Add --probe truth")
    with pytest.raises(ProbeError, match="no bundled probe 'truth'"):
        load_bundled_probes(model._replace(probe_paths={}), DEFAULT_MODEL, ["truth"])


def test_gate_treats_nonexistent_absolute_path_as_directory(tmp_path):
    with pytest.raises(ModelError, match=r"model directory .*typo.*No such file"):
        Gate(tmp_path / "typo")


def test_gate_rejects_checkpoint_with_missing_tensors(tmp_path):
    directory = tiny_models.save_model(tmp_path / "model", edit_model=lambda model: delattr(model.model.norm, "weight"))
    with pytest.raises(ModelError, match=r"missing tensors, such as model\.norm\.weight"):
        Gate(probe=save_probe(tiny_models.make_random_probe(directory), tmp_path))


def test_gate_rejects_duplicate_probe_names(model_directory, probe_directory, tmp_path):
    with pytest.raises(ProbeError, match="Two different probes are named 'knows'"):
        Gate(probe=[probe_directory(), save_probe(tiny_models.make_random_probe(model_directory()), tmp_path)])


def test_gate_rejects_model_directory_as_probe(model_directory):
    with pytest.raises(ProbeError, match="not a foreknow probe"):
        Gate(probe=model_directory())
