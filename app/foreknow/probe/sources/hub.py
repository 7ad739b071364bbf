"""Downloads the probe files that an `hf://` URI names, and no other file of its repository."""

import json
from contextlib import suppress
from os import PathLike
from pathlib import Path, PurePosixPath

import httpx2
import xxhash
from huggingface_hub import HfApi, HfUri, RepoFile, cached_assets_path, constants, parse_hf_uri
from huggingface_hub.errors import (
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
    SafetensorsParsingError,
)

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.errors import ProbeError
from foreknow.probe.file import HEADER_KEY, PROBE_FILE_SUFFIX

_MAX_PROBE_BYTES = 256 * 2**20  # A larger file holds model weights, so not even its header is requested.
_URI_FORMAT = "hf://OWNER/REPOSITORY[@REVISION][/PATH]"


def is_hub_uri(source: str | PathLike[str]) -> bool:
    return isinstance(source, str) and source.startswith(constants.HF_PROTOCOL)


def download_probe_files(source: str) -> list[Path]:
    """Return the cached paths of the probe file that the URI `source` names, or of those in its directory.

    All files come from one commit. Once they are cached, the Hub need not be reachable.

    Raises:
        ProbeError: `source` is malformed, inaccessible or has no probe file.
    """
    uri, api = _parse_uri(source), HfApi()
    try:
        commit = api.resolve_revision(uri.id, repo_type=uri.type, revision=uri.revision).resolved
        pinned_uri = HfUri(uri.type, uri.id, commit, uri.path_in_repo.rstrip("/"))
        return [
            Path(api.hf_hub_download(uri.id, name, repo_type=uri.type, revision=commit))
            for name in _load_probe_file_names(api, pinned_uri)
        ]
    except (OSError, ValueError, httpx2.HTTPError, RevisionResolutionError) as error:
        raise ProbeError(f"Can't load the probes at {source}: {_describe_error(error)}", "probe") from error


def _parse_uri(source: str) -> HfUri:
    try:
        uri = parse_hf_uri(source)
    except ValueError as error:
        raise ProbeError(f"The probe URI must have the form {_URI_FORMAT}. {error}", "probe") from error
    if uri.is_bucket:
        raise ProbeError(f"{source} is a bucket; the probe URI must name a repository: {_URI_FORMAT}", "probe")
    return uri


def _load_probe_file_names(api: HfApi, pinned_uri: HfUri) -> list[str]:
    """Return the result of `_list_probe_files`, which is cached because a commit is immutable."""
    with suppress(OSError, ValueError):
        return list(json.loads(_get_listing_path(pinned_uri).read_bytes()))
    names = _list_probe_files(api, pinned_uri)
    with suppress(OSError), write_atomically(_get_listing_path(pinned_uri)) as file:  # The cache may be read-only.
        file.write(json.dumps(names).encode())
    return names


def _get_listing_path(pinned_uri: HfUri) -> Path:
    return cached_assets_path("foreknow", "probe-listings") / xxhash.xxh3_128_hexdigest(pinned_uri.to_uri().encode())


def _list_probe_files(api: HfApi, uri: HfUri) -> list[str]:
    """Return the repository paths of the probe files at `uri`. Raises `ValueError` if there is none."""
    is_file = uri.path_in_repo.endswith(PROBE_FILE_SUFFIX)
    directory = uri.path_in_repo.rpartition("/")[0] if is_file else uri.path_in_repo
    entries = list(api.list_repo_tree(uri.id, directory, repo_type=uri.type, revision=uri.revision))
    if is_file and not (entries := [entry for entry in entries if entry.path == uri.path_in_repo]):
        raise ValueError("the repository has no such file")
    if names := [entry.path for entry in entries if isinstance(entry, RepoFile) and _is_probe_file(api, uri, entry)]:
        return sorted(names)
    subdirectories = [PurePosixPath(entry.path).name for entry in entries if not isinstance(entry, RepoFile)]
    advice = f"Its subdirectories are {subdirectories}" if subdirectories else "To use a model, pass its ID as --model"
    raise ValueError(f"it has no foreknow probe file. {advice}")


def _is_probe_file(api: HfApi, uri: HfUri, file: RepoFile) -> bool:
    """Return whether `file` has a probe header. Model weights have the same suffix, so this requests only a range."""
    if not file.path.endswith(PROBE_FILE_SUFFIX) or file.size > _MAX_PROBE_BYTES:
        return False
    try:
        header = api.parse_safetensors_file_metadata(uri.id, file.path, repo_type=uri.type, revision=uri.revision)
    except SafetensorsParsingError as error:  # Skipping a damaged probe would silently disable its check.
        raise ValueError(error) from error
    return HEADER_KEY in (header.metadata or {})


def _describe_error(error: Exception) -> str:
    match error:
        case RepositoryNotFoundError():  # also the base class of `GatedRepoError`
            return "the repository doesn't exist, or is private or gated. Run `hf auth login` or set HF_TOKEN"
        case RevisionNotFoundError():
            return "the repository has no such revision"
        case RemoteEntryNotFoundError():
            return "the repository has no such directory"
        case _:
            return str(error)
