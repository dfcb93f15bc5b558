"""Draws inputs, and holds a function's outputs and gradients against the oracle's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from tests.support import oracle

# The error of plain 16-bit attention is itself random, and a small array samples it poorly. It is
# taken as the worst of these rounding grids, which all have the same precision.
_GRIDS = (1.0, 1.13, 1.37, 1.71)
# How many samples of that error a drawn case takes at least, over all grids.
_SAMPLES = 64
# What float32 arithmetic may add, relative to an array's largest entry.
_NOISE = {2: 2e-6, 4: 2e-5}
# With a single key the gradients of the scores cancel. The oracle subtracts a number from itself
# there, while fused attention subtracts two float32 sums, and such residues add up over rows.
_CANCELLATION_NOISE = 5e-4
# Under this rate, dropout's rescaling rounds nothing. The gradients of a row that sees a single key
# then cancel exactly, also on cuDNN and under huge logits.
EXACT_RATE = 0.5
# Options that get a gradient. The oracle says what `learned` is.
_EXTRAS = "sinks", "learned"


def normal(shape, dtype=jnp.bfloat16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def random_mask(shape, kept=0.7, seed=0):
    return np.random.default_rng(seed).random(shape) < kept


def draw(b=2, t=64, s=None, n=4, k=None, d=64, dv=None, dtype=jnp.bfloat16, seed=0):
    """Query, key and value as NumPy arrays. `b` may be a tuple of batch dimensions."""
    batch = b if isinstance(b, tuple) else (b,)
    s, k, dv = (t if s is None else s), k or n, dv or d
    shapes = (t, n, d), (s, k, d), (s, k, dv)
    return [normal((*batch, *shape), dtype, 3 * seed + i) for i, shape in enumerate(shapes)]


def uneven_cotangent(shape, dtype):
    """Rows of very different weight, so that a gradient in the wrong row cannot hide."""
    weights = 2.0 ** np.random.default_rng(1).integers(-2, 3, (*shape[:-1], 1))
    return (normal(shape, np.float32, 7) * weights).astype(dtype)


def attention_with(implementation, **options):
    return functools.partial(fmha.dot_product_attention, implementation=implementation, **options)


def split_options(options):
    """Arrays travel as run-time data; the rest is static."""
    kinds = np.ndarray | np.generic | jax.Array
    arrays = {
        name: x
        for name, x in options.items()
        if isinstance(x[0] if isinstance(x, tuple) else x, kinds)
        or (name == "segment_ids" and x is not None)
    }
    return arrays, {name: x for name, x in options.items() if name not in arrays}


def _round(x, grid, dtype):
    """To the precision of `dtype`, whatever its range."""
    dropped = 23 - jnp.finfo(dtype).nmant
    bits = (np.asarray(x, np.float32) * np.float32(grid)).view(np.uint32)
    bits = (bits + np.uint32(1 << dropped >> 1)) >> dropped << dropped
    return bits.view(np.float32) / np.float32(grid)


def _enough_grids(array, lse):
    """An entry is a sample, but those of one row share their roundings. Most cases need no more."""
    samples = max(min(array.size, np.isfinite(lse).sum()), 1)
    more = max(_SAMPLES // samples - len(_GRIDS), 0)
    return *_GRIDS, *(2 ** ((i + 0.5) / more) for i in range(more))


def assert_close(name, dtype, actual, exact, plain):
    """Twice the error of plain attention in the same dtype, both on average and at the worst.

    `plain` yields that result for each grid. More grids only raise the bound, so they are taken
    only until it holds.
    """
    noise = _NOISE[min(dtype.itemsize, 4)] if exact.any() else _CANCELLATION_NOISE
    actual = np.asarray(actual, np.float64)
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, not {exact.shape}"
    finite = np.isfinite(exact)
    assert not np.isnan(exact).any(), f"{name}: the oracle gives NaN"
    np.testing.assert_array_equal(actual[~finite], exact[~finite], err_msg=name)
    assert np.isfinite(actual[finite]).all(), f"{name} is not finite"
    if not finite.any():
        return
    exact = exact[finite].astype(np.float64)
    # A logsumexp near -1e9 would otherwise set the scale for the whole array.
    unit = np.maximum(np.abs(exact), 1) if name == "lse" else max(np.abs(exact).max(), 1)

    def errors(x):
        difference = (x[finite] - exact) / unit
        return np.array([np.sqrt(np.mean(difference**2)), abs(difference).max()])

    error, usual = errors(actual), np.zeros(2)
    for one in plain:
        usual = np.maximum(usual, errors(one))
        if (error <= 2 * usual + noise).all():
            return
    raise AssertionError(f"{name}: rms and max error {error}, against {usual} for plain attention")


def _padding(tokens, options, side):
    """True for the tokens of [..., length, heads, size] that are padding."""
    lengths = options.get(f"{side}_seq_lengths")
    positions = np.arange(tokens.shape[-3])
    padded = positions >= (len(positions) if lengths is None else np.asarray(lengths)[..., None])
    if (ids := options.get("segment_ids")) is not None:
        padded = padded | ((ids[side != "query"] if isinstance(ids, tuple) else ids) < 0)
    if side != "query" and isinstance(mask := options.get("mask"), np.ndarray):
        padded = padded | ~mask.reshape((1,) * (tokens.ndim - mask.ndim) + mask.shape).any((-3, -2))
    return np.broadcast_to(padded[..., None, None], tokens.shape)


def with_nan_padding(tokens, options, side):
    return np.where(_padding(tokens, options, side), np.nan, tokens).astype(tokens.dtype)


def spoil_primals(primals, options):
    """With NaN in the padding of the query, key and value."""
    sides = "query", "key_value", "key_value"
    tokens = [with_nan_padding(x, options, side) for x, side in zip(primals, sides, strict=False)]
    return *tokens, *primals[3:]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@functools.partial(jax.jit, static_argnums=0)
def _with_gradients(function, primals, cotangents, arrays):
    def call(primals, extras):
        return as_tuple(function(*primals, **arrays | extras))

    outputs, pull_back = jax.vjp(call, primals, {x: arrays[x] for x in _EXTRAS if x in arrays})
    gradients, extras = pull_back(cotangents)
    return *outputs, *gradients, *(extras[name] for name in _EXTRAS if name in extras)


def _output_for_gradients(out, run, primals, options, arrays):
    """What the backward pass reads. Sinks rescale the kernel's output without rounding it again."""
    if "sinks" not in arrays:
        return out
    # Sinks without weight leave the kernel's output as it is.
    own, *_ = run(arrays | {"sinks": np.full_like(arrays["sinks"], -1e30)})
    _, lse, *_ = oracle.attention(primals, [np.zeros_like(out)], options)
    sinks = np.float32(arrays["sinks"])
    of_keys = -np.expm1(np.minimum(sinks - lse, 0))
    return np.float32(own) * of_keys[..., None]


