"""LoRA adapters in PEFT's format: their files, their share of the fingerprint, and applying them to a model."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import xxhash

from foreknow.models.weights import WeightHashes

ADAPTER_CONFIG_NAME = "adapter_config.json"
ADAPTER_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")  # in the order that PEFT tries them

_UNSUPPORTED_FIELDS = {  # field -> what an adapter that sets it does
    "alora_invocation_tokens": "applies only after its invocation tokens",
    "arrow_config": "routes each token to other adapters",
    "layer_replication": "adds layers to the model",
    "megatron_config": "needs Megatron's layers",
}
# These don't affect the output. The base model is identified by its weights.
_METADATA_FIELDS = {
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "lora_dropout",
    "peft_version",
    "revision",
}


class LoraAdapter:
    """The adapter in `directory`.

    Attributes:
        base_model: The Hub ID or directory of the model that it adapts.
        base_revision: The Hub revision of `base_model`, if the adapter pins one.

    Raises:
        ValueError: The adapter is incomplete or unsupported, or PEFT is not installed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._config: dict[str, Any] = json.loads((directory / ADAPTER_CONFIG_NAME).read_bytes())
        _validate_config(self._config)
        self.base_model: str = self._config["base_model_name_or_path"]
        self.base_revision: str | None = self._config.get("revision")
        weight_paths = [directory / name for name in ADAPTER_WEIGHT_NAMES if (directory / name).is_file()]
        if not weight_paths:
            raise ValueError(f"the adapter's weight file {ADAPTER_WEIGHT_NAMES[0]} is missing")
        self.weight_path = weight_paths[0]
        if not find_spec("peft"):
            raise ValueError(
                "a LoRA adapter requires foreknow's `lora` extra. In a checkout, run: pip install '.[lora]'"
            )

    def combine_hashes(self, base_hashes: WeightHashes, adapter_hashes: WeightHashes) -> WeightHashes:
        """Return the hashes of the adapted model. `values` also covers settings, such as the scale `lora_alpha`."""
        settings = {
            # PEFT writes sets, such as `target_modules`, in an arbitrary order.
            name: sorted(value) if isinstance(value, list) else value
            for name, value in self._config.items()
            if name not in _METADATA_FIELDS and value is not None
        }
        parts = json.dumps([base_hashes.values, adapter_hashes, settings], sort_keys=True)
        return base_hashes._replace(values=xxhash.xxh3_128_hexdigest(parts.encode()))

    def apply_to_model(self, model: Any, should_merge: bool) -> Any:
        """Return the adapted `model`, a `PreTrainedModel`. Unless `should_merge`, the adapter keeps its own layers.

        Raises:
            RuntimeError: The adapter's tensors don't match the layers of `model`.
        """
        from peft import LoraConfig, PeftModel  # an optional dependency, and a slow import

        input_embeddings, output_embeddings = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = output_embeddings is not None and output_embeddings.weight is input_embeddings.weight
        if should_merge and is_tied:  # Merging into one of two tied layers would change both.
            output_embeddings.weight = torch.nn.Parameter(output_embeddings.weight.clone())
        # These are the settings that were validated and hashed, even if the file has changed since.
        config = LoraConfig.from_peft_type(**self._config)
        adapted_model: Any = PeftModel.from_pretrained(
            model,
            self.directory,
            config=config,
            torch_device="cpu",
            strict_adapter_check="error",
        )
        model = adapted_model.merge_and_unload(safe_merge=True) if should_merge else adapted_model.get_base_model()
        if should_merge and is_tied:
            input_embeddings, output_embeddings = model.get_input_embeddings(), model.get_output_embeddings()
            if torch.equal(input_embeddings.weight, output_embeddings.weight):
                output_embeddings.weight = input_embeddings.weight
        return model


def _validate_config(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(
            f"its adapter has peft_type {config.get('peft_type')!r}, and only LORA is supported. If the adapter can be "
            "merged, save the result of PEFT's merge_and_unload"
        )
    if config.get("task_type") not in ("CAUSAL_LM", None):
        raise ValueError(f"its adapter has task_type {config['task_type']!r}, expected 'CAUSAL_LM'")
    if not config.get("base_model_name_or_path"):
        raise ValueError(f"its {ADAPTER_CONFIG_NAME} has no base_model_name_or_path")
    for name, effect in _UNSUPPORTED_FIELDS.items():
        if config.get(name):
            raise ValueError(f"its adapter {effect} ({name}), which is not supported")
