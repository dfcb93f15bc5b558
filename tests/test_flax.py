"""`attention_fn` against Flax's own attention, in linen and nnx modules."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_cudnn_fmha import score_mods
from jax_cudnn_fmha.flax import attention_fn
from tests.support.compare import normal
from tests.test_packing import FULL

T = 40
X = normal((2, T, 64), np.float32)
REAL = np.arange(T) >= np.array([[0], [13]])
ON_CUDNN = functools.partial(attention_fn, implementation="cudnn")
MASKS = {
    "none": lambda: None,
    "causal": lambda: nn.make_causal_mask(X[..., 0]),
    "hidden rows": lambda: nn.make_attention_mask(REAL, REAL),
    "left padding": lambda: 2.5 * REAL[:, None, None, :],
}


def assert_like_flax(run, ours=ON_CUDNN):
    """`run(dtype, attention_fn or None)` returns arrays. Flax in float32 is the reference."""
    with jax.default_matmul_precision("highest"):
        exact = run(jnp.float32, None)
    results = (
        jax.tree.leaves(x) for x in (run(jnp.bfloat16, ours), run(jnp.bfloat16, None), exact)
    )
    for actual, stock, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (stock.shape, stock.dtype)
        error, usual = (np.linalg.norm(np.float32(x) - expected) for x in (actual, stock))
        assert error <= 2 * usual


def with_gradients(apply, *primals, **arrays):
    @jax.jit
    def step(primals, arrays):
        out, pull_back = jax.vjp(functools.partial(apply, **arrays), *primals)
        return out, pull_back(jnp.asarray(X[::-1], out.dtype))

    return step(primals, arrays)


def linen_module(dtype, function, **options):
    function = {"attention_fn": function} if function else {}
    return nn.MultiHeadDotProductAttention(4, dtype=dtype, use_bias=False, **function, **options)


@functools.cache
def linen_params():
    return jax.jit(linen_module(None, None).init)(jax.random.key(0), X)


def nnx_module(dtype, function, **options):
    options = {"decode": False, "num_kv_heads": 2, "use_bias": False} | options
    function = {"attention_fn": function} if function else {}
    return nnx.MultiHeadAttention(4, 64, dtype=dtype, rngs=nnx.Rngs(0), **function, **options)


def run_nnx(module, mask=None, **options):
    graph, params, rest = nnx.split(module, nnx.Param, ...)

    def apply(params, x, mask):
        return nnx.merge(graph, params, rest, copy=True)(x, mask=mask, **options)

    return with_gradients(apply, params, X, mask=mask)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dropout_rate", [0.0, 0.25])
def test_linen(mask, dropout_rate):
    def run(dtype, function):
        module = linen_module(dtype, function, dropout_rate=dropout_rate, deterministic=False)
        apply = functools.partial(module.apply, rngs={"dropout": jax.random.key(1)})
        return with_gradients(apply, linen_params(), X, mask=MASKS[mask]())

    assert_like_flax(run)


@pytest.mark.parametrize("mask", ["none", "left padding"])
@pytest.mark.parametrize("dropout_rate", [0.0, 0.25])
def test_nnx_with_grouped_heads_and_is_causal(mask, dropout_rate):
    def run(dtype, function):
        module = nnx_module(dtype, function, dropout_rate=dropout_rate, deterministic=False)
        # Flax's own function cannot combine is_causal with a mask that broadcasts over rows.
        given = MASKS[mask]()
        given = given if function or given is None else np.broadcast_to(given, (2, 1, T, T))
        return run_nnx(module, given, is_causal=True)

    assert_like_flax(run)


def test_a_constant_mask_with_hidden_rows():
    def run(dtype, function):
        apply = functools.partial(linen_module(dtype, function).apply, mask=MASKS["hidden rows"]())
        return with_gradients(apply, linen_params(), X)

    assert_like_flax(run)


def test_linen_decoding():
    def run(dtype, function):
        module = linen_module(dtype, function, decode=True)
        cache = jax.jit(module.init)(jax.random.key(0), X[:, :6])["cache"]
        step, outputs = jax.jit(functools.partial(module.apply, mutable="cache")), []
        for i in range(6):
            out, state = step(linen_params() | {"cache": cache}, X[:, i : i + 1])
            outputs, cache = [*outputs, out], state["cache"]
        return jnp.concatenate(outputs, axis=1)

    assert_like_flax(run)


def test_nnx_decoding():
    def run(dtype, function):
        module = nnx_module(dtype, function, decode=True)
        module.init_cache((2, 6, 64), dtype)
        step = nnx.jit(lambda module, x: module(x))
        return jnp.concatenate([step(module, X[:, i : i + 1]) for i in range(6)], axis=1)

    assert_like_flax(run, functools.partial(ON_CUDNN, is_causal=True))


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_our_options_can_be_bound(api):
    ids = FULL[:, ::8]
    distance = np.arange(T)[:, None] - np.arange(T)
    mask = (ids[:, None, :, None] == ids[:, None, None, :]) & (distance >= 0) & (distance <= 5)

    def run(dtype, function):
        given = None if function else mask
        if api == "nnx":
            return run_nnx(nnx_module(dtype, function), given)
        return with_gradients(linen_module(dtype, function).apply, linen_params(), X, mask=given)

    options = {"segment_ids": ids, "is_causal": True, "local_window_size": (5, 5)}
    assert_like_flax(run, functools.partial(ON_CUDNN, **options))


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_a_bound_band_and_modifier_mean_the_same_when_decoding(api):
    function = functools.partial(attention_fn, is_causal=True, local_window_size=(2, 0))
    alibi = score_mods.alibi(np.linspace(1, 2, 8))
    function = functools.partial(function, score_mod=alibi, implementation="xla")
    x, outputs = X[:, :6], []
    if api == "nnx":
        module = nnx_module(None, function)
        whole = module(x)
        module.init_cache(x.shape)
        outputs = [module(x[:, i : i + 1], decode=True) for i in range(6)]
    else:
        whole = linen_module(None, function).apply(linen_params(), x)
        module = linen_module(None, function, decode=True)
        state = {"cache": module.init(jax.random.key(0), x)["cache"]}
        for i in range(6):
            out, state = module.apply(linen_params() | state, x[:, i : i + 1], mutable="cache")
            outputs.append(out)
    np.testing.assert_allclose(jnp.concatenate(outputs, axis=1), whole, atol=1e-2)


def test_dropout_without_broadcast_differs_between_examples_and_obeys_deterministic():
    module = linen_module(jnp.bfloat16, ON_CUDNN, dropout_rate=0.5, broadcast_dropout=False)
    twins, rngs = np.stack([X[0]] * 2), {"dropout": jax.random.key(1)}
    dropped, kept = (
        module.apply(linen_params(), twins, deterministic=off, rngs=rngs) for off in (False, True)
    )
    assert jnp.array_equal(*kept)
    assert not jnp.array_equal(*dropped)


def test_what_cannot_be_honoured_is_an_error():
    with pytest.raises(ValueError, match="sow_weights"):
        linen_module(None, attention_fn).apply(linen_params(), X, sow_weights=True)
    with pytest.raises(ValueError, match="sow_weights"):
        nnx_module(None, attention_fn)(X, sow_weights=True)
    einsums = dict.fromkeys(
        ("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: jnp.einsum
    )
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        linen_module(None, attention_fn, **einsums).apply(linen_params(), X)
    with pytest.raises(ValueError, match="input_positions"):
        attention_fn(*[X[:, :, None]] * 3, input_positions=np.arange(T))


def test_a_float32_module_is_told_how_to_reach_cudnn():
    with pytest.raises(NotImplementedError, match=r"give the module dtype=jnp\.bfloat16"):
        linen_module(None, ON_CUDNN).apply(linen_params(), X)
