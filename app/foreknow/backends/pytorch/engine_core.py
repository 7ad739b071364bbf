"""The synchronous engine. Each step is schedule, execute, sample, update."""

import logging
import time
from collections import Counter, defaultdict

from foreknow.backends.output_collector import RequestFailure, StepResult
from foreknow.backends.pytorch.executor import BatchExecutor, SequenceLogits
from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.backends.pytorch.scheduling.backlog import Backlog
from foreknow.backends.pytorch.scheduling.completion import CompletionState, SampledToken
from foreknow.backends.pytorch.scheduling.prefix_cache import PrefixCache
from foreknow.backends.pytorch.scheduling.scheduler import Scheduler, SchedulerOutput
from foreknow.backends.pytorch.scheduling.sequence import RequestState, SequenceState
from foreknow.backends.pytorch.scheduling.throughput import ThroughputEstimator
from foreknow.backends.pytorch.speculation.draft_model import DraftModel
from foreknow.backends.pytorch.speculation.speculator import Speculator
from foreknow.backends.pytorch.validation import RequestValidator
from foreknow.core.backend import EngineStats
from foreknow.core.request import EngineRequest
from foreknow.errors import ModelError

logger = logging.getLogger(__name__)

type _StepTokens = list[list[SampledToken]]  # by position, then by completion

_MIN_TIMED_TOKENS = 64  # A step with fewer takes longer per token than any step of a loaded engine.


