"""Fixtures for tiny random models and their probes."""

from functools import cache, partial

import pytest

from foreknow import Gate
from foreknow.probe.file import save_probe
from tests.support.models import tiny_models
from tests.support.models.mock_hub import run_mock_hub

# These architectures have small hidden states, and need larger probe weights for their scores to vary.
_PROBE_WEIGHT_SCALES = {"hrm_text": 0.1, "qwen3_5_text": 0.1, "mamba": 0.5}


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A function from an architecture to the directory of its checkpoint."""
    save_model = cache(lambda architecture: tiny_models.save_model(tmp_path_factory.mktemp(architecture), architecture))
    return lambda architecture="llama": save_model(architecture)


@pytest.fixture(scope="session")
def probe_directory(model_directory, tmp_path_factory):
    """A function from an architecture to a directory with `knows` (all layers) and `early` (exits at layer 1)."""

    @cache
    def save_probes(architecture="llama", int8=False):
        directory = tmp_path_factory.mktemp("probes")
        scale = _PROBE_WEIGHT_SCALES.get(architecture, 0.025)
        make_probe = partial(
            tiny_models.make_random_probe, model_directory(architecture), scale=scale, supports_int8=int8
        )
        save_probe(make_probe(entropy_weight=0.5), directory)
        save_probe(make_probe("early", layers=[1], end_position="question_end"), directory)
        return directory

    return save_probes


@pytest.fixture(scope="session")
def gate(probe_directory):
    with Gate(probe=probe_directory(), device="cpu", dtype="fp32") as gate:
        yield gate


@pytest.fixture
def mock_hub(tmp_path):
    with run_mock_hub(tmp_path / "cache") as server:
        yield server
