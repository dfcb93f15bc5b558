"""Attention in plain JAX, one tile of scores at a time: any platform, any dtype, linear memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise.row_stats import RowStats, given_stats, is_coarse, refined
from jax_cudnn_fmha._backends.blockwise.tiles import (
    Block,
    Tiling,
    choose_tiling,
    for_row_blocks,
    for_visible_key_blocks,
)
from jax_cudnn_fmha._core.dropout import drawn_mask, with_dropout_keys
from jax_cudnn_fmha._core.jaxprs import function_for
from jax_cudnn_fmha._core.kv_cache import read_tokens
from jax_cudnn_fmha._core.modifiers.derivatives import guarded, pulled_back
from jax_cudnn_fmha._core.modifiers.grid import kept_by, over_grid
from jax_cudnn_fmha._core.problem import (
    Backend,
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    blank_outputs,
    differentiated,
    map_arrays,
    stats_dtype,
    with_primals,
)
from jax_cudnn_fmha._core.sharing import spread, summed
from jax_cudnn_fmha._core.visibility import (
    reach,
    same_segment,
    visible,
    zero_padding,
    zero_rows,
    zero_tokens,
)


def backend(platform: str) -> Backend:
    return Backend(functools.partial(_forward, platform), functools.partial(_backward, platform))


class _Products(NamedTuple):
    """The three matrix products of attention, over [B, heads, rows or keys, ...].

    A group's heads are stacked as rows, so each is a plain batched product and needs no transpose.
    """

    platform: str
    operands: Operands

    def _einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        accumulator = stats_dtype(self.operands)
        # CPUs have no fast 16-bit products; accelerators would run float32 in less than float32.
        dtype = accumulator if self.platform == "cpu" else self.operands.query.dtype
        exact = dtype == accumulator and jax.default_matmul_precision.value is None
        return jnp.einsum(
            subscripts,
            left.astype(dtype),
            right.astype(dtype),
            precision=lax.Precision.HIGHEST if exact else None,
            preferred_element_type=accumulator,
        )

    def _stacked(self, array: Array) -> Array:
        return array.reshape(len(array), self.operands.sizes.k, -1, array.shape[-1])

    def _unstacked(self, array: Array) -> Array:
        return array.reshape(len(array), self.operands.sizes.n, -1, array.shape[-1])

    def tile(self, rows: Array, keys: Array) -> Array:
        return self._unstacked(self._einsum("bktd,bksd->bkts", self._stacked(rows), keys))

    def per_row(self, tile: Array, keys: Array) -> Array:
        return self._unstacked(self._einsum("bkts,bksd->bktd", self._stacked(tile), keys))

    def per_key(self, tile: Array, rows: Array) -> Array:
        return self._einsum("bkts,bktd->bksd", self._stacked(tile), self._stacked(rows))


def _swapped(array: Array) -> Array:
    """Between tokens first, as the operands are, and heads first."""
    return array.swapaxes(1, 2)


def _read_keys(config: Config, operands: Operands, keys: Block) -> tuple[Array, Array]:
    if operands.page_table is not None:
        first, *_, end = (edge[:, None] for edge in reach(config, operands))
        positions = keys.positions[None]
        return read_tokens(operands, positions, (first <= positions) & (positions < end))
    key, value = (
        zero_padding(
            spread(keys.read(array, 1), operands.key_sharing), operands.kv_lengths, keys.start
        )
        for array in (operands.key, operands.value)
    )
    if operands.kv_segments is not None:
        key, value = (zero_tokens(x, keys.read(operands.kv_segments, 1) >= 0) for x in (key, value))
    return key, value


def _modified(config: Config, operands: Operands, scores: Array, rows: Block, keys: Block) -> Array:
    if config.soft_cap is not None:
        scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
    if config.score_mod is None:
        return scores
    jaxpr = config.score_mod.jaxpr
    function = (guarded if config.capture_grads else function_for)(jaxpr, jaxpr.outvars[0])
    return over_grid(function, operands, scores, rows.positions, keys.positions)


def _masked(config: Config, operands: Operands, scores: Array, rows: Block, keys: Block) -> Array:
    keep = visible(config, operands, rows.positions, keys.positions) & keys.fresh[None, None, None]
    if operands.bias is not None:
        bias = keys.read(rows.read(operands.bias, 2), 3)
        scores += spread(bias, operands.bias_sharing).astype(scores.dtype)
    if operands.mask is not None:
        keep &= keys.read(rows.read(operands.mask, 2), 3)
    if config.mask_mod is not None:
        keep &= kept_by(config.mask_mod, operands.mask_mod_source, rows.positions, keys.positions)
    if operands.q_segments is not None and operands.kv_segments is not None:
        keep &= same_segment(rows.read(operands.q_segments, 1), keys.read(operands.kv_segments, 1))
    # An infinite score makes its row NaN anyway. Saying so here keeps the compiler from fusing the
    # scale into the subtraction of the peak, where an unrounded score could exceed it by hundreds.
    return jnp.where(keep, jnp.where(scores == jnp.inf, jnp.nan, scores), -jnp.inf)


def _dropout(
    config: Config, operands: Operands, rows: Block, keys: Block
) -> Callable[[Array], Array]:
    kept_share = 1 - config.dropout_rate
    if operands.dropout_mask is not None:
        keep = keys.read(rows.read(operands.dropout_mask, 2), 3)
    elif operands.dropout_seed is not None:
        # As cuDNN's fallback, it gets only the seed.
        streams = with_dropout_keys(operands).dropout_keys
        assert streams is not None
        keep = drawn_mask(streams, config.dropout_rate, rows.positions, keys.positions)
    else:
        return lambda tile: tile
    return lambda tile: jnp.where(keep, tile / kept_share, 0)


def _finite_or_zero(peak: Array) -> Array:
    return jnp.where(peak == -jnp.inf, 0, peak)


def _softmax_step(peak: Array, scores: Array) -> tuple[Array, Array, Array]:
    """The new peak, the tile's weights under it, and the factor for the sums so far."""
    new_peak = jnp.maximum(peak, scores.max(axis=-1))
    weights = jnp.exp(scores - _finite_or_zero(new_peak)[..., None])
    return new_peak, weights, jnp.exp(peak - _finite_or_zero(new_peak))


