"""Downloads the files of public datasets from GitHub at pinned commits, verifies them and caches them."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx2
from huggingface_hub import cached_assets_path

from foreknow.datafiles.atomic_write import write_atomically
from foreknow.errors import DataError

logger = logging.getLogger(__name__)

MIRROR_VARIABLE = "FOREKNOW_DATA_URL"
_PUBLISHER_BASE_URL = "https://raw.githubusercontent.com"
_TIMEOUT_SECONDS = 30  # for each connect and read operation
_URL_CREDENTIALS = re.compile(r"(?<=//)[^/]*@")


class PinnedFile(NamedTuple):
    """A file in a GitHub repository.

    Attributes:
        revision: "OWNER/REPOSITORY/COMMIT".
    """

    revision: str
    path: str
    sha256: str

    def get_url(self, base_url: str = _PUBLISHER_BASE_URL) -> str:
        return f"{base_url.rstrip('/')}/{self.revision}/{self.path}"

    def matches_content(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


def fetch_file(file: PinnedFile) -> bytes:
    """Return the verified content of `file` from the cache. If it is missing or corrupted there, download it.

    Concurrent processes need no lock: each replaces the cache entry atomically, with the same content.

    Raises:
        DataError: The download failed, or its SHA-256 differs from `file.sha256`.
    """
    with suppress(OSError, ValueError):  # `cached_assets_path` raises ValueError if a parent is a file.
        if file.matches_content(content := _get_cache_path(file).read_bytes()):
            return content
    content = _download_file(file)
    try:
        with write_atomically(_get_cache_path(file)) as cache_file:
            cache_file.write(content)
    except (OSError, ValueError) as error:
        logger.warning("Can't cache %s: %s. Set HF_ASSETS_CACHE to change the cache directory", file.path, error)
    return content


def _get_cache_path(file: PinnedFile) -> Path:
    return cached_assets_path("foreknow", "datasets", "files") / f"{file.sha256}-{Path(file.path).name}"


def _download_file(file: PinnedFile) -> bytes:
    url = file.get_url(os.environ.get(MIRROR_VARIABLE) or _PUBLISHER_BASE_URL)
    redacted_url = _URL_CREDENTIALS.sub("", url)
    logger.info("Downloading %s", redacted_url)
    try:
        response = httpx2.get(url, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        cause = f"{type(error).__name__}: {error}"
    else:
        if not response.is_success:
            cause = f"HTTP {response.status_code} {response.reason_phrase}"
        elif not file.matches_content(response.content):
            cause = f"its SHA-256 is not the expected {file.sha256}"
        else:
            return response.content
    raise DataError(
        f"Can't download {Path(file.path).name} from {redacted_url}: {cause}\n"
        f"Set {MIRROR_VARIABLE} to a mirror, train on built-in data with --quick, or pass local files to --data"
    )