class EngineCore:
    """Runs requests with continuous batching.

    Only `backlog`, `throughput`, `get_stats` and `mark_abort_pending` are thread-safe.

    Args:
        model_runner: The loaded model.
        max_cache_tokens: The KV cache budget of the running requests. The prefix cache holds up to half as much again.
        draft_model: Proposes tokens for speculative decoding, besides prompt lookup.
    """

    def __init__(self, model_runner: ModelRunner, max_cache_tokens: int, draft_model: DraftModel | None = None) -> None:
        runner = model_runner.runner
        self.backlog = Backlog()
        self.throughput = ThroughputEstimator()
        self._model_runner = model_runner
        self._validator = RequestValidator(model_runner)
        self._executor = BatchExecutor(model_runner)
        self._speculator = Speculator(runner, draft_model)
        self._scheduler = Scheduler(runner.max_batch_size, runner.max_prefill_tokens, max_cache_tokens)
        self._prefix_cache = PrefixCache(runner, max_cache_tokens // 2, model_runner.tokenizer.control_token_ids)
        self._requests: dict[str, RequestState] = {}
        self._results: list[StepResult] = []
        self._step_count = self._prompt_token_count = self._generated_token_count = 0
        self._batch_size_counts: Counter[int] = Counter()

    @property
    def has_unfinished_requests(self) -> bool:
        """Whether `run_step` has anything to run, release or report."""
        return self._scheduler.has_sequences or bool(self._results)

    def get_stats(self) -> EngineStats:
        """Return a snapshot of the counters. The backend supplies `is_alive` and `active_request_count`."""
        return EngineStats(
            is_alive=True,
            step_count=self._step_count,
            prompt_token_count=self._prompt_token_count,
            generated_token_count=self._generated_token_count,
            batch_size_counts=dict(self._batch_size_counts),
        )

    def add_request(self, request: EngineRequest) -> None:
        """Queue `request`. If it is invalid, the next step reports its failure."""
        state = self._requests[request.request_id] = RequestState(request)
        with state.capture_errors("validation"):
            self._validator.validate_request(request)
            self._scheduler.add_sequence(self._create_sequence(state))
        if state.error:
            self._close_request(state, RequestFailure(request.request_id, state.error))

    def abort_request(self, request_id: str) -> None:
        """Stop a request without a result. The next step frees its KV cache. An unknown ID is ignored."""
        if state := self._requests.get(request_id):
            self._close_request(state, None)

    def mark_abort_pending(self, request_id: str) -> None:
        """Keep the current step from sampling for a request. `abort_request` must follow before the next step."""
        if state := self._requests.get(request_id):
            state.is_abort_pending = True

    def run_step(self) -> list[StepResult]:
        """Run at most one forward pass, and return the outputs and failures since the previous step.

        An error in one request's scoring, sampling or detokenization fails only that request. An error in the forward
        pass, such as running out of memory, fails the requests of that batch.
        """
        for sequence in self._scheduler.dequeue_closed_sequences():
            self._finish_sequence(sequence)
        batch = self._scheduler.schedule_step()
        if batch.sequences:
            start_time = time.perf_counter()
            admitted_tokens = sum(
                token_count for sequence, token_count in batch.prefills if sequence.request.request_id in self.backlog
            )
            earlier_prefix_tokens = self._model_runner.prefix_token_count
            self._count_batch(batch)
            logits = self._execute_batch(batch)
            tokens = self._sample_tokens(logits)
            self._update_sequences(batch, tokens)
            # The first sequence with a shared prefix also computes it, so warm-up gives the first throughput estimate.
            prefix_tokens = self._model_runner.prefix_token_count - earlier_prefix_tokens
            self._record_throughput(batch, time.perf_counter() - start_time, admitted_tokens, prefix_tokens)
        results, self._results = self._results, []
        return results

    def _create_sequence(self, state: RequestState) -> SequenceState:
        request, prompt = state.request, state.request.prompt
        sequence = SequenceState(state, scoring_position=len(prompt.token_ids))
        if self._model_runner.runner.supports_prefix_sharing:  # which implies that it can prefill in chunks
            sequence.position = len(prompt.prefix_token_ids)
            if request.feature_spec.is_question_only:
                sequence.scoring_position = prompt.question_span.stop
        if request.cache_write_keys:
            self._prompt_token_count += sequence.remaining_prefill_tokens
        if request.cache_read_keys:
            # The cache holds no hidden states, so a hit must end before the first token that is pooled.
            max_length = min(prompt.get_span(position).start for position in request.feature_spec.token_positions)
            if match := self._prefix_cache.match_prefix(prompt.token_ids, request.cache_read_keys, max_length):
                sequence.kv_cache, sequence.position = match
                self.backlog.update_request(request.request_id, sequence.remaining_prefill_tokens)
        return sequence

    def _count_batch(self, batch: SchedulerOutput) -> None:
        """Update the counters in a way that reveals no prefix cache hit; see `EngineStats`."""
        self._step_count += 1
        batch_size = len(batch.prefills) + len(batch.decodes)
        for sequence, token_count in batch.prefills:
            if not sequence.request.cache_write_keys:
                self._prompt_token_count += token_count
            elif token_count < sequence.remaining_prefill_tokens:
                batch_size -= 1
        if batch_size:
            self._batch_size_counts[batch_size] += 1

    def _execute_batch(self, batch: SchedulerOutput) -> dict[SequenceState, list[SequenceLogits]]:
        try:
            self._speculator.propose_drafts(batch)
            return self._executor.execute_batch(batch)
        except Exception as error:
            logger.exception("A batch failed")
            for sequence in batch.sequences:
                sequence.request_state.set_error(ModelError(f"The model failed on this batch: {type(error).__name__}"))
            return {}

    def _sample_tokens(self, logits: dict[SequenceState, list[SequenceLogits]]) -> dict[SequenceState, _StepTokens]:
        """Sample for each sequence that has both logits and completions."""
        tokens = {}
        for sequence, sequence_logits in logits.items():
            state = sequence.request_state
            if sequence.completions and not (state.error or state.is_abort_pending):
                with state.capture_errors("sampling"):
                    tokens[sequence] = _sample_sequence(sequence, sequence_logits)
        return tokens

    def _update_sequences(self, batch: SchedulerOutput, tokens: dict[SequenceState, _StepTokens]) -> None:
        """Append the sampled `tokens`, report outputs and failures, and requeue or finish each sequence."""
        for sequence, _ in batch.prefills:
            request, state = sequence.request, sequence.request_state
            self.backlog.update_request(request.request_id, sequence.remaining_prefill_tokens)
            is_accepted = not state.error and request.passes_gate(state.scores or ())
            if request.cache_write_keys and not sequence.remaining_prefill_tokens and is_accepted:
                with state.capture_errors("prefix caching"):
                    self._prefix_cache.insert_prompt(request.prompt, sequence.kv_cache, request.cache_write_keys)
        for sequence in batch.sequences:
            state, forks = sequence.request_state, []
            if sequence in tokens and not state.error:
                with state.capture_errors("decoding"):
                    for position_tokens in tokens[sequence]:
                        if sequence.completions:  # An accepted draft token may have ended the completion.
                            forks = self._append_tokens(sequence, position_tokens)
            self._speculator.discard_draft(sequence, accepted_count=max(len(tokens.get(sequence, ())) - 1, 0))
            if state.error:
                self._close_request(state, RequestFailure(state.request.request_id, state.error))
            if state.is_closed or not (sequence.completions or sequence.remaining_prefill_tokens):
                self._finish_sequence(sequence)
            else:
                self._scheduler.requeue_sequence(sequence)
                if state.request.stream and sequence.completions and sequence.completions[0].has_text_delta:
                    self._results.append(state.build_output(is_finished=False))
            for fork in forks:
                self._scheduler.add_sequence(fork)

    def _append_tokens(self, sequence: SequenceState, tokens: list[SampledToken]) -> list[SequenceState]:
        """Append a token to each completion of `sequence`, and return new sequences for those that diverge."""
        completions_by_token: defaultdict[int, list[CompletionState]] = defaultdict(list)
        for completion, token in zip(sequence.completions, tokens, strict=True):
            completion.append_token(token, self._model_runner.eos_token_ids)
            self._generated_token_count += 1
            if not completion.is_finished:
                completions_by_token[token.token_id].append(completion)
        sequence.completions, *branches = completions_by_token.values() or [[]]
        fork_cache = self._model_runner.runner.fork_cache
        return [
            SequenceState(sequence.request_state, fork_cache(sequence.kv_cache), sequence.position, completions=branch)
            for branch in branches
        ]

    def _finish_sequence(self, sequence: SequenceState) -> None:
        """Free the KV cache of `sequence`, and report the final output if it was the last of its request."""
        state = sequence.request_state
        if sequence.kv_cache is not None:
            self._model_runner.runner.release_cache(sequence.kv_cache)
        self._speculator.release_sequence(sequence)
        if self._scheduler.remove_sequence(sequence) and not state.is_closed:
            self._close_request(state, state.build_output(is_finished=True))

    def _close_request(self, state: RequestState, result: StepResult | None) -> None:
        if state.is_closed:
            return
        state.is_closed = True
        del self._requests[state.request.request_id]
        self.backlog.remove_request(state.request.request_id)
        if result:
            self._results.append(result)

    def _record_throughput(
        self, batch: SchedulerOutput, seconds: float, admitted_tokens: int, prefix_tokens: int
    ) -> None:
        computed_tokens = prefix_tokens + sum(chunk.token_count for chunk in batch.prefills)
        if computed_tokens >= _MIN_TIMED_TOKENS or (computed_tokens and self._scheduler.has_waiting_prefills):
            self.throughput.record_step(seconds, prefix_tokens + admitted_tokens, computed_tokens)


def _sample_sequence(sequence: SequenceState, logits: list[SequenceLogits]) -> _StepTokens:
    """Sample the next token, and go on for as long as the sampled tokens equal the draft.

    Every token is sampled as it would be without a draft, so a draft never changes the text.
    """
    tokens = []
    for position_logits, draft_token_id in zip(logits, [*sequence.draft_token_ids, None], strict=False):
        tokens.append([_sample_token(completion, position_logits) for completion in sequence.completions])
        if tokens[-1][0].token_id != draft_token_id:
            break
    return tokens


def _sample_token(completion: CompletionState, logits: SequenceLogits) -> SampledToken:
    sampler, row_index, params = logits.sampler, logits.row_index, completion.sampling_params
    if len(completion.token_ids) < len(params.forced_token_ids):
        token_id = params.forced_token_ids[len(completion.token_ids)]
    else:
        uniform = completion.random_generator.random()
        token_id = sampler.sample_token(row_index, params.temperature, uniform, params.top_p)
    logprob = sampler.get_logprob(row_index, token_id)
    logprob_gap = sampler.get_logprob_gap(row_index, token_id)
    return SampledToken(token_id, logprob, sampler.entropies[row_index], logprob_gap, logits.hidden_states)
