"""The serving behavior of each probe kind. Code outside this package reads a kind's attributes, and never its name."""

from foreknow.config import ProbeKind
from foreknow.probe.kinds.base import ServingKind
from foreknow.probe.kinds.claim import ClaimKind
from foreknow.probe.kinds.fact import FactKind
from foreknow.probe.kinds.grounded import GroundedKind
from foreknow.probe.kinds.knows import KnowsKind
from foreknow.probe.kinds.recognition import RecognitionKind
from foreknow.probe.kinds.scope import ChatScopeKind, ScopeKind
from foreknow.probe.kinds.truth import TruthKind

SERVING_KINDS: dict[ProbeKind, ServingKind] = {
    "knows": KnowsKind(),
    "recognition": RecognitionKind(),
    "fact": FactKind(),
    "truth": TruthKind(),
    "scope": ScopeKind(),
    "grounded": GroundedKind(),
    "claim": ClaimKind(),
    "chat-scope": ChatScopeKind(),
}
