"""The baseline that a user would write with transformers alone."""

from collections.abc import Sequence
from typing import Any

import torch

from foreknow.config import Limits
from foreknow.core.prompt import PromptConfig
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import LOAD_DTYPES, resolve_device, resolve_dtype
from foreknow.prompts.builder import PromptBuilder


class TransformersBaseline:
    """Runs the full prompt through every layer, one request at a time, with no prefix cache."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._device = resolve_device(device)
        self._model: Any = checkpoint.load_model(self._device, LOAD_DTYPES[resolve_dtype("auto", self._device)])
        self._prompt_builder = PromptBuilder(checkpoint.tokenizer, PromptConfig(), Limits.max_prompt_tokens)

    def score_questions(self, questions: Sequence[str]) -> None:
        """Compute the hidden states and next-token logits that a probe would read, and discard them."""
        for question in questions:
            self._model(self._encode_question(question), output_hidden_states=True, logits_to_keep=1).logits.cpu()

    def _encode_question(self, question: str) -> torch.Tensor:
        return torch.tensor([self._prompt_builder.encode_question(question).token_ids], device=self._device)
