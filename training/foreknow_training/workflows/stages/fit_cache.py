"""Caches the `FitResult` of each kind, so that a rerun continues with the stages after fitting."""

import hashlib
import logging
import pickle
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, override

import numpy as np

import foreknow.probe
import foreknow_training
from foreknow.datafiles.atomic_write import write_atomically
from foreknow_training.model_selection.probe_dataset import ProbeDataset
from foreknow_training.workflows.stages.fitting import FitResult

logger = logging.getLogger(__name__)

_PACKAGES_WITHOUT_EFFECT_ON_FITTING = {"cli", "reporting", "studies"}
# An output directory may come from someone else, so a cache file can name only these data classes and NumPy's arrays.
_DATA_CLASS_MODULES = (
    "foreknow.core.",
    "foreknow.probe.",
    "foreknow_training.metrics.",
    "foreknow_training.estimators.fitted_estimator",
    "foreknow_training.evaluation.predictions",
    FitResult.__module__,
)
_NUMPY_GLOBALS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class FitCache:
    """The latest `FitResult` of the kind `kind_name`, if it is for the same rows, labels, `settings` and code."""

    def __init__(self, cache_directory: Path, kind_name: str, datasets: list[ProbeDataset], settings: object) -> None:
        """`settings` must have a `repr` that is the same in every process."""
        digest = hashlib.sha256(_hash_source_code() + repr(settings).encode())
        for dataset in datasets:
            for question, answers in zip(dataset.questions, dataset.answers, strict=True):
                digest.update(ascii((replace(question, location=""), answers and answers.answers)).encode())
            for name, value in vars(dataset).items():
                if isinstance(value, np.ndarray) and name != "store_indices":
                    digest.update(value.tobytes())
        self._pattern = f"fit.{kind_name}.*"
        self._path = cache_directory / self._pattern.replace("*", digest.hexdigest()[:16])

    def load_result(self) -> FitResult | None:
        try:
            with self._path.open("rb") as file:
                result = _DataUnpickler(file).load()
        except FileNotFoundError:
            return None
        except (pickle.UnpicklingError, EOFError) as error:
            logger.warning("Refitting, because %s is unreadable: %s", self._path, error)
            return None
        return result if isinstance(result, FitResult) else None

    def save_result(self, result: FitResult) -> None:
        """Write `result` with owner-only permissions, because its probes have the hashes of their training rows."""
        with write_atomically(self._path, permissions=0o600) as file:
            pickle.dump(result, file)
        for path in set(self._path.parent.glob(self._pattern)) - {self._path}:
            path.unlink()


class _DataUnpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _NUMPY_GLOBALS:
            return super().find_class(module, name)
        value = getattr(sys.modules.get(module), name, None)
        if module.startswith(_DATA_CLASS_MODULES) and isinstance(value, type) and value.__module__ == module:
            return value
        raise pickle.UnpicklingError(f"{module}.{name} is not a data class of foreknow")


@cache
def _hash_source_code() -> bytes:
    """Hash the code that determines a fit. The version number doesn't change between the commits of a checkout."""
    digest = hashlib.sha256()
    for package in (foreknow.probe, foreknow_training):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            if path.parent.name not in _PACKAGES_WITHOUT_EFFECT_ON_FITTING:
                digest.update(path.read_bytes())
    return digest.digest()
