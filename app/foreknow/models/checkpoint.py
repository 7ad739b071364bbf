"""Resolves a model's files, fingerprints them without running the model, and loads it."""

import json
import logging
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils.import_utils import is_accelerate_available

from foreknow.core.prompt import ModelFingerprint
from foreknow.errors import ModelError
from foreknow.models.adapter import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHT_NAMES, LoraAdapter
from foreknow.models.config_fields import extract_fields, get_quantization_config
from foreknow.models.ouro import OURO_MODEL_TYPE, OuroConfig, OuroForCausalLM
from foreknow.models.weights import (
    WeightFiles,
    WeightHashes,
    check_no_other_weights,
    check_not_gguf,
    check_quantization_method,
    find_dropped_tensors,
    has_quantized_layers,
    resolve_weight_files,
)
from foreknow.prompts.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_METADATA_PATTERNS = ("*.json", "*.txt", "*.jinja", "*.model")
SINGLE_DEVICE_ADVICE = (
    "foreknow runs a model on one device, and doesn't split it across GPUs. For a model that is too large, use a "
    "bitsandbytes 4-bit checkpoint or --device cpu. For one replica on each GPU, use --workers"
)


class Checkpoint:
    """A decoder-only model's files, config and tokenizer. The model itself is instantiated by `load_model`.

    Args:
        model: A local directory, or a Hugging Face Hub ID, which is downloaded. It may hold a LoRA adapter.
        revision: The Hub revision; ignored for a local directory.
        trust_remote_code: Whether to download and run the repository's Python code.

    Attributes:
        directory: The directory of the config and the weights; for an adapter, that of its base model.

    Raises:
        ModelError: The files are missing, unreadable or unsupported.
    """

    def __init__(self, model: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        is_local = is_local_path(model)
        self.trust_remote_code = trust_remote_code
        try:
            model_directory = resolve_model_directory(model, revision, trust_remote_code)
            self._adapter = LoraAdapter(model_directory) if _is_adapter_directory(model_directory) else None
            self.directory = (
                _resolve_base_directory(self._adapter, trust_remote_code) if self._adapter else model_directory
            )
            check_no_other_weights(self.directory)
            config_dict = PreTrainedConfig.get_config_dict(self.directory)[0]
            self._weight_paths = resolve_weight_files(self.directory, config_dict.get("transformers_weights"))
            if missing_names := [file.name for file in self._weight_paths if not file.is_file()]:
                check_not_gguf(file.name for file in self.directory.iterdir())
                raise FileNotFoundError(f"the weight file {missing_names[0]} is missing")
            # This is stored in probe files, which are shared, and `_name_or_path` can be a private path.
            public_fields = {name: value for name, value in config_dict.items() if not name.startswith("_")}
            self.config_json = json.dumps(public_fields)
            self.config = _load_config(self.directory, config_dict, trust_remote_code)
            has_own_tokenizer = (model_directory / "tokenizer_config.json").is_file()  # An adapter may have none.
            tokenizer_directory = model_directory if has_own_tokenizer else self.directory
            self.tokenizer = Tokenizer(tokenizer_directory, self.config, trust_remote_code)
        except Exception as error:
            source = "directory" if is_local else "repository"
            raise ModelError(f"Can't open the model {source} {model}: {error}", "model") from error
        if self.config.is_encoder_decoder:
            raise ModelError(f"{model} is an encoder-decoder model; only decoder-only models are supported", "model")
        self.name = str(model_directory) if is_local else model
        self.revision = None if is_local else model_directory.name

    @property
    def is_quantized(self) -> bool:
        """Whether the stored weights are quantized."""
        return get_quantization_config(self.config) is not None

    @property
    def max_model_length(self) -> int:
        """The context length: the limit on prompt tokens plus output tokens."""
        return int(getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**31)

    @cached_property
    def _hashed_weights(self) -> tuple[list[WeightFiles], WeightHashes]:
        files = WeightFiles(self._weight_paths)
        if not self._adapter:
            return [files], files.load_hashes()
        adapter_files = WeightFiles([self._adapter.weight_path])
        return [files, adapter_files], self._adapter.combine_hashes(files.load_hashes(), adapter_files.load_hashes())

    @property
    def weight_hashes(self) -> WeightHashes:
        return self._hashed_weights[1]

    def check_weights_unchanged(self) -> None:
        """Raise `ModelError` if the weight files changed since they were hashed. Hashes them if necessary.

        A loaded model may read its memory-mapped files later, so call this before storing anything derived from it.
        """
        for files in self._hashed_weights[0]:
            files.check_unchanged()

    @cached_property
    def fingerprint(self) -> ModelFingerprint:
        return ModelFingerprint(
            weights=self.weight_hashes.values,
            tokenizer=xxhash.xxh3_128_hexdigest(json.dumps(self.tokenizer.get_fingerprint_data()).encode()),
            chat_template=xxhash.xxh3_128_hexdigest(self.tokenizer.effective_template.encode()),
        )

    @cached_property
    def legacy_fingerprint(self) -> ModelFingerprint:
        """The fingerprint over every file that matches a weight pattern, whether or not transformers loads it.

        Probes without `ModelIdentity.config`, and the answers stored with them, record this fingerprint.
        """
        for pattern in _WEIGHT_PATTERNS:
            if matching_files := set(self.directory.glob(pattern)):
                break
        if matching_files > set(self._weight_paths) and not self._adapter:
            with suppress(ModelError):  # No fingerprint can have been stored for a directory with an unreadable file.
                weights_hash = WeightFiles(matching_files).load_hashes().values
                return self.fingerprint.model_copy(update={"weights": weights_hash})
        return self.fingerprint

    @cached_property
    def architecture_hash(self) -> str:
        """A hash of what affects activations but is not in `fingerprint`: the config and the weight layout."""
        parts = self.config.model_type, extract_fields(type(self.config), self.config_json), self.weight_hashes.layout
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    def load_model(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        """Load the model in eval mode with gradients disabled.

        Raises:
            ModelError: Tensors are missing or ignored, the files changed since they were hashed, the quantization
                format can't be loaded, or the model doesn't fit on `device`.
        """
        self.check_weights_unchanged()
        model = self._instantiate_model(device, dtype)
        self.check_weights_unchanged()
        return model

    def _instantiate_model(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        if self.config.model_type != OURO_MODEL_TYPE:
            return self._load_pretrained(AutoModelForCausalLM, device, dtype)
        if self.trust_remote_code and hasattr(self.config, "auto_map"):
            try:
                model = self._load_pretrained(AutoModelForCausalLM, device, dtype)
                model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
                return model
            except Exception as error:  # Code for another transformers version can raise anything.
                logger.warning("Ouro's remote code failed; falling back to the built-in implementation (%s)", error)
        return self._load_pretrained(OuroForCausalLM, device, dtype)

    def _load_pretrained(self, model_class: Any, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        try:
            check_quantization_method(self.config)
            model, loading_info = model_class.from_pretrained(
                self.directory,
                dtype=dtype,
                # A quantizer selects kernels by device, and may default to a GPU. `device_map` requires accelerate.
                device_map=device if self.is_quantized and is_accelerate_available() else None,
                trust_remote_code=self.trust_remote_code,
                use_kernels=False,  # The default may substitute Hub kernels, which no probe was validated with.
                output_loading_info=True,
            )
            if missing_names := loading_info["missing_keys"]:  # transformers would initialize them randomly
                raise ValueError(f"the checkpoint is missing tensors, such as {min(missing_names)}")
            if dropped_names := find_dropped_tensors(model, loading_info["unexpected_keys"]):
                raise ValueError(
                    f"transformers ignores {len(dropped_names)} of the layers' tensors, such as {dropped_names[0]}, "
                    "and would run a different model. Use an unquantized checkpoint whose config.json matches its "
                    "weights"
                )
            model = model.to(device)
            if self._adapter:  # Merging into quantized weights would round away much of the adapter.
                model = self._adapter.apply_to_model(model, should_merge=not has_quantized_layers(model))
            loaded_model: PreTrainedModel = model.eval().requires_grad_(False)
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{self.name} doesn't fit in the free memory of {device}. {SINGLE_DEVICE_ADVICE}", "model"
            ) from error
        except Exception as error:
            raise ModelError(f"Can't load the model {self.name}: {error}", "model") from error
        return loaded_model


def is_local_path(model: str) -> bool:
    """Return whether `model` is a path rather than a Hub ID. A mistyped path counts if it can't be a Hub ID."""
    return model.startswith((".", "~")) or Path(model).is_absolute() or Path(model).is_dir()


def resolve_model_directory(model: str, revision: str | None = None, include_code: bool = False) -> Path:
    """Return the directory of `model`, which is downloaded if it is a Hub ID."""
    if not Path(model).is_dir():
        check_not_gguf([model])
    if is_local_path(model):
        return Path(model).expanduser().resolve(strict=True)
    return _download_snapshot(model, revision, include_code)


def _is_adapter_directory(directory: Path) -> bool:
    """Return whether `directory` has an adapter and no model weights. `check_no_other_weights` rejects both at once."""
    return (directory / ADAPTER_CONFIG_NAME).is_file() and not _has_model_weights(directory)


def _has_model_weights(directory: Path) -> bool:
    return all(file.is_file() for file in resolve_weight_files(directory))


def _resolve_base_directory(adapter: LoraAdapter, include_code: bool) -> Path:
    try:
        return resolve_model_directory(adapter.base_model, adapter.base_revision, include_code)
    except Exception as error:
        raise ValueError(
            f"can't open {adapter.base_model}, the base_model_name_or_path in its {ADAPTER_CONFIG_NAME}: {error}"
        ) from error


def _load_config(directory: Path, config_dict: dict[str, Any], trust_remote_code: bool) -> PreTrainedConfig:
    model_type = config_dict.get("model_type")
    if model_type == OURO_MODEL_TYPE:
        return OuroConfig.from_dict(config_dict)
    if "auto_map" in config_dict and model_type not in CONFIG_MAPPING and not trust_remote_code:
        raise ValueError("it requires custom Python code. If you trust that code, add --trust-remote-code")
    config: PreTrainedConfig = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
    return config


def _download_snapshot(repo_id: str, revision: str | None, include_code: bool) -> Path:
    """Download the repository's top-level metadata and its weights in one format. Return the snapshot directory."""
    code_patterns = ["*.py"] if include_code else []
    for weight_pattern, adapter_name in zip(_WEIGHT_PATTERNS, ADAPTER_WEIGHT_NAMES, strict=True):
        patterns = [*_METADATA_PATTERNS, *code_patterns, weight_pattern, adapter_name]
        directory = _download_files(repo_id, revision, patterns)
        if _has_model_weights(directory) or (directory / adapter_name).is_file():
            return directory
    with suppress(CachedRepoTreeNotFoundError):
        check_not_gguf(file.path for file in get_cached_repo_tree(repo_id, revision=directory.name))
    return directory


def _download_files(repo_id: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the top-level files that match `patterns`. A commit whose files are all cached needs no network."""
    download = partial(snapshot_download, repo_id, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
    if revision:
        with suppress(CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
            get_cached_repo_tree(repo_id, revision=revision)  # Without the listing, a partial snapshot would pass.
            directory = Path(download(local_files_only=True))
            if directory.name == revision:  # Unlike a commit, a branch can move.
                return directory
    return Path(download())
