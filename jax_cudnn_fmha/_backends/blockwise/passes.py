"""Attention in plain JAX, one tile of scores at a time: any platform, any dtype, linear memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise import scores, tiles
from jax_cudnn_fmha._backends.blockwise.blocks import Block
from jax_cudnn_fmha._backends.blockwise.gemms import Gemms, swapped
from jax_cudnn_fmha._backends.blockwise.row_stats import RowStats, given_stats, refined
from jax_cudnn_fmha._backends.blockwise.tiles import Keys, for_row_blocks, for_visible_key_blocks
from jax_cudnn_fmha._backends.shared.large_logits import is_coarse
from jax_cudnn_fmha._backends.shared.row_sums import RowSums, corrected
from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.kv_cache import KvCache, scaled
from jax_cudnn_fmha._core.modifiers.derivatives import pulled_back
from jax_cudnn_fmha._core.problem import Backend, Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.remainder import rounded
from jax_cudnn_fmha._core.visibility import zero_rows

_Sums = tuple[Gradients, RowSums | None]


def backend(platform: str) -> Backend:
    passes: Any = _forward, _backward, _tangent
    return Backend(*(functools.partial(x, platform) for x in passes))


def _finite_or_zero(row_max: Array) -> Array:
    return jnp.where(row_max == -jnp.inf, 0, row_max)


def _softmax_step(row_max: Array, logits: Array) -> tuple[Array, Array, Array]:
    """One step of the online softmax: the new row max, the tile's P, and the old sums' factor.

    The row max has a tangent too, which keeps the mean of the scores' tangents out of the GEMMs.
    """
    new_max = jnp.maximum(row_max, logits.max(axis=-1))
    probs = jnp.exp(logits - _finite_or_zero(new_max)[..., None])
    return new_max, probs, jnp.exp(row_max - _finite_or_zero(new_max))


def _forward(platform: str, config: Config, operands: Operands) -> Outputs:
    tiling = tiles.choose_tiling(platform, config, operands)
    gemms = Gemms(platform, config, operands)
    b, _, _, n, _, _, e = operands.sizes
    cache = KvCache.of(operands, config.kv_order)

    def attend(rows: Block, outputs: Outputs) -> Outputs:
        query = swapped(rows.read(operands.query, 1))

        def absorb(keys: Keys, carry: Any) -> Any:
            row_max, total, rounded_total, weighted = carry
            key, value, key_scale, value_scale = scores.read_keys(config, cache, rows, keys)
            tile = scaled(gemms.tile(query, swapped(key)), key_scale)
            logits = scores.logits(config, operands, tile, rows, keys)
            row_max, probs, decay = _softmax_step(row_max, logits)
            parts = [gemms.as_operand(probs) if value_scale is None else probs]
            if config.fine_delta and gemms.rounds:
                parts.append(probs - parts[0])
            keep = scores.survivors(config, operands, rows, keys)
            weights = (scaled(jnp.where(keep, x, 0), value_scale) for x in parts)
            own = sum(gemms.per_row(x, swapped(value)) for x in weights)
            return (
                row_max,
                total * decay + probs.sum(axis=-1),
                rounded_total * decay + sum(x.sum(axis=-1) for x in parts),
                weighted * decay[..., None] + own,
            )

        zeros = jnp.zeros((b, n, rows.positions.size), problem.stats_dtype(operands))
        empty = zeros - jnp.inf, zeros, zeros, jnp.zeros((*zeros.shape, e), zeros.dtype)
        row_max, total, rounded_total, weighted = for_visible_key_blocks(
            config, operands, rows, tiling, absorb, empty
        )
        # Dividing by the sum of P as it was rounded keeps a mean of the values exact.
        out = weighted / (rounded_total * (1 - config.dropout_rate))[..., None]
        out = zero_rows(swapped(out), total != 0)
        if operands.needs_offset:
            block = Outputs(out, jnp.log(total), _finite_or_zero(row_max))
        else:
            block = Outputs(out, row_max + jnp.log(total))
        if config.keeps_remainder:
            block = rounded(config, block, operands.query.dtype)
        return problem.map_arrays(
            lambda whole, axes, part: rows.write(whole, part, axes.index("t")), outputs, block
        )

    return for_row_blocks(operands, tiling, attend, problem.blank_outputs(operands, config))


def _tangent(
    platform: str, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Cotangents:
    def attend(primals: Gradients) -> tuple[Array, Array]:
        plain = config.for_forward().replace(keeps_remainder=False)
        result = _forward(platform, plain, problem.with_primals(operands, primals))
        return result.out, result.whole_lse

    out, lse = jax.jvp(attend, (problem.differentiated(config, operands),), (tangents,))[1]
    # A row whose logsumexp is NaN gets NaN tangents.
    is_spoiled = jnp.isnan(outputs.lse)
    out = jnp.where(swapped(is_spoiled)[..., None], jnp.nan, out)
    lse = jnp.where(is_spoiled, jnp.nan, lse)
    return Cotangents(out, jnp.where(outputs.lse != -jnp.inf, lse, 0))


def _recomputed_stats(
    config: Config, gemms: Gemms, tiling: tiles.Tiling, d_out: Array, blank: RowStats
) -> RowStats:
    """Row statistics over this call's keys, from the very numbers that the backward pass sees."""
    operands, cache = gemms.operands, KvCache.of(gemms.operands, config.kv_order)

    def measure(rows: Block, stats: RowStats) -> RowStats:
        query, d_rows = (swapped(rows.read(x, 1)) for x in (operands.query, d_out))

        def absorb(keys: Keys, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            row_max, total, weighted = carry
            key, value = map(swapped, scores.read_keys(config, cache, rows, keys)[:2])
            logits = scores.logits(config, operands, gemms.tile(query, key), rows, keys)
            row_max, probs, decay = _softmax_step(row_max, logits)
            d_probs = scores.dropout(config, operands, rows, keys)(gemms.tile(d_rows, value))
            weighted = weighted * decay + (probs * d_probs).sum(axis=-1)
            return row_max, total * decay + probs.sum(axis=-1), weighted

        zeros = jnp.zeros(query.shape[:-1], problem.stats_dtype(operands))
        empty = zeros - jnp.inf, zeros, zeros
        row_max, total, weighted = for_visible_key_blocks(
            config, operands, rows, tiling, absorb, empty
        )
        block = RowStats(_finite_or_zero(row_max), jnp.log(total), weighted / total)
        return jax.tree.map(lambda whole, part: rows.write(whole, part, 2), stats, block)

    return for_row_blocks(operands, tiling, measure, blank)


def _backward(
    platform: str, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    tiling = tiles.choose_tiling(platform, config, operands)
    gemms = Gemms(platform, config, operands)
    dtype, primals = problem.stats_dtype(operands), problem.differentiated(config, operands)
    # Under jit, XLA would otherwise read a small output before its rounding, unlike an eager call.
    outputs = outputs._replace(out=lax.optimization_barrier(outputs.out))
    stats, cache = given_stats(outputs, cotangents.out), KvCache.of(operands, config.kv_order)

    def recompute(given: RowStats) -> RowStats:
        own = _recomputed_stats(config, gemms, tiling, cotangents.out, given)
        better = refined(config, given, own, outputs.out, cotangents)
        return RowStats(*(jnp.where(coarse, *pair) for pair in zip(better, given, strict=True)))

    coarse = is_coarse(outputs)
    stats = lax.cond(coarse.any(), recompute, lambda given: given, stats)
    if cotangents.lse is not None:
        stats = stats._replace(delta=stats.delta - cotangents.lse)

    def pull_back(rows: Block, carry: _Sums) -> _Sums:
        offset, lse, delta = (rows.read(array, 2) for array in stats)
        live = (lse != -jnp.inf) & rows.fresh[None, None]
        lse, delta = jnp.where(live, lse, jnp.inf), jnp.where(live, delta, 0)
        query, d_out = (
            swapped(zero_rows(rows.read(x, 1), live)) for x in (operands.query, cotangents.out)
        )

        def absorb(keys: Keys, carry: _Sums) -> _Sums:
            sums, row_sums = carry
            key, value = map(swapped, scores.read_keys(config, cache, rows, keys)[:2])
            tile = gemms.tile(query, key)
            logits = scores.times_scale(config, operands, tile)

            def modify(inputs: tuple[Array, Any]) -> Array:
                given = problem.with_primals(operands, Gradients(*operands.qkv, captures=inputs[1]))
                return scores.modified(config, given, inputs[0], rows, keys)

            changed, pull_back_modifiers = jax.vjp(modify, (logits, primals.captures))
            visible = scores.masked(config, operands, changed, rows, keys)
            probs = jnp.exp(visible - offset[..., None] - lse[..., None])
            drop = scores.dropout(config, operands, rows, keys)
            d_scores = probs * (drop(gemms.tile(d_out, value)) - delta[..., None])
            d_logits, d_captures = pulled_back(config, pull_back_modifiers, d_scores)
            if config.score_mod is not None:
                # Where a score is hidden, the modifier's derivative need not be finite.
                d_logits = jnp.where(d_scores == 0, 0, d_logits)
            d_scale = jnp.where(d_logits == 0, 0, d_logits * tile).sum(axis=(2, 3)) * config.scale
            d_logits = scores.times_scale(config, operands, d_logits)
            if row_sums is not None:
                slopes = jnp.where(probs == 0, 0, pull_back_modifiers(probs)[0][0])
                rounding = gemms.as_operand(d_logits) - d_logits
                terms = d_scores, rounding, scores.times_scale(config, operands, slopes)
                row_sums = RowSums(*(x + y.sum(-1) for x, y in zip(row_sums, terms, strict=True)))
            if (d_bias := sums.bias) is not None:
                d_bias = keys.add_scores(d_bias, d_scores, rows, operands.bias_sharing)
            assert sums.value is not None, "an adapter slices latents"
            sums = Gradients(
                sums.query + gemms.per_row(d_logits, key),
                keys.add_tokens(sums.key, gemms.per_key(d_logits, query), operands.key_sharing),
                keys.add_tokens(
                    sums.value, gemms.per_key(drop(probs), d_out), operands.key_sharing
                ),
                d_bias,
                jax.tree.map(lambda total, x: total + x.astype(dtype), sums.captures, d_captures),
                None if sums.scale is None else sums.scale + d_scale,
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
    row_sums = RowSums(*[jnp.zeros_like(stats.lse)] * 3) if config.accurate else None
    gradients, row_sums = for_row_blocks(operands, tiling, pull_back, (zeros, row_sums))
    if row_sums is not None:
        call = config, operands, outputs, cotangents
        d_query = corrected(gradients.query, row_sums, backend(platform).forward, *call)
        gradients = gradients._replace(query=d_query)
    return jax.tree.map(lambda gradient, primal: gradient.astype(primal.dtype), gradients, primals)
