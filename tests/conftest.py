"""Options, settings and fixtures for all test tiers."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from benchmarks.harness.local_ray import LOOPBACK_ENVIRONMENT

pytest_plugins = ["tests.support.models.fixtures", "tests.support.training_runs"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

os.environ.update(LOOPBACK_ENVIRONMENT)  # Ray reads it on import.
# With an unsupported scheme, a download of public data fails before it opens a socket, also in a subprocess.
os.environ["FOREKNOW_DATA_URL"] = "disabled://tests"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # Workers that each used every core would slow one another many times over.

_SLOWEST_FILES = ("test_ray", "test_real_models")


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.path.stem not in _SLOWEST_FILES)


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="a directory with questions/ and sources/, for the tests that need it")
    parser.addoption("--device", default="cpu", help="the torch device for the architecture tests")


@pytest.fixture(scope="session", autouse=True)
def isolate_assets_cache(tmp_path_factory):
    """Keep search indexes and cached arrays, also those of subprocesses, out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("assets")
        patch.setenv("HF_ASSETS_CACHE", str(directory))
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(directory))
        yield


@pytest.fixture
def deterministic_reply_ids(monkeypatch):
    """Give equal decisions equal IDs, so that the results of separate requests can be compared."""
    monkeypatch.setattr("foreknow.service.routing.router.create_reply_id", repr)
