"""A local imitation of the Hugging Face Hub's API for listing and downloading a repository's files."""

import hashlib
import re
from contextlib import contextmanager
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.mock_servers import run_mock_server

_API_PATH = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?(.*)")
_FILE_PATH = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


def compute_commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


@contextmanager
def run_mock_hub(cache_directory):
    """Run a mock Hub, and point `huggingface_hub` at it with an empty cache in `cache_directory`.

    Yields:
        The server. Fill its `repositories`, which maps an ID to a branch to a path to the file's bytes. `downloads`
        lists the paths that were requested without a range.
    """

    def handle_call(call):
        if not (match := _API_PATH.match(call.path) or _FILE_PATH.match(call.path)):
            return 404, {}
        repository_id, action, revision, path = match.groups()
        if repository_id not in server.repositories:
            return 401, {}, {"X-Error-Code": "RepoNotFound"}
        branches = server.repositories[repository_id]
        files = (branches | {compute_commit(files): files for files in branches.values()}).get(revision or "main")
        if files is None:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        commit, path = compute_commit(files), unquote(path)
        if action == "tree" and (entries := _list_entries(files, path, call.query["recursive"].lower() == "true")):
            return entries
        if action in (None, "revision"):
            return {"id": repository_id, "sha": commit}
        if action == "tree" or path not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        data = files[path]
        if byte_range := call.headers["Range"]:
            start, end = map(int, byte_range.removeprefix("bytes=").split("-"))
            return 206, data[start : end + 1]
        if call.method == "GET":
            server.downloads.append(path)
        return 200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest(), "Content-Length": len(data)}

    with run_mock_server(handle_call) as server, pytest.MonkeyPatch.context() as patch:
        server.repositories, server.downloads = {}, []
        # The library reads its environment variables on import.
        file_url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url_template)
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache_directory / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(cache_directory / "assets"))
        yield server


def read_files(directory, prefix=""):
    """Return the files directly in `directory`, in the form of a branch of `run_mock_hub`."""
    return {prefix + path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def _list_entries(files, directory, is_recursive):
    prefix = f"{directory}/" if directory else ""
    entries = {}
    for path, data in files.items():
        if path.startswith(prefix):
            name, separator, _ = path.removeprefix(prefix).partition("/")
            if separator and not is_recursive:
                entries[name] = {"type": "directory", "path": prefix + name, "oid": "0" * 40}
            else:
                entries[path] = {"type": "file", "path": path, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
    return list(entries.values())
