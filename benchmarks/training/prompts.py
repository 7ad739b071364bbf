"""Compares prompts by the accuracy of the greedy answer and by how often it is short. Uses no held-out subject.

python -m benchmarks.training.prompts MODEL FILE... [--rows N]

The comparison serves to choose the default prompt, so it is not saved to the results page.
"""

from contextlib import closing
from pathlib import Path

import typer

from benchmarks.harness.results import (
    from_proportion,
    print_detail,
    print_table,
)
from benchmarks.report.schema import TableCells
from foreknow.backends.batch import run_batch
from foreknow.backends.pytorch.backend import PyTorchBackend
from foreknow.config import DEFAULT_MAX_TOKENS, Limits
from foreknow.core.prompt import PromptConfig
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.event_loop import EventLoopThread
from foreknow.loading import open_checkpoint
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.datasets.keys import is_held_out
from foreknow_training.metrics.answer_matching import is_answer_correct
from foreknow_training.workflows.data_sources import load_dataset

_MAX_SHORT_ANSWER_WORDS = 5
_TERSE_SYSTEM_PROMPT = "Answer with only the answer, in as few words as possible."
_EXPERT_SYSTEM_PROMPT = "You are an expert on general knowledge. Reply to each question with just the correct answer."
_FEW_SHOT_EXAMPLES = PromptConfig().examples
_PROMPT_CONFIGS = {
    "terse, no examples": PromptConfig(system=_TERSE_SYSTEM_PROMPT, examples=()),
    "terse, two examples": PromptConfig(system=_TERSE_SYSTEM_PROMPT, examples=_FEW_SHOT_EXAMPLES[:2]),
    "terse, four examples": PromptConfig(system=_TERSE_SYSTEM_PROMPT, examples=_FEW_SHOT_EXAMPLES),
    "expert, four examples": PromptConfig(system=_EXPERT_SYSTEM_PROMPT, examples=_FEW_SHOT_EXAMPLES),
}


def generate_greedy_answers(backend: PyTorchBackend, prompt_builder: PromptBuilder, texts: list[str]) -> list[str]:
    """Return the greedy answer to each of `texts`, in their order."""
    requests = (
        EngineRequest(
            prompt_builder.encode_question(text),
            sampling_params=(SamplingParams(),),
            max_tokens=DEFAULT_MAX_TOKENS,
        )
        for text in texts
    )
    with closing(EventLoopThread()) as event_loop:
        outputs = dict(run_batch(backend, requests, event_loop))
    return [outputs[index].completions[0].text for index in range(len(texts))]


def main(model: str, files: list[Path], rows: int = 800) -> None:
    """Evaluate each prompt on the first --rows training questions of FILES."""
    questions = [question for question in load_dataset(files).questions if not is_held_out(question)][:rows]
    checkpoint = open_checkpoint(model)
    cells: TableCells = {}
    with closing(PyTorchBackend(checkpoint, "auto", "auto")) as backend:
        for name, prompt_config in _PROMPT_CONFIGS.items():
            prompt_builder = PromptBuilder(checkpoint.tokenizer, prompt_config, Limits().max_prompt_tokens)
            answers = generate_greedy_answers(backend, prompt_builder, [question.text for question in questions])
            is_correct = [
                is_answer_correct(answer, question.answers) for answer, question in zip(answers, questions, strict=True)
            ]
            is_short = [len(answer.split()) <= _MAX_SHORT_ANSWER_WORDS for answer in answers]
            cells[name] = {"Accuracy": from_proportion(is_correct), "Short answers": from_proportion(is_short)}
            print_detail(name, cells[name]["Accuracy"])
    print_table(f"{len(questions)} questions", "Prompt", cells)


if __name__ == "__main__":
    typer.run(main)
