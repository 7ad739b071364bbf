"""A merged probe scores each output like the probe that it came from."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from foreknow.core.features import ActivationSite, ProbeFeatures
from foreknow.probe.probe import Calibration, DenseLayer
from foreknow_training.model_selection.output_merging import append_output
from tests.support.fake_backend import make_fake_probe

HIDDEN_SIZE = 4
STATISTIC_COUNT = 3


def make_random_probe(generator, layer_numbers, first_token, hidden_units):
    sizes = [len(layer_numbers) * HIDDEN_SIZE + first_token * STATISTIC_COUNT, *hidden_units, 1]
    layers = tuple(
        DenseLayer(generator.normal(size=(outputs, inputs)) / 3, generator.normal(size=outputs))
        for inputs, outputs in pairwise(sizes)
    )
    return replace(make_fake_probe("claim"), layers=layers).replace_header(
        sites=tuple(ActivationSite("span_end", number) for number in layer_numbers),
        first_token=first_token,
        output_thresholds={},
        calibration=Calibration(slope=0.7, intercept=-0.2, threshold=0.3, error=None, coverage=0),
    )


@pytest.mark.parametrize(("main_units", "extra_units"), [((), ()), ((5,), ()), ((), (5,)), ((5,), (2,))])
def test_merged_probe_reproduces_both_scores(main_units, extra_units):
    generator = np.random.default_rng(0)
    main_probe = make_random_probe(generator, (1, 2), False, main_units)
    extra_probe = make_random_probe(generator, (3, 1), True, extra_units)
    states, statistics = generator.normal(size=(3, HIDDEN_SIZE)), generator.normal(size=STATISTIC_COUNT)

    merged_probe = append_output(main_probe, "is_claim", extra_probe, HIDDEN_SIZE)

    expected_scores = [
        main_probe.compute_score(ProbeFeatures(states[:2], statistics[:0])),
        extra_probe.compute_score(ProbeFeatures(states[[2, 0]], statistics)),
    ]
    assert merged_probe.compute_scores(ProbeFeatures(states, statistics)) == pytest.approx(expected_scores, abs=1e-5)
    assert merged_probe.header.output_thresholds == {"is_claim": 0.3}
