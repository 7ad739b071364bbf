"""Verification that the upstream server runs the model that the probes read. Its model name proves nothing."""

import asyncio
from dataclasses import replace

from foreknow.backends.batch import generate_final_output
from foreknow.core.backend import InferenceBackend
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import RemoteError
from foreknow.prompts.builder import PromptBuilder

# Any two models agree on facts that both know. Their guesses and their phrasing distinguish them.
_QUESTIONS = (
    "Where was the physicist Ilsabet Vorncastle born?",
    "Who wrote the novel The Salt Almanac of Quell?",
    "Which company makes the Dravik 400 tractor?",
    "What is the name of my neighbour's cat?",
    "Why did the village of Orrowmere flood?",
    "What would be a good title for a film about a lighthouse?",
    "Who composed the opera Halvard and the Heron?",
    "What is the motto of Tessendale College?",
    "Which river flows through the town of Brukvany?",
    "What does a glimmerwright do?",
    "Which band recorded the album Copper Weather?",
    "How would you describe the smell of rain?",
)
_MAX_TOKENS = 16
# Quantization flips near ties, and so changes answers. It never selects a token this far below the most likely one.
_MAX_LOGPROB_GAP = 0.5
_MAX_MISMATCH_COUNT = 2


async def check_upstream_model(
    local_backend: InferenceBackend, upstream_backend: InferenceBackend, builder: PromptBuilder, model_name: str
) -> None:
    """Compare the greedy answers of two backends to prompts from `builder`.

    Raises:
        RemoteError: More than `_MAX_MISMATCH_COUNT` answers differ by more than quantization explains.
    """

    async def describe_mismatch(question: str) -> str | None:
        request = EngineRequest(
            builder.encode_question(question),
            sampling_params=(SamplingParams(),),
            max_tokens=_MAX_TOKENS,
            messages=tuple(builder.build_messages(question)),
        )
        (upstream,) = (await generate_final_output(upstream_backend, request)).completions
        token_ids = tuple(builder.tokenizer.encode_answer(upstream.text.strip())[:_MAX_TOKENS])
        request = replace(request, sampling_params=(SamplingParams(), SamplingParams(forced_token_ids=token_ids)))
        greedy, forced = (await generate_final_output(local_backend, request)).completions
        if greedy.text == upstream.text.strip() or (token_ids and forced.max_logprob_gap <= _MAX_LOGPROB_GAP):
            return None
        return f"for {question!r}, the server answers {upstream.text[:80]!r} and the model {greedy.text!r}"

    # Every request ends before an error is raised, so that none outlives the start-up.
    results = await asyncio.gather(*map(describe_mismatch, _QUESTIONS), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    mismatches = [result for result in results if result]
    if len(mismatches) > _MAX_MISMATCH_COUNT:
        raise RemoteError(
            f"The upstream server's answers don't match those of {model_name}, so the scores would be invalid for it. "
            f"{len(mismatches)} of {len(_QUESTIONS)} greedy answers differ: {mismatches[0]}. "
            "Serve the same weights and chat template, in 8 bits or more",
            "upstream",
        )
