"""The tangent and the backward pass in a form that JAX can differentiate, for higher derivatives.

A strip is a few rows against all keys, or all that they chose. Each is recomputed under `vjp`,
which keeps memory linear.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise import chosen, scores
from jax_cudnn_fmha._backends.blockwise.blocks import Block, fixed_block
from jax_cudnn_fmha._backends.blockwise.gemms import Gemms, swapped
from jax_cudnn_fmha._backends.blockwise.row_stats import RowStats, given_stats, holds_all
from jax_cudnn_fmha._backends.blockwise.tiles import Tiling, for_row_blocks
from jax_cudnn_fmha._backends.shared.large_logits import is_coarse
from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._core.kv_cache import KvCache
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.remainder import unrounded
from jax_cudnn_fmha._core.visibility import zero_rows

# A strip has at most so many scores, unless that leaves it fewer rows than _LEAST_ROWS.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**21, 2**25
_LEAST_ROWS, _MOST_ROWS = 16, 512


def _tiling(platform: str, operands: Operands) -> Tiling:
    b, _, s, n, *_ = operands.sizes
    rows = (_CPU_SCORES if platform == "cpu" else _ACCELERATOR_SCORES) // (b * n * s)
    rows = chosen.tile_rows(platform, operands) if operands.selection else rows
    return Tiling(min(max(rows, _LEAST_ROWS), _MOST_ROWS), s)


def _widened(config: Config, dtype: Any, *groups: Any) -> Any:
    """Widens all floats, so that sums over the strips are not rounded. 16 bits may use TF32."""
    config = config.replace(tf32=config.tf32 or groups[0].query.dtype.itemsize == 2)
    return config, *jax.tree.map(lambda x: x.astype(dtype) if is_float(x.dtype) else x, groups)


def _scores_and_values(
    config: Config, gemms: Gemms, operands: Operands, rows: Block, live: Array
) -> tuple[Array, Array, Any]:
    """A strip's logits, the values, and its dropout function. Rows not `live` may hold NaN."""
    s = operands.sizes.s
    keys = chosen.ChosenKeys.of(operands, rows) if operands.selection else fixed_block(0, s)
    key, value = map(swapped, scores.read_keys(config, KvCache.of(operands), rows, keys)[:2])
    query = swapped(zero_rows(rows.read(operands.query, 1), live))
    logits = scores.times_scale(config, operands, gemms.tile(query, key))
    masked = scores.shielded(config, operands, logits, rows, keys, live[..., None])
    return masked, value, scores.dropout(config, operands, rows, keys)


def tangent(
    platform: str, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Cotangents:
    dtype = operands.query.dtype
    config, operands, tangents = _widened(config, problem.stats_dtype(operands), operands, tangents)
    gemms = Gemms(platform, config, operands)
    # A row whose logsumexp is NaN gets NaN derivatives.
    factor = lax.stop_gradient(jnp.where(jnp.isnan(outputs.lse), outputs.lse, 1))

    @jax.checkpoint
    def attend(primals: Gradients, rows: Block) -> Cotangents:
        live = rows.read(outputs.lse, 2) != -jnp.inf
        given = problem.with_primals(operands, primals)
        logits, value, drop = _scores_and_values(config, gemms, given, rows, live)
        row_max = lax.stop_gradient(jnp.where(live, logits.max(axis=-1), 0))
        probs = jnp.exp(logits - row_max[..., None]) * rows.read(factor, 2)[..., None]
        total = jnp.where(live, probs.sum(axis=-1), 1)
        out = gemms.per_row(drop(probs / total[..., None]), value)
        return Cotangents(zero_rows(swapped(out), live), jnp.log(total))

    def forward(primals: Gradients) -> Cotangents:
        def step(rows: Block, whole: Any) -> Cotangents:
            out, lse = attend(primals, rows)[:2]
            return Cotangents(rows.write(whole.out, out, 1), rows.write(whole.lse, lse, 2))

        blank = Cotangents(*problem.blank_outputs(operands)[:2])
        return for_row_blocks(operands, _tiling(platform, operands), step, blank)

    result = jax.jvp(forward, (problem.differentiated(config, operands),), (tangents,))[1]
    return result._replace(out=result.out.astype(dtype))


def _own_stats(logits: Array, d_probs: Array) -> RowStats:
    """Row statistics from a strip's own logits. A row without keys there gets zeros."""
    row_max = lax.stop_gradient(logits.max(axis=-1))
    has_keys = row_max != -jnp.inf
    row_max = jnp.where(has_keys, row_max, 0)
    probs = jnp.exp(logits - row_max[..., None])
    total = jnp.where(has_keys, probs.sum(axis=-1), 1)
    return RowStats(row_max, jnp.log(total), (probs * d_probs).sum(axis=-1) / total)


def _strip_gradients(
    config: Config,
    gemms: Gemms,
    outputs: Outputs,
    cotangents: Cotangents,
    rows: Block,
    primals: Gradients,
) -> Gradients:
    """One strip's gradients. Rows whose keys are all here take statistics from its own scores.

    The forward pass's statistics come from other roundings, which large logits would magnify.
    """
    live = (rows.read(outputs.lse, 2) != -jnp.inf) & rows.fresh[None, None]

    def read(array: Array, axes: str) -> Array:
        own = rows.read(array, axes.index("t"))
        return zero_rows(own, live) if axes == "btne" else jnp.where(live, own, 0)

    outputs, cotangents = problem.map_arrays(read, outputs), problem.map_arrays(read, cotangents)

    def both_gemms(primals: Gradients) -> tuple[Array, Array]:
        given = problem.with_primals(gemms.operands, primals)
        logits, value, drop = _scores_and_values(config, gemms, given, rows, live)
        return logits, drop(gemms.tile(swapped(cotangents.out), value))

    (logits, d_probs), pull_back = jax.vjp(both_gemms, primals)
    given, own = given_stats(outputs, cotangents.out), _own_stats(logits, d_probs)
    # A row whose logsumexp is NaN gets NaN derivatives.
    is_whole = ~jnp.isnan(given.lse)
    if config.part_of_softmax:
        is_whole &= is_coarse(outputs) & holds_all(given, own) & (logits != -jnp.inf).any(axis=-1)
    offset, lse, delta = (jnp.where(is_whole, *x)[..., None] for x in zip(own, given, strict=True))
    probs = jnp.exp(logits - offset - lse)
    if cotangents.share is not None:
        probs *= jnp.where(is_whole, cotangents.share, 1)[..., None]
    delta -= 0 if cotangents.lse is None else cotangents.lse[..., None]
    return pull_back((probs * (d_probs - delta), probs))[0]


def backward(
    platform: str, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    narrow = problem.differentiated(config, operands)
    config, operands, outputs, cotangents = _widened(
        config, problem.stats_dtype(operands), operands, outputs, cotangents
    )
    outputs = Outputs(unrounded(outputs), outputs.lse, outputs.offset)
    gemms, primals = Gemms(platform, config, operands), problem.differentiated(config, operands)
    pull_back = jax.checkpoint(
        functools.partial(_strip_gradients, config, gemms, outputs, cotangents)
    )

    def step(rows: Block, sums: Gradients) -> Gradients:
        return jax.tree.map(jnp.add, sums, pull_back(rows, primals))

    zeros = jax.tree.map(jnp.zeros_like, primals)
    sums = for_row_blocks(operands, _tiling(platform, operands), step, zeros)
    return jax.tree.map(lambda x, primal: x.astype(primal.dtype), sums, narrow)
