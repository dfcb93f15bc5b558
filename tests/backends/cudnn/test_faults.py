"""Inputs on which bare cuDNN, or JAX's own use of it, is wrong or refuses; and their neighbours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from tests.support import oracle
from tests.support.compare import (
    check,
    draw,
    exact_given_output,
    normal,
    random_mask,
    uneven_cotangent,
)
from tests.support.jaxprs import training_step

# With this, a bias gradient comes from cuDNN at any head size.
FROM_CUDNN = {"deterministic_grad": True}
each_bias_gradient = pytest.mark.parametrize(
    "route",
    [
        {"implementation": "cudnn"},
        {"implementation": "cudnn", **FROM_CUDNN},
        {"implementation": "xla"},
    ],
    ids=["own kernel", "cudnn", "xla"],
)


@pytest.mark.parametrize(
    ("t", "s"), [(192, 192), (64, 64), (128, 320), (100, 100), (1, 128), (1, 64), (2, 128)]
)
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_logits_near_minus_120(implementation, t, s, masked):
    query, key, value = draw(b=1, t=t, s=s, n=2)
    query[..., 0], key[..., 0] = 32, -30
    mask = random_mask((t, s), kept=0.9) if masked else None
    # Plain attention rounds such logits coarsely, which makes the usual bound a loose one.
    check(query, key, value, mask=mask, error_cap=0.03, implementation=implementation)


def test_a_window_that_ends_on_the_diagonal_does_not_see_the_future(implementation):
    zeros = jnp.zeros((1, 64, 1, 64), jnp.bfloat16)
    value = jnp.eye(64, dtype=jnp.bfloat16)[None, :, None]
    weights = fmha.dot_product_attention(
        zeros, zeros, value, local_window_size=(2, 0), implementation=implementation
    )
    np.testing.assert_array_equal(weights[0, :, 0] > 0, np.tri(64) - np.tri(64, k=-3))


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(("t", "s"), [(33, 33), (36, 34), (1, 1), (1, 9), (9, 1)])
@pytest.mark.parametrize("bias_dtype", [None, jnp.bfloat16, jnp.float32])
def test_odd_and_tiny_lengths(implementation, t, s, bias_dtype):
    arrays, bias = draw(t=t, s=s, k=2), bias_dtype and normal((1, 4, t, s), bias_dtype)
    check(*arrays, bias, return_residual=True, implementation=implementation)
    if bias_dtype and implementation == "cudnn":
        check(*arrays, bias, return_residual=True, implementation=implementation, **FROM_CUDNN)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([96, 40], [96, 40]),
        ([96, 40], [0, 40]),
        ([0, 40], [96, 40]),
        ([0, 0], [0, 0]),
        ([-5, 1000], [2**31 - 1, -(2**31)]),
        ([2**31 - 1, 7], [97, 1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("extra", ["plain", "bias", "bottom right"])
def test_lengths_with_nan_in_the_padding(implementation, queries, keys, extra):
    options = {
        "plain": {},
        "bias": {"bias": normal((1, 4, 96, 96)), "is_causal": True},
        "bottom right": {"is_causal": True, "causal_alignment": "bottom_right"},
    }
    check(
        *draw(t=96, k=2),
        **options[extra],
        query_seq_lengths=np.int32(queries),
        key_value_seq_lengths=np.int32(keys),
        return_residual=True,
        implementation=implementation,
    )


@pytest.mark.sanitized
def test_one_query_with_an_empty_cache(implementation):
    lengths = np.int32([0, 7, 200])
    arrays = draw(b=3, t=1, s=200, k=2)
    check(*arrays, key_value_seq_lengths=lengths, implementation=implementation)


def test_nan_in_the_padding_of_a_bias(implementation):
    arrays, bias, lengths = draw(t=96), normal((2, 4, 96, 96)), np.int32([96, 40])
    step = training_step(implementation=implementation, deterministic_grad=True)

    def run():
        padding = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return [np.float32(x) for x in step([*arrays, bias], arrays[0], **padding)]

    clean = run()
    bias[1, :, 40:] = bias[1, :, :, 40:] = np.nan
    for before, after in zip(clean, run(), strict=True):
        assert np.isfinite(after).all()
        np.testing.assert_array_equal(before, after)


def test_nan_in_a_real_token_is_not_hidden(implementation):
    query, key, value = draw()
    query[0, 3, 1, 0] = np.nan
    options = {"mask": random_mask((64, 64)), "query_seq_lengths": np.int32([50, 50])}
    out = fmha.dot_product_attention(query, key, value, **options, implementation=implementation)
    assert np.argwhere(np.isnan(np.float32(out)).any(axis=-1)).tolist() == [[0, 3, 1]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_loss_on_the_logsumexp_alone(implementation, dtype):
    arrays = draw(k=2, dtype=dtype)

    def gradients(arrays, implementation):
        def loss(*xs):
            options = {"return_residual": True, "implementation": implementation}
            return (fmha.dot_product_attention(*xs, is_causal=True, **options)[1] ** 2).sum()

        return jax.grad(loss, (0, 1))(*arrays)

    def exact_loss(query, key):
        scores = jnp.einsum("btnd,bsnd->bnts", query, key.repeat(2, 2), precision="highest")
        scores /= query.shape[-1] ** 0.5
        return (jax.nn.logsumexp(scores, -1, where=np.tri(64, dtype=bool)) ** 2).sum()

    exact = jax.grad(exact_loss, (0, 1))(*map(np.float32, arrays[:2]))
    for actual, expected in zip(gradients(arrays, implementation), exact, strict=True):
        error = np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(expected)
        assert error < jnp.finfo(dtype).eps


def test_an_empty_row_ignores_its_cotangents(implementation):
    mask = np.arange(64)[:, None] != 5

    def loss(*xs):
        out, lse = fmha.dot_product_attention(
            *xs, mask=mask, return_residual=True, implementation=implementation
        )
        # Both terms send NaN or infinity back into the empty row.
        return jnp.log(jnp.abs(out.astype(jnp.float32)).sum(-1)).sum() + (lse**2).sum()

    gradients = [np.float32(x) for x in jax.grad(loss, (0, 1, 2))(*draw())]
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert not gradients[0][:, 5].any()


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (jnp.bfloat16, -np.inf),
        (jnp.bfloat16, jnp.finfo(jnp.bfloat16).min),
        (jnp.float16, jnp.finfo(jnp.float16).min),
        (jnp.float32, jnp.finfo(jnp.float32).min),
        (jnp.float32, -1e9),
        (jnp.float32, -1e4),
        (jnp.float32, 1e30),
    ],
)
@pytest.mark.parametrize("layout", ["rows", "left padding"])
def test_huge_values_in_a_bias(implementation, dtype, fill, layout):
    if layout == "rows":
        bias = normal((1, 4, 200, 200), dtype)
        bias[..., :130] = bias[:, :, 3:9] = fill
    else:
        # With causality, the first rows see nothing but the fill.
        bias = np.zeros((2, 1, 1, 200), dtype)
        bias[1, ..., :70] = fill
    arrays = draw(t=200, dtype=jnp.float16 if dtype == jnp.float16 else jnp.bfloat16)
    options = {"is_causal": layout != "rows", "bias_grad": layout == "rows"}
    options |= {"return_residual": True, "implementation": implementation}
    check(*arrays, bias, **options)
    if layout == "rows" and implementation == "cudnn":
        check(*arrays, bias, **options, **FROM_CUDNN)


@pytest.mark.parametrize("batch", [70000, 70001])
def test_more_examples_than_a_launch_grid_holds(batch):
    check(*draw(b=batch, t=4, n=1, d=8), implementation="cudnn")


def test_more_heads_than_a_launch_grid_holds():
    check(*draw(b=1, t=4, n=70000, k=35000, d=8), implementation="cudnn")


@pytest.mark.parametrize("sizes", [{"b": 0}, {"t": 0, "s": 4}, {"s": 0}, {"n": 0}], ids=str)
def test_empty_arrays(implementation, sizes):
    arrays = draw(**sizes)
    b, t, n, d = arrays[0].shape
    arrays.append(normal((t, arrays[1].shape[1])))

    def attention(*xs):
        return fmha.dot_product_attention(
            *xs, is_causal=True, return_residual=True, implementation=implementation
        )

    (out, lse), pull_back = jax.vjp(attention, *arrays)
    np.testing.assert_array_equal(np.float32(out), np.zeros((b, t, n, d), "f"), strict=True)
    np.testing.assert_array_equal(lse, np.full((b, t, n), -np.inf, "f"), strict=True)
    for gradient, array in zip(pull_back((out + 1, jnp.ones_like(lse))), arrays, strict=True):
        np.testing.assert_array_equal(np.float32(gradient), np.zeros(array.shape, "f"), strict=True)


def test_numpy_arrays_of_64_bits(implementation):
    arrays, bias = draw(), np.where(np.tri(64, k=-1), 0, np.finfo(np.float64).min)

    def run(bias, lengths):
        options = {"key_value_seq_lengths": lengths, "implementation": implementation}
        return np.float32(fmha.dot_product_attention(*arrays, bias, **options))

    narrow = np.where(bias == 0, np.float32(0), np.finfo(np.float32).min)
    np.testing.assert_array_equal(run(bias, [2**32 + 1, 9]), run(narrow, np.int8([127, 9])))


def test_x64(implementation):
    with jax.enable_x64():
        check(
            *draw(t=600, s=640, n=2, d=16),
            normal((640,), np.float64),
            bias_grad=False,
            local_window_size=(3, 2),
            causal_alignment="bottom_right",
            key_value_seq_lengths=np.int64([2**40, 99]),
            return_residual=True,
            implementation=implementation,
        )


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        query, key, value = draw(t=300, dtype=np.float64)
        out = fmha.dot_product_attention(query, key, value, implementation="xla")
    weights = np.exp(np.einsum("btnd,bsnd->bnts", query, key) / 8)
    exact = np.einsum("bnts,bsnd->btnd", weights / weights.sum(-1, keepdims=True), value)
    np.testing.assert_allclose(out, exact, atol=1e-13)


def test_a_window_wider_than_32_bits(implementation):
    arrays = draw()
    wide, none = (
        fmha.dot_product_attention(*arrays, local_window_size=window, implementation=implementation)
        for window in (2**40, None)
    )
    np.testing.assert_array_equal(np.float32(wide), np.float32(none))


@pytest.mark.slow
@pytest.mark.parametrize("with_bias", [False, True])
def test_deterministic_gradients(implementation, with_bias):
    arrays = [*draw(t=1024, k=2), *[normal((1024, 1024))] * with_bias]
    options = {"is_causal": True, "deterministic_grad": True, "implementation": implementation}
    check(*arrays, **options)
    step = training_step(**options)
    runs = {b"".join(np.asarray(x).tobytes() for x in step(arrays, arrays[0])) for _ in range(5)}
    assert len(runs) == 1


def test_a_single_key_with_a_bias_and_a_bottom_right_band(implementation):
    options = {"is_causal": True, "causal_alignment": "bottom_right", "return_residual": True}
    options |= {"query_seq_lengths": np.int32([47, 5]), "implementation": implementation}
    check(*draw(t=96, s=1), normal((2, 1, 96, 1)), mask=random_mask((96, 1)), **options)
    check(*draw(t=96, s=1), mask=random_mask((96, 1)), **options)


def test_a_bias_that_is_constant_along_the_keys_has_no_gradient_through_the_output(implementation):
    results = check(*draw(), normal((64, 1)), is_causal=True, implementation=implementation)
    assert not results["dbias"].any()


@pytest.mark.parametrize("scale", [1e-4, -1e-7])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@each_bias_gradient
def test_a_tiny_scale_leaves_the_bias_gradient_whole(route, dtype, scale):
    bias = normal((1, 4, 64, 64), dtype)
    check(*draw(dtype=dtype), bias, scale=scale, **route)


@each_bias_gradient
def test_a_faint_float16_cotangent_reaches_the_bias(route):
    primals = [*draw(t=256, d=128, dtype=jnp.float16), normal((2, 4, 256, 256), jnp.float16)]
    d_out = normal(primals[0].shape, jnp.float16, seed=7) / 2**12
    *_, actual = training_step(**route)(primals, d_out)
    *_, exact = oracle.attention(primals, [d_out], {})
    rounding = np.linalg.norm(np.float16(exact) - exact)
    assert np.linalg.norm(np.float32(actual) - exact) <= 2 * rounding


def nearby(score, batch, head, q_index, kv_index):
    return score - abs(q_index - kv_index) / 64


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": -0.05}, {"scale": 3.0}, {"logits_soft_cap": 2.0}, {"score_mod": nearby}],
    ids=["default scale", "negative scale", "large scale", "soft cap", "score_mod"],
)
def test_the_scale_adds_no_rounding_to_a_bias_gradient(dtype, options):
    query, key, value = draw(n=2, d=8, dtype=dtype)
    primals = [query, key, value, normal((2, 2, 64, 64), dtype)]
    d_out = uneven_cotangent(query.shape, dtype)
    step = training_step(**options, **FROM_CUDNN, implementation="cudnn")
    out, *actual = map(np.float32, step(primals, d_out))

    exact = exact_given_output(out, primals, d_out, options)
    dq, dk, _, dbias = (
        np.linalg.norm(x - y) / np.linalg.norm(np.float32(y.astype(dtype)) - y)
        for x, y in zip(actual, exact, strict=True)
    )
    # A second rounding would make it about 1.4.
    assert dbias <= 1.1
    # They carry three roundings, which add up to no more than this.
    assert max(dq, dk) <= 3


def test_cudnns_shared_bias_gradient_has_only_the_errors_of_three_roundings():
    """Of the output, of each head's term and of their sum. On these inputs they add up to 2.07
    times plain attention's worst error, so each entry is held to what they can explain."""
    query, key, value = draw(b=(), t=63, n=2, d=8, seed=96)
    bias = normal((1, 63, 63))
    bias[~random_mask(bias.shape, seed=1)] = 1
    options = {"local_window_size": (0, 95), "dropout_rate": 0.5}
    options["dropout_mask"] = random_mask((2, 1, 63))
    d_out = uneven_cotangent(query.shape, query.dtype)
    step = training_step(**options, **FROM_CUDNN, implementation="cudnn")
    out, *_, actual = map(np.float32, step([query, key, value, bias], d_out))

    per_head = query, key, value, np.repeat(bias, 2, axis=0)
    *_, terms = exact_given_output(out, per_head, d_out, options)
    total = terms.sum(axis=0)
    assert (abs(actual - total) <= 2**-8 * (abs(terms).sum(axis=0) + abs(total)) + 1e-5).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_rounded_output_explains_the_gradients_beside_a_dominant_key(dtype):
    """That rounding takes them far past the usual bound. What is left is three more roundings."""
    primals, options = draw(s=2, dtype=dtype), {"bias": np.float32([[6, 0]])}
    d_out = uneven_cotangent(primals[0].shape, dtype)
    step = training_step(implementation="cudnn")
    out, *actual = map(np.float32, step(primals, d_out, **options))
    exact = exact_given_output(out, [*primals, options["bias"]], d_out, options)
    for x, y in zip(actual, exact[:3], strict=True):
        assert np.linalg.norm(x - y) <= 3 * np.linalg.norm(np.float32(y.astype(dtype)) - y)


def test_a_float16_bias_gradient_of_one_row_with_its_logsumexp(implementation):
    """With the scale's rounding, its worst entry has 2.29 times plain attention's error."""
    bias = normal((6, 56, 56), np.float32)
    bias[~random_mask(bias.shape, seed=1)] = 1
    check(
        *draw(b=(), t=56, n=6, k=2, d=251, dtype=jnp.float16, seed=55),
        bias,
        mask=random_mask((6, 1, 56), 0.02, 55),
        is_causal=True,
        causal_alignment="bottom_right",
        local_window_size=(None, 150),
        query_seq_lengths=np.int32(1),
        key_value_seq_lengths=np.int32(59),
        scale=0.05,
        return_residual=True,
        deterministic_grad=True,
        implementation=implementation,
    )


def test_a_single_query_with_a_single_head():
    """cuDNN 9.27 crashes while planning its backward pass."""
    check(*draw(b=1, t=1, s=9, n=1), implementation="cudnn")