def check_function(
    function,
    primals,
    options,
    arrays=None,
    *,
    plain_form=None,
    spoil=None,
    error_cap=None,
    more_grids=False,
):
    """Compares `function(*primals, **arrays)` and its gradients with the oracle under `options`.

    `plain_form` maps the primals to the oracle's, if they differ. Returns the results by name.

    `more_grids` is for inputs that nobody chose, where a small array needs them for its bound.
    """
    dtype, with_lse = primals[0].dtype, options.get("return_residual", False)
    wide = [np.asarray(x, np.float32) for x in primals]
    plain_primals, to_primals = jax.vjp(plain_form, *wide) if plain_form else (wide, None)
    given_count = len(plain_primals)
    if options.get("bias") is not None:
        plain_primals = [*plain_primals, options["bias"]]

    extras = {name: arrays[name] for name in _EXTRAS if name in (arrays or {})}
    rows = plain_primals[0].shape[:-1]
    d_out = uneven_cotangent((*rows, plain_primals[2].shape[-1]), dtype)
    cotangents = (d_out, *[normal(rows, np.float32, 8)] * with_lse)

    given = spoil(primals, cotangents) if spoil else (primals, cotangents)

    def run(arrays):
        return jax.device_get(_with_gradients(function, *given, arrays))

    actual = run(arrays or {})

    @functools.cache
    def output_read():
        return _output_for_gradients(actual[0], run, plain_primals, options, arrays or {})

    @functools.cache
    def reference(grid, from_output):
        rounded = functools.partial(_round, grid=grid, dtype=dtype) if grid else lambda x: x
        out, lse, *gradients = oracle.attention(plain_primals, cotangents, options, rounded)
        if from_output:
            gradients = exact_given_output(
                output_read(), plain_primals, d_out, options, *cotangents[1:], rounded=rounded
            )
        gradients, others = gradients[:given_count], gradients[len(plain_primals) :]
        if to_primals:
            gradients = map(rounded, jax.device_get(to_primals(tuple(gradients))))
        gradients = [*gradients]
        if grid and primals[3:] and jnp.finfo(primals[3].dtype).nmant < jnp.finfo(dtype).nmant:
            # Plain attention too would give a bias's gradient in the bias's dtype.
            gradients[3] = _round(gradients[3], grid, primals[3].dtype)
        return out, *[lse] * with_lse, *gradients, *(others if extras else ())

    exact_lse = oracle.attention(plain_primals, cotangents, options)[1] if more_grids else None

    def compare(name, index, from_output=False):
        grids = _enough_grids(actual[index], exact_lse) if more_grids else _GRIDS
        plain = (reference(grid, from_output)[index] for grid in grids)
        assert_close(name, dtype, actual[index], reference(None, from_output)[index], plain)

    names = ["out", *["lse"] * with_lse, *["dq", "dk", "dv", "dbias"][: len(primals)], *extras]
    columns = names, (*cotangents, *primals, *extras.values()), actual, reference(None, False)
    for index, (name, like, *values) in enumerate(zip(*columns, strict=True)):
        assert values[0].dtype == like.dtype, f"{name}: dtype {values[0].dtype}, not {like.dtype}"
        try:
            compare(name, index)
        except AssertionError:
            # Only where cuDNN is asked for does a backward pass read the rounded output alone.
            is_cudnn = more_grids and options.get("implementation") == "cudnn"
            if not is_cudnn or name in ("out", "lse"):
                raise
            compare(f"{name}, given the output", index, True)
        if error_cap and name != "lse":
            error = np.linalg.norm(np.float32(values[0]) - values[1]) / np.linalg.norm(values[1])
            assert error < error_cap, f"{name}: relative error {error:.3g}"
    return dict(zip(names, actual, strict=True))


