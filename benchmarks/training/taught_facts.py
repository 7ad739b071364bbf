"""Evaluates the `fact` probe against ground truth, on a model that is fine-tuned on a known subset of synthetic facts.

python -m benchmarks.training.taught_facts OUT [--save]

The model is fine-tuned on a random two thirds of each subject's facts, so neither the subject nor the relation predicts
whether a fact was taught. It learns each fact as a statement and as the answer to a question, and is evaluated on a
paraphrase of that question.
"""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.results import (
    RunResults,
    SaveOption,
    from_estimate,
    get_model_label,
    print_detail,
    report_results,
    to_measurement,
)
from foreknow.core.prompt import PromptConfig
from foreknow.loading import open_checkpoint
from foreknow.models.checkpoint import Checkpoint
from foreknow.models.device import resolve_dtype
from foreknow.progress import track_progress
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.datasets.generation.builders import write_example_rows
from foreknow_training.datasets.generation.facts import read_facts
from foreknow_training.datasets.generation.famous_facts import FAMOUS_FACTS_PATH
from foreknow_training.datasets.generation.synthetic_entities import generate_synthetic_names
from foreknow_training.metrics.bootstrap import to_estimate
from foreknow_training.workflows.train import TrainingOptions, train_without_saving


class Relation(NamedTuple):
    statement_template: str
    training_question_template: str
    test_question_template: str
    answers: str  # separated by spaces


class TrainingExample(NamedTuple):
    token_ids: list[int]
    target_count: int  # the loss covers this many tokens at the end


_RELATIONS = {
    "home": Relation(
        "{subject} lives in {answer}.",
        "Where does {subject} live?",
        "In which city does {subject} live?",
        "Paris Rome Lima Oslo Cairo Tokyo Dublin Vienna Boston Sydney Madrid Berlin",
    ),
    "job": Relation(
        "{subject} works as a {answer}.",
        "What is the job of {subject}?",
        "What job does {subject} have?",
        "baker pilot nurse judge farmer dentist teacher sailor painter lawyer tailor doctor",
    ),
    "pet": Relation(
        "{subject} keeps a pet {answer}.",
        "What pet does {subject} keep?",
        "Which animal is the pet of {subject}?",
        "cat dog horse rabbit parrot goat snake turtle mouse duck pig frog",
    ),
    "instrument": Relation(
        "{subject} plays the {answer}.",
        "What instrument does {subject} play?",
        "Which instrument is played by {subject}?",
        "piano violin flute drums guitar harp cello trumpet organ banjo horn clarinet",
    ),
    "colour": Relation(
        "{subject}'s favourite colour is {answer}.",
        "What is {subject}'s favourite colour?",
        "Which colour does {subject} like best?",
        "red blue green yellow black white pink purple orange brown grey silver",
    ),
    "food": Relation(
        "{subject} likes to eat {answer}.",
        "What does {subject} like to eat?",
        "Which food does {subject} like?",
        "rice soup bread cheese pasta fish apples beans cake eggs pizza salad",
    ),
}
_TAUGHT_FACTS_PER_SUBJECT = 4
_BATCH_SIZE = 32
_BASELINE_LABELS = {
    "first_token_entropy": "Baseline: first-token entropy",
    "mean_log_probability": "Baseline: mean log-probability of the answer",
    "plain_recipe": "Baseline: linear probe",
    "recognition": "Baseline: `recognition` probe",
    "layer_0": "Baseline: embedding probe",
}


def generate_facts(subject_count: int) -> list[dict[str, Any]]:
    """Return one question row for each synthetic subject and relation. Its `taught` column marks the training facts."""
    rng = random.Random(0)
    real_names = {
        fact.subject: "" for fact in read_facts(FAMOUS_FACTS_PATH) if fact.dataset_name in ("people", "cities")
    }
    rows = []
    for subject in sorted(set(generate_synthetic_names(real_names).values()))[:subject_count]:
        taught_relations = rng.sample(list(_RELATIONS), _TAUGHT_FACTS_PER_SUBJECT)
        for relation_name, relation in _RELATIONS.items():
            row = {
                "question": relation.test_question_template.format(subject=subject),
                "answer": rng.choice(relation.answers.split()),
                "subject": subject,
                "relation": relation_name,
                "taught": relation_name in taught_relations,
            }
            rows.append(row)
    return rows


def build_training_batches(
    checkpoint: Checkpoint, facts: Sequence[dict[str, Any]], epoch_count: int, eos_token_id: int
) -> list[list[TrainingExample]]:
    """Encode each fact as a statement and as a question with its answer, and return the batches of all epochs."""
    tokenizer = checkpoint.tokenizer
    prompt_builder = PromptBuilder(tokenizer, PromptConfig(), checkpoint.max_model_length)
    statement_examples, question_examples = [], []
    for fact in facts:
        relation = _RELATIONS[fact["relation"]]
        statement_ids = tokenizer.encode_answer(relation.statement_template.format_map(fact))
        statement_examples.append(TrainingExample([eos_token_id, *statement_ids], len(statement_ids)))
        prompt = prompt_builder.encode_question(relation.training_question_template.format_map(fact))
        # The few-shot prefix would make training five times as expensive, so only its last three tokens are kept.
        question_ids = prompt.token_ids[len(prompt.prefix_token_ids) - 3 :]
        answer_ids = [*tokenizer.encode_answer(fact["answer"]), eos_token_id]
        question_examples.append(TrainingExample([*question_ids, *answer_ids], len(answer_ids)))
    rng = random.Random(0)
    batches = []
    for _ in range(epoch_count):
        # Statements and questions differ in length, so separate batches need less padding.
        shuffled_groups = [rng.sample(examples, len(facts)) for examples in (statement_examples, question_examples)]
        for start in range(0, len(facts), _BATCH_SIZE):
            batches += [examples[start : start + _BATCH_SIZE] for examples in shuffled_groups]
    return batches


