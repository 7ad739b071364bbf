"""Tests of the check for the `train` extra."""

import re
import tomllib

import pytest

from foreknow.errors import ForeknowError
from foreknow_training.cli.common import TRAIN_EXTRA_MODULES, require_train_extra
from tests.support.paths import REPOSITORY


def list_distributions(extra):
    """List the distributions that `extra` requires, including those of the extras that it refers to."""
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    distributions = []
    for requirement in extras[extra]:
        if match := re.fullmatch(r"foreknow\[(.+)\]", requirement):
            distributions += [name for nested in match[1].split(",") for name in list_distributions(nested)]
        else:
            distributions.append(re.match(r"[\w.-]+", requirement)[0])
    return distributions


def test_train_extra_modules_match_the_extra():
    assert TRAIN_EXTRA_MODULES.keys() == set(list_distributions("train"))
    require_train_extra()


def test_require_train_extra_rejects_a_missing_module(monkeypatch):
    monkeypatch.setitem(TRAIN_EXTRA_MODULES, "missing", "missing_module")
    with pytest.raises(ForeknowError, match="`train` extra"):
        require_train_extra()