def check_forward(actual, primals, options):
    """Holds an output, and its logsumexp if that follows, against the oracle's."""
    dtype, cotangents = primals[0].dtype, [np.zeros(actual[0].shape, np.float32)]
    exact = oracle.attention(primals, cotangents, options)

    @functools.cache
    def plain(grid):
        rounded = functools.partial(_round, grid=grid, dtype=dtype)
        return oracle.attention(primals, cotangents, options, rounded)

    assert actual[0].dtype == dtype
    for index, name in enumerate(("out", "lse")[: len(actual)]):
        assert_close(name, dtype, actual[index], exact[index], (plain(x)[index] for x in _GRIDS))
    has_no_keys = oracle.attention(primals, cotangents, options | {"sinks": None})[1] == -np.inf
    assert not np.asarray(actual[0])[has_no_keys].any(), "a row without keys is not zero"


def check_derived(name, actual, dtype, of_oracle):
    """Holds an array against `of_oracle(rounded)`, which hands `rounded` on to the oracle."""
    plain = (of_oracle(functools.partial(_round, grid=x, dtype=dtype)) for x in _GRIDS)
    assert_close(name, dtype, actual, of_oracle(lambda x: x), plain)


def exact_given_output(out, primals, d_out, options, d_lse=0, rounded=lambda x: x):
    """The oracle's gradients as `implementation="cudnn"` takes them, from this rounded output.

    With `rounded` they also carry the roundings of plain 16-bit attention.
    """
    exact_out, *_ = oracle.attention(primals, [d_out], options)
    # The output's rounding shifts a row's gradients as a cotangent of its logsumexp would.
    shift = ((exact_out - np.float32(out)) * np.float32(d_out)).sum(axis=-1)
    gradients = list(oracle.attention(primals, [d_out, d_lse + shift], options, rounded)[2:])
    if primals[3:] and primals[3].shape[-1] == 1:
        # A bias that is constant along the keys gets its gradient from the logsumexp's cotangent
        # and the sinks, not from the scores. So the shift reaches it only through the sinks.
        shape = primals[3].shape
        by_row = shift.mT[..., None].sum(axis=tuple(range(shift.ndim + 1 - len(shape))))
        shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
        gradients[3] = gradients[3] - by_row.sum(axis=shared, keepdims=True)
    return gradients


