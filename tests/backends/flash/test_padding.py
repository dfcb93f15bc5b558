"""The flash kernels under schedules from the device. `check` puts NaN in all padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.api.test_attention import BOTTOM_RIGHT, label
from tests.backends.flash.test_kernels import CAUSAL, check, draw
from tests.support.compare import normal
from tests.support.jaxprs import training_step

pytestmark = pytest.mark.flash

BANDS = {}, CAUSAL, CAUSAL | BOTTOM_RIGHT, {"local_window_size": (70, 9), **BOTTOM_RIGHT}
TOKENS = np.arange(700)
SHUFFLED = np.random.default_rng(0).permutation(700)
IDS = {
    "documents": np.searchsorted([1, 64, 127, 129, 520], TOKENS, "right"),
    "unsorted, with gaps": np.int32([7, -1, 2**31 - 1, 0, -(2**31), 7, 3])[TOKENS // 100],
    "shuffled": SHUFFLED % 5 - 1,
    "one token each": SHUFFLED,
    "all padding": TOKENS * 0 - 1,
}


@pytest.mark.emulated("summed-64-*(70,9)*")
@pytest.mark.sanitized
@pytest.mark.parametrize("band", BANDS, ids=label)
@pytest.mark.parametrize("d", [64, 128, 256])
def test_lengths_at_the_edges_of_tiles_and_out_of_range(band, d, parts):
    lengths = np.int32([-5, 0, 1, 63, 64, 65, 127, 128, 129, 299, 300, 2**31 - 1])
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": np.roll(lengths, 4)}
    check(*draw(b=12, t=300, k=2, d=d), **band, **options, return_residual=True)


@pytest.mark.long("apart-*")
@pytest.mark.emulated("*-64-is_causal=True", slow=True)
@pytest.mark.sanitized
@pytest.mark.parametrize("band", BANDS[:2] + BANDS[3:], ids=label)
@pytest.mark.parametrize("d", [64, 128, 256])
def test_any_segment_ids(band, d, parts):
    ids = np.stack([*IDS.values()], dtype=np.int32)
    arrays = draw(b=len(ids), t=700, k=2, d=d)
    check(*arrays, **band, segment_ids=ids, return_residual=True, more_grids=True)


@pytest.mark.emulated("apart", slow=True)
@pytest.mark.sanitized
def test_pairs_of_ids_beside_lengths_a_cap_and_sinks(parts):
    ids = np.stack([IDS["documents"], IDS["unsorted, with gaps"]], dtype=np.int32)
    options = {
        "segment_ids": (ids[:, 300:], ids),
        "query_seq_lengths": np.int32([390, 333]),
        "key_value_seq_lengths": np.int32([690, 633]),
        "logits_soft_cap": 3.0,
        "sinks": np.float32([0, 1, 2, -np.inf]),
    }
    check(*draw(t=400, s=700, k=1), **CAUSAL, **BOTTOM_RIGHT, **options)


def test_more_tiles_in_a_row_than_a_word_has_bits(parts):
    ids = np.int32([5, 1, 5, 9, 1, 5])[np.arange(4500) // 750]
    check(*draw(b=1, t=4500, n=1, d=128), segment_ids=ids, local_window_size=(3900, 100))


def test_padding_gets_exact_zeros_beside_nan_in_a_real_token(parts):
    arrays, ids = draw(b=1, t=200), np.int32(TOKENS[:200] % 3 - 1)
    d_out = normal(arrays[0].shape)
    for array in *arrays, d_out:
        array[0, 1] = np.nan
    step = training_step(implementation="flash")
    for result in step(arrays, d_out, segment_ids=ids):
        assert jnp.isnan(result).any() and not np.float32(result)[0, ids < 0].any()


def test_the_program_has_no_branch(parts):
    arrays, step = draw(t=700), training_step(**CAUSAL, implementation="flash")
    given = {"segment_ids": IDS["shuffled"], "local_window_size": np.int32(9)}
    lowered = step.lower(arrays, arrays[0], **jax.device_put(given), query_seq_lengths=[3, 4])
    text = lowered.compile().as_text()
    assert "conditional(" not in text and "while(" not in text
