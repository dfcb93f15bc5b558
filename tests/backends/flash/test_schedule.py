"""The band, the order of work and the splitting of groups, as Python works them out."""

import itertools

import numpy as np
import pytest

from jax_cudnn_fmha._backends.flash.backward import choose_blocks
from jax_cudnn_fmha._backends.flash.schedule import Band, band_of, work_order
from jax_cudnn_fmha._core.problem import Config, Sizes
from tests.support.oracle import keep_mask


def kept(band):
    distance = np.arange(band.columns) - np.arange(band.rows)[:, None]
    return (band.low <= distance) & (distance <= band.high)


@pytest.mark.parametrize(("t", "s"), [(1, 9), (9, 1), (13, 30), (30, 13), (16, 16)])
@pytest.mark.parametrize("alignment", ["top_left", "bottom_right"])
def test_the_band_keeps_what_the_oracle_does_and_counts_its_tiles(t, s, alignment):
    for window in itertools.product([None, 0, 5, 100], repeat=2):
        config = Config(1.0, *window, bottom_right=alignment == "bottom_right")
        band = band_of(config, Sizes(1, t, s, 1, 1, 8, 8))
        options = {"local_window_size": window, "causal_alignment": alignment}
        expected = keep_mask((), t, s, options).reshape(t, s)
        for own, mask in (band, expected), (band.transposed(), expected.T):
            np.testing.assert_array_equal(kept(own), mask)
            tiles = np.pad(mask, [(0, -size % 4) for size in mask.shape])
            seen = tiles.reshape(len(tiles) // 4, 4, -1, 4).any(axis=(1, 3)).sum(axis=1)
            np.testing.assert_array_equal(own.tile_counts(4, 4), np.maximum(seen, 1))


@pytest.mark.parametrize("section_heads", [0, 1, 7, 1000])
@pytest.mark.parametrize("tiles", [1, 64, 1000])
def test_the_last_section_is_never_empty(section_heads, tiles):
    order = work_order(3, 20, tiles, section_heads, sms=132)
    assert 0 <= order.last_section * order.section_heads < 3 * 20


def test_a_group_is_split_only_where_sms_would_idle():
    causal = Band(8192, 8192, 0, 8192).tile_counts(128, 64)
    assert choose_blocks(16, 4, causal, sms=132).splits == 1
    assert choose_blocks(1, 16, causal, sms=132).splits >= 4
    assert choose_blocks(1, 1, causal, sms=132).splits == 1
