"""Describes the device, and measures its limits: matrix multiplication throughput and memory bandwidth."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.harness.results import (
    describe_hardware,
)
from benchmarks.harness.timing import measure_seconds
from foreknow.kernels.activations import QuantizedActivations
from foreknow.kernels.jit.program import Program
from foreknow.kernels.linear import Int8Linear
from foreknow.kernels.matmul import PackedWeight
from foreknow.models.device import LOAD_DTYPES, resolve_device

_REPEAT_COUNT = 32


def describe_device(device_name: str) -> str:
    """Describe the accelerator that `device_name` resolves to, if any, followed by the CPU."""
    device = resolve_device(device_name)
    if device.type == "cpu":
        return describe_hardware()
    accelerator_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{accelerator_name}; {describe_hardware()}"


def measure_matmul_throughput(device: torch.device, dtype: str) -> float:
    """Return the arithmetic operations per second of one large square matrix multiplication in isolation."""
    size = 2048 if device.type == "cpu" else 8192
    operation_count = 2 * size**3
    if dtype == "int8":
        weight_matrix = torch.randint(-63, 64, (size, size), dtype=torch.int8).numpy()
        inputs, outputs, ones = torch.rand(size, size).numpy(), torch.zeros(size, size), np.ones(size, np.float32)
        linear = Int8Linear(PackedWeight.from_matrix(weight_matrix, ones), channel_factors=ones, bias=ones)
        program = Program(linear.create_stages(inputs, QuantizedActivations.allocate_rows(size, size), outputs.numpy()))

        def multiply_int8() -> torch.Tensor:
            program.run_stages(size, torch.get_num_threads())
            return outputs

        return operation_count / _measure_min_seconds(multiply_int8)
    matrix = torch.rand(size, size, device=device, dtype=LOAD_DTYPES[dtype])
    return operation_count / _measure_min_seconds(lambda: matrix @ matrix.T)


def measure_memory_bandwidth(device: torch.device) -> float:
    """Return the bytes per second at which `device` reads a 1 GiB tensor."""
    values = torch.ones(2**28, device=device)
    return values.nbytes / _measure_min_seconds(values.sum)


def _measure_min_seconds(operation: Callable[[], torch.Tensor]) -> float:
    # item() synchronizes with the device.
    return min(measure_seconds(lambda: operation().flatten()[0].item()) for _ in range(_REPEAT_COUNT))
