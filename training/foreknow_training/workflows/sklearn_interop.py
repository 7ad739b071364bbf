"""Conversion between probes and scikit-learn pipelines in joblib files."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline

from foreknow.config import DType
from foreknow.core.features import ActivationSite
from foreknow.core.prompt import PromptConfig
from foreknow.errors import ProbeError
from foreknow.loading import get_model_identity, open_checkpoint
from foreknow.probe.file import ARRAY_NAMES, get_shareable_arrays
from foreknow.probe.fitted_rows import hash_layers, load_fitted_rows, save_fitted_rows
from foreknow.probe.probe import Calibration, DenseLayer, Probe, ProbeHeader
from foreknow_training.extraction.engines import create_engine

# The pipeline attribute with the probe's metadata. Its name and keys are a stored format. It contains no foreknow
# types, so that the file loads where foreknow is not installed.
_METADATA_ATTRIBUTE = "foreknow_"
_IDENTITY_CALIBRATION = Calibration(slope=1, intercept=0, threshold=None, error=None, coverage=0)
_SUPPORTED_PIPELINES = "A pipeline must consist of linear steps followed by a linear classifier or an MLPClassifier"
_LINEARITY_SAMPLE_COUNT = 64


def export_probe(probe: Probe, path: Path) -> None:
    """Write `probe` as a pipeline whose `predict_proba(features)[:, 1]` is the probe's calibrated score."""
    layers = _fuse_calibration(probe)
    pipeline = Pipeline([("probe", _build_classifier(layers))])
    weights_hash = hash_layers(probe.layers)
    save_fitted_rows(probe.fitted_row_hashes, weights_hash, None)
    metadata = {
        "weights_hash": weights_hash,
        **get_shareable_arrays(probe),
        "name": probe.name,
        "header": probe.header.model_dump_json(),
        "last_layer": tuple(probe.layers[-1]),  # before the calibration was fused into it
        "layers": _compute_fingerprint(layers),
    }
    setattr(pipeline, _METADATA_ATTRIBUTE, metadata)
    try:
        joblib.dump(pipeline, path)
    except OSError as error:
        raise ProbeError(f"Can't write {path}: {error.strerror}") from error


def load_pipeline(path: Path) -> Any:
    """Unpickle a joblib file. This executes any code in it, so `path` must be trusted."""
    try:
        return joblib.load(path)
    except Exception as error:  # Unpickling can raise any exception.
        raise ProbeError(f"Can't load {path} with joblib: {type(error).__name__}: {error}") from error


def restore_exported_probe(pipeline: Any) -> Probe | None:
    """Restore the probe that `export_probe` wrote as `pipeline`, or return None for any other pipeline.

    If the pipeline was refitted after the export, the calibration and metrics are invalid and are dropped.
    """
    metadata = getattr(pipeline, _METADATA_ATTRIBUTE, None)
    if not metadata:
        return None
    layers = extract_dense_layers(pipeline)
    header = ProbeHeader.model_validate_json(metadata["header"])
    original_layers = (*layers[:-1], DenseLayer(*metadata["last_layer"]))
    probe = Probe(metadata["name"], header, original_layers, *(metadata[name] for name in ARRAY_NAMES))
    if not len(probe.fitted_row_hashes):
        weights_hash = metadata.get("weights_hash") or hash_layers(probe.layers)
        probe = replace(probe, fitted_row_hashes=load_fitted_rows(weights_hash, None))
    if _compute_fingerprint(layers) == metadata["layers"]:
        return probe
    return replace(_create_uncalibrated_probe(probe.name, header, layers), fitted_row_hashes=probe.fitted_row_hashes)


def create_probe_from_layers(
    layers: tuple[DenseLayer, ...],
    *,
    model_name: str,
    prompt: PromptConfig,
    sites: Sequence[ActivationSite],
    before_final_norm: bool,
    device: str,
    dtype: DType,
    trust_remote_code: bool = False,
) -> Probe:
    """Create an uncalibrated `knows` probe from externally trained layers. Load the model to validate `sites`.

    Args:
        sites: The hidden states whose concatenation is the input of `layers`.
        before_final_norm: Whether the last layer's hidden states were taken before the final norm, as foreknow's are.

    Raises:
        ProbeError: `sites` does not match the model or the input size of `layers`.
    """
    checkpoint = open_checkpoint(model_name, trust_remote_code)
    with closing(create_engine(None, checkpoint, device, dtype)) as engine:
        available_sites = engine.model_info.sites
        hidden_size = engine.model_info.hidden_size
        resolved_dtype = engine.model_info.dtype
    last_layer_index = max(site.layer for site in available_sites)
    if not set(sites) <= set(available_sites):
        raise ProbeError(f"--layer is out of range: {model_name} has the layers 0 to {last_layer_index}", "layer")
    if not before_final_norm and any(site.layer == last_layer_index for site in sites):
        raise ProbeError(
            f"foreknow reads layer {last_layer_index} before the final norm, but transformers' `hidden_states` returns "
            "it after the norm. If your features came from a hook on the decoder block, pass --before-final-norm; "
            "otherwise train on another layer",
            "layer",
        )
    feature_count = layers[0].weights.shape[1]
    if feature_count != len(sites) * hidden_size:
        raise ProbeError(
            f"The pipeline takes {feature_count} features, but --layer selects {len(sites)} x {hidden_size} "
            f"from {model_name}"
        )
    header = ProbeHeader(
        model=get_model_identity(checkpoint),
        prompt=prompt,
        numeric_mode=resolved_dtype,
        sites=tuple(sites),
        first_token=False,
        calibration=_IDENTITY_CALIBRATION,
    )
    return _create_uncalibrated_probe("knows", header, layers)


