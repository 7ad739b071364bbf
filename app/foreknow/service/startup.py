"""Creation of a `GateService` for a checkpoint. Everything that can fail is checked before the weights load."""

from contextlib import ExitStack, closing
from dataclasses import replace

from foreknow.backends.pytorch.backend import PyTorchBackend
from foreknow.backends.pytorch.speculation.draft_selection import open_draft_checkpoint
from foreknow.backends.reranker import CrossEncoderReranker
from foreknow.config import ServiceConfig
from foreknow.core.backend import InferenceBackend
from foreknow.errors import InvalidRequestError, ProbeError
from foreknow.loading import (
    check_servable,
    check_sites,
    load_bundled_grounded_probe,
    load_checkpoint_and_probes,
    select_dtype,
)
from foreknow.protocol.schemas import AnswerOptions
from foreknow.service.connections import Connections
from foreknow.service.gate_service import GateService
from foreknow.service.requests.probe_registry import ProbeRegistry


def load_service(config: ServiceConfig) -> GateService:
    """Load the model and the probes that `config` names, on the PyTorch backend.

    Raises:
        InvalidRequestError: A setting is invalid.
        ProbeError: A probe is missing, or doesn't match the model.
        ModelError: The model can't be loaded.
        RemoteError: A remote server is misconfigured.
    """
    default_options = AnswerOptions.from_dict(
        {"threshold": config.threshold, "max_error": config.max_error, "claim_threshold": config.claim_threshold}
    )
    if config.routes.upstream and config.claim_threshold is not None:
        raise InvalidRequestError(
            "--claim-threshold conflicts with --upstream, whose replies have no hidden states to check",
            "claim_threshold",
        )
    with ExitStack() as stack:
        connections = stack.enter_context(closing(Connections(config.routes)))
        checkpoint, probes = load_checkpoint_and_probes(
            config.model, config.probe_paths, config.trust_remote_code, config.required_kind
        )
        check_servable(probes.values(), checkpoint.name)
        dtype = select_dtype(probes.values(), config.device, config.dtype)
        probes |= load_bundled_grounded_probe(checkpoint, probes.values(), dtype)
        max_prompt_tokens = min(config.limits.max_prompt_tokens, checkpoint.max_model_length)
        limits = replace(config.limits, max_prompt_tokens=max_prompt_tokens)
        registry = ProbeRegistry(
            probes,
            default_options,
            checkpoint.tokenizer,
            max_prompt_tokens,
            checkpoint.max_model_length,
            checkpoint.name,
        )
        draft_checkpoint = (
            None if config.routes.upstream else open_draft_checkpoint(config.draft_model, checkpoint, dtype)
        )
        if connections.retriever is not None and config.reranker != "none":
            connections.reranker = CrossEncoderReranker(config.reranker)
        stack.pop_all()

    def create_backend() -> InferenceBackend:
        backend = PyTorchBackend(checkpoint, config.device, dtype, limits.cache_mb, draft_checkpoint)
        try:
            check_sites(probes.values(), backend.model_info.sites)
        except ProbeError:
            backend.close()
            raise
        return backend

    return GateService(checkpoint.name, registry, connections, limits, create_backend, config.warms_up)
