"""The truth study: truth probes on HaluEval, where answer length is a confounder, and on minimal pairs."""

from dataclasses import replace
from itertools import batched, compress
from pathlib import Path

import numpy as np

from foreknow.core.features import ActivationSite
from foreknow.datafiles.questions import read_statements
from foreknow_training.datasets.generation.builders import generate_questions, generate_statements, write_example_rows
from foreknow_training.datasets.generation.facts import FactTemplateSet, has_negation, read_facts, read_template_records
from foreknow_training.datasets.generation.famous_facts import FAMOUS_FACTS_PATH, FAMOUS_TEMPLATES_PATH
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.estimators.linear_probe import fit_site
from foreknow_training.extraction.loop_passes import count_passes, list_layer_indices
from foreknow_training.metrics.bootstrap import Bootstrap
from foreknow_training.metrics.types import BoolArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import ProbeDataset
from foreknow_training.studies.findings import (
    StudySection,
    compute_recipe_aurocs,
    get_held_out_metrics,
    write_study_report,
)
from foreknow_training.studies.labeling import open_graded_dataset
from foreknow_training.workflows.train import TrainingOptions

_PCA_COMPONENT_COUNT = 50
_PUBLISHED_AUROCS_BY_PASS = ("0.79", "0.98", "0.99", "0.99")


def run_truth_study(data_directory: Path, options: TrainingOptions, pair_count: int) -> None:
    """Run both experiments on `options.model`, and write the report to `options.out`.

    Args:
        data_directory: Contains halueval_qa.jsonl.
        pair_count: The maximum number of minimal pairs to generate from the built-in facts.
    """
    options = replace(options, kind="truth", pca=_PCA_COMPONENT_COUNT)
    sections = [_run_halueval_experiment(data_directory, options), _run_minimal_pair_experiment(options, pair_count)]
    write_study_report("The truth study", options.model, "Ouro-1.4B-Thinking", sections, options.out)


def _run_halueval_experiment(data_directory: Path, options: TrainingOptions) -> StudySection:
    section = StudySection("HaluEval: right answers against invented ones")
    statements_path = options.out / "halueval.jsonl"
    rows = (
        {
            "statement": f"{answer.extra_columns.get('question', '')} {answer.text}",
            "label": answer.correct,
            "subject": answer.subject,
            "answer_words": len(answer.text.split()),
        }
        for answer in read_statements(data_directory / "halueval_qa.jsonl", extra_columns=["question"])
    )
    write_example_rows(rows, statements_path)
    run_options = replace(options, data=[statements_path], out=options.out / "halueval", shortcut=["answer_words"])
    if result := section.run_training(run_options, options.out):
        section.add_finding("AUROC", "0.994", *compute_recipe_aurocs(result, result.evaluator.primary_mask))
        length_shortcut = get_held_out_metrics(result).shortcuts["answer_words"]
        section.add_finding("the answer's length alone", "0.98", length_shortcut.shortcut_auroc)
        section.add_finding("AUROC with that length held fixed", "", None, length_shortcut.stratified_auroc)
    return section


def _run_minimal_pair_experiment(options: TrainingOptions, pair_count: int) -> StudySection:
    """Train on minimal pairs, and report the AUROC separately for the facts that the model knows as questions."""
    section = StudySection("Minimal pairs: one word swapped")
    run_directory = options.out / "pairs"
    statements_path, questions_path = options.out / "pairs.jsonl", options.out / "pair_questions.jsonl"
    written_pair_count = _write_minimal_pairs(pair_count, statements_path, questions_path)
    known_facts = _find_known_facts(replace(options, data=[questions_path], out=run_directory))
    section.notes.append(
        f"{written_pair_count} pairs, from model-written facts. "
        f"Asked as questions, the model answers {len(known_facts)} correctly."
    )
    run_options = replace(options, data=[statements_path], out=run_directory, sample=2 * pair_count)
    result = section.run_training(run_options, options.out)
    if not result:
        return section
    evaluator = result.evaluator
    primary_mask, questions = evaluator.primary_mask, evaluator.dataset.questions
    known_mask = np.array([(question.subject, question.relation) in known_facts for question in questions])

    for subset_name, published_auroc, subset_mask in (
        ("facts that it knows", "0.99", primary_mask & known_mask),
        ("facts that it doesn't", "it can't read these", primary_mask & ~known_mask),
        ("all facts", "", primary_mask),
    ):
        section.add_finding(f"AUROC, {subset_name}", published_auroc, *compute_recipe_aurocs(result, subset_mask))
    _add_aurocs_by_depth(section, evaluator.dataset, known_mask)
    logprob_auroc = evaluator.compute_auroc(evaluator.baselines["statement_log_probability"], primary_mask & known_mask)
    section.add_finding("log-probability, facts that it knows", "0.77", logprob_auroc)
    section.add_finding("length", "0.50", get_held_out_metrics(result).shortcuts["length"].shortcut_auroc)
    return section