def extract_dense_layers(estimator: Any, positive_class: str | None = None) -> tuple[DenseLayer, ...]:
    """Convert a fitted binary classifier to dense layers that output the logit of `positive_class`.

    Args:
        estimator: A linear classifier or a ReLU `MLPClassifier`, optionally at the end of a pipeline of affine
            steps. Those are fused into the first layer.
        positive_class: The class label, as a string. It may be None only if the classes are 0 and 1.

    Raises:
        ProbeError: `estimator` is unsupported, or `positive_class` is not one of its classes.
    """
    pipeline = estimator if isinstance(estimator, Pipeline) else Pipeline([("probe", estimator)])
    classifier = pipeline[-1]
    classes = np.asarray(getattr(classifier, "classes_", ())).tolist()
    if len(classes) != 2 or not (hasattr(classifier, "coef_") or hasattr(classifier, "coefs_")):
        raise ProbeError(
            f"{_SUPPORTED_PIPELINES}, fitted on two classes. This one ends in a {type(classifier).__name__}"
        )
    class_names = list(map(str, classes))
    uses_default_class = positive_class is None and classes == [0, 1]
    if positive_class not in class_names and not uses_default_class:
        raise ProbeError(f"Set --positive to the class that means the model knows: {' or '.join(class_names)}")

    if hasattr(classifier, "coef_"):
        layers = [(np.atleast_2d(classifier.coef_), np.atleast_1d(classifier.intercept_))]
    else:
        layers = [(matrix.T, bias) for matrix, bias in zip(classifier.coefs_, classifier.intercepts_, strict=True)]
    if len(pipeline) > 1:
        feature_count = next(step.n_features_in_ for step in pipeline if hasattr(step, "n_features_in_"))
        matrix, offset = _infer_affine_transform(pipeline[:-1], feature_count)
        weights, bias = layers[0]
        layers[0] = weights @ matrix.T, bias + weights @ offset
    if getattr(classifier, "activation", "relu") != "relu":
        raise ProbeError(f"{_SUPPORTED_PIPELINES} with ReLU activations. This one uses {classifier.activation}")
    if positive_class == class_names[0]:  # scikit-learn's logit is that of the second class.
        weights, bias = layers[-1]
        layers[-1] = -weights, -bias
    return tuple(DenseLayer(np.asarray(weights, np.float32), np.asarray(bias, np.float32)) for weights, bias in layers)


def _infer_affine_transform(preprocessing: Pipeline, feature_count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return `matrix` and `offset` such that `preprocessing.transform(x) == x @ matrix + offset`.

    Raises:
        ProbeError: The equation fails on random inputs, whose magnitudes range from 0.01 to 100.
    """
    offset = np.asarray(preprocessing.transform(np.zeros((1, feature_count))))[0]
    matrix = np.asarray(preprocessing.transform(np.eye(feature_count))) - offset
    magnitudes = np.logspace(-2, 2, _LINEARITY_SAMPLE_COUNT)[:, None]
    samples = np.random.default_rng(0).normal(size=(_LINEARITY_SAMPLE_COUNT, feature_count)) * magnitudes
    if not np.allclose(preprocessing.transform(samples), samples @ matrix + offset, rtol=1e-3, atol=1e-3):
        step_names = ", ".join(preprocessing.named_steps)
        raise ProbeError(f"{_SUPPORTED_PIPELINES}. At least one of these steps is nonlinear: {step_names}")
    return matrix, offset


def _build_classifier(layers: Sequence[DenseLayer]) -> Any:
    """Build a fitted `LogisticRegression` from one layer, or an `MLPClassifier` from several."""
    weights = [layer.weights.astype(float) for layer in layers]
    biases = [layer.bias.astype(float) for layer in layers]
    feature_count = weights[0].shape[1]
    if len(layers) == 1:
        classifier = LogisticRegression()
        classifier.coef_ = weights[0]
        classifier.intercept_ = biases[0]
        classifier.classes_ = np.array([False, True])
        classifier.n_features_in_ = feature_count
    else:
        classifier = MLPClassifier([len(bias) for bias in biases[:-1]])
        # One step on a dummy row initializes the attributes that prediction needs.
        classifier.partial_fit(np.zeros((1, feature_count)), [True], classes=[False, True])
        del classifier._optimizer
        classifier.coefs_ = [matrix.T for matrix in weights]
        classifier.intercepts_ = biases
    return classifier


def _fuse_calibration(probe: Probe) -> tuple[DenseLayer, ...]:
    """Return the probe's layers with the Platt scaling fused into the last one."""
    calibration = probe.header.calibration
    weights, bias = probe.layers[-1]
    return *probe.layers[:-1], DenseLayer(calibration.slope * weights, calibration.slope * bias + calibration.intercept)


def _compute_fingerprint(layers: Sequence[DenseLayer]) -> str:
    """Hash the float32 parameters, to detect a pipeline that was refitted after its export."""
    return str(joblib.hash([array.astype(np.float32).tobytes() for layer in layers for array in layer]))


def _create_uncalibrated_probe(name: str, header: ProbeHeader, layers: tuple[DenseLayer, ...]) -> Probe:
    probe = Probe(
        name,
        header,
        layers,
        calibration_scores=np.zeros(0, np.float32),
        calibration_labels=np.zeros(0, bool),
        fitted_row_hashes=np.zeros(0, np.uint64),
    )
    return probe.replace_header(
        calibration=_IDENTITY_CALIBRATION, error_bounds=None, int8=None, held_out={}, made_by={}
    )
