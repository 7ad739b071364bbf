"""A linear layer in int8: activation quantization followed by a matrix multiplication."""

from dataclasses import dataclass

import numpy as np
import torch

from foreknow.core.features import FloatArray
from foreknow.kernels.activations import QuantizedActivations, create_quantize_stage
from foreknow.kernels.jit.program import Program, Stage
from foreknow.kernels.matmul import PackedWeight, create_matmul_stage


@dataclass(frozen=True)
class RMSNorm:
    weight: FloatArray
    epsilon: float


@dataclass(frozen=True)
class Int8Linear:
    """The parameters of the layer. Sizes are padded as in `weight`.

    Attributes:
        weight: Has the inverse of `channel_factors` and of the Hadamard rotation folded in.
        channel_factors: Multiplies each input channel before the rotation.
    """

    weight: PackedWeight
    channel_factors: FloatArray
    bias: FloatArray

    def create_stages(
        self,
        inputs: FloatArray,
        buffer: QuantizedActivations,
        outputs: FloatArray,
        *,
        norm: RMSNorm | None = None,
        is_gated: bool = False,
        is_residual: bool = False,
    ) -> list[Stage]:
        """Apply `norm` and then the layer. See `create_quantize_stage` and `create_matmul_stage` for the flags."""
        channel_factors = self.channel_factors * norm.weight if norm else self.channel_factors
        return [
            create_quantize_stage(inputs, channel_factors, buffer, norm.epsilon if norm else None, is_gated),
            create_matmul_stage(buffer, self.weight, outputs, self.bias, is_residual),
        ]

    def compute_outputs(self, inputs: FloatArray, norm: RMSNorm | None = None) -> FloatArray:
        """Map [rows, inputs] to a new array of [rows, padded outputs]."""
        if padding := self.weight.input_size - inputs.shape[1]:
            inputs = np.pad(inputs, ((0, 0), (0, padding)))
        buffer = QuantizedActivations.allocate_rows(*inputs.shape)
        outputs = np.empty((len(inputs), self.weight.output_size), np.float32)
        stages = self.create_stages(np.ascontiguousarray(inputs), buffer, outputs, norm=norm)
        Program(stages).run_stages(len(inputs), torch.get_num_threads())
        return outputs
