"""The cost of inference in tokens: measuring an engine's throughput, and selecting prompts within a budget."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from foreknow.backends.batch import IndexedOutput
from foreknow.core.prompt import EncodedPrompt
from foreknow.core.request import EngineRequest
from foreknow.prompts.builder import get_common_prefix_length

EARLY_EXIT_TOKEN_COST = 0.6  # relative to a token that passes through all layers
_MAX_PROMPTS_PER_CONTEXT = 6


class ThroughputMeter:
    """Accumulates the tokens that an engine processes, and the time that it takes."""

    def __init__(self) -> None:
        self._token_count = self._seconds = 0.0

    @property
    def seconds_per_token(self) -> float | None:
        return self._seconds / self._token_count if self._token_count else None

    def measure_requests(
        self,
        run_requests: Callable[[Iterable[EngineRequest]], Iterator[IndexedOutput]],
        requests: Iterable[EngineRequest],
    ) -> Iterator[IndexedOutput]:
        """Yield the outputs of `run_requests(requests)`."""
        prefill_costs: list[float] = []

        def record_cost(request: EngineRequest) -> EngineRequest:
            prompt = request.prompt
            token_count = min(prompt.suffix_length, len(prompt.token_ids) - prompt.question_span.start)
            prefill_costs.append(token_count * (1 if request.feature_spec.uses_first_token else EARLY_EXIT_TOKEN_COST))
            return request

        last_time = time.monotonic()
        for index, output in run_requests(map(record_cost, requests)):
            self._token_count += prefill_costs[index] + sum(len(answer.token_ids) for answer in output.completions)
            now = time.monotonic()
            self._seconds, last_time = self._seconds + now - last_time, now
            yield index, output


def select_within_budget(
    prompts: Sequence[EncodedPrompt], prefix_token_ids: Sequence[int], token_budget: int
) -> list[int]:
    """Select the indices of early `prompts` that have at most `token_budget` tokens in total; at least one.

    `prefix_token_ids` is free. Any further context before a question, such as a passage, counts once for the few
    selected prompts that share it.
    """
    indices_by_context = defaultdict(list)
    for index, prompt in enumerate(prompts):
        indices_by_context[tuple(prompt.token_ids[: prompt.question_span.start])].append(index)
    selected_indices: list[int] = []
    for context, indices in indices_by_context.items():
        context_cost = len(context) - get_common_prefix_length(context, prefix_token_ids)
        for index in indices[: _MAX_PROMPTS_PER_CONTEXT if context_cost else None]:
            cost = context_cost + len(prompts[index].token_ids) - len(context)
            if cost <= token_budget or not selected_indices:
                selected_indices.append(index)
                token_budget, context_cost = token_budget - cost, 0
    return selected_indices
