"""Predicts from a language model's hidden states whether it can answer a question, before it generates a token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foreknow.config import Limits
from foreknow.errors import ForeknowError

if TYPE_CHECKING:
    from foreknow.client import AsyncClient, Client
    from foreknow.gate import Gate
    from foreknow.protocol.schemas import Claim, Decision, GenerateResult, ScoreResult, VerifyResult

__all__ = [
    "AsyncClient",
    "Claim",
    "Client",
    "Decision",
    "ForeknowError",
    "Gate",
    "GenerateResult",
    "Limits",
    "ScoreResult",
    "VerifyResult",
]

_LAZY_EXPORT_MODULES = {
    "AsyncClient": "foreknow.client",
    "Claim": "foreknow.protocol.schemas",
    "Client": "foreknow.client",
    "Decision": "foreknow.protocol.schemas",
    "Gate": "foreknow.gate",
    "GenerateResult": "foreknow.protocol.schemas",
    "ScoreResult": "foreknow.protocol.schemas",
    "VerifyResult": "foreknow.protocol.schemas",
}


def __getattr__(name: str) -> Any:
    """Import an export on first use: importing torch takes seconds, which `foreknow --help` must avoid."""
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module 'foreknow' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORT_MODULES[name]), name)
