"""ByteDance's Ouro, implemented with Llama's modules, because its remote code was written for transformers 4.

It differs from Llama in two ways: each block also normalizes the outputs of its attention and its MLP, and the layer
stack runs `total_ut_steps` times, with the final norm after each loop. It has no KV cache; the packed runner supplies
one. It isn't registered with transformers' auto classes, which would then ignore the remote code process-wide.
"""

from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaRMSNorm

OURO_MODEL_TYPE = "ouro"


class OuroConfig(LlamaConfig):
    model_type = OURO_MODEL_TYPE
    total_ut_steps: int = 4


class OuroForCausalLM(LlamaForCausalLM):
    config_class = OuroConfig

    def __init__(self, config: OuroConfig) -> None:
        threshold = getattr(config, "early_exit_threshold", None)
        if getattr(config, "early_exit_step", None) is not None or (threshold is not None and threshold < 1):
            raise ValueError(
                "Ouro's early exit is unsupported; remove early_exit_step and early_exit_threshold from config.json"
            )
        if getattr(config, "use_sliding_window", False):
            raise ValueError("Ouro with use_sliding_window=true is not supported")
        super().__init__(config)
        self.model.early_exit_gate = nn.Linear(config.hidden_size, 1)  # unused, but present in the checkpoint
        for block in self.model.layers:
            for sublayer_name, norm_name in (("self_attn", "input_layernorm_2"), ("mlp", "post_attention_layernorm_2")):
                block.add_module(norm_name, LlamaRMSNorm(config.hidden_size, config.rms_norm_eps))
                _register_output_norm(block.get_submodule(sublayer_name), block.get_submodule(norm_name))
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        model = self.model
        hidden_states = model.embed_tokens(input_ids)
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        mask = create_causal_mask(self.config, hidden_states, None, None, position_ids)
        position_embeddings = model.rotary_emb(hidden_states, position_ids)
        for _loop in range(self.config.total_ut_steps):
            for block in model.layers:
                hidden_states = block(
                    hidden_states,
                    attention_mask=mask,
                    position_embeddings=position_embeddings,
                    position_ids=position_ids,
                )
            hidden_states = model.norm(hidden_states)
        logit_indices = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutputWithPast(logits=self.lm_head(hidden_states[:, logit_indices]))


def _register_output_norm(sublayer: nn.Module, norm: nn.Module) -> None:
    """Apply `norm` to the output of `sublayer`, through a forward hook."""

    def normalize_output(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        return norm(output) if torch.is_tensor(output) else (norm(output[0]), *output[1:])

    sublayer.register_forward_hook(normalize_output)
