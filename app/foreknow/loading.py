"""Resolves a checkpoint and its probes, and validates that they are compatible."""

from collections.abc import Collection, Sequence

from foreknow.config import DEFAULT_MODEL, DEFAULT_PROBE, DType, ProbeKind
from foreknow.core.features import ActivationSite
from foreknow.errors import ProbeError
from foreknow.models.checkpoint import Checkpoint, is_local_path
from foreknow.models.config_fields import describe_changes
from foreknow.models.device import resolve_device, resolve_dtype
from foreknow.models.quantization import supports_int8
from foreknow.probe.bundled import (
    create_missing_probe_error,
    find_bundled_model,
    find_bundled_model_by_weights,
    format_missing_kind_advice,
    format_training_advice,
    get_trained_config,
    is_bundled_name,
    list_bundled_models,
    load_bundled_probes,
)
from foreknow.probe.kinds.base import ProbeRole
from foreknow.probe.probe import ModelIdentity, Probe
from foreknow.probe.sources.hub import is_hub_uri
from foreknow.probe.sources.loader import ProbeSource, load_probe_source


def load_checkpoint_and_probes(
    model: str | None,
    probe_sources: Sequence[ProbeSource],
    trust_remote_code: bool = False,
    required_kind: ProbeKind | None = None,
) -> tuple[Checkpoint, dict[str, Probe]]:
    """Open a checkpoint and load its probes, without instantiating the model.

    Args:
        model: A Hub ID or a directory. None selects the model of the first probe file, or else `DEFAULT_MODEL`.
        probe_sources: Probe files, directories or `hf://` URIs. A path that doesn't exist may be the name of a bundled
            probe. If empty, all bundled probes of the model are loaded.
        required_kind: A kind that one of the probes must have.

    Returns:
        The checkpoint, and the probes by name.

    Raises:
        ProbeError: A probe is missing or was trained on another model, or two probes share a name.
    """
    bundled_names = set(filter(is_bundled_name, map(str, probe_sources)))
    sources = [source for source in probe_sources if str(source) not in bundled_names]
    probes = [probe for source in sources for probe in load_probe_source(source)]
    if probes and is_hub_uri(sources[0]):
        checkpoint = _open_shared_probe_checkpoint(model, probes[0].header.model, trust_remote_code)
    elif probes:
        checkpoint = _open_trained_checkpoint(model, probes[0].header.model, trust_remote_code)
    elif model and is_local_path(model):
        checkpoint = Checkpoint(model, trust_remote_code=trust_remote_code)
    elif hub_model := find_bundled_model(model or DEFAULT_MODEL):
        checkpoint = _open_trained_checkpoint(None, hub_model.identity, trust_remote_code)
    else:
        raise create_missing_probe_error(model or DEFAULT_MODEL)
    if bundled_names or not probes:
        matching_model = find_bundled_model_by_weights(checkpoint.fingerprint.weights)
        probes += load_bundled_probes(matching_model, model or checkpoint.name, bundled_names)
    probes_by_name: dict[str, Probe] = {}
    for probe in probes:
        _check_model_identity(probe, checkpoint)
        if probes_by_name.setdefault(probe.name, probe).header != probe.header:
            raise ProbeError(f"Two different probes are named {probe.name!r}; rename one of the files", "probe")
    if required_kind and not any(probe.header.kind == required_kind for probe in probes):
        advice = format_missing_kind_advice(required_kind, checkpoint.name, probes)
        raise ProbeError(f"This needs a probe of the kind `{required_kind}`, and none is loaded. {advice}", "probe")
    return checkpoint, probes_by_name


def open_checkpoint(model: str, trust_remote_code: bool = False) -> Checkpoint:
    """Open `model`, at the revision of its bundled probes if it has any, so that new probes can be served with them."""
    if not is_local_path(model) and (bundled_model := find_bundled_model(model)):
        return _open_trained_checkpoint(None, bundled_model.identity, trust_remote_code)
    return Checkpoint(model, None, trust_remote_code)


def load_bundled_grounded_probe(checkpoint: Checkpoint, probes: Collection[Probe], dtype: DType) -> dict[str, Probe]:
    """Return the compatible bundled `grounded` probe by name, or nothing if `probes` already has one.

    It supplements any selection of probes, because answers from passages are less reliable without it.
    """
    if any(probe.serving_kind.role is ProbeRole.PASSAGE_CHECK for probe in probes):
        return {}
    unused_names = {"grounded"} - {probe.name for probe in probes}
    return {
        probe.name: probe
        for bundled_model in list_bundled_models()
        if not find_differences(bundled_model.identity, checkpoint)
        for probe in bundled_model.load_probes(unused_names)
        if probe.supports_dtype(dtype)
    }


def check_servable(probes: Collection[Probe], model_name: str) -> None:
    """Raise `ProbeError` unless each auxiliary probe has a `knows` probe with the same prompt to share a pass with."""
    primary_prompts = {probe.header.prompt for probe in probes if probe.serving_kind.role is ProbeRole.PRIMARY}
    for probe in probes:
        if probe.serving_kind.role is ProbeRole.AUXILIARY and probe.header.prompt not in primary_prompts:
            cause = f"none is loaded. {format_missing_kind_advice(DEFAULT_PROBE, model_name, probes)}"
            if primary_prompts:
                cause = "none has the same prompt. Train both with the same --system"
            raise ProbeError(f"The probe {probe.name!r} requires a probe of kind `knows`, and {cause}", "probe")


