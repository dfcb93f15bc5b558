"""Attention in plain JAX, one tile of scores at a time: any platform, any dtype, linear memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise.products import Products, swapped
from jax_cudnn_fmha._backends.blockwise.row_stats import (
    RowStats,
    given_stats,
    has_slopes,
    is_coarse,
    refined,
    sums_of_tile,
)
from jax_cudnn_fmha._backends.blockwise.scores import dropout, masked, modified, read_keys
from jax_cudnn_fmha._backends.blockwise.tiles import (
    Block,
    Tiling,
    choose_tiling,
    for_row_blocks,
    for_visible_key_blocks,
)
from jax_cudnn_fmha._backends.shared.row_sums import RowSums, corrected
from jax_cudnn_fmha._core.kv_cache import scaled
from jax_cudnn_fmha._core.modifiers.derivatives import pulled_back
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
from jax_cudnn_fmha._core.sharing import summed
from jax_cudnn_fmha._core.visibility import zero_rows

_Sums = tuple[Gradients, tuple[Array, ...] | None]


def backend(platform: str) -> Backend:
    passes: Any = _forward, _backward, _tangent
    return Backend(*(functools.partial(x, platform) for x in passes))


def _finite_or_zero(peak: Array) -> Array:
    return jnp.where(peak == -jnp.inf, 0, peak)


def _softmax_step(peak: Array, scores: Array) -> tuple[Array, Array, Array]:
    """The new peak, the tile's weights under it, and the factor for the sums so far."""
    new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(axis=-1)))
    weights = jnp.exp(scores - _finite_or_zero(new_peak)[..., None])
    return new_peak, weights, jnp.exp(peak - _finite_or_zero(new_peak))