def drawn_dropout_mask(function, primals, arrays):
    """Reads the mask off the output, with equal scores and one-hot values: [..., N, T, S]."""
    query, key, value, *bias = primals
    keys, width = value.shape[-3], value.shape[-1]
    level = {"bias": np.zeros_like(arrays["bias"])} if "bias" in arrays else {}
    jitted, columns = jax.jit(function), []
    for first in range(0, keys, width):
        one_hot = np.broadcast_to(np.eye(keys, width, -first)[:, None], value.shape)
        probe = np.zeros_like(query), key, one_hot.astype(value.dtype), *map(np.zeros_like, bias)
        columns.append(np.asarray(as_tuple(jitted(*probe, **arrays | level))[0]) > 0)
    return np.concatenate(columns, axis=-1)[..., :keys].swapaxes(-2, -3)


def check_inference(*primals, **options):
    """Runs the forward pass alone, with NaN in all padding."""
    arrays, static = split_options(options)
    function = functools.partial(fmha.dot_product_attention, **static)
    if "dropout_rng" in options:
        options["dropout_mask"] = drawn_dropout_mask(function, primals, arrays)
    actual = as_tuple(jax.jit(function)(*spoil_primals(primals, options), **arrays))
    assert len(actual) == 1 + options.get("return_residual", False)
    check_forward(actual, [*primals, *[options.get("bias")] * ("bias" in options)], options)


def _with_learned(*primals, attention, score_mod, learned, **options):
    return attention(*primals, score_mod=score_mod(learned), **options)


def check(
    query,
    key,
    value,
    bias=None,
    *,
    attention=fmha.dot_product_attention,
    bias_grad=True,
    error_cap=None,
    more_grids=False,
    **options,
):
    """Runs `attention` forward and backward, with NaN in all padding.

    With implementation="cudnn" the call raises unless cuDNN serves both passes.
    """
    primals = query, key, value
    if bias is not None and bias_grad:
        primals += (bias,)
    elif bias is not None:
        options["bias"] = bias

    def spoil(primals, cotangents):
        d_out = with_nan_padding(cotangents[0], options, "query")
        return spoil_primals(primals, options), (d_out, *cotangents[1:])

    arrays, static = split_options(options)
    function = functools.partial(_with_learned if "learned" in arrays else attention, **static)
    if "learned" in arrays:
        function = functools.partial(function, attention=attention)
    if "dropout_rng" in options:
        options["dropout_mask"] = drawn_dropout_mask(function, primals, arrays)
    results = check_function(
        function,
        primals,
        options,
        arrays,
        spoil=spoil,
        error_cap=error_cap,
        more_grids=more_grids,
    )
    for name, side in {"out": "query", "dq": "query", "dk": "key_value", "dv": "key_value"}.items():
        padded = results[name][_padding(results[name], options, side)]
        assert not padded.any(), f"{name} is not zero in the padding"
    return results
