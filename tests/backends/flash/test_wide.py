"""Head sizes above 256."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.flash.launch import wide_backward
from jax_cudnn_fmha._backends.flash.schedule.order import Band, Schedule
from jax_cudnn_fmha._backends.flash.tiling import Tile
from tests.support.caches import NEWEST
from tests.support.compare import EXACT_RATE, check, draw, normal, random_mask
from tests.support.jaxprs import shapes
from tests.support.modifiers import all_indices
from tests.support.predicates import COMPILED

pytestmark = pytest.mark.hopper
T, S = 300, 420
LENGTHS = {"query_seq_lengths": np.int32([T, 77]), "key_value_seq_lengths": np.int32([133, S])}
IDS = np.int32([0, -1, 1, 2, 2])[np.arange(S) // 90]
CASES = {
    "causal": ({}, {"is_causal": True, "return_residual": True}),
    "a window and lengths": ({"d": 264}, NEWEST | LENGTHS | {"local_window_size": 100}),
    "a narrow band": ({"d": 320, "dtype": jnp.float16}, {"local_window_size": (9, 9)}),
    "documents": ({"d": 1024}, {"segment_ids": (IDS[:T], IDS), "logits_soft_cap": 3.0}),
    "masks": ({"dv": 64}, {"mask": random_mask((6, T, S)), "mask_mod": COMPILED["a table"]}),
    "scores": (
        {"d": 40, "dv": 600},
        {"bias": normal((T, S)), "bias_grad": False, "score_mod": all_indices},
    ),
    "dropout": ({"d": 577}, {"dropout_rate": EXACT_RATE, "dropout_rng": np.uint32([0, 1])}),
    "few queries": ({"t": 3, "s": 3000, "d": 768}, NEWEST),
    "few tiles": ({"b": 1, "s": 2100, "n": 2}, NEWEST),
    "one key": ({"s": 1}, {}),
}


def problem(**sizes):
    return draw(**{"t": T, "s": S, "n": 6, "k": 2, "d": 512} | sizes)


@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_oracle(name):
    sizes, options = CASES[name]
    check(*problem(**sizes), **options, implementation="flash")


@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize("name", [*CASES][:4])
@pytest.mark.parametrize("extent", [(3, 1, 1, 1), (1, 3, 2, 3)], ids=str)
def test_sums_carry_over_from_block_to_block(name, extent, monkeypatch):
    monkeypatch.setattr(wide_backward, "choose_extent", lambda *_: wide_backward.Extent(*extent))
    jax.clear_caches()
    check(*problem(**CASES[name][0]), **CASES[name][1], implementation="flash")
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.parametrize("t", [2, 130])
def test_131072_keys(t):
    check(*problem(b=1, t=t, s=131072, n=1, k=1, d=320), **NEWEST, implementation="flash")


@pytest.mark.gpu
def test_keys_that_vmap_shares_under_different_lengths():
    def gradients(implementation):
        def attention(query, key, value, length):
            options = {"key_value_seq_lengths": length, "implementation": implementation}
            return fmha.dot_product_attention(query, key, value, **options)

        mapped = jax.vmap(attention, (0, None, None, 0))
        out, pull_back = jax.vjp(
            lambda *x: mapped(*x, np.int32([50, 400])), query, key[0], value[0]
        )
        return out, *pull_back(query)

    query, key, value = problem()
    key[:, 400:] = np.nan
    for actual, expected in zip(gradients("flash"), gradients("xla"), strict=True):
        assert np.linalg.norm(np.float32(actual - expected)) < 0.01 * np.linalg.norm(
            np.float32(expected)
        )


@pytest.mark.parametrize("band", [Band(900, 2000, -100, 0), Band(2000, 600, -2000, -1400)], ids=str)
def test_the_blocks_cover_the_band_and_write_every_row(band):
    schedule = Schedule(band, Tile(128, 128), 1, 1, 1, 1)
    is_needed = wide_backward.needed_chunks(schedule, wide_backward.Extent(1, 1, 2, 3), True)
    distance = np.arange(band.columns) - np.arange(band.rows)[:, None]
    rows, columns = np.nonzero((band.low <= distance) & (distance <= band.high))
    assert is_needed[rows // 256, columns // 384].all() and not is_needed.all()
    assert is_needed.any(axis=0).all() and is_needed.any(axis=1).all()


def test_the_workspace_grows_only_linearly(hopper):
    explanation = fmha.explain(*shapes(b=1, t=65536, n=4, k=1, d=512), is_causal=True)
    assert explanation.implementation == "flash"
    assert explanation.backward.workspace_bytes < 2**29 + 2**28 + 2**26


@pytest.mark.slow_on_cpu
def test_several_blocks_are_launched_in_one_call(hopper):
    gradient = jax.jit(jax.grad(lambda *xs: fmha.dot_product_attention(*xs).sum()))
    traced = gradient.trace(*shapes(b=1, t=130, s=16384, n=1, d=320))
    assert (
        traced.lower(lowering_platforms=("cuda",)).as_text().count("\\22flash_probabilities") == 2
    )


def test_what_flash_lacks_there_is_named(hopper):
    explanation = fmha.explain(*shapes(t=128, d=512), normal((128, 128)))
    assert explanation.forward.implementation == "flash"
    assert "no gradient of a bias" in explanation.backward.reason
    assert "no forward mode" in explanation.tangent.reason
    route = fmha.explain(*shapes(t=128, d=512, dtype=jnp.float32)).forward
    assert "in float32 or with accurate_grad" in route.reason
