"""Attention whose mask replaces logits by a finite number, as Flax's and many models' masks do.

That equals a true mask until a bias, such as left padding, pushes all of a row's kept logits as low
as the fill. The masked keys then get weight too. The logsumexp shows which rows those are, and they
are computed again in plain JAX, in a branch that runs only if there are any.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.attention import DEFAULTS, dot_product_attention
from jax_cudnn_fmha._api.operands import make_operands, make_sinks, with_traced_scale
from jax_cudnn_fmha._api.options import make_config
from jax_cudnn_fmha._core.problem import Config, Operands, stats_dtype
from jax_cudnn_fmha._core.visibility import indices, visible

# A logit this far below the logsumexp has no weight that float32 could show.
_NEGLIGIBLE = 30.0
_ROWS_AT_ONCE = 128


class FiniteFill(NamedTuple):
    # The logits of masked keys. They broadcast to [..., N, T, S].
    logits: Any
    # Whether masked keys are cleared again after the softmax.
    masks_weights: bool = False
    # Otherwise a row without keys stays 0, for a caller that has a faster way to fill it.
    covers_empty_rows: bool = False


def real_tokens(lengths: Array | None, ids: Array | None, shape: tuple[int, ...]) -> Array:
    """[..., tokens], false for padding."""
    real = jnp.ones(shape, bool) if ids is None else ids >= 0
    if lengths is None:
        return real
    return real & (lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) < lengths[..., None])


class _Mods(NamedTuple):
    """The user's own functions."""

    score_mod: Any
    mask_mod: Any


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


def _plain_attention(
    config: Config,
    mods: _Mods,
    masks_weights: bool,
    operands: Operands,
    fill: Array,
    sinks: Array | None,
) -> Array:
    """In linear memory."""
    wide, sizes = stats_dtype(operands), operands.sizes
    real = real_tokens(operands.kv_lengths, operands.kv_segments, operands.key.shape[:-2])
    key, value = (jnp.where(real[..., None, None], x, 0) for x in (operands.key, operands.value))
    over_scores = {"bias": operands.bias, "mask": operands.mask, "dropout": operands.dropout_mask}
    given = {name: x for name, x in (over_scores | {"fill": fill}).items() if x is not None}
    shared = {name: x[..., 0, :] for name, x in given.items() if x.shape[-2] == 1}
    by_row = {name: jnp.moveaxis(x, -2, 0) for name, x in given.items() if name not in shared}

    def product(subscripts: str, heads: Array, tokens: Array) -> Array:
        groups = heads.astype(tokens.dtype).reshape(*heads.shape[:-2], sizes.k, -1, heads.shape[-1])
        result = jnp.einsum(
            subscripts, groups, tokens, precision="highest", preferred_element_type=wide
        )
        return result.reshape(*heads.shape[:-1], -1)

    @jax.checkpoint
    def attend(inputs: tuple[Array, Array, dict[str, Array]]) -> Array:
        row, query, own = inputs
        terms = shared | own
        keep = _kept(config, mods.mask_mod, operands, row[None])[..., 0, :] & terms.get(
            "mask", True
        )
        scores = product("...kgd,...skd->...kgs", query, key) * config.scale
        if config.soft_cap is not None:
            scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
        if mods.score_mod is not None:
            scores = _modified(mods.score_mod, scores, row)
        if "bias" in terms:
            scores = scores + terms["bias"].astype(wide)
        scores = jnp.where(real[..., None, :], jnp.where(keep, scores, terms["fill"]), -jnp.inf)
        weights = _softmax(scores, sinks)
        if masks_weights:
            weights = jnp.where(keep, weights, 0)
        if "dropout" in terms:
            weights = jnp.where(terms["dropout"], weights / (1 - config.dropout_rate), 0)
        return product("...kgs,...skd->...kgd", weights, value).astype(value.dtype)

    rows = indices(sizes.t), jnp.moveaxis(operands.query, -3, 0), by_row
    return jnp.moveaxis(lax.map(attend, rows, batch_size=min(_ROWS_AT_ONCE, sizes.t)), 0, -3)


class _Settings(NamedTuple):
    config: Config
    masks_weights: bool
    covers_empty_rows: bool


def _with_low_rows(
    settings: _Settings,
    mods: _Mods,
    operands: Operands,
    logits: Array,
    sinks: Array | None,
    out: Array,
    lse: Array,
) -> Array:
    config, masks_weights, covers_empty_rows = settings
    logits = logits.reshape((1,) * (out.ndim - logits.ndim) + logits.shape)
    highest = lax.stop_gradient(logits).max(axis=-1).swapaxes(-1, -2)
    # The factor allows for the rounding of a huge logsumexp.
    low = lse.astype(highest.dtype) <= highest * (1 - 1e-6) + _NEGLIGIBLE
    if not covers_empty_rows:
        keep = _kept(config, mods.mask_mod, operands, indices(operands.sizes.t))
        keep = keep if operands.mask is None else keep & operands.mask
        low &= keep.any(axis=-1).swapaxes(-1, -2)

    # Under the checkpoint, the common branch has no residuals of this one to fill with zeros.
    @jax.checkpoint
    def recomputed() -> Array:
        # Other rows may be padding that holds NaN.
        own = operands._replace(query=jnp.where(low[..., None], operands.query, 0))
        plain = _plain_attention(config, mods, masks_weights, own, logits, sinks)
        return jnp.where(low[..., None], plain, out)

    return lax.cond(low.any(), recomputed, lambda: out)


def _corrected(
    settings: _Settings,
    mods: _Mods,
    operands: Operands,
    logits: Array,
    sinks: Array | None,
    out: Array,
    lse: Array,
) -> Array:
    correct = functools.partial(_with_low_rows, settings, mods)
    sharding = jax.typeof(out).sharding
    # The loop over rows cannot run along an explicitly sharded axis.
    if axes := sharding.mesh.explicit_axes:
        correct = jax.sharding.auto_axes(correct, axes=axes, out_sharding=sharding)
    return correct(operands, logits, sinks, out, lse)


_corrected_once = jax.jit(_corrected, static_argnums=(0, 1))


def attend_with_fill(arguments: Mapping[str, Any], fill: FiniteFill) -> Array:
    """Takes `dot_product_attention`'s arguments by name."""
    out, lse = dot_product_attention(**{**arguments, "return_residual": True})
    arguments = DEFAULTS | dict(arguments)
    operands = with_traced_scale(make_operands(arguments), arguments["scale"])
    if 0 in (*out.shape, operands.sizes.s):
        return out
    config = make_config(arguments, operands)
    mods = _Mods(arguments["score_mod"], arguments["mask_mod"])
    settings = _Settings(config, fill.masks_weights, fill.covers_empty_rows)
    logits = jnp.asarray(fill.logits, stats_dtype(operands))
    # A modifier may close over tracers, so it cannot be a key of jit's cache.
    correct = _corrected_once if mods == (None, None) else _corrected
    sinks = make_sinks(arguments, operands)
    return correct(settings, mods, operands, logits, sinks, out, lax.stop_gradient(lse))
