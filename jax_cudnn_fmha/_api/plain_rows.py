"""Attention with a finite fill in plain JAX, a few rows at a time for linear memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jax_cudnn_fmha._api.layouts import arranged
from jax_cudnn_fmha._api.rows import Rows
from jax_cudnn_fmha._core.bitmaps import spelled
from jax_cudnn_fmha._core.kv_cache import dequantised
from jax_cudnn_fmha._core.problem import Config, Operands, stats_dtype
from jax_cudnn_fmha._core.visibility import indices, unpadded_keys, visible

_ROWS_AT_ONCE = 128

# A rule gives a row's logits [..., N, S], masked keys included. It takes the unmasked logits,
# which keys are kept, the row's index, and that row of `FiniteFill.logits`.
Rule = Callable[[Array, Array, Array, Any], Array]


def kept(config: Config, mask_mod: Any, operands: Operands, rows: Array) -> Array:
    """[..., N or 1, rows, S], true for the keys that all masks but the mask array keep."""
    batch, (_, _, s, n, *_) = operands.query.shape[:-3], operands.sizes
    if operands.window is not None:
        operands = operands._replace(window=operands.window.reshape(1, 2))
    operands = operands._replace(lengths=jax.tree.map(jnp.ravel, operands.lengths))
    keep = visible(config, operands, rows, indices(s))
    keep = keep.reshape(*(batch if operands.lengths else [1] * len(batch)), *keep.shape[1:])
    if operands.segment_ids is not None:
        ids = operands.segment_ids.query[..., rows][..., None, :, None]
        keep = keep & (ids == operands.segment_ids.key[..., None, None, :]) & (ids >= 0)
    if selection := operands.selection:
        keep = keep & spelled(selection._replace(indices=selection.indices[..., rows, :, :]), n, s)
    if mask_mod is None:
        return keep
    places = jnp.ix_(indices(math.prod(batch)), indices(n), rows, indices(s))
    return keep & jnp.vectorize(mask_mod)(*places).reshape(*batch, n, len(rows), s)


def _modified(score_mod: Any, scores: Array, row: Array) -> Array:
    """Applies the score_mod to one query's scores, [..., N, S]."""
    flat = scores.reshape(-1, *scores.shape[-2:])
    batch, head, key = (lax.broadcasted_iota(jnp.int32, flat.shape, axis) for axis in range(3))
    modified = jnp.vectorize(score_mod)(flat, batch, head, jnp.full_like(key, row), key)
    return modified.astype(scores.dtype).reshape(scores.shape)


def _softmax(scores: Array, sinks: Array | None) -> Array:
    """The softmax of one query's scores, [..., N, S], beside any sinks. All -inf gives zeros."""
    keys = scores.shape[-1]
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks.astype(scores.dtype)[:, None], (*scores.shape[:-1], 1))
        # An infinite sink takes all the weight.
        scores = jnp.concatenate([scores, jnp.minimum(sinks, jnp.finfo(sinks.dtype).max)], -1)
    counts = scores != -jnp.inf
    return jax.nn.softmax(jnp.where(counts, scores, 0), where=counts)[..., :keys]


@jax.custom_jvp
def _largest(scores: Array) -> Array:
    return scores.max(axis=-1, keepdims=True)


@_largest.defjvp
def _largest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """XLA may compute the scores twice and round them differently. None then equals their max."""
    (scores,), largest = primals, _largest(*primals)
    keys = lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
    ties = (scores == largest) | (keys == scores.argmax(axis=-1, keepdims=True).astype(jnp.int32))
    weights = ties.astype(scores.dtype)
    weights /= weights.sum(axis=-1, keepdims=True)
    return largest, (weights * tangents[0]).sum(axis=-1, keepdims=True)


