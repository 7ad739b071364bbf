"""The `scope` and `chat-scope` kinds: the probability that a text, or a conversation, asks for one fact."""

from typing import override

from foreknow.probe.kinds.base import CalibrationRows, ProbeRole, ServingKind, SignalFindings


class ScopeKind(ServingKind):
    """Exempts other texts, such as small talk, from gating."""

    role = ProbeRole.AUXILIARY

    @override
    def describe_threshold(self, threshold: float, rows: CalibrationRows) -> str:
        true_positive_rate, false_positive_rate = rows.compute_acceptance_rates(threshold)
        return (
            f"the threshold {threshold:.3g} accepts {true_positive_rate:.1%} of factual questions and "
            f"{false_positive_rate:.1%} of other texts"
        )

    @override
    def interpret_signal(self, reaches_threshold: bool) -> SignalFindings:
        return SignalFindings(in_scope=reaches_threshold)


class ChatScopeKind(ScopeKind):
    """Decides how a chat is gated, from the whole conversation.

    Its second output is the probability that an open request is about a subject that the model doesn't know.
    Its third is the probability that the request is for invented or transformed text, such as a story or a translation.
    Its fourth is the probability that the last message is small talk, such as a greeting or thanks, with no request.
    """

    role = ProbeRole.CHAT_ROUTING
    extra_output_names = ("unknown_subject", "fiction", "small_talk")
