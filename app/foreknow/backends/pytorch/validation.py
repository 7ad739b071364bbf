"""Checks that reject a request before it can fail the forward pass that it shares with others."""

from itertools import chain

from foreknow.backends.pytorch.model_runner import ModelRunner
from foreknow.core.request import EngineRequest
from foreknow.errors import ModelError


class RequestValidator:
    """Compares requests with the dimensions of one model."""

    def __init__(self, model_runner: ModelRunner) -> None:
        self._vocab_size = model_runner.vocab_size
        self._max_model_length = model_runner.max_model_length
        self._layers = {(site.layer, site.loop) for site in model_runner.sites}

    def validate_request(self, request: EngineRequest) -> None:
        """Raise `ModelError` if the model can't run `request`."""
        prompt, sites = request.prompt, request.feature_spec.sites
        if prompt.suffix_length < 1:
            raise ModelError("The prompt has no tokens after its shared prefix")
        token_ids = [
            *prompt.token_ids,
            *chain.from_iterable(params.forced_token_ids for params in request.sampling_params),
        ]
        if min(token_ids) < 0 or max(token_ids) >= self._vocab_size:
            raise ModelError(f"The request has a token ID outside the vocabulary of {self._vocab_size} tokens")
        # The last generated token is never an input, so it takes no position.
        length = len(prompt.token_ids) + (request.max_tokens - 1 if request.sampling_params else 0)
        if length > self._max_model_length:
            raise ModelError(f"The request needs {length} positions, and the model has {self._max_model_length}")
        if not sites:
            raise ModelError("feature_spec must have at least one site")
        if missing_layers := {(site.layer, site.loop) for site in sites} - self._layers:
            layer, loop = min(missing_layers)
            raise ModelError(f"feature_spec reads layer {layer} in pass {loop + 1}, which the model doesn't run")
        if missing_layers := set(request.token_layers) - self._layers:
            layer, loop = min(missing_layers)
            raise ModelError(f"token_layers has layer {layer} in pass {loop + 1}, which the model doesn't run")
        if not all(prompt.get_relative_spans(0, request.feature_spec.token_positions)):
            raise ModelError("feature_spec averages over an empty span of the prompt")
