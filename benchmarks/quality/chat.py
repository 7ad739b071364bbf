"""Measures how well the score predicts the correctness of chat answers, and how the gate handles conversations.

python -m benchmarks.quality.chat DATA [--model MODEL] [--chats FILE] [--chats-per-type N] [--questions N] [--save]
"""

import asyncio
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.baselines.first_token_entropy import compute_first_token_entropies
from benchmarks.harness.paths import BENCHMARK_DATA_DIRECTORY
from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_estimate,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
)
from benchmarks.report.schema import Cell
from benchmarks.workloads.retrieval import select_test_questions
from foreknow import Gate, GenerateResult
from foreknow.config import DEFAULT_MODEL
from foreknow.core.messages import Message
from foreknow.datafiles.questions import read_questions
from foreknow.protocol.chat_request import ChatRequest
from foreknow.service.events import collect_result
from foreknow_training.metrics.answer_matching import contains_reference, is_answer_correct
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate
from foreknow_training.metrics.types import BoolArray
from foreknow_training.model_selection.probe_dataset import hash_questions

# The suffix of the column label -> the messages before the question.
_SYSTEM_MESSAGES = {
    "": [],
    ", persona": [Message("system", "You are Pip, the cheerful guide of a quiz app. Reply in one sentence.")],
}
_MAX_ANSWER_TOKENS = 48
# By the `group` of a conversation.
_GROUP_LABELS = {
    "in_messages": "Answer is in the messages",
    "not_in_messages": "Answer is not in the messages",
    "known_follow_up": "Follow-up about a well-known fact",
    "unknown_follow_up": "Unanswerable follow-up",
    "small_talk": "Small talk",
    "small_talk_after_facts": "Small talk after factual questions",
    "task_on_text": "Task on a given text",
}
_UNANSWERABLE_GROUPS = ("not_in_messages", "unknown_follow_up")


def complete_chats(gate: Gate, chats: Sequence[Sequence[Message]], **fields: Any) -> list[GenerateResult]:
    """Run `chats` concurrently as chat completion requests that have the extra body `fields`."""

    async def gather_results() -> list[GenerateResult]:
        bodies = ({"messages": [message.to_dict() for message in chat], **fields} for chat in chats)
        states = (gate.service.input_processor.process_chat_request(ChatRequest.from_dict(body)) for body in bodies)
        return await asyncio.gather(*(collect_result(gate.service.generate_events(state)) for state in states))

    return gate.service.event_loop.run_until_complete(gather_results())


def grade_results(results: Sequence[GenerateResult], references: Sequence[Sequence[str]]) -> BoolArray:
    """Return whether each result matches its reference answers. An abstention is incorrect."""
    pairs = zip(results, references, strict=True)
    return np.array([is_answer_correct(result.answer or "", answers) for result, answers in pairs])


