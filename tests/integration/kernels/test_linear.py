"""The quantization and matrix multiplication kernels, against NumPy."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.linalg import hadamard

from foreknow.kernels.activations import ROW_PADDING, ZERO_POINT, QuantizedActivations, create_quantize_stage
from foreknow.kernels.jit import program as program_module
from foreknow.kernels.jit.program import Program
from foreknow.kernels.linear import Int8Linear
from foreknow.kernels.matmul import PackedWeight, create_matmul_stage

CHANNEL_COUNT = 192


def get_levels(buffer, row_count):
    """Return a writable view of the buffer's unsigned bytes."""
    stride = CHANNEL_COUNT + ROW_PADDING
    return buffer.values.view(np.uint8)[: row_count * stride].reshape(row_count, stride)[:, :CHANNEL_COUNT]


@pytest.mark.parametrize("is_residual", [False, True])
def test_matmul_is_exact_for_every_row_count(instruction_set, is_residual):
    random = np.random.default_rng(0)
    matrix = random.integers(-64, 65, (150, CHANNEL_COUNT), dtype=np.int8)
    matrix[0], matrix[1], matrix[2, ::2], matrix[2, 1::2] = 64, -64, 127, -127  # the limits of a pair of weights
    weight = PackedWeight.from_matrix(matrix, np.full(len(matrix), 0.5, np.float32))
    buffer = QuantizedActivations.allocate_rows(70, CHANNEL_COUNT)
    levels = get_levels(buffer, 70)
    levels[:], buffer.scales[:70] = random.integers(1, 256, levels.shape), 2.0 ** random.integers(0, 3, 70)
    levels[0], levels[1] = 255, 1
    bias = random.integers(-9, 9, weight.output_size).astype(np.float32)
    expected = (levels.astype(int) - ZERO_POINT) @ matrix.T * 0.5 * buffer.scales[:70, None] + bias[:150]
    outputs = np.empty((71, weight.output_size), np.float32)
    program = Program([create_matmul_stage(buffer, weight, outputs, bias, is_residual)], instruction_set)
    for row_count in (*range(1, 14), 31, 32, 33, 37, 70):
        outputs[:] = 3
        program.run_stages(row_count, thread_count=int(random.integers(1, 5)))
        np.testing.assert_array_equal(outputs[:row_count, :150], expected[:row_count] + 3 * is_residual)
        assert (outputs[row_count:] == 3).all()


@pytest.mark.parametrize(("norm_epsilon", "is_gated"), [(None, False), (0.5, False), (None, True)])
def test_quantize_rounds_rotated_rows_to_the_nearest_level(instruction_set, norm_epsilon, is_gated):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(6, CHANNEL_COUNT * (1 + is_gated))) * [[1], [1e-4], [200], [0], [1], [1]]
    factors = random.uniform(0.5, 2, CHANNEL_COUNT).astype(np.float32)
    expected = inputs
    if is_gated:
        gates, values = np.hsplit(inputs, 2)
        expected = gates * (1 + np.tanh(gates / 2)) / 2 * values
    if norm_epsilon:
        expected = expected / np.sqrt(np.square(inputs).mean(1, keepdims=True) + norm_epsilon)
    expected = ((expected * factors).reshape(-1, 32) @ hadamard(32) / 32**0.5).reshape(6, -1)
    inputs[4, 7], inputs[5, 100] = np.nan, np.inf
    buffer = QuantizedActivations.allocate_rows(6, CHANNEL_COUNT)
    stage = create_quantize_stage(inputs.astype(np.float32), factors, buffer, norm_epsilon, is_gated)
    Program([stage], instruction_set).run_stages(6, thread_count=2)
    scales = buffer.scales[:4, None]
    np.testing.assert_allclose(scales[:, 0], np.abs(expected[:4]).max(1) / 127, rtol=1e-4, atol=1e-20)
    assert np.abs(get_levels(buffer, 4).astype(int) - ZERO_POINT - expected[:4] / scales).max() < 0.501
    assert not np.isfinite(buffer.scales[4:6]).any()


def test_programs_of_several_threads_do_not_interfere(instruction_set):
    random = np.random.default_rng(0)
    ones = np.ones(CHANNEL_COUNT, np.float32)
    weight = PackedWeight.from_matrix(random.integers(-63, 64, (CHANNEL_COUNT,) * 2, dtype=np.int8), ones / 1000)
    inputs = random.normal(size=(9, CHANNEL_COUNT)).astype(np.float32)

    def run_chain(thread_count):
        states, buffer = inputs.copy(), QuantizedActivations.allocate_rows(*inputs.shape)
        stages = Int8Linear(weight, ones, ones).create_stages(states, buffer, states, is_residual=True)
        Program(stages * 50, instruction_set).run_stages(len(inputs), thread_count)
        return states

    with ThreadPoolExecutor(4) as executor:
        expected, *results = executor.map(run_chain, [1, 2, 3, 8] * 3)
    assert np.isfinite(expected).all()
    for result in results:
        np.testing.assert_array_equal(result, expected)


def test_program_keeps_its_code_alive_without_the_caches(instruction_set, monkeypatch):
    references, compile_function = [], program_module.compile_function

    def compile_and_track(*arguments):
        function = compile_function(*arguments)
        references.append(weakref.ref(function))
        return function

    monkeypatch.setattr(program_module, "compile_function", compile_and_track)
    for name in ("_compile_kernel", "_compile_worker"):
        monkeypatch.setattr(program_module, name, getattr(program_module, name).__wrapped__)
    inputs, buffer = np.ones((1, 64), np.float32), QuantizedActivations.allocate_rows(1, 64)
    program = Program([create_quantize_stage(inputs, inputs[0], buffer)], instruction_set)
    assert [reference() is not None for reference in references] == [True, True]
    program.run_stages(1, thread_count=2)
    assert buffer.scales[0] == pytest.approx(32**0.5 / 127)


@pytest.mark.parametrize("inputs", [np.ones((2, 64)), np.ones((2, 128), np.float32)[:, ::2]])
def test_program_rejects_array_of_wrong_dtype_or_layout(instruction_set, inputs):
    stage = create_quantize_stage(inputs, np.ones(64, np.float32), QuantizedActivations.allocate_rows(2, 64))
    with pytest.raises(TypeError, match="Float32Pointer"):
        Program([stage], instruction_set)
