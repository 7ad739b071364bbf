"""A checkpoint's tensors: the files that transformers loads, their hashes, and those that loading drops."""

import json
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import AutoHfQuantizer

from foreknow.datafiles.file_signature import FileSignature, get_file_signature
from foreknow.errors import ModelError
from foreknow.models.config_fields import get_quantization_config
from foreknow.models.disk_cache import NamedArrays, load_or_create_arrays

# In the order that `from_pretrained` tries them.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_NAME_FROM_LAYER_INDEX = re.compile(r"(?<=\.)\d+\..+")
_HASH_VERSION = 1  # Part of the cache key. Increment it when `_hash_tensors` changes.


class WeightHashes(NamedTuple):
    """Two hashes that identify a checkpoint's weights.

    Attributes:
        values: Covers every tensor, rounded to bf16. Names, order and duplicates are ignored, so the hash survives
            saving in another dtype, resharding, and materializing tied weights.
        layout: Covers the mapping from the layers' tensor names to their values. The part of a name before the layer
            index is ignored, because saving can change it.
    """

    values: str
    layout: str


class WeightFiles:
    """Weight files in their state at construction. Raises `ModelError` if a file is missing."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = sorted(paths)
        self._signatures = self._read_signatures()

    def load_hashes(self) -> WeightHashes:
        """Return the hashes from the disk cache, or compute them. Raises `ModelError` if a file is unreadable."""
        key = json.dumps([_HASH_VERSION, self._signatures])
        digests = load_or_create_arrays("weight-hashes", key, self._compute_digests)
        return WeightHashes(**{name: digest.tobytes().hex() for name, digest in digests.items()})

    def check_unchanged(self) -> None:
        """Raise `ModelError` if a file was modified, replaced or deleted since construction."""
        for path, expected, actual in zip(self._paths, self._signatures, self._read_signatures(), strict=True):
            if actual != expected:
                raise ModelError(f"{path} changed while the model was loading. Retry when it is complete", "model")

    def _compute_digests(self) -> NamedArrays:
        # After this delay, every write changes a signature, so the digests are valid for as long as the signatures are.
        time.sleep(max((signature.resolution_ns for _, signature in self._signatures), default=0) / 1e9)
        digests = _hash_tensors(self._paths)
        self.check_unchanged()
        return {name: np.frombuffer(digest, np.uint8) for name, digest in digests.items()}

    def _read_signatures(self) -> list[tuple[str, FileSignature]]:
        """Return the resolved path and the signature of each file."""
        try:
            return [(str(path.resolve()), get_file_signature(path.stat())) for path in self._paths]
        except OSError as error:
            raise ModelError(f"Can't read the weights in {error.filename}: {error.strerror}", "model") from error


def resolve_weight_files(directory: Path, explicit_name: str | None = None) -> list[Path]:
    """Return the files that transformers loads; they may not exist. `explicit_name` is `transformers_weights`."""
    candidates = [directory / name for name in ([explicit_name] if explicit_name else _ENTRY_FILES)]
    entry_file = next((file for file in candidates if file.is_file()), candidates[0])
    if entry_file.suffix != ".json" or not entry_file.is_file():
        return [entry_file]
    return sorted({directory / name for name in json.loads(entry_file.read_bytes())["weight_map"].values()})


def check_no_other_weights(directory: Path) -> None:
    """Raise `ValueError` for files from which transformers may load weights that `resolve_weight_files` omits."""
    if (directory / "adapter_config.json").exists():  # applied if peft is installed, and ignored if not
        raise ValueError(
            "it has a PEFT adapter (adapter_config.json) where only a model's weights are expected, and they may "
            "already include it. Move the adapter to a directory of its own, or save the result of merge_and_unload"
        )
    if shard := next(directory.glob("shard-*-model-*-of-*.safetensors"), None):
        raise ValueError(f"it has a distributed checkpoint ({shard.name}); consolidate or remove those shards")


def check_not_gguf(file_names: Iterable[str]) -> None:
    """Raise `ValueError` if one of `file_names`, those of a model without other weights, is a GGUF file."""
    if any(name.endswith(".gguf") for name in file_names):
        raise ValueError(
            "its weights are in GGUF format, which is not supported. Use the safetensors checkpoint that it was "
            "converted from; --upstream can still generate on a llama.cpp server"
        )


def check_quantization_method(config: PreTrainedConfig) -> None:
    """Raise `ValueError` for a quantization method that transformers doesn't know, and would load as unquantized."""
    quantization = get_quantization_config(config)
    if quantization is not None and not AutoHfQuantizer.supports_quant_method(quantization):
        raise ValueError(
            f"transformers doesn't support its quant_method, {quantization['quant_method']!r}. Use an unquantized "
            "checkpoint, or one in another format"
        )


def has_quantized_layers(model: PreTrainedModel) -> bool:
    """Return whether `model` computes with quantized weights. transformers dequantizes some formats while loading."""
    return getattr(model, "hf_quantizer", None) is not None


def _hash_tensors(files: Iterable[Path]) -> dict[str, bytes]:
    """Return the digest for each field of `WeightHashes`. Raises `ModelError` if a file is unreadable."""
    digests, named_digests = set(), set()
    for file in files:
        try:
            digests_by_name = {name: _hash_tensor(tensor) for name, tensor in load_state_dict(file).items()}
        except Exception as error:  # also for a quantized tensor type that can't be cast
            raise ModelError(f"Can't read the weights in {file}: {error}", "model") from error
        for name, digest in digests_by_name.items():
            digests.add(digest)
            if match := _NAME_FROM_LAYER_INDEX.search(name):
                named_digests.add(match[0].encode() + digest)
    parts = {"values": digests, "layout": named_digests}
    return {name: xxhash.xxh3_128_digest(b"".join(sorted(part))) for name, part in parts.items()}


def _hash_tensor(tensor: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(tensor.to(torch.bfloat16).flatten().view(torch.uint8).numpy().data)


def find_dropped_tensors(model: PreTrainedModel, unexpected_names: Iterable[str]) -> list[str]:
    """Return those of `unexpected_names` that belong to a layer of `model`, such as a scale, a bias or a LoRA matrix.

    Other tensors don't affect the output: a value head, a vision tower, a multi-token layer, a stored attention mask.
    """
    modules = dict(model.base_model.named_modules()) | dict(model.named_modules())
    dropped_names = []
    for name in unexpected_names:
        module_name = name
        while module_name not in modules:
            module_name = module_name.rpartition(".")[0]
        module = modules[module_name]
        has_weights = not isinstance(module, PreTrainedModel) and bool(list(module.parameters(recurse=False)))
        is_block_weight = name.endswith(".weight") and any(part.isdigit() for part in module_name.split("."))
        # `_extra_state` is metadata that a training framework saves.
        if (has_weights or is_block_weight) and not name.endswith("_extra_state"):
            dropped_names.append(name)
    return sorted(dropped_names)
