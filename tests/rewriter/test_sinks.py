"""Rows without keys beside sinks, which are then the rows' logsumexp."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.rewriter.test_forms import with_sinks
from tests.rewriter.test_positions import IDS, same_document
from tests.support.fusion import check_fused, in_bfloat16, lowest, results_and_gradients
from tests.support.sites import EXTRAS, MASK, QKV, T, causal

pytestmark = pytest.mark.usefixtures("full_precision")

LOWEST = float(np.finfo(np.float32).min)
# Both have rows without keys.
MASKS = {
    "array": lambda _: MASK,
    "rule": lambda ids: causal() & same_document(ids) & (jnp.arange(T) % 5 > 0)[:, None],
}
# The fill, and how it reaches the scores.
FILLS = {
    "lowest": (LOWEST, lambda s, _, kept: jnp.where(kept, s, lowest(s))),
    "lowest, added": (LOWEST, lambda s, _, kept: s + jnp.where(kept, 0, lowest(s))),
    "lowest, after a bias": (LOWEST, lambda s, x, kept: jnp.where(kept, s + x["bias"], lowest(s))),
    "mild": (-1e4, lambda s, _, kept: jnp.where(kept, s, -1e4)),
    "huge, added": (-(2.0**30), lambda s, _, kept: s + jnp.where(kept, 0, -(2.0**30))),
}


def site(fill, mask):
    return with_sinks(lambda s, x, ids: fill(s, x, MASKS[mask](ids)))


@pytest.mark.crossed
@pytest.mark.sampled(3)
@pytest.mark.parametrize("mask", [pytest.param("array", marks=pytest.mark.slow_on_cpu), "rule"])
@pytest.mark.parametrize("name", FILLS)
def test_a_sink_takes_what_the_original_gives_it(name, mask):
    level, fill = FILLS[name]
    extras = EXTRAS | {"heads": np.float32([-np.inf, LOWEST, 0.5, level])}
    check_fused(site(fill, mask), (*QKV, extras), IDS)


@pytest.mark.sampled(2)
def test_in_16_bits(implementation):
    function = site(FILLS["lowest"][1], "rule")
    sinks = np.float32([-np.inf, 2, 0.5, -3])
    primals = in_bfloat16((*QKV, {"heads": sinks}))
    check_fused(function, primals, IDS, implementation=implementation, exact=function)


@pytest.mark.parametrize("mask", MASKS)
def test_under_a_true_mask_only_a_sink_of_minus_infinity_gives_nan(mask):
    function = site(lambda s, _, kept: jnp.where(kept, s, -jnp.inf), mask)
    primals = *QKV, {"heads": np.float32([-np.inf, LOWEST, 0.5, -1e9])}
    fused = fmha.fuse_attention(function, implementation="xla", strict=True)
    actual, expected = (jax.jit(f)(primals, IDS) for f in (fused, function))
    assert np.isnan(expected).any((0, 1, 3)).tolist() == [True, False, False, False]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_keys_keep_their_small_weights_beside_a_sink_that_rounds_them_away():
    function = site(FILLS["lowest"][1], "rule")
    arguments = (*QKV, {"heads": np.full(4, 25, np.float32)}), IDS
    fused = fmha.fuse_attention(function, implementation="xla", strict=True)
    pairs = (results_and_gradients(f, arguments) for f in (fused, function))
    for actual, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
