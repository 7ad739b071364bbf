"""The questions of the speed benchmarks."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import typer

from foreknow.config import Limits
from foreknow.core.prompt import PromptConfig
from foreknow.models.checkpoint import Checkpoint
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.workflows.data_sources import load_dataset

LONG_PROMPT_TOKENS = 1000
MAX_ANSWER_TOKENS = 16


class QuestionPool:
    """Returns each question of a dataset only once, so that no result cache can affect a measurement."""

    def __init__(self, files: Sequence[Path], checkpoint: Checkpoint) -> None:
        self.questions = load_dataset(files).questions
        self.prompt_builder = PromptBuilder(checkpoint.tokenizer, PromptConfig(), Limits.max_prompt_tokens)
        self._unused_texts = (question.text for question in self.questions)

    def take_questions(self, count: int) -> list[str]:
        """Return the texts of the next `count` unused questions."""
        texts = list(islice(self._unused_texts, count))
        if len(texts) < count:
            raise typer.BadParameter(
                f"the benchmark needs more than the {len(self.questions)} questions in FILES; add files or lower --rows"
            )
        return texts

    def take_long_question(self) -> str:
        """Concatenate unused questions until their prompt has at least `LONG_PROMPT_TOKENS` tokens."""
        text = ""
        while True:
            text = f"{text} {self.take_questions(1)[0]}"
            if len(self.prompt_builder.encode_question(text).token_ids) >= LONG_PROMPT_TOKENS:
                return text
