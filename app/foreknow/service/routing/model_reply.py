"""A reply of the model: started once, checked for claims, and buffered until its route is chosen."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Self

from foreknow.claims.checker import ClaimChecker
from foreknow.core.backend import InferenceBackend
from foreknow.core.outputs import EngineOutput
from foreknow.core.request import EngineRequest
from foreknow.protocol.generation import AnswerStream, GenerationEnd, TextDelta
from foreknow.protocol.schemas import Usage
from foreknow.service.requests.generate_state import GenerateRequestState


class ModelReply:
    """Reads the outputs of a request with one completion.

    Attributes:
        first_output: Has the scores of the request's prefill.
        is_finished: Whether the final output has been read.
        checker: The state of the claim check, if there is one.
    """

    def __init__(
        self, first_output: EngineOutput, later_outputs: AsyncIterator[EngineOutput], checker: ClaimChecker | None
    ) -> None:
        self.first_output = first_output
        self.is_finished = False
        self._unread_output: EngineOutput | None = first_output
        self._later_outputs = later_outputs
        self.checker = checker
        self._events: deque[TextDelta | GenerationEnd] = deque()

    @classmethod
    async def start_request(
        cls,
        backend: InferenceBackend,
        request: EngineRequest,
        checker: ClaimChecker | None,
        exit_stack: AsyncExitStack,
    ) -> Self:
        """Start `request`, and wait for its first output. Closing `exit_stack` aborts it."""
        outputs = await exit_stack.enter_async_context(aclosing(backend.generate_outputs(request)))
        return cls(await anext(outputs), outputs, checker)

    @classmethod
    async def start_own_reply(
        cls, backend: InferenceBackend, state: GenerateRequestState, exit_stack: AsyncExitStack
    ) -> Self:
        """Start `state.reply_request`, which the model answers from memory."""
        request = state.reply_request
        # The examples in the probe's prompt are not the caller's text.
        messages = request.messages if state.is_chat else request.messages[-1:]
        checker = ClaimChecker(state.claim_policy, messages) if state.claim_policy else None
        return await cls.start_request(backend, request, checker, exit_stack)

    @property
    def withheld_claim_count(self) -> int:
        return self.checker.withheld_claim_count if self.checker else 0

    @property
    def buffered_text(self) -> str:
        return "".join(event.text for event in self._events if isinstance(event, TextDelta))

    async def read_until(self, condition: Callable[[], object] = lambda: False) -> None:
        """Buffer the reply until `condition` returns a true value, or by default to its end."""
        while not (self.is_finished or condition()):
            output, self._unread_output = self._unread_output or await anext(self._later_outputs), None
            await self._process_output(output)

    async def stream_events(self) -> AnswerStream:
        """Yield the buffered text, the rest as it passes the claim check, and the end."""
        while self._events or not self.is_finished:
            await self.read_until(lambda: self._events)
            yield self._events.popleft()

    async def _process_output(self, output: EngineOutput) -> None:
        deltas = [TextDelta(output.text_delta)]
        if self.checker:
            deltas = await self.checker.add_output(output.text_delta, output.tokens, output.is_finished)
        self._events += deltas
        if output.is_finished:
            self.is_finished = True
            (completion,) = output.completions
            usage = Usage(prompt_tokens=output.prompt_token_count, completion_tokens=completion.token_count)
            is_complete = completion.is_complete and not self.withheld_claim_count
            self._events.append(GenerationEnd(completion.finish_reason, usage, is_complete))
