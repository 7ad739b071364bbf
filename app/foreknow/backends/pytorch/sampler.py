"""Token sampling. The checkpoint's generation config is ignored, so that training and serving decode identically."""

import math
from functools import cached_property

import torch

from foreknow.config import MIN_SAMPLING_TEMPERATURE


class Sampler:
    """The next-token distributions of one step. Each method's `row` indexes `logits`, [rows, vocab_size]."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self._logprobs = logits.float().log_softmax(-1)
        greedy_logprobs, self._greedy_indices = self._logprobs.max(-1, keepdim=True)
        entropy_terms = self._logprobs.exp().mul_(self._logprobs.clamp(min=-1e4))
        self.entropies: list[float] = entropy_terms.sum(-1).neg_().tolist()
        # Reading a value waits for the device, so these are read for all rows at once, after all kernels are launched.
        self._greedy_token_ids: list[int] = self._greedy_indices.flatten().tolist()
        self._greedy_logprobs: list[float] = greedy_logprobs.flatten().tolist()
        self._cdf_cache: dict[tuple[int, float, float], torch.Tensor] = {}

    def sample_token(self, row: int, temperature: float, uniform: float, top_p: float = 1.0) -> int:
        """Sample a token ID by inverse transform sampling, or greedily below `MIN_SAMPLING_TEMPERATURE`.

        `uniform` is in [0, 1) and comes from the sequence's random generator, so the sample is batch-invariant.
        """
        if temperature < MIN_SAMPLING_TEMPERATURE:
            return self._greedy_token_ids[row]
        cache_key = row, temperature, top_p
        if cache_key not in self._cdf_cache:
            self._cdf_cache[cache_key] = self._compute_cdf(row, temperature, top_p)
        cdf = self._cdf_cache[cache_key]
        return int(torch.searchsorted(cdf, uniform * cdf[-1], right=True))

    def compute_logit_features(self, row: int) -> list[float]:
        """Compute the statistics in `LOGIT_FEATURE_NAMES`, in that order."""
        greedy_logit, *top_logprobs = self._top_values[row]
        entropy = self.entropies[row]
        margin = top_logprobs[0] - top_logprobs[1]
        top_5_probability = sum(map(math.exp, top_logprobs[:5]))
        log_sum_exp = greedy_logit - top_logprobs[0]
        return [
            entropy,
            math.log(entropy + 0.01),
            math.exp(top_logprobs[0]),
            top_logprobs[0],
            margin,
            top_logprobs[4],
            top_logprobs[31],
            top_5_probability,
            log_sum_exp,
        ]

    def get_logprob_gap(self, row: int, token_id: int) -> float:
        """Return the greedy token's log-probability minus that of `token_id`."""
        greedy_token_id = self._greedy_token_ids[row]
        if token_id == greedy_token_id:
            return 0
        return self.get_logprob(row, greedy_token_id) - self.get_logprob(row, token_id)

    def get_logprob(self, row: int, token_id: int) -> float:
        if token_id == self._greedy_token_ids[row]:
            return self._greedy_logprobs[row]
        return float(self._logprobs[row, token_id])

    @cached_property
    def _top_values(self) -> list[list[float]]:
        """For each row, the greedy token's logit, followed by the 32 highest log-probabilities."""
        greedy_logits = self._logits.gather(-1, self._greedy_indices).float()
        return torch.cat([greedy_logits, self._logprobs.topk(32).values.clamp(min=-100)], -1).tolist()

    def _compute_cdf(self, row: int, temperature: float, top_p: float) -> torch.Tensor:
        """Compute the cumulative distribution in token ID order. It is not renormalized after `top_p` filtering."""
        probabilities = (self._logprobs[row] / temperature).softmax(-1)
        if not probabilities.is_cuda:  # MPS has no float64
            probabilities = probabilities.cpu()
        if top_p < 1:
            sorted_probabilities, sorted_token_ids = probabilities.sort(descending=True)
            is_outside_nucleus = sorted_probabilities.cumsum(-1)[:-1] >= top_p
            probabilities[sorted_token_ids[1:][is_outside_nucleus]] = 0
        return probabilities.cumsum(-1, dtype=torch.float64)