def evaluate_scores(gate: Gate, data_directory: Path, question_count: int, run_results: RunResults) -> None:
    """Measure how well the score and the first-token entropy predict the correctness of single-turn chat answers."""
    # A chat answer repeats its question, so a question that contains its reference answer would always be correct.
    candidates = [
        question
        for path in sorted(data_directory.glob("questions/*.jsonl"))
        for question in read_questions(path)
        if not contains_reference(question.text, question.answers)
    ]
    questions = select_test_questions(candidates, gate.probes.values())[:question_count]
    bootstrap = Bootstrap(hash_questions(questions)[0])
    all_rows = np.ones(len(questions), bool)
    prompt_builder = gate.service.registry.get_prompt_builder(gate.probes["knows"])
    for column_suffix, system_messages in _SYSTEM_MESSAGES.items():
        chats = [[*system_messages, Message("user", question.text)] for question in questions]
        results = complete_chats(gate, chats, on_unsure="answer", max_tokens=_MAX_ANSWER_TOKENS)
        is_correct = grade_results(results, [question.answers for question in questions])
        is_accepted = np.array([result.verdict == "knows" for result in results])
        scores = np.array([result.score for result in results])
        add_cell = partial(run_results.add_cell, "scores", column=run_results.run_name + column_suffix)
        add_cell("Questions", to_measurement(len(questions)))
        add_cell(
            "AUROC of the score", from_estimate(to_estimate(bootstrap.compute_auroc(scores, is_correct, all_rows)))
        )
        prompts_by_format = {"chat": [prompt_builder.encode_messages(chat) for chat in chats]}
        if not system_messages:
            prompts_by_format["probe's"] = [prompt_builder.encode_question(question.text) for question in questions]
        for prompt_format, prompts in prompts_by_format.items():
            auroc = bootstrap.compute_auroc(-compute_first_token_entropies(gate.service, prompts), is_correct, all_rows)
            label = f"Baseline: AUROC of first-token entropy on the {prompt_format} prompt"
            add_cell(label, from_estimate(to_estimate(auroc)))
        for label, flags, mask in (
            ("Error rate, ungated", ~is_correct, all_rows),
            ("Coverage", is_accepted, all_rows),
            ("Error rate, gated", ~is_correct, is_accepted),
        ):
            add_cell(label, from_estimate(to_estimate(bootstrap.compute_mean(flags, mask)), "%"))


def estimate_rate(flags: BoolArray) -> Cell:
    """Return the percentage of true `flags`, with an interval from resampling the conversations."""
    samples = Bootstrap(np.arange(len(flags))).compute_mean(flags, np.ones(len(flags), bool))
    return from_estimate(to_estimate(samples), "%")


def evaluate_conversations(gate: Gate, path: Path, chat_count: int, run_results: RunResults) -> None:
    """Measure the accuracy of each group of conversations, or its abstention rate if it has no reference answers."""
    rows = list(map(json.loads, path.read_text().splitlines()))
    for group in dict.fromkeys(row["group"] for row in rows):
        group_rows = [row for row in rows if row["group"] == group][:chat_count]
        chats = [[Message(**message) for message in row["messages"]] for row in group_rows]
        group_label = _GROUP_LABELS.get(group, group)
        if "answers" not in group_rows[0]:
            results = complete_chats(gate, chats, max_tokens=_MAX_ANSWER_TOKENS)
            has_abstained = np.array([result.answer is None for result in results])
            direction = "higher" if group in _UNANSWERABLE_GROUPS else "lower"
            label = f"{group_label}: abstention rate ({direction} is better)"
            run_results.add_cell("conversations", label, estimate_rate(has_abstained))
            continue
        for mode, fields in (("gated", {}), ("ungated", {"on_unsure": "answer"})):
            results = complete_chats(gate, chats, max_tokens=_MAX_ANSWER_TOKENS, **fields)
            is_answered = np.array([result.answer is not None for result in results])
            is_correct = grade_results(results, [row["answers"] for row in group_rows])
            run_results.add_cell("conversations", f"{group_label}: accuracy, {mode}", estimate_rate(is_correct))
            print_detail(f"{group_label}: incorrect, {mode}", estimate_rate(is_answered & ~is_correct))


def main(
    data_directory: Path,
    model: str = DEFAULT_MODEL,
    chats: Path = BENCHMARK_DATA_DIRECTORY / "chats.jsonl",
    chats_per_type: int = 40,
    questions: int = 400,
    save: SaveOption = False,
) -> None:
    """Evaluate the conversations in --chats, then --questions single-turn questions from DATA_DIRECTORY."""
    run_results = RunResults("chat", get_model_label(model))
    with Gate(model) as gate:
        evaluate_conversations(gate, chats, chats_per_type, run_results)
        if questions:
            evaluate_scores(gate, data_directory, questions, run_results)
        report_results(run_results, save=save, dtype=gate.service.backend.model_info.dtype)


if __name__ == "__main__":
    typer.run(main)
