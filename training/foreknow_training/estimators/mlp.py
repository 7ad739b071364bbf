"""Multilayer perceptrons with one hidden layer, one for each cross-validation split, trained in shared matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from foreknow.core.features import FloatArray
from foreknow.probe.probe import DenseLayer
from foreknow_training.model_selection.probe_dataset import CHUNK_SIZE

STEP_COUNT_RANGE = 100, 4000  # the minimum and maximum number of optimizer steps
MAX_LEARNING_RATE = 5e-3
_BATCH_SIZE = 256
_EPOCH_COUNT = 30
_WEIGHT_DECAY = 0.1

type TwoLayerNetwork = tuple[DenseLayer, DenseLayer]  # the hidden layer and the output layer


@dataclass(frozen=True)
class TrainingTargets:
    """Soft targets and sample weights for every split. A row that a split does not train on has weight 0."""

    targets: FloatArray  # [splits, rows], from 0 to 1
    weights: FloatArray  # [splits, rows]

    def select_last_split(self) -> Self:
        """Keep only the last split, which trains on all rows."""
        return type(self)(self.targets[-1:], self.weights[-1:])


@dataclass(frozen=True)
class BatchedMLP:
    """The parameters of one ReLU network for each split, stacked along the first axis."""

    hidden_weights: FloatArray  # [splits, hidden units, inputs]
    hidden_bias: FloatArray  # [splits, hidden units]
    output_weights: FloatArray  # [splits, hidden units]
    output_bias: FloatArray  # [splits]

    @classmethod
    def fit(cls, inputs: FloatArray, training_targets: TrainingTargets, hidden_units: int, noise_std: float) -> Self:
        """Train all splits' networks with AdamW on the weighted binary cross-entropy.

        Args:
            inputs: [rows, inputs], shared by all splits.
            noise_std: Standard deviation of the Gaussian noise added to each batch of inputs. It regularizes as an
                L2 penalty does in a regression.
        """
        generator = torch.Generator().manual_seed(0)
        split_count, row_count = training_targets.weights.shape
        input_size = inputs.shape[1]
        input_tensor = torch.from_numpy(inputs)
        targets = torch.from_numpy(training_targets.targets.T.copy())
        sample_weights = torch.from_numpy(training_targets.weights.T.copy())

        # All splits share one initialization, so the last split's logits are on the scale that the folds calibrate.
        initial_hidden = torch.randn(hidden_units, input_size, generator=generator) * 0.5 / input_size**0.5
        initial_output = torch.randn(hidden_units, generator=generator) * 0.3 / hidden_units**0.5
        hidden_weights = initial_hidden.repeat(split_count, 1, 1)
        output_weights = initial_output.repeat(split_count, 1)
        hidden_bias = torch.zeros(split_count, hidden_units)
        output_bias = ((targets * sample_weights).sum(0) / sample_weights.sum(0)).logit(1e-3)
        parameters = [tensor.requires_grad_() for tensor in (hidden_weights, hidden_bias, output_weights, output_bias)]

        parameter_groups: list[dict[str, Any]] = [
            {"params": [hidden_weights, output_weights]},
            {"params": [hidden_bias, output_bias], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(parameter_groups, weight_decay=_WEIGHT_DECAY, fused=True)
        step_count = int(np.clip(_EPOCH_COUNT * row_count // _BATCH_SIZE, *STEP_COUNT_RANGE))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, step_count, pct_start=0.1)
        epoch_count = step_count * _BATCH_SIZE // row_count + 1
        row_order = torch.cat([torch.randperm(row_count, generator=generator) for _ in range(epoch_count)])
        for batch in row_order.split(_BATCH_SIZE)[:step_count]:
            noise = noise_std * torch.randn(_BATCH_SIZE, input_size, generator=generator)
            logits = _compute_logits(input_tensor[batch] + noise, *parameters)
            loss = binary_cross_entropy_with_logits(logits, targets[batch], sample_weights[batch]) * split_count
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        return cls(*(tensor.detach().numpy() for tensor in parameters))

    @classmethod
    def from_linear(cls, coefficients: FloatArray, intercepts: FloatArray) -> Self:
        """Express one linear function for each split as relu(x) - relu(-x). `coefficients` is [splits, inputs]."""
        output_weights = np.tile(np.array([1, -1], np.float32), (len(intercepts), 1))
        return cls(np.stack([coefficients, -coefficients], 1), 0 * output_weights, output_weights, intercepts)

    @classmethod
    def from_weighted_sum(cls, terms: Sequence[tuple[float, Self]]) -> Self:
        """Build one network whose logit is the weighted sum of the logits of the (weight, network) `terms`."""
        return cls(
            hidden_weights=np.concatenate([network.hidden_weights for _, network in terms], 1),
            hidden_bias=np.hstack([network.hidden_bias for _, network in terms]),
            output_weights=np.hstack([weight * network.output_weights for weight, network in terms]),
            output_bias=np.sum([weight * network.output_bias for weight, network in terms], axis=0),
        )

    def pad_inputs(self, leading_count: int, trailing_count: int = 0) -> Self:
        """Return an equivalent network that takes, and ignores, further inputs before and after its own."""
        padding = (0, 0), (0, 0), (leading_count, trailing_count)
        return replace(self, hidden_weights=np.pad(self.hidden_weights, padding))

    def predict_logits(self, inputs: FloatArray) -> FloatArray:
        """Compute logits of shape [splits, rows] from `inputs` of shape [rows, inputs]."""
        arrays = self.hidden_weights, self.hidden_bias, self.output_weights, self.output_bias
        parameters = [torch.from_numpy(array) for array in arrays]
        chunks = torch.from_numpy(inputs).split(CHUNK_SIZE)
        return torch.cat([_compute_logits(chunk, *parameters) for chunk in chunks]).numpy().T

    def get_layers(self, split_index: int) -> TwoLayerNetwork:
        """Return the hidden layer and the output layer of one split's network."""
        hidden_layer = DenseLayer(self.hidden_weights[split_index], self.hidden_bias[split_index])
        output_layer = DenseLayer(self.output_weights[split_index][None], self.output_bias[split_index][None])
        return hidden_layer, output_layer


def _compute_logits(
    inputs: torch.Tensor,
    hidden_weights: torch.Tensor,
    hidden_bias: torch.Tensor,
    output_weights: torch.Tensor,
    output_bias: torch.Tensor,
) -> torch.Tensor:
    """Run the forward pass of all splits, and return logits of shape [rows, splits]."""
    activations = torch.addmm(hidden_bias.flatten(), inputs, hidden_weights.flatten(0, 1).T).relu()
    return (activations.view(len(inputs), *output_weights.shape) * output_weights).sum(-1) + output_bias
