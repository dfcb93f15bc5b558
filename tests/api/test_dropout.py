"""Dropout from a key or from a given mask.

For a key, `check` reads the drawn mask off a forward pass, and holds the output and the gradients
of another call against the oracle with that mask.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.cudnn.adapters import slicing
from tests.api.test_packing import PADDED, RETURNING
from tests.conftest import routed_for
from tests.support.compare import (
    EXACT_RATE,
    attention_with,
    check,
    draw,
    drawn_dropout_mask,
    normal,
    random_mask,
)
from tests.support.jaxprs import shapes

KEY = np.uint32([0, 5])

CASES = {
    "plain": ({"t": 256}, {}),
    "odd": ({"t": 301, "s": 131, "k": 2, "dtype": jnp.float16}, {}),
    "one query": ({"t": 1, "s": 200, "k": 2}, {}),
    "one query and key": ({"t": 1, "s": 1}, {"dropout_rate": EXACT_RATE}),
    "head size 256": ({"t": 200, "d": 256}, {"is_causal": True, "dropout_rate": EXACT_RATE}),
    "two-sided window": ({"t": 600, "n": 1}, {"local_window_size": (20, 30)}),
    "bottom right": (
        {"t": 100, "s": 200},
        {
            "is_causal": True,
            "causal_alignment": "bottom_right",
            "key_value_seq_lengths": np.int32([200, 70]),
        },
    ),
    "bias": ({"t": 130}, {"bias": normal((4, 130, 130)), "mask": random_mask((130,))}),
    "deterministic": ({"t": 130}, {"deterministic_grad": True}),
    "packed": (
        {"t": 320, "k": 2},
        {"segment_ids": PADDED, "is_causal": True, "dropout_rate": EXACT_RATE},
    ),
    "returning ids": ({"t": 320}, {"segment_ids": RETURNING}),
}


@pytest.mark.emulated("*odd", "*bias", "*packed", slow=True)
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_backward_pass_uses_the_forward_mask(implementation, name):
    sizes, options = CASES[name]
    dropout = {"dropout_rate": 0.25, "dropout_rng": KEY, "return_residual": True}
    check(*draw(**sizes), **dropout | options, implementation=implementation)


ROUTES = {
    "plain": lambda t, s: {},
    "causal": lambda t, s: {"is_causal": True, "causal_alignment": "bottom_right"},
    "lengths": lambda t, s: {"key_value_seq_lengths": np.int32([s, (s + 1) // 2])},
    "bias": lambda t, s: {"bias": normal((t, s))},
    "mask": lambda t, s: {"mask": random_mask((t, s), 0.9)},
    "cap": lambda t, s: {"logits_soft_cap": 5.0},
    "ids": lambda t, s: {"segment_ids": (np.zeros((2, t), int), np.zeros((2, s), int))},
    "deterministic": lambda t, s: {"deterministic_grad": True},
}
FEW_QUERIES = [
    *((route, 1, 333, 2, 128) for route in ROUTES),
    *((route, 2, 129, 8, 64) for route in ROUTES),
    ("plain", 1, 64, 8, 64),
    ("plain", 1, 1000, 1, 256),
    ("plain", 3, 127, 2, 128),
    ("plain", 17, 2, 2, 256),
]


@pytest.mark.parametrize(
    ("route", "t", "s", "k", "d"),
    [pytest.param(*x, marks=[pytest.mark.slow] * (x != FEW_QUERIES[0])) for x in FEW_QUERIES],
)
def test_both_passes_draw_one_mask_for_a_few_queries(route, t, s, k, d):
    dropout = {"dropout_rate": EXACT_RATE, "dropout_rng": KEY, "implementation": "cudnn"}
    check(*draw(t=t, s=s, n=8, k=k, d=d), **dropout, **ROUTES[route](t, s))


@pytest.mark.emulated("*packed")
@pytest.mark.parametrize(
    "name", ["plain", "odd", "one query", "two-sided window", "bottom right", "bias", "packed"]
)
def test_a_given_mask(implementation, name):
    sizes, options = CASES[name]
    arrays = draw(**sizes)
    mask = random_mask((arrays[0].shape[1], arrays[1].shape[1]), 0.9)
    dropout = {"dropout_rate": 0.1, "dropout_mask": mask, "return_residual": True}
    check(*arrays, **dropout | options, implementation=implementation)


@pytest.mark.parametrize("shape", [(2, 4, 64, 64), (2, 1, 1, 64), (4, 64, 1)], ids=str)
def test_a_given_mask_broadcasts(implementation, shape):
    check(*draw(), dropout_rate=0.3, dropout_mask=random_mask(shape), implementation=implementation)


@pytest.mark.slow_on_cpu("xla")
def test_the_kept_share_is_the_one_asked_for_and_masks_are_independent(implementation):
    attention, arrays = attention_with(implementation, dropout_rate=0.1), draw(b=4, t=512, d=128)
    first, again, other = (
        drawn_dropout_mask(attention, arrays, {"dropout_rng": key})
        for key in (jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(1, impl="rbg"))
    )
    print(f"kept share at rate 0.1: {first.mean():.4f}")
    assert abs(first.mean() - 0.9) < 2e-3
    np.testing.assert_array_equal(first, again)
    rows, keys = np.split(first, 2, axis=2), np.split(first, 2, axis=3)
    for a, b in (first, other), first[:2], first.swapaxes(0, 1)[:2], rows, keys:
        assert abs((a == b).mean() - 0.82) < 5e-3


def test_checkpoint_repeats_the_mask(implementation):
    attention = attention_with(implementation, dropout_rate=0.5, deterministic_grad=True)

    def loss(query, key, value, rng):
        return (attention(query, key, value, dropout_rng=rng).astype(jnp.float32) ** 2).sum()

    plain, recomputed = (
        jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*draw(), KEY)
        for f in (loss, jax.checkpoint(loss))
    )
    for once, twice in zip(*map(jax.tree.leaves, (plain, recomputed)), strict=True):
        np.testing.assert_allclose(np.float32(once), np.float32(twice), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("key_axis", [0, None])
def test_vmap_gives_each_example_the_mask_of_its_own_key(implementation, key_axis):
    attention = attention_with(implementation, dropout_rate=0.5, deterministic_grad=True)

    def step(rng, *arrays):
        out, pull_back = jax.vjp(functools.partial(attention, dropout_rng=rng), *arrays)
        return out, *pull_back(arrays[0])

    keys, arrays = jax.random.split(jax.random.key(0), 3), draw(b=(3, 2))
    together = jax.vmap(step, (key_axis, 0, 0, 0))(keys if key_axis == 0 else keys[0], *arrays)
    for i in range(3):
        apart = step(keys[i if key_axis == 0 else 0], *(x[i] for x in arrays))
        for mapped, single in zip(together, apart, strict=True):
            np.testing.assert_allclose(np.float32(mapped[i]), np.float32(single), atol=0.04)


def test_slices_draw_different_masks_and_agree_between_the_passes(monkeypatch):
    # Only the backward pass needs slices, and only when the bias is differentiated.
    monkeypatch.setattr(slicing.fits, "__defaults__", (30000,))
    arrays = *draw(t=48), normal((48, 48))
    options = {"dropout_rate": 0.5, "implementation": "cudnn"}
    assert "slice_batch" in dict(fmha.explain(*arrays, dropout_rng=KEY, **options).forward.adapters)
    check(*arrays, dropout_rng=KEY, **options)
    attention = functools.partial(fmha.dot_product_attention, **options)
    masks = drawn_dropout_mask(attention, arrays, {"dropout_rng": KEY}).reshape(8, -1)
    assert len({mask.tobytes() for mask in masks}) == 8


def test_both_passes_go_blockwise_when_one_must():
    with routed_for(80):
        explanation = fmha.explain(*shapes(d=256), dropout_rate=0.1, dropout_rng=KEY)
    assert explanation.implementation == "xla"
