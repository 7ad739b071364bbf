"""The probes that ship with foreknow, and what to tell a user whose model lacks one."""

import json
import shlex
from collections.abc import Collection, Container
from pathlib import Path
from typing import NamedTuple

from foreknow.config import DEFAULT_PROBE
from foreknow.errors import ProbeError
from foreknow.probe.file import PROBE_FILE_SUFFIX, load_probes, read_probe_header
from foreknow.probe.probe import ModelIdentity, Probe

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_WHEEL_DIRECTORY = _PACKAGE_DIRECTORY / "bundled"
# A source checkout has the probes in the repository root instead.
_PROBE_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parents[1] / "probes"

# The bundled probe files record no config. These are the relevant fields of their models' config.json, by Hub commit.
_SHARED_CONFIG = {"model_type": "llama", "vocab_size": 49152, "hidden_act": "silu", "rms_norm_eps": 1e-5}
_CONFIG_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads rope_theta"
_CONFIG_VALUES = {
    "12fd25f77366fa6b3b4b768ec3050bf629380bac": (576, 1536, 30, 9, 3, 100_000),  # SmolLM2-135M-Instruct
    "a10cc1512eabd3dde888204e902eca88bddb4951": (960, 2560, 32, 15, 5, 100_000),  # SmolLM2-360M-Instruct
    "31b70e2e869a7173562077fd711b654946d38674": (2048, 8192, 24, 32, 32, 130_000),  # SmolLM2-1.7B-Instruct
}


class BundledModel(NamedTuple):
    """A model, and the files of its bundled probes by probe name."""

    identity: ModelIdentity
    probe_paths: dict[str, Path]

    def load_probes(self, names: Container[str]) -> list[Probe]:
        """Load those of the model's probes that are in `names`."""
        return [probe for name, path in self.probe_paths.items() if name in names for probe in load_probes(path)]


def get_trained_config(model: ModelIdentity) -> str | None:
    """Return the config.json that a probe of `model` was trained with, or None if it is unknown."""
    if model.config is None and (values := _CONFIG_VALUES.get(model.revision or "")):
        return json.dumps(_SHARED_CONFIG | dict(zip(_CONFIG_FIELDS.split(), values, strict=True)))
    return model.config


def list_bundled_models() -> list[BundledModel]:
    """Return the models that have bundled probes. Reads only the header of one probe of each."""
    models = []
    for default_path in sorted(_PROBE_DIRECTORY.glob(f"*/{DEFAULT_PROBE}{PROBE_FILE_SUFFIX}")):
        paths = sorted(default_path.parent.glob(f"*{PROBE_FILE_SUFFIX}"))
        models.append(BundledModel(read_probe_header(default_path).model, {path.stem: path for path in paths}))
    return models


def find_bundled_model(hub_id: str) -> BundledModel | None:
    """Return the bundled model with the case-insensitive `hub_id`, if there is one."""
    return next((model for model in list_bundled_models() if model.identity.name.casefold() == hub_id.casefold()), None)


def find_bundled_probes(hub_id: str) -> list[Probe]:
    """Load all bundled probes of the model with the case-insensitive `hub_id`."""
    model = find_bundled_model(hub_id)
    return model.load_probes(model.probe_paths) if model else []


def find_bundled_model_by_weights(weights_hash: str) -> BundledModel | None:
    return next((model for model in list_bundled_models() if model.identity.fingerprint.weights == weights_hash), None)


def is_bundled_name(source: str) -> bool:
    """Return whether `source` is the name of some model's bundled probe, and not an existing path."""
    return not Path(source).exists() and any(source in model.probe_paths for model in list_bundled_models())


def load_bundled_probes(model: BundledModel | None, model_name: str, names: Collection[str] = ()) -> list[Probe]:
    """Load the probes of `model` in `names`, or all of them if `names` is empty.

    Raises:
        ProbeError: `model` is None or lacks one of `names`. The message refers to it as `model_name`.
    """
    missing_names = set(names) - set(model.probe_paths if model else ())
    if missing_names or not model:
        raise create_missing_probe_error(model_name, min(missing_names, default=None))
    return model.load_probes(names or model.probe_paths)


def create_missing_probe_error(model_name: str, probe_name: str | None = None) -> ProbeError:
    subject = f"bundled probe {probe_name!r}" if probe_name else "probe"
    return ProbeError(f"There is no {subject} for {model_name}. {format_training_advice(model_name)}", "model")


def format_missing_kind_advice(kind: str, model_name: str, loaded_probes: Collection[Probe]) -> str:
    """Say how to add a probe of `kind` to `loaded_probes`: by its bundled name if possible, or else by training."""
    for weights_hash in {probe.header.model.fingerprint.weights for probe in loaded_probes}:
        if (model := find_bundled_model_by_weights(weights_hash)) and kind in model.probe_paths:
            return f"Add --probe {kind} to load the bundled one"
    return format_training_advice(model_name)


def format_training_advice(model_name: str) -> str:
    """Return the command that trains every kind of probe for `model_name`, and the alternatives to it."""
    bundled_names = ", ".join(sorted(model.identity.name for model in list_bundled_models()))
    return (
        "Train probes, and pass them with --probe my-probes:\n"
        f"  foreknow train --model {shlex.quote(model_name)} --kind all --out my-probes\n"
        "Add --quick for a short run on built-in data, or load shared probes with --probe hf://OWNER/REPOSITORY.\n"
        f"Probes are bundled for {bundled_names}"
    )