def check_sites(probes: Collection[Probe], model_sites: Collection[ActivationSite]) -> None:
    """Raise `ProbeError` if a probe reads a site outside `model_sites`, as when a looped model runs fewer passes."""
    model_layers = {(site.layer, site.loop) for site in model_sites}
    for probe in probes:
        if missing_layers := {(site.layer, site.loop) for site in probe.header.sites} - model_layers:
            layer, loop = min(missing_layers)
            raise ProbeError(
                f"The probe {probe.name!r} reads layer {layer} in pass {loop + 1}, which this model doesn't run",
                "probe",
            )


def select_dtype(probes: Collection[Probe], device: str, requested_dtype: DType) -> DType:
    """Resolve `requested_dtype` to a dtype that every probe supports, or raise `ProbeError`. Loads no model.

    On a CPU with int8 kernels, `auto` prefers int8.
    """
    resolved_device = resolve_device(device)
    candidate_dtypes = [resolve_dtype(requested_dtype, resolved_device)]
    if requested_dtype == "auto" and supports_int8(resolved_device):
        candidate_dtypes.insert(0, "int8")
    for dtype in candidate_dtypes:
        if all(probe.supports_dtype(dtype) for probe in probes):
            return dtype
    preferred_dtype = candidate_dtypes[0]
    probe = next(probe for probe in probes if not probe.supports_dtype(preferred_dtype))
    status = "failed validation" if probe.header.int8 else "was not validated"
    raise ProbeError(
        f"The probe {probe.name!r} was trained in {probe.header.numeric_mode}, and {status} in {preferred_dtype}. "
        f"Use --dtype {probe.header.numeric_mode}, or retrain it with --dtype {preferred_dtype}",
        "dtype",
    )


def get_model_identity(checkpoint: Checkpoint) -> ModelIdentity:
    """Return the identity that a probe trained on `checkpoint` records."""
    return ModelIdentity(
        name=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=checkpoint.fingerprint,
        config=checkpoint.config_json,
        weight_layout=checkpoint.weight_hashes.layout,
    )


def find_differences(expected: ModelIdentity, checkpoint: Checkpoint) -> list[str]:
    """Describe the components in which `checkpoint` differs from `expected`, among those that `expected` records."""
    fingerprint = checkpoint.fingerprint
    differences = [
        name.replace("_", " ") for name, value in expected.fingerprint if getattr(fingerprint, name) != value
    ]
    if differences and (expected.config or expected.fingerprint != checkpoint.legacy_fingerprint):
        return differences
    if expected.weight_layout not in (None, checkpoint.weight_hashes.layout):
        return ["weights (the same values are in other tensors)"]
    expected_config = get_trained_config(expected)
    if expected_config is None:
        return []
    try:
        changes = describe_changes(type(checkpoint.config), expected_config, checkpoint.config_json)
    except Exception as error:  # A config class can raise anything on invalid input.
        changes = [f"the recorded config is invalid: {error}"]
    return [f"config.json ({'; '.join(changes)})"] if changes else []


def _open_shared_probe_checkpoint(
    model: str | None, trained_model: ModelIdentity, trust_remote_code: bool
) -> Checkpoint:
    """As `_open_trained_checkpoint`, but the untrusted `trained_model` selects neither code nor a local directory."""
    if not model and trust_remote_code:
        raise ProbeError(
            "--trust-remote-code with an hf:// probe requires --model, so that the probe can't select the code to "
            f"run. The probe was trained on {trained_model.name!r}",
            "model",
        )
    if not model and (trained_model.revision is None or is_local_path(trained_model.name)):
        raise ProbeError(
            f"The shared probe was trained on the directory {trained_model.name!r}; pass that model as --model", "model"
        )
    if model and trust_remote_code:  # The probe's revision could be a pull request, which anyone can open.
        return open_checkpoint(model, trust_remote_code)
    return _open_trained_checkpoint(model, trained_model, trust_remote_code=False)


def _open_trained_checkpoint(model: str | None, trained_model: ModelIdentity, trust_remote_code: bool) -> Checkpoint:
    """Open `model`, or a probe's `trained_model` if it is None.

    The probe's Hub ID is pinned to the training revision, so that a later upload can't invalidate the probe.
    """
    if model and (is_local_path(model) or model.casefold() != trained_model.name.casefold()):
        return Checkpoint(model, None, trust_remote_code)
    return Checkpoint(trained_model.name, trained_model.revision, trust_remote_code)


def _check_model_identity(probe: Probe, checkpoint: Checkpoint) -> None:
    expected = probe.header.model
    if differences := find_differences(expected, checkpoint):
        raise ProbeError(
            f"The probe {probe.name!r} was trained on {expected.name}, and {checkpoint.name} differs from that in its "
            f"{' and '.join(differences)}. {format_training_advice(checkpoint.name)}",
            "probe",
        )
