"""Measures the time, peak memory and disk usage of `foreknow train` at the hidden size of SmolLM2-1.7B. Requires Linux.

python -m benchmarks.training.memory TOKENIZER WORK_DIRECTORY [--rows 10000 --rows 100000] [--save]

The model has few parameters and random weights, so the measurement covers the training pipeline and not the model.
It has enough layers for every stored depth to be distinct, so more layers would add only time.
"""

import json
import os
import random
import subprocess
import time
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    report_results,
    to_measurement,
)
from benchmarks.harness.servers import FOREKNOW_EXECUTABLE
from foreknow.core.prompt import PromptConfig
from foreknow.models.checkpoint import Checkpoint
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.extractor import DECODING_CONFIG, ActivationExtractor, ModelAnswers
from foreknow_training.kinds import TRAINING_KINDS
from foreknow_training.workflows.data_sources import load_dataset

_VOCABULARY_SIZE = 600
_MODEL_CONFIG = {
    "hidden_size": 2048,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "head_dim": 8,
    "num_hidden_layers": 8,
    "vocab_size": _VOCABULARY_SIZE,
}
_WORDS = ("who", "what", "is", "the", "of", "in", "was", "year", "city", "film", "book", "river", "king", "song")


def save_random_model(tokenizer_name: str, model_directory: Path) -> None:
    base_tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    base_tokenizer.train_new_from_iterator([" ".join(_WORDS)], _VOCABULARY_SIZE).save_pretrained(model_directory)
    AutoModelForCausalLM.from_config(LlamaConfig.from_dict(_MODEL_CONFIG)).save_pretrained(model_directory)


def write_questions(path: Path, question_count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for index in range(question_count):
            question = f"{' '.join(rng.choices(_WORDS, k=4)).capitalize()} {index}?"
            row = {"question": question, "answer": "yes", "relation": index % 50, "set": index % 5}
            print(json.dumps(row), file=file)


def write_synthetic_answers(model_directory: Path, questions_path: Path, output_directory: Path) -> None:
    """Write an answers.jsonl for the run to resume from, since a random model would answer nothing correctly."""
    extractor = ActivationExtractor(Checkpoint(str(model_directory)), PromptConfig(), output_directory, "cpu", "auto")
    setup_digest = compute_digest(extractor.model_and_prompt, DECODING_CONFIG)
    rng = random.Random(0)
    with (output_directory / "answers.jsonl").open("w") as file:
        for question in TRAINING_KINDS["knows"].augment_questions(load_dataset([questions_path]).questions):
            correct_probability = 0.7 if "city" in question.text else 0.2
            answer = "yes" if rng.random() < correct_probability else "no"
            entry = ModelAnswers(
                question=compute_digest(extractor.prompt_builder.normalize_question(question.text)),
                setup=setup_digest,
                answers=[answer] * 6,
                tokens=2,
                log_probability=-1,
                entropy=1,
            )
            print(entry.model_dump_json(), file=file)


def main(
    tokenizer: str,
    work_directory: Path,
    rows: Annotated[list[int] | None, typer.Option(help="Question count; repeatable. Default: 10000, 100000.")] = None,
    save: SaveOption = False,
) -> None:
    """Run `foreknow train` on synthetic data in WORK_DIRECTORY, once for each --rows."""
    model_directory = work_directory / "model"
    save_random_model(tokenizer, model_directory)
    run_results = RunResults("training_memory", "Random model")
    for question_count in rows or (10_000, 100_000):
        questions_path = work_directory / f"{question_count}.jsonl"
        output_directory = work_directory / str(question_count)
        write_questions(questions_path, question_count)
        write_synthetic_answers(model_directory, questions_path, output_directory)
        arguments = ["train", "--model", model_directory, "--data", questions_path, "--out", output_directory]
        start_time = time.monotonic()
        process = subprocess.Popen([FOREKNOW_EXECUTABLE, *map(str, arguments)], stdout=subprocess.DEVNULL)
        _, wait_status, usage = os.wait4(process.pid, 0)
        if wait_status:
            raise typer.Exit(1)
        elapsed_seconds = time.monotonic() - start_time
        column = f"{question_count:,} questions"
        run_results.add_cell("memory", "Peak memory", to_measurement(usage.ru_maxrss * 1024 / 1e9, " GB"), column)
        disk_bytes = sum(path.stat().st_size for path in output_directory.rglob("*"))
        run_results.add_cell("memory", "Disk usage", to_measurement(disk_bytes / 1e9, " GB"), column)
        run_results.add_cell("memory", "Time", to_measurement(elapsed_seconds, " s"), column)
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