def _forward(platform: str, config: Config, operands: Operands) -> Outputs:
    tiling, products = choose_tiling(platform, config, operands), _Products(platform, operands)
    b, _, _, n, _, _, e = operands.sizes

    def attend(rows: Block, outputs: Outputs) -> Outputs:
        query = _swapped(rows.read(operands.query, 1))

        def absorb(keys: Block, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = carry
            key, value = map(_swapped, _read_keys(config, operands, keys))
            scores = _modified(
                config, operands, products.tile(query, key) * config.scale, rows, keys
            )
            scores = _masked(config, operands, scores, rows, keys)
            new_peak, weights, decay = _softmax_step(peak, scores)
            drop = _dropout(config, operands, rows, keys)
            weighted *= decay[..., None]
            weighted += products.per_row(drop(weights), value)
            return new_peak, total * decay + weights.sum(axis=-1), weighted

        zeros = jnp.zeros((b, n, rows.positions.size), stats_dtype(operands))
        empty = zeros - jnp.inf, zeros, jnp.zeros((*zeros.shape, e), zeros.dtype)
        peak, total, weighted = for_visible_key_blocks(
            config, operands, rows, tiling, absorb, empty
        )
        out = zero_rows(_swapped(weighted / total[..., None]), total != 0)
        if operands.needs_offset:
            block = Outputs(out, jnp.log(total), _finite_or_zero(peak))
        else:
            block = Outputs(out, peak + jnp.log(total))
        return map_arrays(
            lambda whole, axes, part: rows.write(whole, part, axes.index("t")), outputs, block
        )

    return for_row_blocks(operands, tiling, attend, blank_outputs(operands))


def _add_bias_gradient(d_bias: Array, d_scores: Array, rows: Block, keys: Block) -> Array:
    shared = tuple(axis for axis in range(4) if d_bias.shape[axis] == 1)
    tile = d_scores.sum(axis=shared, keepdims=True)
    # Starts are clamped, which makes them 0 along an axis of size 1.
    start = (jnp.int32(0), jnp.int32(0), rows.start, keys.start)
    tile += lax.dynamic_slice(d_bias, start, tile.shape)
    return lax.dynamic_update_slice(d_bias, tile, start)


def _recomputed_stats(
    config: Config, products: _Products, tiling: Tiling, d_out: Array, blank: RowStats
) -> RowStats:
    """Over the keys at hand, and from the very numbers that the backward pass will see."""
    operands = products.operands

    def measure(rows: Block, stats: RowStats) -> RowStats:
        query, d_rows = (_swapped(rows.read(x, 1)) for x in (operands.query, d_out))

        def absorb(keys: Block, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = carry
            key, value = map(_swapped, _read_keys(config, operands, keys))
            logits = products.tile(query, key) * config.scale
            scores = _masked(
                config, operands, _modified(config, operands, logits, rows, keys), rows, keys
            )
            peak, weights, decay = _softmax_step(peak, scores)
            d_weights = _dropout(config, operands, rows, keys)(products.tile(d_rows, value))
            weighted = weighted * decay + (weights * d_weights).sum(axis=-1)
            return peak, total * decay + weights.sum(axis=-1), weighted

        zeros = jnp.zeros(query.shape[:-1], stats_dtype(operands))
        empty = zeros - jnp.inf, zeros, zeros
        peak, total, weighted = for_visible_key_blocks(
            config, operands, rows, tiling, absorb, empty
        )
        block = RowStats(_finite_or_zero(peak), jnp.log(total), weighted / total)
        return jax.tree.map(lambda whole, part: rows.write(whole, part, 2), stats, block)

    return for_row_blocks(operands, tiling, measure, blank)


def _backward(
    platform: str, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    tiling, products = choose_tiling(platform, config, operands), _Products(platform, operands)
    dtype, primals = stats_dtype(operands), differentiated(config, operands)
    # Under jit, XLA would otherwise read a small output before its rounding, unlike an eager call.
    outputs = outputs._replace(out=lax.optimization_barrier(outputs.out))
    stats = given_stats(outputs, cotangents.out)

    def recompute(given: RowStats) -> RowStats:
        own = _recomputed_stats(config, products, tiling, cotangents.out, given)
        return refined(given, own, outputs.out, cotangents.out, config.part_of_softmax)

    stats = lax.cond(is_coarse(stats).any(), recompute, lambda given: given, stats)
    if cotangents.lse is not None:
        stats = stats._replace(mean=stats.mean - cotangents.lse)

    def pull_back(rows: Block, gradients: Gradients) -> Gradients:
        offset, lse, mean = (rows.read(array, 2) for array in stats)
        live = (lse != -jnp.inf) & rows.fresh[None, None]
        lse, mean = jnp.where(live, lse, jnp.inf), jnp.where(live, mean, 0)
        query, d_out = (
            _swapped(zero_rows(rows.read(x, 1), live)) for x in (operands.query, cotangents.out)
        )

        def absorb(keys: Block, sums: Gradients) -> Gradients:
            key, value = map(_swapped, _read_keys(config, operands, keys))
            logits = products.tile(query, key) * config.scale

            def modify(inputs: tuple[Array, Any]) -> Array:
                given = with_primals(operands, Gradients(*operands.qkv, captures=inputs[1]))
                return _modified(config, given, inputs[0], rows, keys)

            modified, pull_back_modifiers = jax.vjp(modify, (logits, primals.captures))
            scores = _masked(config, operands, modified, rows, keys)
            weights = jnp.exp(scores - offset[..., None] - lse[..., None])
            drop = _dropout(config, operands, rows, keys)
            d_scores = weights * (drop(products.tile(d_out, value)) - mean[..., None])
            d_logits, d_captures = pulled_back(config, pull_back_modifiers, d_scores)
            if config.score_mod is not None:
                # Where a score is hidden, the modifier's derivative need not be finite.
                d_logits = jnp.where(d_scores == 0, 0, d_logits)
            d_logits *= config.scale
            d_key, d_value = (
                _swapped(summed(products.per_key(*pair), operands.key_sharing))
                for pair in ((d_logits, query), (drop(weights), d_out))
            )
            d_bias = summed(d_scores, operands.bias_sharing)
            return Gradients(
                sums.query + products.per_row(d_logits, key),
                keys.add(sums.key, d_key, 1),
                keys.add(sums.value, d_value, 1),
                None if sums.bias is None else _add_bias_gradient(sums.bias, d_bias, rows, keys),
                jax.tree.map(jnp.add, sums.captures, d_captures),
            )

        sums = gradients._replace(query=jnp.zeros(query.shape, dtype))
        sums = for_visible_key_blocks(config, operands, rows, tiling, absorb, sums)
        return sums._replace(query=rows.add(gradients.query, _swapped(sums.query), 1))

    zeros = jax.tree.map(lambda primal: jnp.zeros(primal.shape, dtype), primals)
    # Each row of the query's gradient is written once, so it needs no wide accumulator.
    zeros = zeros._replace(query=jnp.zeros_like(operands.query))
    gradients = for_row_blocks(operands, tiling, pull_back, zeros)
    return jax.tree.map(lambda gradient, primal: gradient.astype(primal.dtype), gradients, primals)
