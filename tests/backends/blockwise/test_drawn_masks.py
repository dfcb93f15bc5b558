"""The generator behind `dropout_rng`, which flash and blockwise share."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_fmha._core import dropout
from jax_cudnn_fmha._core.problem import Dropout, Operands
from tests.support import host


def test_philox_gives_the_published_answers():
    """From Random123's file of known answers."""
    ones = np.uint32(0xFFFFFFFF)
    of_zeros, of_ones = (dropout.philox([x] * 4, jnp.full(2, x)) for x in (np.uint32(0), ones))
    assert [*map(int, of_zeros)] == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]
    assert [*map(int, of_ones)] == [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]


def drawn(rate, seed=(0, 1), b=2, n=2, rows=range(1024), keys=range(1024)):
    @jax.jit
    def draw(seed, rows, keys):
        query = jnp.zeros((b, 1, n, 1))
        streams = dropout.with_dropout_keys(
            Operands(query, query, query, dropout=Dropout(seed=seed))
        )
        return streams.dropout.keys, dropout.drawn_mask(streams.dropout.keys, rate, rows, keys)

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(draw(np.uint32([seed]), np.int32(rows), np.int32(keys)))


def test_the_kernels_code_draws_the_same_words_for_any_tile(tmp_path):
    streams, mask = drawn(0.1, b=1, n=1, rows=range(5, 40), keys=range(27, 70))
    code = f"""#include "score/philox.cuh"
    extern "C" bool keeps(DropoutKey* key, u32 q, u32 k) {{
      const u32 word = drawn_word(*key, {dropout.kept_of_65536(0.1)}, q & ~8, k / 16 * 16);
      return word >> (q / 8 % 2 * 16 + k % 8 / 2 * 4 + k / 8 % 2 * 2 + k % 2) & 1;
    }}"""
    keeps = host.build(tmp_path, [code]).keeps
    expected = [[keeps(streams.ctypes, q, k) & 1 for k in range(27, 70)] for q in range(5, 40)]
    np.testing.assert_array_equal(mask[0, 0], expected)


@pytest.mark.parametrize("rate", [1e-9, 2**-14, 0.1, 0.999])
def test_the_rate_is_met(rate):
    share, mask = dropout.kept_of_65536(rate) / 2**16, drawn(rate)[1]
    assert abs(share - (1 - rate)) <= 2**-16
    assert abs(mask.mean() - share) < 4 * np.sqrt(share * (1 - share) / mask.size)


def test_low_bytes_that_come_from_other_weights_leave_pairs_independent():
    """At this rate they decide for every weight that is dropped."""
    dropped = ~drawn(2**-9, rows=range(2048), keys=range(2048))[1]
    words = dropped.reshape(-1, 2, 8, 128, 16).transpose(0, 2, 3, 1, 4).reshape(-1, 32)
    together = np.float32(words).T @ np.float32(words)
    by_shift = [np.trace(np.roll(together, shift, 1)) for shift in range(1, 32)]
    expected = dropped.size * 2**-18
    assert np.abs(np.subtract(by_shift, expected)).max() < 5 * np.sqrt(2 * expected)
    assert np.triu(together, 1).max() < 15


def test_masks_are_independent():
    """No correlation is five standard errors from zero, also under a shift of either axis."""
    masks = np.concatenate(
        [drawn(0.3, seed, rows=range(256))[1] for seed in ((0, 0), (0, 1), (1, 0))]
    )
    centred = (masks.reshape(-1, 256, 1024) - 0.7) / np.sqrt(0.21)
    spectra, error = np.fft.rfft2(centred), 1 / np.sqrt(centred[0].size)
    for i, j in itertools.combinations_with_replacement(range(len(spectra)), 2):
        near = np.fft.irfft2(spectra[i] * spectra[j].conj())[:17, np.arange(-32, 33)] * error**2
        near[0, 32] *= i != j
        assert abs(near).max() < 5 * error, (i, j)
