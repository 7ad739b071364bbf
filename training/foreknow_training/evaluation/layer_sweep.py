"""A sweep of linear probes over every layer at up to four token positions, to locate where the label is decodable."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from foreknow.backends.batch import IndexedOutput
from foreknow.core.features import ActivationSite, FeatureSpec, TokenPosition
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest
from foreknow.datafiles.questions import Question
from foreknow.progress import track_progress
from foreknow.prompts.builder import PromptBuilder
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.estimators.fitted_estimator import FittedEstimator
from foreknow_training.estimators.linear_probe import fit_best_site, fit_site
from foreknow_training.extraction.engines import BatchEngine
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.extraction.loop_passes import count_passes, list_layer_indices
from foreknow_training.metrics.bootstrap import Bootstrap, to_estimate
from foreknow_training.metrics.diagnostics import LayerAuroc, LayerMap, LayerSweep, LayerTestAuroc, SiteSearchResult
from foreknow_training.metrics.types import IndexArray
from foreknow_training.model_selection.cross_validation import CrossValidationSplits
from foreknow_training.model_selection.probe_dataset import MIN_SUBJECTS_PER_CLASS, ProbeDataset, TrainTestSplit

_ANSWER_TOKENS: tuple[TokenPosition, ...] = ("subject_end", "prompt_end", "answer_start", "answer_end")

# For each token position: a dataset whose store contains it, and the rows that have it.
TokenDatasets = dict[TokenPosition, tuple[ProbeDataset, IndexArray]]


class SweptKind(Protocol):
    """The members of `TrainingKind` that the sweep uses."""

    linear_probe_token: TokenPosition
    has_per_answer_labels: bool

    def encode_rows(self, prompt_builder: PromptBuilder, questions: Sequence[Question]) -> list[EncodedPrompt]: ...

    def run_requests(self, engine: BatchEngine, requests: Sequence[EngineRequest]) -> Iterator[IndexedOutput]: ...


def extract_token_datasets(
    extractor: ActivationExtractor, dataset: ProbeDataset, sample_rows: IndexArray, kind: SweptKind
) -> TokenDatasets:
    """Collect every layer's hidden states of `sample_rows` at each token position of the sweep, in sequence order.

    That takes a second forward pass, unless `dataset.store` has them. If the kind labels answers, the pass includes
    the greedy answer, and the sweep includes the subject and answer positions.
    """
    rows, main_token = sample_rows.tolist(), kind.linear_probe_token
    main_sites = [site for site in dataset.store.model_sites if site.token == main_token]
    answers = {
        row: answers.answers[0] for row in rows if kind.has_per_answer_labels and (answers := dataset.answers[row])
    }
    if not any(answers.values()) and set(main_sites) <= set(dataset.store.sites):
        return {main_token: (dataset, sample_rows)}
    encoded_prompts = kind.encode_rows(extractor.prompt_builder, [dataset.questions[row] for row in rows])
    prompts = dict(zip(rows, encoded_prompts, strict=True))
    for row, answer in answers.items():
        if answer:
            prompts[row] = _append_answer(extractor, prompts[row], dataset.questions[row], answer)
    tokens = _ANSWER_TOKENS if any(answers.values()) else (main_token,)
    sites = tuple(site._replace(token=token) for token in tokens for site in main_sites)
    sweep_dataset = _extract_sites(extractor, dataset, prompts, sites, kind)

    def select_rows_with(token: TokenPosition) -> IndexArray:
        return np.array([row for row in rows if token == main_token or token in prompts[row].extra_positions], np.intp)

    return {token: (sweep_dataset, select_rows_with(token)) for token in tokens}


def compute_layer_map(
    token_datasets: TokenDatasets, train_test_split: TrainTestSplit, pca_components: int | None = None
) -> LayerMap:
    """Compute the `layer_map` of report.json.

    For each token position with enough training subjects, it has every layer's out-of-fold AUROC, and the test AUROC
    of the best layer, overall and within each pass of a looped model.
    """
    layer_map: LayerMap = {}
    for token, (dataset, row_indices) in track_progress(token_datasets.items(), "Sweeping layers", len(token_datasets)):
        train_rows, test_rows = (np.intersect1d(rows, row_indices) for rows in train_test_split)
        train_mask = np.isin(np.arange(len(dataset)), train_rows) & ~dataset.unseen_wording_mask
        if dataset.count_minority_subjects(train_mask) < MIN_SUBJECTS_PER_CLASS:
            continue
        splits = CrossValidationSplits(dataset, train_rows, leave_sets_out=False)
        # Every token has the same layers, and `model_sites` has them in execution order.
        model_sites = dataset.store.model_sites
        sites = [site._replace(token=token) for site in model_sites if site.token == model_sites[0].token]
        best_estimator = fit_best_site(splits, sites, pca_components)
        search_results = [result for result in best_estimator.search_results if isinstance(result, SiteSearchResult)]
        aurocs = {(result.layer, result.loop): result.auroc for result in search_results}
        pass_results = []
        if (pass_count := count_passes(sites)) > 1:
            for loop in range(pass_count):
                best_layer_index = max(list_layer_indices(sites, loop), key=aurocs.__getitem__)
                estimator = fit_site(splits, ActivationSite(token, *best_layer_index), pca_components)
                pass_results.append(_evaluate_site(estimator, dataset, test_rows))
        layer_map[token] = LayerSweep(
            train_row_count=len(splits.row_indices),
            layers=[LayerAuroc(layer=layer, loop=loop, auroc=auroc) for (layer, loop), auroc in aurocs.items()],
            test_row_count=len(test_rows),
            best_layer=_evaluate_site(best_estimator, dataset, test_rows),
            best_layer_by_pass=pass_results,
        )
    return layer_map


def _extract_sites(
    extractor: ActivationExtractor,
    dataset: ProbeDataset,
    prompts: dict[int, EncodedPrompt],
    sites: tuple[ActivationSite, ...],
    kind: SweptKind,
) -> ProbeDataset:
    """Return a copy of `dataset` whose store contains `sites`. Only the rows in `prompts` have valid records."""
    store = extractor.open_activation_store(FeatureSpec(sites, uses_first_token=False))
    keys = {row: compute_digest(prompt.token_ids, dict(prompt.extra_positions)) for row, prompt in prompts.items()}
    pending_rows = [row for row, key in keys.items() if key not in store]

    def build_request(prompt: EncodedPrompt) -> EngineRequest:
        # A row without a subject or an answer records its last token as a placeholder, and is not in that sweep.
        placeholders = dict.fromkeys(_ANSWER_TOKENS, len(prompt.token_ids) - 1)
        return EngineRequest(
            replace(prompt, extra_positions={**placeholders, **prompt.extra_positions}), store.feature_spec
        )

    if requests := [build_request(prompts[row]) for row in pending_rows]:
        outputs = kind.run_requests(extractor.engine, requests)
        for index, output in track_progress(outputs, "Extracting all layers", len(requests)):
            if output.features:
                store.add_record(keys[pending_rows[index]], output.features)
    store_indices = np.zeros(len(dataset), np.intp)
    store_indices[list(keys)] = store.get_record_indices(keys.values())
    return replace(dataset, store=store, store_indices=store_indices)


def _evaluate_site(estimator: FittedEstimator, dataset: ProbeDataset, test_rows: IndexArray) -> LayerTestAuroc:
    """Compute the test AUROC of a linear probe."""
    (site,) = estimator.feature_spec.sites
    (layer,) = estimator.get_layers(-1)
    logits = (dataset.load_features(estimator.feature_spec, test_rows) @ layer.weights[0]).astype(float)
    bootstrap = Bootstrap(dataset.subject_hashes[test_rows])
    auroc = bootstrap.compute_auroc(logits, dataset.labels[test_rows], np.ones(len(test_rows), bool))
    return LayerTestAuroc(layer=site.layer, loop=site.loop, auroc=to_estimate(auroc))


def _append_answer(
    extractor: ActivationExtractor, prompt: EncodedPrompt, question: Question, answer: str
) -> EncodedPrompt:
    """Append `answer` to the `prompt` of `question`, and mark `_ANSWER_TOKENS`."""
    answer_token_ids = extractor.checkpoint.tokenizer.encode_answer(answer)
    token_ids = [*prompt.token_ids, *answer_token_ids][: extractor.checkpoint.max_model_length]
    positions: dict[TokenPosition, int] = {
        "prompt_end": len(prompt.token_ids) - 1,
        "answer_start": len(prompt.token_ids),
        "answer_end": len(token_ids) - 1,
    }
    if question.subject:
        subject_end = extractor.prompt_builder.find_token_position(question.text, question.subject)
        if subject_end is not None and subject_end in prompt.question_span:
            positions["subject_end"] = subject_end
    return replace(prompt, token_ids=token_ids, extra_positions=positions)
