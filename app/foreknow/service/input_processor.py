"""Validation and tokenization of public requests, which become request states with engine requests."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from foreknow.claims.checker import ClaimPolicy
from foreknow.claims.features import list_token_layers
from foreknow.config import DEFAULT_CHAT_MAX_TOKENS, DEFAULT_MAX_TOKENS, Limits
from foreknow.core.features import ActivationSite
from foreknow.core.messages import Message, Turn
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.errors import InvalidRequestError, PromptTooLongError
from foreknow.probe.probe import Probe
from foreknow.prompts.builder import PromptBuilder
from foreknow.protocol.chat_request import ChatRequest
from foreknow.protocol.generation import GenerationOptions
from foreknow.protocol.schemas import AnswerOptions, GateOptions, GenerateRequest, OnUnsure, ScoreRequest, VerifyRequest
from foreknow.service.requests.conversation import Conversation, list_question_candidates, select_question
from foreknow.service.requests.generate_state import ChatScope, GatedQuestion, GenerateRequestState
from foreknow.service.requests.probe_registry import ProbeRegistry
from foreknow.service.requests.score_state import ScoreRequestState, VerifyRequestState


class InputProcessor:
    """Checks requests against the probes and the limits, and tokenizes them. Thread-safe, and CPU-bound.

    Each `process_*` method raises `InvalidRequestError` for a request that can't be served.

    Args:
        model_name: Reported in results.
        registry: The loaded probes.
        sites: The activation sites of the loaded model.
        limits: The limits on prompts and answers.
        resolve_route: Maps a request's `on_unsure` to the route that applies.
        generates_locally: False with `--upstream`, whose replies have no hidden states to read.
    """

    def __init__(
        self,
        model_name: str,
        registry: ProbeRegistry,
        sites: Sequence[ActivationSite],
        limits: Limits,
        resolve_route: Callable[[OnUnsure | None], OnUnsure],
        generates_locally: bool,
    ) -> None:
        self._model_name = model_name
        self._registry = registry
        self._probe_groups = registry.build_probe_groups(sites)
        self._limits = limits
        self._resolve_route = resolve_route
        self._generates_locally = generates_locally

    def build_warmup_requests(self) -> list[EngineRequest]:
        """Return a request for each probe that callers can name, which computes the KV cache of its shared prefix."""
        return [self._build_scoring_request("?", self._registry.probes[name]) for name in self._probe_groups]

    def process_score_request(self, request: ScoreRequest) -> list[ScoreRequestState]:
        """Return a state for each question."""
        return _process_texts(
            lambda question: self._build_score_state(question, request), "question", request.question, request.questions
        )

    def process_verify_request(self, request: VerifyRequest) -> list[VerifyRequestState]:
        """Return a state for each statement."""
        probe = self._registry.select_probe(request.probe, "truth")
        threshold = request.threshold or probe.header.calibration.threshold

        def build_state(statement: str) -> VerifyRequestState:
            return VerifyRequestState(self._build_scoring_request(statement, probe), self._model_name, probe, threshold)

        return _process_texts(build_state, "statement", request.statement, request.statements)

    def process_feature_request(self, texts: Sequence[str], probe_name: str | None) -> Iterator[EngineRequest]:
        """Return a request for the features that a probe of any kind reads from each of `texts`, tokenized lazily."""
        probe = self._registry.probes.get(probe_name or "") or self._registry.select_probe(probe_name, "knows")
        builder = self._registry.get_prompt_builder(probe)
        return (EngineRequest(builder.encode_question(text), probe.feature_spec) for text in texts)

    def process_generate_request(self, request: GenerateRequest) -> GenerateRequestState:
        """Return a state whose one engine request scores the question and, above the threshold, answers it."""
        on_unsure = self._resolve_route(request.on_unsure)
        score_state = self._build_score_state(request.question, request)
        builder = self._registry.get_prompt_builder(score_state.probe_group.probes[0])
        normalized_question = builder.normalize_question(request.question)
        options = GenerationOptions(request.max_tokens, request.temperature, seed=request.seed, stream=request.stream)
        min_score = 0.0 if on_unsure == "answer" else score_state.decision_threshold.min_score
        # The error bounds hold for greedy answers that the threshold alone decides.
        claim_policy = self._build_claim_policy(request, may_withhold=not options.is_greedy and on_unsure != "answer")
        reply_request = self._add_generation(
            replace(score_state.engine_request, min_score=min_score),
            builder.build_messages(normalized_question),
            options,
            DEFAULT_MAX_TOKENS,
            claim_policy,
        )
        return GenerateRequestState(
            question=GatedQuestion(Conversation(request.question), Conversation(normalized_question), score_state),
            reply_request=reply_request,
            options=options,
            on_unsure=on_unsure,
            claim_policy=claim_policy,
        )

    def process_chat_request(self, request: ChatRequest) -> GenerateRequestState:
        """Return a state whose question is scored on the probe's prompt, and answered on the caller's messages."""
        on_unsure = self._resolve_route(request.on_unsure)
        builder = self._registry.get_prompt_builder(self._registry.select_probe(request.probe, "knows"))
        messages = [message.to_message() for message in request.messages]
        options = GenerationOptions(
            max_tokens=request.max_completion_tokens or request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            stop=tuple(request.stop),
            stream=request.stream,
            store=request.store,
            safety_identifier=request.safety_identifier,
        )
        claim_policy = self._build_claim_policy(request, may_withhold=on_unsure != "answer")
        # An upstream server has the same chat template, and would drop the same system messages.
        merged_messages = builder.merge_system_messages(messages)
        reply_request = self._add_generation(
            EngineRequest(builder.encode_messages(merged_messages), is_follow_up=True),
            merged_messages,
            options,
            DEFAULT_CHAT_MAX_TOKENS,
            claim_policy,
        )
        candidates = list_question_candidates(messages)
        build_question = partial(self._build_chat_question, request, messages, builder)
        chat_scope = None
        if probe := self._registry.chat_scope_probe:
            scope_request = None
            if self._generates_locally:
                # `uses_first_token` lets the prefill share a batch with decoding; `stream` reports the scores early.
                feature_spec = replace(probe.feature_spec, uses_first_token=True)
                reply_request = replace(
                    reply_request,
                    feature_spec=feature_spec,
                    scorer=probe.compute_scores,
                    stream=True,
                    is_follow_up=False,
                )
            else:
                scope_request = EngineRequest(reply_request.prompt, probe.feature_spec, probe.compute_scores)
            chat_scope = ChatScope(
                probe=probe,
                request=scope_request,
                candidates=candidates,
                build_candidate_request=partial(_build_candidate_request, probe, builder),
                build_question=build_question,
            )
        return GenerateRequestState(
            question=build_question(_select_default_question(candidates)),
            reply_request=reply_request,
            options=options,
            on_unsure=on_unsure,
            is_chat=True,
            chat_scope=chat_scope,
            claim_policy=claim_policy,
        )

    def _build_chat_question(
        self, request: ChatRequest, messages: Sequence[Message], builder: PromptBuilder, question: str
    ) -> GatedQuestion:
        conversation = Conversation.from_messages(messages, question)
        try:
            score_state = self._build_score_state(conversation.question, request, conversation.history)
        except PromptTooLongError as error:
            raise PromptTooLongError(str(error), "messages") from None
        if self._registry.chat_scope_probe:  # The conversation has waited in the queue already.
            score_state = replace(score_state, engine_request=replace(score_state.engine_request, is_follow_up=True))
        return GatedQuestion(conversation, conversation.normalize_questions(builder.normalize_question), score_state)

    def _build_claim_policy(self, request: AnswerOptions, may_withhold: bool) -> ClaimPolicy | None:
        """Return how the reply is checked, or None if it can't be. A `claim_threshold` is then an error."""
        if request.claim_threshold is None and not (self._registry.claim_probe and self._generates_locally):
            return None
        if not self._generates_locally:
            raise InvalidRequestError(
                "claim_threshold: claims can't be checked, because an upstream server generates the replies",
                "claim_threshold",
            )
        probe = self._registry.select_probe(None, "claim", "claim_threshold")
        threshold = self._registry.resolve_claim_threshold(probe, request.claim_threshold)
        return ClaimPolicy(probe, threshold, withholds_text=may_withhold and threshold > 0)

    def _add_generation(
        self,
        request: EngineRequest,
        messages: Sequence[Message],
        options: GenerationOptions,
        default_max_tokens: int,
        claim_policy: ClaimPolicy | None,
    ) -> EngineRequest:
        """Return a copy of `request` that decodes one completion as `options` specify."""
        # The last generated token is never an input, so it takes no position in the context.
        context_tokens = self._registry.max_model_length - len(request.prompt.token_ids) + 1
        token_limit = min(self._limits.max_answer_tokens, context_tokens)
        max_tokens = options.max_tokens or min(default_max_tokens, token_limit)
        if max_tokens > token_limit:
            raise InvalidRequestError(
                f"max_tokens: at most {token_limit} are allowed after this prompt, got {max_tokens}", "max_tokens"
            )
        top_p = 1.0 if options.top_p is None else options.top_p
        return replace(
            request,
            sampling_params=(SamplingParams(options.temperature or 0.0, options.seed, top_p=top_p),),
            max_tokens=max_tokens,
            stop=options.stop,
            stream=options.stream,
            token_layers=list_token_layers(claim_policy.probe.header.sites) if claim_policy else (),
            messages=tuple(messages),
            store=options.store,
            safety_identifier=options.safety_identifier,
        )

    def _build_scoring_request(self, text: str, probe: Probe, history: Sequence[Turn] = ()) -> EngineRequest:
        group = self._probe_groups[probe.name]
        prompt = self._registry.get_prompt_builder(probe).encode_question(text, history)
        return EngineRequest(prompt, group.feature_spec, group.compute_scores)

    def _build_score_state(
        self, question: str, options: GateOptions, history: Sequence[Turn] = ()
    ) -> ScoreRequestState:
        probe = self._registry.select_probe(options.probe, "knows")
        threshold = self._registry.resolve_threshold(probe, options)
        engine_request = self._build_scoring_request(question, probe, history)
        return ScoreRequestState(engine_request, self._model_name, self._probe_groups[probe.name], threshold)


