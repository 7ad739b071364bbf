"""Scores several probes from one forward pass."""

from collections.abc import Iterable, Sequence
from typing import Self

from foreknow.core.features import ActivationSite, FeatureSpec, ProbeFeatures
from foreknow.probe.kinds.base import ProbeRole
from foreknow.probe.probe import Probe


class ProbeGroup:
    """Probes that share a prompt. `feature_spec` is the union of their features."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self.probes = tuple(probes)
        sites = tuple(dict.fromkeys(site for probe in probes for site in probe.header.sites))
        self.feature_spec = FeatureSpec(sites, any(probe.header.first_token for probe in probes))
        self._site_indices = [[sites.index(site) for site in probe.header.sites] for probe in probes]

    @classmethod
    def from_primary_probe(
        cls, primary_probe: Probe, candidates: Iterable[Probe], model_sites: Sequence[ActivationSite]
    ) -> Self:
        """Group `primary_probe` with the first candidate of each auxiliary kind that needs no extra computation.

        `model_sites` lists all sites of the model, in execution order.
        """
        layer_indices = [(site.layer, site.loop) for site in model_sites if site.token == model_sites[0].token]
        layer_depths = {layer_index: depth for depth, layer_index in enumerate(layer_indices)}

        def get_requirements(probe: Probe) -> tuple[bool, bool, int]:
            """Return whether `probe` needs logits, whether it needs the tokens after the question, and its depth."""
            if probe.header.first_token:
                depth = len(layer_depths)
            else:
                depth = max(layer_depths[site.layer, site.loop] for site in probe.header.sites)
            return probe.header.first_token, not probe.feature_spec.is_question_only, depth

        auxiliary_probes: dict[str, Probe] = {}
        for probe in candidates:
            requirement_pairs = zip(get_requirements(probe), get_requirements(primary_probe), strict=True)
            is_covered = all(required <= available for required, available in requirement_pairs)
            has_same_prompt = probe.header.prompt == primary_probe.header.prompt
            if probe.serving_kind.role is ProbeRole.AUXILIARY and has_same_prompt and is_covered:
                auxiliary_probes.setdefault(probe.header.kind, probe)
        return cls([primary_probe, *auxiliary_probes.values()])

    def compute_scores(self, features: ProbeFeatures) -> list[float]:
        """Return each probe's score, in order. `features` must have been extracted with `feature_spec`."""
        scores = []
        for probe, site_indices in zip(self.probes, self._site_indices, strict=True):
            first_token_features = features.first_token_features
            if not probe.header.first_token:
                first_token_features = first_token_features[:0]
            probe_features = ProbeFeatures(features.hidden_states[site_indices], first_token_features)
            scores.append(probe.compute_score(probe_features))
        return scores
