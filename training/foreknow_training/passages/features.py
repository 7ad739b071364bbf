"""Extracts and caches the activations of passage questions and of their checks, prefilling each passage once."""

import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from foreknow.core.outputs import EngineOutput
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import DataError, PromptTooLongError
from foreknow.progress import track_progress
from foreknow.prompts.builder import PromptBuilder
from foreknow.prompts.passage_prompts import encode_checked_text, encode_passage_question
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.engines import BatchEngine, LocalEngine
from foreknow_training.extraction.extractor import DECODING_CONFIG, ActivationExtractor
from foreknow_training.passages.rows import PassageQuestion


def extract_passage_rows(extractor: ActivationExtractor, rows: Sequence[PassageQuestion]) -> list[str]:
    """Cache the greedy answer and the activations of `rows`, and the activations of their checks.

    Returns:
        The answer to each row.

    Raises:
        DataError: A row exceeds the prompt length limit.
    """
    builder, answers = extractor.prompt_builder, extractor.cached_answers
    prompts = {row.text: encode_row(builder, row) for row in rows}
    feature_spec = extractor.feature_spec
    store = extractor.open_activation_store(feature_spec)

    def list_pending_checks(row: PassageQuestion) -> list[PassageQuestion]:
        checks = row.iterate_checks(answers[get_row_key(row)].answers[0], False)
        return [check for check in checks if get_row_key(check) not in store]

    def is_pending(row: PassageQuestion) -> bool:
        key = get_row_key(row)
        return key not in answers or key not in store or bool(list_pending_checks(row))

    def build_request(row: PassageQuestion, cache_key: str) -> EngineRequest:
        request = EngineRequest(prompts[row.text], feature_spec, cache_write_keys=(cache_key,))
        if get_row_key(row) in answers:
            return request
        return replace(request, sampling_params=(SamplingParams(),), max_tokens=DECODING_CONFIG["max_tokens"])

    pending_rows = list(filter(is_pending, rows))
    batches = batch_by_passage(extractor.engine, (row.passage for row in pending_rows)) if pending_rows else []
    for indices in track_progress(batches, "Reading passages", len(batches)) if batches else ():
        engine, batch = extractor.engine, [pending_rows[index] for index in indices]
        cache_key = uuid.uuid4().hex
        for index, output in run_passage_requests(engine, [build_request(row, cache_key) for row in batch]):
            if output.completions:
                extractor.cache_answers(get_row_key(batch[index]), output.completions)
            if output.features:
                store.add_record(get_row_key(batch[index]), output.features)
        checks = [(row, check) for row in batch for check in list_pending_checks(row)]
        requests = [
            EngineRequest(
                encode_checked_text(builder.tokenizer, prompts[row.text], check.checked_text),
                feature_spec,
                cache_read_keys=(cache_key,),
            )
            for row, check in checks
        ]
        for index, output in engine.run_requests(requests):
            if output.features:
                store.add_record(get_row_key(checks[index][1]), output.features)
    return [answers[get_row_key(row)].answers[0] for row in rows]


def get_row_key(row: PassageQuestion) -> str:
    """Return the key of the row's answer and activations, as `ActivationExtractor.extract_questions` computes it."""
    return compute_digest(row.text.strip())


def encode_row(builder: PromptBuilder, row: PassageQuestion) -> EncodedPrompt:
    try:
        return encode_passage_question(builder, row.passage, row.question)
    except PromptTooLongError as error:
        raise DataError(f"{row.location}: {error}") from error


def batch_by_passage(engine: BatchEngine, passages: Iterable[Hashable]) -> list[list[int]]:
    """Group the indices of equal `passages`, so that the prefix cache holds the prompts of a whole batch.

    A cluster gets one batch, since it starts its workers for each.
    """
    batches = defaultdict(list)
    for index, passage in enumerate(passages):
        batches[passage if isinstance(engine, LocalEngine) else None].append(index)
    return list(batches.values())


def run_passage_requests(engine: BatchEngine, requests: Sequence[EngineRequest]) -> Iterator[tuple[int, EngineOutput]]:
    """Run `requests`. On a local engine, the tokens before each `question_span` are first cached, once a passage."""
    cache_keys = (uuid.uuid4().hex,)
    if isinstance(engine, LocalEngine):
        prompts = {
            tuple(request.prompt.token_ids[: request.prompt.question_span.start]): request.prompt
            for request in requests
        }
        passage_requests = (
            EngineRequest(EncodedPrompt(token_ids, prompt.prefix_token_ids, range(0)), cache_write_keys=cache_keys)
            for token_ids, prompt in prompts.items()
        )
        list(engine.run_requests(passage_requests))
    return engine.run_requests(replace(request, cache_read_keys=cache_keys) for request in requests)