def _statistics(scores: Array) -> tuple[Array, Array]:
    """The `largest` and `log_sum` of one query's scores, [..., N, S]."""
    largest = _largest(scores)
    shifted = jnp.where(largest == -jnp.inf, 0, scores - lax.stop_gradient(largest))
    total = jnp.exp(shifted).sum(axis=-1, keepdims=True)
    return largest, jnp.where(largest == -jnp.inf, 0, jnp.log(total))


class Settings(NamedTuple):
    # The fused call's config, in which a constant mask may have become a band, and the caller's.
    fused: Config
    config: Config
    rule: Rule
    masks_weights: bool
    precedes_bias: bool
    with_lse: bool


class Inputs(NamedTuple):
    """All arrays that the branches read. A modifier that is a pytree shows those it holds."""

    fused: Operands
    # The fields of the operands that a constant mask may have changed, as the caller gave them.
    masks: dict[str, Any]
    fill_logits: Any
    sinks: Array | None
    score_mod: Partial | None
    mask_mod: Partial | None

    @property
    def operands(self) -> Operands:
        return self.fused._replace(**self.masks)


def plain_rows(settings: Settings, inputs: Inputs, wanted: Callable[[Rows], Any]) -> Any:
    """The part of the rows that `wanted` picks. Here their `largest` has a derivative."""
    config, operands = settings.config, dequantised(arranged(inputs.operands))
    *_, fill, sinks, score_mod, mask_mod = inputs
    wide, sizes = stats_dtype(operands), operands.sizes
    real = unpadded_keys(operands)
    key, value = (jnp.where(real[..., None, None], x, 0) for x in operands.qkv[1:])
    over_scores = {"bias": operands.bias, "mask": operands.mask, "dropout": operands.dropout_mask}
    given = {name: x for name, x in over_scores.items() if x is not None}
    arrays, tree = jax.tree.flatten(given | {"fill": fill})
    by_row = [None if x.shape[-2] == 1 else jnp.moveaxis(x, -2, 0) for x in arrays]

    def product(subscripts: str, heads: Array, tokens: Array) -> Array:
        groups = heads.astype(tokens.dtype).reshape(*heads.shape[:-2], sizes.k, -1, heads.shape[-1])
        result = jnp.einsum(
            subscripts, groups, tokens, precision="highest", preferred_element_type=wide
        )
        return result.reshape(*heads.shape[:-1], -1)

    @jax.checkpoint
    def attend(of_row: tuple[Array, Array, list[Array | None]]) -> Any:
        row, query, own = of_row
        pairs = zip(arrays, own, strict=True)
        terms = jax.tree.unflatten(
            tree, [whole[..., 0, :] if x is None else x for whole, x in pairs]
        )
        keep = kept(config, mask_mod, operands, row[None])[..., 0, :]
        keep &= terms.get("mask", True)
        scores = product("...kgd,...skd->...kgs", query, key) * config.scale
        scores *= 1 if operands.scale is None else operands.scale[..., None]
        if config.soft_cap is not None:
            scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
        if score_mod is not None:
            scores = _modified(score_mod, scores, row)
        if "bias" in terms:
            scores = scores + terms["bias"].astype(wide)
            if settings.precedes_bias:
                terms["fill"] = terms["fill"] + terms["bias"].astype(wide)
        scores = jnp.where(
            real[..., None, :], settings.rule(scores, keep, row, terms["fill"]), -jnp.inf
        )
        weights = _softmax(scores, sinks)
        if settings.masks_weights:
            weights = jnp.where(keep, weights, 0)
        if "dropout" in terms:
            weights = jnp.where(terms["dropout"], weights / (1 - config.dropout_rate), 0)
        out = product("...kgs,...skd->...kgd", weights, value).astype(value.dtype)
        return wanted(Rows(out, *_statistics(scores)))

    rows = indices(sizes.t), jnp.moveaxis(operands.query, -3, 0), by_row
    found = lax.map(attend, rows, batch_size=min(_ROWS_AT_ONCE, sizes.t))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -3), found)
