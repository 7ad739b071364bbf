"""The loaded probes: lookup by name and kind, and the prompt and threshold of each."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial

from foreknow.config import DEFAULT_MAX_TOKENS, ProbeKind
from foreknow.core.features import ActivationSite
from foreknow.errors import InvalidRequestError
from foreknow.probe.bundled import format_missing_kind_advice
from foreknow.probe.group import ProbeGroup
from foreknow.probe.kinds import SERVING_KINDS
from foreknow.probe.kinds.base import ProbeRole
from foreknow.probe.probe import Probe
from foreknow.prompts.builder import PromptBuilder
from foreknow.prompts.passage_prompts import ABSTAINING_PASSAGE_PROMPT
from foreknow.prompts.tokenizer import Tokenizer
from foreknow.protocol.schemas import AnswerOptions, GateOptions
from foreknow.service.requests.thresholds import DecisionThreshold, resolve_threshold


class ProbeRegistry:
    """Holds the probes of one model. It needs no loaded weights, so a bad configuration fails before they load.

    Args:
        probes: By name.
        default_options: The service's `threshold` or `max_error`, which apply to `knows` probes only, and its
            `claim_threshold`.
        tokenizer: The model's.
        max_prompt_tokens: The limit on a prompt that holds a caller's text.
        max_model_length: The model's context length.
        model_name: For the training command that an error suggests.

    Raises:
        InvalidRequestError: The default probe can't guarantee `max_error`, a probe's prompt exceeds the limit, or
            `claim_threshold` is set without a `claim` probe.
    """

    def __init__(
        self,
        probes: Mapping[str, Probe],
        default_options: AnswerOptions,
        tokenizer: Tokenizer,
        max_prompt_tokens: int,
        max_model_length: int,
        model_name: str,
    ) -> None:
        self.probes = probes
        self.tokenizer = tokenizer
        self.max_model_length = max_model_length
        self._default_options = default_options
        self._format_missing_kind_advice = cache(
            partial(format_missing_kind_advice, model_name=model_name, loaded_probes=probes.values())
        )  # Cached, because it reads the bundled probes' headers, and any request can trigger it.
        self.default_probe = next(iter(self.list_probes("knows")), None)
        self.grounded_probe = next(iter(self.list_probes("grounded")), None)
        self.chat_scope_probe = next(iter(self.list_probes("chat-scope")), None)
        self.claim_probe = next(iter(self.list_probes("claim")), None)
        if default_options.claim_threshold is not None:
            self.select_probe(None, "claim", "claim_threshold")
        if self.default_probe:
            self.resolve_threshold(self.default_probe)
        prompts = {
            probe.header.prompt for probe in probes.values() if probe.serving_kind.role is not ProbeRole.PASSAGE_CHECK
        }
        self._builders = {prompt: PromptBuilder(tokenizer, prompt, max_prompt_tokens) for prompt in prompts}

    @cached_property
    def passage_prompt_builder(self) -> PromptBuilder:
        """The builder for reading passages. Chunks are short, so only the context length limits it.

        Raises:
            PromptTooLongError: The context is too short for passages. Such a model still serves other requests.
        """
        prompt = self.grounded_probe.header.prompt if self.grounded_probe else ABSTAINING_PASSAGE_PROMPT
        return PromptBuilder(self.tokenizer, prompt, self.max_model_length - DEFAULT_MAX_TOKENS)

    def list_probes(self, kind: ProbeKind) -> list[Probe]:
        """Return the probes of `kind`. The default comes first: the one named after the kind, if there is one."""
        probes = [probe for probe in self.probes.values() if probe.header.kind == kind]
        return sorted(probes, key=lambda probe: probe.name != kind)

    def select_probe(self, name: str | None, kind: ProbeKind, field_name: str = "probe") -> Probe:
        """Return the probe that a request names, or the default of `kind` for None.

        Raises:
            InvalidRequestError: No probe of `kind` has that name, or `field_name` needs one and none is loaded.
        """
        names = [probe.name for probe in self.list_probes(kind)]
        if not names:
            raise InvalidRequestError(
                f"{field_name}: this request needs a probe of the kind `{kind}`, and none is loaded. "
                + self._format_missing_kind_advice(kind),
                field_name,
            )
        if name is not None and name not in names:
            cause = f"not of the kind `{kind}`" if name in self.probes else "not loaded"
            raise InvalidRequestError(f"probe: {cause}; the probes are {', '.join(names)}", "probe")
        return self.probes[name or names[0]]

    def get_prompt_builder(self, probe: Probe) -> PromptBuilder:
        """Return the builder of the prompt that `probe` was trained on."""
        return self._builders.get(probe.header.prompt) or self.passage_prompt_builder

    def resolve_threshold(self, probe: Probe, *request_options: GateOptions) -> DecisionThreshold:
        """Return the threshold that `request_options` set, or else the service's, or else that of `probe`.

        Raises:
            InvalidRequestError: `probe` has no threshold that guarantees the `max_error` that applies.
        """
        if probe.serving_kind.role is ProbeRole.CLAIM_CHECK:
            return DecisionThreshold(self.resolve_claim_threshold(probe))
        service_options = [self._default_options] if probe.serving_kind.role is ProbeRole.PRIMARY else []
        return resolve_threshold(probe, *request_options, *service_options)

    def resolve_claim_threshold(self, probe: Probe, requested_threshold: float | None = None) -> float:
        """Return `requested_threshold`, or else the service's, or else that of `probe`; without any, 1."""
        thresholds = requested_threshold, self._default_options.claim_threshold, probe.header.calibration.threshold
        return next((threshold for threshold in thresholds if threshold is not None), 1.0)

    def build_probe_groups(self, sites: Sequence[ActivationSite]) -> dict[str, ProbeGroup]:
        """Return a group for each probe that a request can name. `sites` are those of the loaded model."""
        groups = {}
        for kind, serving_kind in SERVING_KINDS.items():
            for probe in self.list_probes(kind):
                if serving_kind.role is ProbeRole.PRIMARY:
                    groups[probe.name] = ProbeGroup.from_primary_probe(probe, self.probes.values(), sites)
                elif serving_kind.role is ProbeRole.STATEMENT:
                    groups[probe.name] = ProbeGroup([probe])
        return groups
