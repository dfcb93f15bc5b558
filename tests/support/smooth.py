"""Naive attention in plain JAX, as the oracle for every derivative. It runs on the CPU."""

import contextlib
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from tests.support import compare, oracle
from tests.support.settings import lenient

DIFFERENTIATED = "query", "key", "value", "bias", "sinks", "learned", "learned_scale"
# By norm. The first derivatives of plain 16-bit attention are about half as far off.
TOLERANCES = {"bfloat16": 1.2e-2, "float16": 1.5e-3, "float32": 2e-5}


def attention(primals, options, rounded=lambda x: x, rounds_scores=False):
    """Takes the differentiated arrays by name, and returns the output and the logsumexp.

    `rounded` gets the operands of the products. With `rounds_scores`, also dS.
    """
    query, key, value = (primals[name].swapaxes(-2, -3) for name in DIFFERENTIATED[:3])
    *batch, n, t, d = query.shape
    key, value = (jnp.repeat(x, n // x.shape[-3], axis=-3) for x in (key, value))
    s = key.shape[-2]
    keep = oracle.keep_mask(batch, t, s, options)
    if options.get("mask") is not None:
        keep = keep & options["mask"]

    scale = primals.get("learned_scale", options.get("scale"))
    scores = query @ key.mT
    if rounds_scores:
        scores = jax.lax.stop_gradient(scores) + rounded(scores - jax.lax.stop_gradient(scores))
    scores *= d**-0.5 if scale is None else scale
    if (cap := options.get("logits_soft_cap")) is not None:
        scores = cap * jnp.tanh(scores / cap)
    if (score_mod := options.get("score_mod")) is not None:
        score_mod = score_mod(primals["learned"]) if "learned" in primals else score_mod
        example, *places = np.ix_(*(np.arange(x) for x in (np.prod(batch, dtype=int), n, t, s)))
        places = example.reshape(*batch, 1, 1, 1), *(x[0] for x in places)
        scores = jnp.broadcast_to(score_mod(scores, *map(jnp.int32, places)), scores.shape)
    scores = scores + primals.get("bias", 0)
    scores = jnp.where(keep & (scores != -jnp.inf), scores, -jnp.inf)
    sinks = primals.get("sinks", jnp.full(n, -jnp.inf))[:, None, None]
    sinks = jnp.where(oracle.real_rows(batch, t, options), sinks, -jnp.inf)
    live = (scores != -jnp.inf).any(axis=-1, keepdims=True) | (sinks != -jnp.inf)
    logits = jnp.concatenate([scores, jnp.where(live, sinks, 0)], axis=-1)
    peak = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    total = jnp.exp(logits - peak).sum(axis=-1, keepdims=True)
    kept = options.get("dropout_mask", True) / (1 - options.get("dropout_rate", 0))
    out = rounded(rounded(jnp.exp(scores - peak) / total * kept) @ value)
    lse = jnp.where(live, peak + jnp.log(total), -jnp.inf)[..., 0]
    return out.swapaxes(-2, -3), lse.mT


@contextlib.contextmanager
def on_the_cpu():
    with lenient(), jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
        yield


def like(tree, seed):
    """Normal numbers."""
    leaves, structure = jax.tree.flatten(tree)
    drawn = (compare.normal(x.shape, x.dtype, 9 * seed + i) for i, x in enumerate(leaves, 50))
    return jax.tree.unflatten(structure, [*drawn])


def _with_nan_padding(arrays, options):
    tokens = compare.spoil_primals([arrays[name] for name in DIFFERENTIATED[:3]], options)
    return arrays | dict(zip(DIFFERENTIATED, tokens, strict=False))


def relative_errors(actual, exact, floor=0.0):
    """By norm. `floor` is the least root mean square that an array counts as having."""

    def error(ours, right):
        ours, right = np.float64(ours), np.float64(right)
        assert ours.shape == right.shape and not np.isnan(right).any()
        is_finite = np.isfinite(right)
        np.testing.assert_array_equal(ours[~is_finite], right[~is_finite])
        size = max(np.linalg.norm(right[is_finite]), floor * is_finite.sum() ** 0.5, 1e-300)
        return float(np.linalg.norm(ours[is_finite] - right[is_finite]) / size)

    return jax.tree.map(error, actual, exact)


def check_derivative(
    derivative,
    query,
    key,
    value,
    *,
    function=fmha.dot_product_attention,
    tolerance=None,
    floor=0.0,
    in_float64=False,
    like_unfused=False,
    **options,
):
    """Compares `derivative(f, primals, direction, cotangents)` for ours and for the oracle.

    The padding of the primals and of the direction holds NaN. Returns the errors. With
    `like_unfused`, the tolerance is 1%, or twice the error that `jax.nn` has on tensor cores.
    """
    primals = {"query": query, "key": key, "value": value}
    primals |= {name: options.pop(name) for name in DIFFERENTIATED[3:] if name in options}
    arrays, static = compare.split_options(options)
    count = 1 + options.get("return_residual", False)

    def ours(primals, arrays):
        given = {name: x for name, x in primals.items() if name in ("bias", "sinks")}
        if "learned_scale" in primals:
            given["scale"] = primals["learned_scale"]
        if "learned" in primals:
            given["score_mod"] = options["score_mod"](jax.tree.map(jnp.asarray, primals["learned"]))
        tokens = (primals[name] for name in DIFFERENTIATED[:3])
        return compare.as_tuple(function(*tokens, **static | arrays | given))

    if "dropout_rng" in options:
        level = {name: np.zeros_like(x) for name, x in primals.items() if name == "bias"}

        def probe(*tokens, **arrays):
            return ours(primals | level | dict(zip(DIFFERENTIATED, tokens, strict=False)), arrays)

        options["dropout_mask"] = compare.drawn_dropout_mask(probe, (query, key, value), arrays)

    if (mask_mod := options.get("mask_mod")) is not None:
        *batch, t, n, _ = query.shape
        kept = oracle.kept_by(mask_mod, (*batch, n, t, key.shape[-3]))
        options["mask"] = kept & options.get("mask", True)

    out = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)
    cotangents = like((out, jax.ShapeDtypeStruct(query.shape[:-1], np.float32))[:count], 2)
    direction = like(primals, 1)
    spoiled = (_with_nan_padding(x, options) for x in (primals, direction))
    actual = jax.jit(lambda arrays, *xs: derivative(lambda x: ours(x, arrays), *xs))(
        arrays, *spoiled, cotangents
    )
    dtype = np.float64 if in_float64 else np.float32
    wide = jax.tree.map(lambda x: x.astype(dtype), (primals, direction, cotangents))

    def plain(*rounding):
        def f(x):
            return attention(x, options, *rounding)[:count]

        with on_the_cpu(), jax.enable_x64(in_float64):
            return jax.device_get(jax.jit(functools.partial(derivative, f))(*wide))

    exact = plain()
    errors = relative_errors(jax.device_get(actual), exact, floor)
    bounds = jax.tree.map(lambda _: tolerance or TOLERANCES[query.dtype.name], errors)
    if like_unfused:
        bits = {"exponent_bits": 8, "mantissa_bits": jnp.finfo(query.dtype).nmant}
        unfused = plain(functools.partial(jax.lax.reduce_precision, **bits), derivative is vjp)
        bounds = jax.tree.map(lambda x: max(2 * x, 0.01), relative_errors(unfused, exact, floor))
    assert jax.tree.all(jax.tree.map(operator.lt, errors, bounds)), (errors, bounds)
    return errors


def _dot(first, second):
    products = jax.tree.map(lambda x, y: (x.astype("f") * y.astype("f")).sum(), first, second)
    return sum(jax.tree.leaves(products))


def jvp(f, x, direction, _):
    return jax.jvp(f, (x,), (direction,))


def vjp(f, x, _, cotangents):
    results, pull_back = jax.vjp(f, x)
    return results, pull_back(cotangents)[0]


def jvp_of_grad(f, x, direction, cotangents):
    return jax.jvp(lambda x: jax.vjp(f, x)[1](cotangents), (x,), (direction,))[1]


def grad_of_jvp(f, x, direction, cotangents):
    """Through the tangent and the result, to the point and the direction."""
    _, pull_back = jax.vjp(lambda x, y: jax.jvp(f, (x,), (y,)), x, direction)
    return pull_back((cotangents, cotangents))


def gradient_penalty(f, x, _, cotangents):
    def penalty(x, cotangents):
        gradients = jax.vjp(f, x)[1](cotangents)
        return _dot(gradients, gradients)

    return jax.grad(penalty, (0, 1))(x, cotangents)


def jvp_of_jvp(f, x, direction, _):
    return jax.jvp(lambda x, y: jax.jvp(f, (x,), (y,))[1], (x, direction), (direction,) * 2)[1]
