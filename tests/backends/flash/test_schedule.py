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


@pytest.mark.parametrize("section_heads", [1, 4, 20])
@pytest.mark.parametrize("last_heads", [0, 7, 1000])
def test_the_last_section_is_never_empty(section_heads, last_heads):
    order = work_order(3, 20, 64, section_heads, last_heads)
    assert 0 <= order.last_section * order.section_heads < 3 * 20


def blocks(key_heads, group, tokens, left):
    band = Band(tokens, tokens, -left, 0).transposed()
    return choose_blocks(key_heads, group, band.tile_counts(128, 64), sms=132)


def test_a_group_is_split_only_where_sms_would_idle():
    assert blocks(16, 4, 8192, 8192).splits == blocks(1, 1, 8192, 8192).splits == 1
    assert blocks(1, 16, 8192, 8192).splits >= 4


def test_causal_rows_are_paired_where_they_fill_the_gpu():
    assert blocks(16, 4, 8192, 8192).folded
    assert not blocks(16, 4, 8192, 1023).folded and not blocks(2, 1, 1024, 1024).folded