def _forward(platform: str, config: Config, operands: Operands) -> Outputs:
    tiling = choose_tiling(platform, config, operands)
    products = Products(platform, config, operands)
    b, _, _, n, _, _, e = operands.sizes

    def attend(rows: Block, outputs: Outputs) -> Outputs:
        query = swapped(rows.read(operands.query, 1))

        def absorb(keys: Block, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = carry
            key, value = map(swapped, read_keys(config, operands, keys))
            logits = scaled(products.tile(query, key), operands.key_scale) * config.scale
            scores = modified(config, operands, logits, rows, keys)
            scores = masked(config, operands, scores, rows, keys)
            new_peak, weights, decay = _softmax_step(peak, scores)
            drop = dropout(config, operands, rows, keys)
            weighted *= decay[..., None]
            weighted += products.per_row(drop(weights), value)
            return new_peak, total * decay + weights.sum(axis=-1), weighted

        zeros = jnp.zeros((b, n, rows.positions.size), stats_dtype(operands))
        empty = zeros - jnp.inf, zeros, jnp.zeros((*zeros.shape, e), zeros.dtype)
        peak, total, weighted = for_visible_key_blocks(
            config, operands, rows, tiling, absorb, empty
        )
        out = zero_rows(
            swapped(scaled(weighted / total[..., None], operands.value_scale)), total != 0
        )
        if operands.needs_offset:
            block = Outputs(out, jnp.log(total), _finite_or_zero(peak))
        else:
            block = Outputs(out, peak + jnp.log(total))
        if config.accurate:
            rounded = products.rounded(out)
            block = block._replace(out=rounded, remainder=out - rounded)
        return map_arrays(
            lambda whole, axes, part: rows.write(whole, part, axes.index("t")), outputs, block
        )

    return for_row_blocks(operands, tiling, attend, blank_outputs(operands, config.accurate))


def _tangent(
    platform: str, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Cotangents:
    def attend(primals: Gradients) -> tuple[Array, Array]:
        plain = config.for_forward().replace(accurate=False)
        return _forward(platform, plain, with_primals(operands, primals))[:2]

    out, lse = jax.jvp(attend, (differentiated(config, operands),), (tangents,))[1]
    # A row that the forward pass spoiled stays so.
    is_spoiled = jnp.isnan(outputs.lse)
    out = jnp.where(swapped(is_spoiled)[..., None], jnp.nan, out)
    lse = jnp.where(is_spoiled, jnp.nan, lse)
    return Cotangents(out, jnp.where(outputs.lse != -jnp.inf, lse, 0))


def _add_bias_gradient(d_bias: Array, d_scores: Array, rows: Block, keys: Block) -> Array:
    shared = tuple(axis for axis in range(4) if d_bias.shape[axis] == 1)
    tile = d_scores.sum(axis=shared, keepdims=True)
    # Starts are clamped, which makes them 0 along an axis of size 1.
    start = (jnp.int32(0), jnp.int32(0), rows.start, keys.start)
    tile += lax.dynamic_slice(d_bias, start, tile.shape)
    return lax.dynamic_update_slice(d_bias, tile, start)


def _recomputed_stats(
    config: Config, products: Products, tiling: Tiling, d_out: Array, blank: RowStats
) -> RowStats:
    """Over the keys at hand, and from the very numbers that the backward pass will see."""
    operands = products.operands

    def measure(rows: Block, stats: RowStats) -> RowStats:
        query, d_rows = (swapped(rows.read(x, 1)) for x in (operands.query, d_out))

        def absorb(keys: Block, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = carry
            key, value = map(swapped, read_keys(config, operands, keys))
            logits = products.tile(query, key) * config.scale
            scores = masked(
                config, operands, modified(config, operands, logits, rows, keys), rows, keys
            )
            peak, weights, decay = _softmax_step(peak, scores)
            d_weights = dropout(config, operands, rows, keys)(products.tile(d_rows, value))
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
    tiling = choose_tiling(platform, config, operands)
    products = Products(platform, config, operands)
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

    def pull_back(rows: Block, carry: _Sums) -> _Sums:
        offset, lse, mean = (rows.read(array, 2) for array in stats)
        live = (lse != -jnp.inf) & rows.fresh[None, None]
        lse, mean = jnp.where(live, lse, jnp.inf), jnp.where(live, mean, 0)
        query, d_out = (
            swapped(zero_rows(rows.read(x, 1), live)) for x in (operands.query, cotangents.out)
        )

        def absorb(keys: Block, carry: _Sums) -> _Sums:
            sums, row_sums = carry
            key, value = map(swapped, read_keys(config, operands, keys))
            logits = products.tile(query, key) * config.scale

            def modify(inputs: tuple[Array, Any]) -> Array:
                given = with_primals(operands, Gradients(*operands.qkv, captures=inputs[1]))
                return modified(config, given, inputs[0], rows, keys)

            changed, pull_back_modifiers = jax.vjp(modify, (logits, primals.captures))
            scores = masked(config, operands, changed, rows, keys)
            weights = jnp.exp(scores - offset[..., None] - lse[..., None])
            drop = dropout(config, operands, rows, keys)
            d_scores = weights * (drop(products.tile(d_out, value)) - mean[..., None])
            d_logits, d_captures = pulled_back(config, pull_back_modifiers, d_scores)
            if config.score_mod is not None:
                # Where a score is hidden, the modifier's derivative need not be finite.
                d_logits = jnp.where(d_scores == 0, 0, d_logits)
            d_logits *= config.scale
            if row_sums is not None:
                slopes = jnp.where(weights == 0, 0, pull_back_modifiers(weights)[0][0])
                exact, d_logits = d_logits, products.as_operand(d_logits)
                own = sums_of_tile(config, d_logits, exact, d_scores, slopes)
                row_sums = jax.tree.map(jnp.add, row_sums, own)
            d_key, d_value = (
                swapped(summed(products.per_key(*pair), operands.key_sharing))
                for pair in ((d_logits, query), (drop(weights), d_out))
            )
            d_bias = summed(d_scores, operands.bias_sharing)
            sums = Gradients(
                sums.query + products.per_row(d_logits, key),
                keys.add(sums.key, d_key, 1),
                keys.add(sums.value, d_value, 1),
                None if sums.bias is None else _add_bias_gradient(sums.bias, d_bias, rows, keys),
                jax.tree.map(lambda total, x: total + x.astype(dtype), sums.captures, d_captures),
            )
            return sums, row_sums

        gradients, row_sums = carry
        sums = gradients._replace(query=jnp.zeros(query.shape, dtype))
        own = jax.tree.map(lambda _: jnp.zeros_like(lse), row_sums)
        sums, own = for_visible_key_blocks(config, operands, rows, tiling, absorb, (sums, own))
        sums = sums._replace(query=rows.add(gradients.query, swapped(sums.query), 1))
        return sums, jax.tree.map(lambda whole, part: rows.add(whole, part, 2), row_sums, own)

    zeros = jax.tree.map(lambda primal: jnp.zeros(primal.shape, dtype), primals)
    # Each row of the query's gradient is written once, so it needs no wide accumulator.
    zeros = zeros._replace(query=jnp.zeros_like(operands.query))
    row_sums = (
        (jnp.zeros_like(stats.lse),) * (1 + 2 * has_slopes(config)) if config.accurate else None
    )
    gradients, row_sums = for_row_blocks(operands, tiling, pull_back, (zeros, row_sums))
    if row_sums is not None:
        d_query = corrected(
            gradients.query, RowSums(*row_sums), config, operands, outputs, cotangents
        )
        gradients = gradients._replace(query=d_query)
    return jax.tree.map(lambda gradient, primal: gradient.astype(primal.dtype), gradients, primals)
