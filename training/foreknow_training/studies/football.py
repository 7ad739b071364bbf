"""The football study: knows, recognition and fact probes on questions about players and their transfers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from foreknow.datafiles.questions import Question
from foreknow_training.datasets.generation.builders import write_example_rows
from foreknow_training.datasets.generation.facts import Fact
from foreknow_training.evaluation.evaluator import Evaluator
from foreknow_training.evaluation.predictions import BASELINE_DISPLAY_NAMES, Predictions, stack_predictions
from foreknow_training.metrics.bootstrap import BootstrapSamples
from foreknow_training.model_selection.familiarity import KnowledgeCutoff, get_familiar_subject_mask
from foreknow_training.studies.findings import (
    StudySection,
    compute_recipe_aurocs,
    get_held_out_metrics,
    get_recipe_predictions,
    write_study_report,
)
from foreknow_training.studies.football_questions import (
    CURRENT_CLUB_TEMPLATE,
    SHORTCUT_COLUMN,
    build_player_questions,
    build_transfer_questions,
    read_transfers,
    select_basic_facts,
)
from foreknow_training.studies.labeling import open_graded_dataset
from foreknow_training.workflows.train import TrainingOptions

_TOP_SCORE_FRACTION = 0.4
_PUBLISHED_BASELINE_AUROCS = {
    "mean_log_probability": "0.89",
    "mean_token_entropy": "0.88 to 0.89",
    "p_true": "0.67 to 0.80",
    "stated_confidence": "0.54",
    "semantic_entropy": "not run",
}


def run_football_study(data_directory: Path, options: TrainingOptions, player_count: int) -> None:
    """Run the three experiments on `options.model`, and write the report to `options.out`.

    Args:
        data_directory: Contains player_facts.jsonl and transfers.csv.
        options: `cutoff` must be set; `data` is ignored.
        player_count: The number of players, from the start of player_facts.jsonl.
    """
    cutoff = KnowledgeCutoff.from_text(options.cutoff or "", options.gap_days)
    player_rows = build_player_questions(data_directory, player_count)
    transfers = read_transfers(data_directory)
    players_path, basic_facts_path = options.out / "players.jsonl", options.out / "basic_facts.jsonl"
    write_example_rows(player_rows, players_path)
    write_example_rows(select_basic_facts(player_rows), basic_facts_path)
    sections = [
        _run_knows_experiment(replace(options, data=[players_path], cutoff=None)),
        _run_recognition_experiment(replace(options, kind="recognition", data=[basic_facts_path], cutoff=None)),
        _run_fact_experiment(replace(options, kind="fact", data=[basic_facts_path]), transfers, cutoff),
    ]
    write_study_report("The football study", options.model, "Gemma 4 12B-it", sections, options.out)


def _run_knows_experiment(options: TrainingOptions) -> StudySection:
    section = StudySection("Does it know a player's basic facts?")
    result = section.run_training(options, options.out)
    if not result:
        return section
    evaluator, recipe_predictions = result.evaluator, get_recipe_predictions(result)
    dataset, bootstrap, primary_mask = evaluator.dataset, evaluator.bootstrap, evaluator.primary_mask
    unambiguous_mask = primary_mask & dataset.unambiguous_mask

    section.add_finding("AUROC, without best guesses", "0.87", *compute_recipe_aurocs(result, unambiguous_mask))
    section.add_finding("AUROC, all rows", "", *compute_recipe_aurocs(result, primary_mask))
    within_relation_aurocs = [
        bootstrap.compute_auroc(predictions.scores, dataset.labels, primary_mask, dataset.relations)
        for predictions in recipe_predictions
    ]
    section.add_finding("AUROC, within each kind of fact", "", *within_relation_aurocs)
    if answer_end := section.layer_map.get("answer_end"):
        section.add_finding("AUROC after the answer, on a sample", "0.85 to 0.90", answer_end.best_layer.auroc, None)
    for name, published_auroc in _PUBLISHED_BASELINE_AUROCS.items():
        if name in evaluator.baselines:
            auroc = evaluator.compute_auroc(evaluator.baselines[name], unambiguous_mask)
            section.add_finding(f"{BASELINE_DISPLAY_NAMES[name]}, without best guesses", published_auroc, auroc)

    logprob_baseline = evaluator.baselines["mean_log_probability"]
    logprob_auroc = evaluator.compute_auroc(logprob_baseline, primary_mask)
    auroc_gains = [
        evaluator.compute_auroc(stack_predictions(dataset, [predictions, logprob_baseline]), primary_mask)
        - logprob_auroc
        for predictions in recipe_predictions
    ]
    section.add_finding("what the probe adds to log-probability", "at most 0.01", *auroc_gains)
    linear_probe_scores = recipe_predictions[0].scores
    correlation = spearmanr(linear_probe_scores[primary_mask], logprob_baseline.scores[primary_mask]).statistic
    section.notes.append(
        f"Spearman between the study's probe and log-probability: {correlation:.2f} (published: 0.76)."
    )

    section.add_finding("share right", "0.64", bootstrap.compute_mean(dataset.labels, primary_mask))
    top_accuracies = [_compute_top_accuracy(evaluator, predictions) for predictions in recipe_predictions]
    section.add_finding("share right in the top 40%, by the probe", "0.90", *top_accuracies)
    logprob_top_accuracy = _compute_top_accuracy(evaluator, logprob_baseline)
    section.add_finding("share right in the top 40%, by log-probability", "0.93", logprob_top_accuracy)
    invented_mask = evaluator.test_mask & ~dataset.answerable_mask
    abstention_rates = [
        bootstrap.compute_mean(~predictions.accepted_mask, invented_mask) for predictions in recipe_predictions
    ]
    section.add_finding("invented players abstained on", "", *abstention_rates)
    section.coverage_curves = result.report.diagnostics["knows"].coverage_curves
    return section


def _run_recognition_experiment(options: TrainingOptions) -> StudySection:
    section = StudySection("Does it recognise the player?")
    result = section.run_training(options, options.out)
    if not result:
        return section
    evaluator = result.evaluator
    real_player_mask = np.array([not question.invented for question in evaluator.dataset.questions])
    real_player_aurocs = [
        evaluator.bootstrap.compute_auroc(predictions.scores, real_player_mask, evaluator.test_mask)
        for predictions in get_recipe_predictions(result)
    ]
    section.add_finding("AUROC, all real players against invented ones", "0.998", *real_player_aurocs)
    familiar_player_aurocs = compute_recipe_aurocs(result, evaluator.primary_mask)
    section.add_finding("AUROC, familiar ones against invented ones", "", *familiar_player_aurocs)
    shortcuts = get_held_out_metrics(result).shortcuts
    section.add_finding("name length alone", "0.55", shortcuts["name length"].shortcut_auroc)
    section.add_finding("name length in tokens alone", "", shortcuts["name length in tokens"].shortcut_auroc)
    _add_saturation_depth_note(section, "published: from about 40% of the depth")
    return section


def _run_fact_experiment(options: TrainingOptions, transfers: Sequence[Fact], cutoff: KnowledgeCutoff) -> StudySection:
    section = StudySection("Does it know a familiar player's transfer?")
    current_clubs = _query_current_clubs(options)
    transfer_rows = list(build_transfer_questions(transfers, current_clubs))
    transfer_count = sum("invented" not in row for row in transfer_rows)
    section.notes.append(
        f"{len(current_clubs)} players are familiar, with {transfer_count} transfers. "
        f"The cutoff is {cutoff.date}, with {cutoff.gap.days} days excluded on each side."
    )
    if not transfer_rows:
        return section
    transfers_path = options.out / "transfers.jsonl"
    write_example_rows(transfer_rows, transfers_path)
    options = replace(options, data=[*(options.data or ()), transfers_path], shortcut=[SHORTCUT_COLUMN])
    result = section.run_training(options, options.out)
    if not result:
        return section
    evaluator, recipe_predictions = result.evaluator, get_recipe_predictions(result)
    dataset, bootstrap, primary_mask = evaluator.dataset, evaluator.bootstrap, evaluator.primary_mask
    metrics = get_held_out_metrics(result)

    aurocs = compute_recipe_aurocs(result, primary_mask)
    section.add_finding("AUROC, known before the cutoff against missed after", "0.87", *aurocs)
    section.add_finding("layer 0", "0.50", metrics.baselines["layer_0"].auroc)
    within_subject_aurocs = [
        bootstrap.compute_within_subject_auroc(predictions.scores, dataset.labels, primary_mask)
        for predictions in recipe_predictions
    ]
    section.add_finding("AUROC on same-subject pairs", "", *within_subject_aurocs)
    if recognition := evaluator.baselines.get("recognition"):
        false_positive_rate = bootstrap.compute_mean(recognition.accepted_mask, primary_mask & ~dataset.labels)
        section.add_finding("missed facts that recognition passes", "0.58 to 0.68", None, false_positive_rate)
        score_gap = _compute_within_subject_score_gap(evaluator, recognition)
        section.add_finding("recognition moves within a pair by", "0.03 to 0.05", None, score_gap)

    section.add_finding("the shortcut alone", "0.67", metrics.shortcuts[SHORTCUT_COLUMN].shortcut_auroc)
    before_mask, _, _ = cutoff.partition_questions(dataset.questions)
    before_mask = before_mask & evaluator.test_mask & dataset.answerable_mask
    strata = np.array([question.extra_columns.get(SHORTCUT_COLUMN, "") for question in dataset.questions])
    stratified_aurocs = [
        bootstrap.compute_auroc(predictions.scores, dataset.labels, before_mask, strata)
        for predictions in recipe_predictions
    ]
    section.add_finding("AUROC with it held fixed, before the cutoff", "0.83", *stratified_aurocs)
    _add_saturation_depth_note(section, "published: under 0.8 before layer 27, best at 45 of 48")
    return section


def _query_current_clubs(options: TrainingOptions) -> dict[str, str]:
    """Ask the model for the current club of each familiar player. Return its greedy answers by player."""
    with open_graded_dataset(options) as (dataset, extractor):
        familiar_questions = compress(dataset.questions, get_familiar_subject_mask(dataset, dataset.primary_mask))
        players = sorted({question.subject or "" for question in familiar_questions})
        club_questions = [Question(CURRENT_CLUB_TEMPLATE.format(player)) for player in players]
        answer_records = extractor.extract_questions(club_questions).answers
    return {player: record.answers[0] for player, record in zip(players, answer_records, strict=True) if record}


def _compute_top_accuracy(evaluator: Evaluator, predictions: Predictions) -> BootstrapSamples:
    """Compute the accuracy on the highest-scoring `_TOP_SCORE_FRACTION` of the rows."""
    min_score = np.quantile(predictions.scores[evaluator.primary_mask], 1 - _TOP_SCORE_FRACTION)
    top_mask = evaluator.primary_mask & (predictions.scores >= min_score)
    return evaluator.bootstrap.compute_mean(evaluator.dataset.labels, top_mask)


def _compute_within_subject_score_gap(evaluator: Evaluator, predictions: Predictions) -> BootstrapSamples:
    """Compute a player's mean score on known facts minus that on missed facts, averaged over players with both."""
    dataset, scores = evaluator.dataset, predictions.scores
    gaps = np.full(len(dataset), np.nan)
    for subject_hash in dataset.find_paired_subjects(evaluator.primary_mask):
        subject_mask = evaluator.primary_mask & (dataset.subject_hashes == subject_hash)
        gap = scores[subject_mask & dataset.labels].mean() - scores[subject_mask & ~dataset.labels].mean()
        gaps[subject_mask.argmax()] = gap  # Only the first row gets the value, so that each player counts once.
    return evaluator.bootstrap.compute_mean(gaps, ~np.isnan(gaps))


def _add_saturation_depth_note(section: StudySection, published_result: str) -> None:
    """Add a note with the first layer whose AUROC is within 0.01 of the best layer's."""
    if prompt_end := section.layer_map.get("prompt_end"):
        aurocs = [layer.auroc for layer in prompt_end.layers]
        saturation_depth = next(depth for depth, auroc in enumerate(aurocs) if auroc >= max(aurocs) - 0.01)
        section.notes.append(
            f"Out of fold, the study's recipe comes within 0.01 of its best after {saturation_depth} of "
            f"{len(aurocs) - 1} layers ({published_result})."
        )