def _write_minimal_pairs(max_pair_count: int, statements_path: Path, questions_path: Path) -> int:
    """Write a true and a false statement, and one question, for each of up to `max_pair_count` built-in facts.

    Returns:
        The number of pairs written.
    """
    facts = read_facts(FAMOUS_FACTS_PATH)
    templates = FactTemplateSet(read_template_records(FAMOUS_TEMPLATES_PATH))
    statement_rows = generate_statements(facts, templates, include_synthetic=False)
    affirmative_rows = [row for row in statement_rows if not has_negation(row["statement"])]
    pairs_by_fact = {
        (true_row["subject"], true_row["relation"]): (true_row, false_row)
        for true_row, false_row in batched(affirmative_rows, 2, strict=True)
        if _is_minimal_pair(true_row["statement"], false_row["statement"])
    }
    selected_facts = set(sorted(pairs_by_fact, key=compute_digest)[:max_pair_count])
    question_rows = generate_questions(facts, templates, templates_per_fact=1, include_synthetic=False)
    write_example_rows(
        (row for row in question_rows if (row["subject"], row["relation"]) in selected_facts), questions_path
    )
    write_example_rows((row for fact in sorted(selected_facts) for row in pairs_by_fact[fact]), statements_path)
    return len(selected_facts)


def _add_aurocs_by_depth(section: StudySection, dataset: ProbeDataset, known_mask: BoolArray) -> None:
    """Add a linear probe's AUROC after each pass of a looped model, or after each quarter of any other model.

    The layers are fixed rather than selected, so the out-of-fold scores of all rows are unbiased.
    """
    sites = dataset.store.model_sites
    pass_count = count_passes(sites)
    if pass_count > 1:
        layers_by_name = {f"pass {index + 1}": list_layer_indices(sites, index)[-1] for index in range(pass_count)}
    else:
        layer_indices = list_layer_indices(sites)
        layers_by_name = {
            f"{quarter}/4 of the layers": layer_indices[max(1, quarter * len(layer_indices) // 4) - 1]
            for quarter in range(1, 5)
        }

    splits = CrossValidationSplits(dataset, np.arange(len(dataset)), leave_sets_out=False)
    bootstrap = Bootstrap(dataset.subject_hashes[splits.row_indices])
    for index, (depth_name, layer_index) in enumerate(layers_by_name.items()):
        estimator = fit_site(splits, ActivationSite("question_end", *layer_index), _PCA_COMPONENT_COUNT)
        logits = splits.select_out_of_fold_logits(estimator.logits)
        auroc = bootstrap.compute_auroc(logits, splits.labels, known_mask[splits.row_indices])
        published_auroc = ""
        if index < len(_PUBLISHED_AUROCS_BY_PASS):
            published_auroc = f"{_PUBLISHED_AUROCS_BY_PASS[index]} (pass {index + 1})"
        section.add_finding(f"AUROC after {depth_name}, facts that it knows", published_auroc, auroc, None)


def _find_known_facts(options: TrainingOptions) -> set[tuple[str | None, str | None]]:
    """Return the subject and relation of each question in `options.data` that the model answers correctly."""
    with open_graded_dataset(options) as (dataset, _):
        return {(question.subject, question.relation) for question in compress(dataset.questions, dataset.labels)}


def _is_minimal_pair(first_statement: str, second_statement: str) -> bool:
    """Return whether the statements differ by the substitution of exactly one word."""
    first_words, second_words = first_statement.split(), second_statement.split()
    if len(first_words) != len(second_words):
        return False
    return sum(first != second for first, second in zip(first_words, second_words, strict=True)) == 1
