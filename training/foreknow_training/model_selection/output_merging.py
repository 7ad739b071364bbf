"""Merges probes that were fitted separately into one probe with several outputs."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from foreknow.core.features import FeatureSpec
from foreknow.probe.probe import DenseLayer, Probe


def append_output(probe: Probe, output_name: str, output_probe: Probe, hidden_size: int) -> Probe:
    """Return `probe` with the calibrated score of `output_probe` as its last output.

    The result reads the sites of both. The default threshold of `output_probe` becomes that of the output.
    """
    sites = tuple(dict.fromkeys(probe.header.sites + output_probe.header.sites))
    feature_spec = FeatureSpec(sites, probe.header.first_token or output_probe.header.first_token)
    calibration = output_probe.header.calibration
    *hidden_layers, (weights, bias) = output_probe.layers
    calibrated_layer = DenseLayer(calibration.slope * weights, calibration.slope * bias + calibration.intercept)
    probes = probe, replace(output_probe, layers=(*hidden_layers, calibrated_layer))

    depth = max(len(source.layers) for source in probes)
    input_size = len(sites) * hidden_size + max(_count_first_token_inputs(source, hidden_size) for source in probes)
    networks = [_extend_to_depth(source.layers, depth) for source in probes]
    for source, network in zip(probes, networks, strict=True):
        network[0] = _expand_inputs(network[0], source.feature_spec, feature_spec, hidden_size, input_size)
    layers = []
    for index, (first, second) in enumerate(zip(*networks, strict=True)):
        weights = block_diag(first.weights, second.weights) if index else np.vstack([first.weights, second.weights])
        layers.append(DenseLayer(weights.astype(np.float32), np.hstack([first.bias, second.bias]).astype(np.float32)))

    threshold = 1.0 if calibration.threshold is None else calibration.threshold
    row_hashes = np.union1d(probe.fitted_row_hashes, output_probe.fitted_row_hashes)
    return replace(probe, layers=tuple(layers), fitted_row_hashes=row_hashes).replace_header(
        sites=sites,
        first_token=feature_spec.uses_first_token,
        output_thresholds=probe.header.output_thresholds | {output_name: threshold},
    )


def _count_first_token_inputs(probe: Probe, hidden_size: int) -> int:
    return int(probe.layers[0].weights.shape[1]) - len(probe.header.sites) * hidden_size


def _extend_to_depth(layers: tuple[DenseLayer, ...], depth: int) -> list[DenseLayer]:
    """Return an equivalent network of `depth` layers, using x = relu(x) - relu(-x)."""
    extended_layers = list(layers)
    while len(extended_layers) < depth:
        weights, bias = extended_layers.pop()
        identity = np.eye(len(bias), dtype=np.float32)
        extended_layers += [
            DenseLayer(np.vstack([weights, -weights]), np.hstack([bias, -bias])),
            DenseLayer(np.hstack([identity, -identity]), np.zeros_like(bias)),
        ]
    return extended_layers


def _expand_inputs(
    layer: DenseLayer, source_spec: FeatureSpec, target_spec: FeatureSpec, hidden_size: int, input_size: int
) -> DenseLayer:
    """Convert a layer that reads `source_spec` to one that reads the `input_size` features of `target_spec`."""
    columns = [np.arange(hidden_size) + target_spec.sites.index(site) * hidden_size for site in source_spec.sites]
    if source_spec.uses_first_token:
        columns.append(np.arange(len(target_spec.sites) * hidden_size, input_size))
    weights = np.zeros((len(layer.bias), input_size), np.float32)
    weights[:, np.concatenate(columns)] = layer.weights
    return DenseLayer(weights, layer.bias)
