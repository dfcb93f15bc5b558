"""Attention whose mask replaces logits by a finite number, as Flax's and many models' masks do.

That equals a true mask until all of a row's kept logits are as low as the fill, from a bias such as
left padding or from very large products. The masked keys then get weight too. The logsumexp shows
which rows those are, and they are computed again in plain JAX, in a branch that runs only if there
are any.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, mlir
from jax.tree_util import Partial

from jax_cudnn_fmha._api.attention import DEFAULTS, dot_product_attention
from jax_cudnn_fmha._api.operands import make_operands, make_sinks, with_traced_scale
from jax_cudnn_fmha._api.options import make_config
from jax_cudnn_fmha._core.jaxprs import trace_without_constants
from jax_cudnn_fmha._core.problem import Config, Operands, stats_dtype, wide_dtype
from jax_cudnn_fmha._core.visibility import indices, real_tokens, visible
from jax_cudnn_fmha._ops.defining import define, nonzero, partial_jvp
from jax_cudnn_fmha._ops.manual_axes import vary_together

# A logit this far below the logsumexp has no weight that float32 could show.
NEGLIGIBLE = 30.0
_ROWS_AT_ONCE = 128


# Gives one row's logits [..., N, S], masked keys included. It takes the logits without any mask,
# which keys are kept, the row's index, and that row of `FiniteFill.logits`.
Rule = Callable[[Array, Array, Array, Any], Array]


def replacing(logits: Array, keep: Array, _: Array, fill: Array) -> Array:
    return jnp.where(keep, logits, fill)


def adding(logits: Array, keep: Array, _: Array, fill: Array) -> Array:
    return jnp.where(keep, logits, logits + fill)


class FiniteFill(NamedTuple):
    # The logits of masked keys, or a pytree that another rule makes them from. Each array
    # broadcasts to [..., N, T, S].
    logits: Any
    # Whether masked keys are cleared again after the softmax.
    masks_weights: bool = False
    # Otherwise a row without keys stays 0, for a caller that has a faster way to fill it.
    covers_empty_rows: bool = False
    rule: Rule = replacing


def _kept(config: Config, mask_mod: Any, operands: Operands, rows: Array) -> Array:
    """[..., N or 1, rows, S]: by everything but the mask array."""
    keep = _kept_by_options(config, operands, rows)
    if mask_mod is None:
        return keep
    batch, (_, _, s, n, *_) = operands.query.shape[:-3], operands.sizes
    places = jnp.ix_(indices(math.prod(batch)), indices(n), rows, indices(s))
    return keep & jnp.vectorize(mask_mod)(*places).reshape(*batch, n, len(rows), s)


def _kept_by_options(config: Config, operands: Operands, rows: Array) -> Array:
    batch = operands.query.shape[:-3]
    if operands.window is not None:
        operands = operands._replace(window=operands.window.reshape(1, 2))
    if operands.q_lengths is None or operands.kv_lengths is None:
        batch = (1,) * len(batch)
    else:
        lengths = operands.q_lengths.ravel(), operands.kv_lengths.ravel()
        operands = operands._replace(q_lengths=lengths[0], kv_lengths=lengths[1])
    keep = visible(config, operands, rows, indices(operands.sizes.s))
    keep = keep.reshape(*batch, *keep.shape[1:])
    if operands.q_segments is None or operands.kv_segments is None:
        return keep
    ids = operands.q_segments[..., rows][..., None, :, None]
    return keep & (ids == operands.kv_segments[..., None, None, :]) & (ids >= 0)


def _modified(score_mod: Any, scores: Array, row: Array) -> Array:
    """The scores are [..., N, S]."""
    flat = scores.reshape(-1, *scores.shape[-2:])
    batch, head, key = (lax.broadcasted_iota(jnp.int32, flat.shape, axis) for axis in range(3))
    modified = jnp.vectorize(score_mod)(flat, batch, head, jnp.full_like(key, row), key)
    return modified.astype(scores.dtype).reshape(scores.shape)


def _softmax(scores: Array, sinks: Array | None) -> Array:
    """The scores are [..., N, S]. A row of -inf gives zeros."""
    keys = scores.shape[-1]
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks.astype(scores.dtype)[:, None], (*scores.shape[:-1], 1))
        # An infinite sink takes all the weight.
        scores = jnp.concatenate([scores, jnp.minimum(sinks, jnp.finfo(sinks.dtype).max)], -1)
    counts = scores != -jnp.inf
    return jax.nn.softmax(jnp.where(counts, scores, 0), where=counts)[..., :keys]


class _Settings(NamedTuple):
    config: Config
    rule: Rule
    masks_weights: bool
    covers_empty_rows: bool


class _Inputs(NamedTuple):
    """All arrays that the rare branch reads. A modifier that is a pytree shows those it holds."""

    operands: Operands
    fill_logits: Any
    sinks: Array | None
    score_mod: Partial | None
    mask_mod: Partial | None


def _plain_attention(settings: _Settings, inputs: _Inputs) -> Array:
    """In linear memory."""
    config, (operands, fill_logits, sinks, score_mod, mask_mod) = settings.config, inputs
    wide, sizes = stats_dtype(operands), operands.sizes
    real = real_tokens(operands.kv_lengths, operands.kv_segments, operands.key.shape[:-2])
    key, value = (jnp.where(real[..., None, None], x, 0) for x in (operands.key, operands.value))
    over_scores = {"bias": operands.bias, "mask": operands.mask, "dropout": operands.dropout_mask}
    given = {name: x for name, x in over_scores.items() if x is not None}
    arrays, tree = jax.tree.flatten(given | {"fill": fill_logits})
    by_row = [None if x.shape[-2] == 1 else jnp.moveaxis(x, -2, 0) for x in arrays]

    def product(subscripts: str, heads: Array, tokens: Array) -> Array:
        groups = heads.astype(tokens.dtype).reshape(*heads.shape[:-2], sizes.k, -1, heads.shape[-1])
        result = jnp.einsum(
            subscripts, groups, tokens, precision="highest", preferred_element_type=wide
        )
        return result.reshape(*heads.shape[:-1], -1)

    @jax.checkpoint
    def attend(of_row: tuple[Array, Array, list[Array | None]]) -> Array:
        row, query, own = of_row
        pairs = zip(arrays, own, strict=True)
        terms = jax.tree.unflatten(
            tree, [whole[..., 0, :] if x is None else x for whole, x in pairs]
        )
        keep = _kept(config, mask_mod, operands, row[None])[..., 0, :]
        keep &= terms.get("mask", True)
        scores = product("...kgd,...skd->...kgs", query, key) * config.scale
        scores *= 1 if operands.scale is None else operands.scale[..., None]
        if config.soft_cap is not None:
            scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
        if score_mod is not None:
            scores = _modified(score_mod, scores, row)
        if "bias" in terms:
            scores = scores + terms["bias"].astype(wide)
        scores = jnp.where(
            real[..., None, :], settings.rule(scores, keep, row, terms["fill"]), -jnp.inf
        )
        weights = _softmax(scores, sinks)
        if settings.masks_weights:
            weights = jnp.where(keep, weights, 0)
        if "dropout" in terms:
            weights = jnp.where(terms["dropout"], weights / (1 - config.dropout_rate), 0)
        return product("...kgs,...skd->...kgd", weights, value).astype(value.dtype)

    rows = indices(sizes.t), jnp.moveaxis(operands.query, -3, 0), by_row
    return jnp.moveaxis(lax.map(attend, rows, batch_size=min(_ROWS_AT_ONCE, sizes.t)), 0, -3)


# A `lax.cond` whose common branch pays nothing for the rare one. JAX's own derivative of `cond`
# fills a buffer for each array that the other branch reads, masks of T x S included, and keeps it
# for the backward pass. Its `vmap` runs both branches. This primitive transforms each branch by
# itself instead, so the rare one must be right also where it is not needed.
_Branch = Callable[[Sequence[Array]], Sequence[Array]]


def _branched(is_rare: Array, arrays: Sequence[Array], *branches: _Branch) -> list[Array]:
    """The rare branch comes first. Neither may close over tracers."""
    jaxpr = jax.make_jaxpr(lambda flag, xs: lax.cond(flag, *branches, xs))(is_rare, [*arrays])
    return _BRANCHED.bind(is_rare, *arrays, branches=branches, jaxpr=jaxpr)


def _branched_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[Array], list[Array]]:
    (is_rare, *arrays), moved = primals, nonzero(tangents[1:])
    count, places = len(arrays), [*moved]

    def pushed(branch: _Branch, inputs: Sequence[Array]) -> Sequence[Array]:
        changes = dict(zip(places, inputs[count:], strict=True))
        return partial_jvp(branch, inputs[:count], [*map(changes.get, range(count))])[1]

    branches = (functools.partial(pushed, branch) for branch in params["branches"])
    results = _BRANCHED.bind(*primals, **params)
    return results, _branched(is_rare, [*arrays, *moved.values()], *branches)


def _branched_transpose(
    cotangents: Sequence[Any], is_rare: Array, *arrays: Any, **params: Any
) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}
    places = [i for i in range(len(arrays)) if i not in linear]

    def pulled(branch: _Branch, inputs: Sequence[Array]) -> Sequence[Array]:
        known = dict(zip(places, inputs, strict=False))
        zeros = {i: ad.instantiate_zeros(ad.Zero(aval)) for i, aval in linear.items()}
        _, pull = jax.vjp(lambda xs: branch([x for _, x in sorted((known | xs).items())]), zeros)
        return [*pull(inputs[len(places) :])[0].values()]

    inputs = [*(arrays[i] for i in places), *map(ad.instantiate_zeros, cotangents)]
    results = _branched(
        is_rare, inputs, *(functools.partial(pulled, x) for x in params["branches"])
    )
    return [None, *map(dict(zip(linear, results, strict=True)).get, range(len(arrays)))]


def _branched_batch(
    arrays: Sequence[Array], mapped_axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[i] for x, i in zip(arrays, mapped_axes, strict=True) if i is not None)
    branches = (jax.vmap(x, ([*mapped_axes[1:]],), axis_size=size) for x in params["branches"])
    results = _branched(arrays[0].any(), arrays[1:], *branches)
    return results, [0] * len(results)


def _branched_lower(_: str, context: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(params["jaxpr"]), multiple_results=True)(context, *values)


_BRANCHED = define(
    "fmha_rare_branch",
    ("branches", "jaxpr"),
    _branched_jvp,
    lambda *_, **params: params["jaxpr"].out_avals,
    _branched_batch,
    _branched_lower,
)
ad.primitive_transposes[_BRANCHED] = _branched_transpose


def _rarely(is_rare: Array, change: Callable[[Array], Array], array: Array) -> Array:
    """`change(array)` if `is_rare`, and otherwise the array."""
    jaxpr, captures = trace_without_constants(change, array)
    rare = jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))
    return _branched(is_rare, [array, *captures], lambda xs: rare(*xs), lambda xs: xs[:1])[0]


def _in_auto_axes(function: Callable[..., Array], like: Array) -> Callable[..., Array]:
    """Work on single rows cannot run along an explicitly sharded axis. `like` types the result."""
    sharding = jax.typeof(like).sharding
    axes = sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding) if axes else function


def _with_keys(config: Config, inputs: _Inputs, low: Array) -> Array:
    """Those of the low rows that keep any key."""
    operands = inputs.operands
    keep = _kept(config, inputs.mask_mod, operands, indices(operands.sizes.t))
    keep = keep if operands.mask is None else keep & operands.mask
    return low & keep.any(axis=-1).swapaxes(-1, -2)


def _with_low_rows(settings: _Settings, inputs: _Inputs, low: Array, out: Array) -> Array:
    # Other rows may be padding that holds NaN.
    own = inputs.operands._replace(query=jnp.where(low[..., None], inputs.operands.query, 0))
    return jnp.where(low[..., None], _plain_attention(settings, inputs._replace(operands=own)), out)


def _corrected(settings: _Settings, inputs: _Inputs, low: Array, out: Array) -> Array:
    if not settings.covers_empty_rows:
        low = _in_auto_axes(functools.partial(_with_keys, settings.config), low)(inputs, low)
    # In a shard_map, only some devices may take the branch. A sum of gradients in it would hang.
    *varying, low, out = vary_together(*inputs, low, out)
    rare = _in_auto_axes(functools.partial(_with_low_rows, settings), out)
    return _rarely(low.any(), functools.partial(rare, _Inputs(*varying), low), out)


_corrected_once = jax.jit(_corrected, static_argnums=0)


def _as_pytree(function: Any) -> Partial | None:
    return function if isinstance(function, Partial | None) else Partial(function)


def may_get_weight(logit: Array | float, lse: Array) -> Array:
    """Whether a key with at most this logit would show in a row with this logsumexp."""
    # The factor allows for the rounding of a huge logsumexp.
    return lse.astype(jnp.result_type(logit)) <= logit * (1 - 1e-6) + NEGLIGIBLE


def recomputed(arguments: Mapping[str, Any], fill: FiniteFill, low: Array, out: Array) -> Array:
    """The fused call's output, with the fill applied in the rows where `low`, [..., T, N], holds.

    Takes `dot_product_attention`'s arguments by name.
    """
    arguments = DEFAULTS | dict(arguments)
    operands = with_traced_scale(make_operands(arguments), arguments["scale"])
    if 0 in (*out.shape, operands.sizes.s):
        return out
    config = make_config(arguments, operands)
    settings = _Settings(config, fill.rule, fill.masks_weights, fill.covers_empty_rows)
    logits = jax.tree.map(lambda x: lax.broadcast_to_rank(x, out.ndim), fill.logits)
    mods = [_as_pytree(arguments[name]) for name in ("score_mod", "mask_mod")]
    # A modifier or another rule may close over tracers, so it cannot be a key of jit's cache.
    is_static = not any(mods) and fill.rule in (replacing, adding)
    correct = _corrected_once if is_static else _corrected
    inputs = _Inputs(operands, logits, make_sinks(arguments, operands), *mods)
    return correct(settings, inputs, low, out)


def attend_with_fill(arguments: Mapping[str, Any], fill: FiniteFill) -> Array:
    """Takes `dot_product_attention`'s arguments by name, and a fill that replaces logits."""
    out, lse = dot_product_attention(**{**arguments, "return_residual": True})
    logits = lax.broadcast_to_rank(jnp.asarray(fill.logits, wide_dtype(out.dtype)), out.ndim)
    highest = lax.stop_gradient(logits).max(axis=-1, initial=-jnp.inf).swapaxes(-1, -2)
    low = may_get_weight(highest, lax.stop_gradient(lse))
    return recomputed(arguments, fill._replace(logits=logits), low, out)
