"""Builds a `GateService` factory from a command's parsed options."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from typer import Context

from foreknow.cli.garbage_collection import freeze_imported_objects
from foreknow.config import Limits, ProbeKind, Routes, ServiceConfig

if TYPE_CHECKING:
    from foreknow.service.gate_service import GateService

type ServiceFactory = Callable[..., GateService]  # Its keyword arguments override fields of the `ServiceConfig`.

_OPTION_NAMES = (
    "model",
    "threshold",
    "max_error",
    "claim_threshold",
    "device",
    "dtype",
    "reranker",
    "trust_remote_code",
)


def build_service_factory(
    context: Context, required_kind: ProbeKind | None = None, warms_up: bool = False
) -> ServiceFactory:
    """Return a picklable factory with those of the command's options that `ServiceConfig` has.

    The limits and routes are validated here, before the factory's slow import of torch.

    Args:
        required_kind: The kind of probe without which the command fails.
        warms_up: As for `GateService`. Without it, a command prefills only the prefixes that its requests read.
    """
    options = context.params

    def select_options(names: Iterable[str]) -> dict[str, Any]:
        return {name: options[name] for name in names if name in options}

    config = ServiceConfig(
        **select_options(_OPTION_NAMES),
        draft_model=options.get("draft_model", "none"),  # Without that option, a command writes no long replies.
        probe_paths=options["probe"] or (),
        required_kind=required_kind,
        limits=Limits(**select_options(field.name for field in fields(Limits))),
        routes=Routes(**select_options(field.name for field in fields(Routes))),
        warms_up=warms_up,
    )
    return partial(_load_service, config)


def _load_service(config: ServiceConfig, **overrides: Any) -> GateService:
    with freeze_imported_objects():
        from foreknow.service.startup import load_service  # imports torch, which a Ray driver process does not need

    return load_service(replace(config, **overrides))
