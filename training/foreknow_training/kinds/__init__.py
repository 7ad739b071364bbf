"""The training behavior of each probe kind. Workflows call a kind's methods, and lower layers take its settings."""

from foreknow.config import ProbeKind
from foreknow_training.kinds.base import TrainingKind
from foreknow_training.kinds.claim import ClaimTrainingKind
from foreknow_training.kinds.fact import FactTrainingKind
from foreknow_training.kinds.grounded import GroundedTrainingKind
from foreknow_training.kinds.knows import KnowsTrainingKind
from foreknow_training.kinds.recognition import RecognitionTrainingKind
from foreknow_training.kinds.scope import ChatScopeTrainingKind, ScopeTrainingKind
from foreknow_training.kinds.truth import TruthTrainingKind

# In the order of the report's sections.
TRAINING_KINDS: dict[ProbeKind, TrainingKind] = {
    kind.name: kind
    for kind in (
        KnowsTrainingKind(),
        RecognitionTrainingKind(),
        FactTrainingKind(),
        TruthTrainingKind(),
        ScopeTrainingKind(),
        GroundedTrainingKind(),
        ClaimTrainingKind(),
        ChatScopeTrainingKind(),
    )
}