def _select_default_question(candidates: Sequence[str]) -> str:
    """Select by form alone, where no probe does: the last candidate with a question mark, or else the first."""
    scores = [1.0 if candidate.endswith("?") else 0.0 for candidate in candidates]
    return select_question(candidates, scores) if any(scores) else candidates[0]


def _build_candidate_request(probe: Probe, builder: PromptBuilder, candidate: str) -> EngineRequest:
    prompt = builder.encode_with_shared_prefix([Message("user", candidate)])
    return EngineRequest(prompt, probe.feature_spec, probe.compute_scores, is_follow_up=True)


def _process_texts[State](
    build_state: Callable[[str], State], field_name: str, single_text: str | None, text_list: list[str] | None
) -> list[State]:
    """Apply `build_state` to the value of the field `field_name`, or to each item of its plural form.

    An error names the item. The longest are processed first, so that a request that is too long fails early.
    """
    if single_text is not None:
        try:
            return [build_state(single_text)]
        except PromptTooLongError as error:
            raise PromptTooLongError(str(error), field_name) from None
    texts = text_list or []
    states = {}
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index].encode())):
        try:
            states[index] = build_state(texts[index])
        except PromptTooLongError as error:
            param = f"{field_name}s[{index}]"
            raise PromptTooLongError(f"{param}: {error}", param) from None
    return [states[index] for index in range(len(texts))]