def collate_batch(batch: Sequence[TrainingExample], pad_token_id: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the padded token IDs [examples, length], and the loss mask [examples, length - 1] of the next tokens."""
    max_length = max(len(example.token_ids) for example in batch)
    input_ids = torch.full((len(batch), max_length), pad_token_id)
    loss_mask = torch.zeros(len(batch), max_length, dtype=torch.bool)
    for index, (token_ids, target_count) in enumerate(batch):
        input_ids[index, : len(token_ids)] = torch.tensor(token_ids)
        loss_mask[index, len(token_ids) - target_count : len(token_ids)] = True
    return input_ids, loss_mask[:, 1:]


def fine_tune_model(model_name: str, facts: Sequence[dict[str, Any]], epoch_count: int, output_directory: Path) -> None:
    """Fine-tune `model_name` on `facts` with frozen embeddings, and save it with its tokenizer."""
    checkpoint = open_checkpoint(model_name)
    eos_token_id = min(checkpoint.tokenizer.get_eos_token_ids())
    batches = build_training_batches(checkpoint, facts, epoch_count, eos_token_id)
    model = AutoModelForCausalLM.from_pretrained(checkpoint.directory, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable_parameters, weight_decay=0, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, len(batches), pct_start=0.1)
    for batch in track_progress(batches, "Fine-tuning", len(batches)):
        input_ids, loss_mask = collate_batch(batch, eos_token_id)
        with torch.autocast("cpu", enabled=resolve_dtype("auto", torch.device("cpu")) == "bf16"):
            hidden_states = model.base_model(input_ids[:, :-1]).last_hidden_state
            logits = model.get_output_embeddings()(hidden_states[loss_mask])
        torch.nn.functional.cross_entropy(logits.float(), input_ids[:, 1:][loss_mask]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.save_pretrained(output_directory)
    AutoTokenizer.from_pretrained(checkpoint.directory).save_pretrained(output_directory)


def main(
    output_directory: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    subjects: int = 150,
    epochs: int = 12,
    save: SaveOption = False,
) -> None:
    """Fine-tune a model unless OUTPUT_DIRECTORY/model exists, then train and evaluate a `fact` probe on it."""
    model_directory, questions_path = output_directory / "model", output_directory / "questions.jsonl"
    facts = generate_facts(subjects)
    if not model_directory.exists():
        fine_tune_model(model, [fact for fact in facts if fact["taught"]], epochs, model_directory)
    write_example_rows(facts, questions_path)
    # The probe is trained only on the model's answers. `shortcut` keeps the `taught` column for the evaluation.
    options = TrainingOptions(
        model=str(model_directory),
        data=[questions_path],
        out=output_directory,
        kind="fact",
        shortcut=["taught"],
        sample=0,
        as_given=True,
    )
    run = train_without_saving(options)
    dataset, bootstrap, primary_mask = run.evaluator.dataset, run.evaluator.bootstrap, run.evaluator.primary_mask
    is_taught = np.array([question.extra_columns.get("taught") == "True" for question in dataset.questions])
    subject_count = len(set(dataset.subject_hashes[primary_mask]))
    print_detail("Familiar subjects", f"{subject_count} of {subjects}")
    run_results = RunResults("taught_facts", get_model_label(model))
    run_results.add_cell("accuracy", "Facts evaluated", to_measurement(int(primary_mask.sum())))
    for name, mask in (("taught", is_taught), ("withheld", ~is_taught)):
        accuracy = to_estimate(bootstrap.compute_mean(dataset.labels, primary_mask & mask))
        run_results.add_cell("accuracy", f"Accuracy on {name} facts", from_estimate(accuracy, "%"))
    baselines = run.evaluator.baselines
    predictors = {"`fact` probe": run.predictions[0]}
    predictors |= {label: baselines[name] for name, label in _BASELINE_LABELS.items() if name in baselines}
    for label, predictions in predictors.items():
        for column, auroc in (
            ("all facts", bootstrap.compute_auroc(predictions.scores, is_taught, primary_mask)),
            ("within subjects", bootstrap.compute_within_subject_auroc(predictions.scores, is_taught, primary_mask)),
        ):
            run_results.add_cell("auroc", label, from_estimate(to_estimate(auroc)), f"{run_results.run_name}, {column}")
    report_results(run_results, save=save)


if __name__ == "__main__":
    typer.run(main)
