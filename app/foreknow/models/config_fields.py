"""Compares the fields of two `config.json` files that affect a model's output.

Both are parsed by the installed transformers, so a renamed key or a new default affects both equally.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

# Metadata, options for training or generation, and fields whose effect the weights determine.
_IGNORED_FIELDS = re.compile(
    r"use_cache|cache_implementation|tie_word_embeddings|pretraining_tp|gradient_checkpointing|output_router_logits"
    r"|initializer_\w+|\w*(dropout|pdrop)\w*|\w+_loss_coef|\w+_token_id"
)
_BASE_FIELDS = {field.name for field in dataclasses.fields(PreTrainedConfig)}  # dtype, architectures, id2label...
# transformers reads these from any config. Other keys that the config class doesn't declare are third-party metadata.
_UNDECLARED_FIELDS = {"attention_chunk_size", "is_causal", "layer_types", "per_layer_config", "sliding_window"}
_QUANTIZATION_KEY = "quantization_config"


def extract_fields(config_class: type[PreTrainedConfig], config_json: str) -> dict[str, Any]:
    """Return the text model's fields that affect its output, by dotted name. Null fields are omitted."""
    config = config_class.from_dict(json.loads(config_json))
    text_config = config.get_text_config()
    fields = dict(_flatten_fields(_select_fields(text_config) | {_QUANTIZATION_KEY: get_quantization_config(config)}))
    # With other RoPE types, `max_position_embeddings` only limits the prompt length.
    if not any(name.endswith("rope_type") and value in ("dynamic", "longrope") for name, value in fields.items()):
        fields.pop("max_position_embeddings", None)
    # `type` is the former name of `rope_type`, and transformers retains both.
    return {name: value for name, value in fields.items() if not re.fullmatch(r"rope_parameters.*\.type", name)}


def get_quantization_config(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Return the `quantization_config` of the model or of its text model, or None if the weights are unquantized."""
    quantization: dict[str, Any] | None = getattr(config, _QUANTIZATION_KEY, None)
    return quantization or getattr(config.get_text_config(), _QUANTIZATION_KEY, None)


def describe_changes(config_class: type[PreTrainedConfig], expected_json: str, actual_json: str) -> list[str]:
    """Return a phrase such as `hidden_act is "gelu", expected "silu"` for each field that differs.

    `config_class` is the class of `actual_json`. If `model_type` differs, only that field is reported.
    """
    expected, actual = ({"model_type": json.loads(text).get("model_type")} for text in (expected_json, actual_json))
    if expected == actual:
        expected, actual = (extract_fields(config_class, text) for text in (expected_json, actual_json))
    # Saving a quantized model writes out its quantizer's defaults, so compare only the keys present in both.
    names = {
        name for name in expected | actual if not name.startswith(_QUANTIZATION_KEY) or name.endswith("quant_method")
    }
    return [
        f"{name} is {json.dumps(actual.get(name))}, expected {json.dumps(expected.get(name))}"
        for name in sorted(names | (expected.keys() & actual.keys()))
        if actual.get(name) != expected.get(name)
    ]


def _select_fields(config: PreTrainedConfig) -> dict[str, Any]:
    # A config class in remote code declares its fields as constructor parameters.
    declared = {field.name for field in dataclasses.fields(config)} | {*inspect.signature(type(config)).parameters}
    names = (declared | _UNDECLARED_FIELDS) - _BASE_FIELDS
    fields = {}
    for name, value in config.to_dict().items():
        if name in names and not _IGNORED_FIELDS.fullmatch(name):
            attribute = vars(config).get(name)
            fields[name] = _select_fields(attribute) if isinstance(attribute, PreTrainedConfig) else value
    return fields


def _flatten_fields(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_fields(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value
