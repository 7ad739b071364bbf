"""Writes a random-weight model with the dimensions of Gemma 4 12B, and random probes for it, for timing on a GPU.

python -m benchmarks.workloads.random_gemma OUT
python -m benchmarks.speed.device OUT FILE... --probe OUT/probes --device cuda
"""

from pathlib import Path

import numpy as np
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from foreknow.core.features import LOGIT_FEATURE_NAMES, ActivationSite
from foreknow.core.prompt import PromptConfig
from foreknow.loading import get_model_identity
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import resolve_device
from foreknow.probe.file import save_probe
from foreknow.probe.probe import Calibration, DenseLayer, Probe, ProbeHeader

_TEXT_CONFIG = {
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 1,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
}


def build_random_model(layer_count: int) -> PreTrainedModel:
    """Build the model on the default device."""
    config = AutoConfig.for_model("gemma4_unified", text_config=_TEXT_CONFIG | {"num_hidden_layers": layer_count})
    with resolve_device("auto"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    # Gemma learns the attention scale in its query norms. At their initial values, rounding error dominates the logits
    # and every runner fails the start-up comparison with transformers.
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight.mul_(len(weight) ** -0.5)
    return model


def build_random_probe(checkpoint: Checkpoint, name: str, site: ActivationSite, uses_first_token: bool) -> Probe:
    """Build a linear probe with random weights that reads the hidden state at `site`."""
    header = ProbeHeader(
        model=get_model_identity(checkpoint),
        prompt=PromptConfig(),
        numeric_mode="bf16",
        sites=(site,),
        first_token=uses_first_token,
        calibration=Calibration(slope=1, intercept=0, threshold=0.5, error=None, coverage=0),
    )
    feature_count = _TEXT_CONFIG["hidden_size"]
    if uses_first_token:
        feature_count += len(LOGIT_FEATURE_NAMES) + _TEXT_CONFIG["hidden_size"]
    weights = np.random.default_rng(0).normal(0, 0.01, (1, feature_count)).astype(np.float32)
    return Probe(
        name,
        header,
        (DenseLayer(weights, np.zeros(1, np.float32)),),
        calibration_scores=np.zeros(1, np.float32),
        calibration_labels=np.zeros(1, bool),
        fitted_row_hashes=np.zeros(0, np.uint64),
    )


def main(output_directory: Path, layers: int = 48, tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Write the model to OUTPUT_DIRECTORY, and its probes to OUTPUT_DIRECTORY/probes."""
    build_random_model(layers).save_pretrained(output_directory)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(output_directory)
    checkpoint = Checkpoint(str(output_directory))
    probe_directory = output_directory / "probes"
    probe_directory.mkdir(exist_ok=True)
    for name, site, uses_first_token in (
        ("knows", ActivationSite("prompt_end", layers), True),
        ("knows-fast", ActivationSite("question_mean", layers // 2), False),
    ):
        save_probe(build_random_probe(checkpoint, name, site, uses_first_token), probe_directory)


if __name__ == "__main__":
    typer.run(main)
