"""The attention kernels, against torch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from foreknow.kernels.attention import AttentionBatch, AttentionShape, create_attention_stages
from foreknow.kernels.jit.program import Program

LENGTH = 45


def compute_expected_outputs(projections, shape, rotary_table, norm_weights, sliding_window):
    heads = torch.from_numpy(projections).view(LENGTH, -1, shape.head_size).transpose(0, 1)
    *rotated, values = heads.split([shape.head_count, shape.kv_head_count, shape.kv_head_count])
    cosines, sines = torch.from_numpy(rotary_table).chunk(2, -1)
    for index, states in enumerate(rotated):
        if norm_weights is not None:
            states = rms_norm(states, [shape.head_size], torch.from_numpy(norm_weights[index]), 1e-5)
        first, second = states.chunk(2, -1)
        rotated[index] = torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)
    distances = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    mask = (distances >= 0) & (distances < (sliding_window or LENGTH))
    outputs = scaled_dot_product_attention(*rotated, values, mask, scale=0.3, enable_gqa=True)
    return outputs.transpose(0, 1).flatten(1).numpy()


@pytest.mark.parametrize(
    ("shape", "sliding_window", "has_norm"),
    [
        (AttentionShape(6, 2, 64), None, False),
        (AttentionShape(2, 2, 32), 7, True),
        (AttentionShape(5, 1, 128), 2, True),
    ],
)
def test_attention_matches_torch_and_is_identical_in_every_batch(instruction_set, shape, sliding_window, has_norm):
    random = np.random.default_rng(0)
    size = shape.head_size
    sequences = random.normal(size=(3, LENGTH, (shape.head_count + 2 * shape.kv_head_count) * size)).astype(np.float32)
    angles = random.uniform(0, 7, (LENGTH, size // 2)).astype(np.float32)
    rotary_table = np.hstack([np.cos(angles), np.sin(angles)])
    norm_weights = random.uniform(0.5, 1.5, (2, size)).astype(np.float32) if has_norm else None
    projections = np.empty((3 * LENGTH, sequences.shape[2]), np.float32)
    outputs = np.empty((3 * LENGTH, shape.head_count * size), np.float32)
    kv_cache = np.empty((2, shape.kv_head_count, 3 * LENGTH, size), np.float16)
    batch = AttentionBatch(shape, 3 * LENGTH, 3 * LENGTH, LENGTH, thread_count=2)
    options = {"rotary_table": rotary_table, "sliding_window": sliding_window, "norm_weights": norm_weights}
    stages = create_attention_stages(
        projections, batch, kv_cache, outputs, scale=0.3, norm_epsilon=1e-5 if has_norm else None, **options
    )
    program = Program(stages, instruction_set)

    def run_in_chunks(max_chunk_size):
        kv_cache[:] = np.nan  # A slot that is read before it is written spoils the result.
        slots = random.permutation(3 * LENGTH).reshape(3, LENGTH)
        results, starts = np.empty((3, LENGTH, outputs.shape[1]), np.float32), np.zeros(3, int)
        while len(active := np.flatnonzero(starts < LENGTH)):
            stops = np.minimum(starts + random.integers(1, max_chunk_size + 1, 3), LENGTH)
            rows = (np.arange(LENGTH) >= starts[:, None]) & (np.arange(LENGTH) < stops[:, None])
            projections[: rows.sum()] = sequences[rows]
            batch.set_sequences([slots[index, : stops[index]] for index in active], (stops - starts)[active])
            program.run_stages(int(rows.sum()), thread_count=2)
            results[rows], starts = outputs[: rows.sum()], stops
        return results

    results = run_in_chunks(max_chunk_size=1)
    for sequence, result in zip(sequences, results, strict=True):
        expected = compute_expected_outputs(sequence, shape, rotary_table, norm_weights, sliding_window)
        np.testing.assert_allclose(result, expected, atol=0.005)
    for max_chunk_size in (3, 9, 1000):
        np.testing.assert_array_equal(run_in_chunks(max_chunk_size), results)
