"""Loads the probes that a command-line value names, without opening their model."""

import re
from os import PathLike
from pathlib import Path

from foreknow.errors import ProbeError
from foreknow.probe.bundled import (
    find_bundled_model,
    find_bundled_probes,
    format_training_advice,
    is_bundled_name,
    load_bundled_probes,
)
from foreknow.probe.file import PROBE_FILE_SUFFIX, load_probes
from foreknow.probe.probe import Probe
from foreknow.probe.sources.hub import download_probe_files, is_hub_uri

type ProbeSource = str | PathLike[str]  # a file, a directory or an `hf://` URI

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def load_probe_source(source: ProbeSource) -> list[Probe]:
    """Load every probe at `source`. Raises `ProbeError` if there is none, or one is invalid."""
    paths = download_probe_files(str(source)) if is_hub_uri(source) else [Path(source).expanduser()]
    return [probe for path in paths for probe in load_probes(path)]


def load_source_or_bundled_name(source: str, hub_id: str) -> list[Probe]:
    """As `load_probe_source`, but `source` may also be the name of a bundled probe of the model `hub_id`."""
    if is_bundled_name(source):
        return load_bundled_probes(find_bundled_model(hub_id), hub_id, [source])
    return load_probe_source(source)


def load_source_or_bundled_model(source: str) -> list[Probe]:
    """As `load_probe_source`, but `source` may also be the Hub ID of a model with bundled probes."""
    path = Path(source)
    is_hub_id = not path.exists() and path.suffix != PROBE_FILE_SUFFIX and _HUB_ID.fullmatch(source)
    if is_hub_id and (bundled_probes := find_bundled_probes(source)):
        return bundled_probes
    if is_hub_id or any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise ProbeError(
            f"{source} is neither a probe path nor the ID of a model with bundled probes. "
            + format_training_advice(source),
            "probe",
        )
    return load_probe_source(source)
