"""What the blockwise backward pass needs of each row, and where the forward pass's will not do.

With large logits, one float cannot hold the logsumexp finely enough to give the probabilities back.
And the softmax is then often one-hot, so that the scores' gradient P * (dP - mean) must cancel
exactly: large queries and keys would magnify what a mean taken from the output leaves over.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core.problem import UNREACHABLE_LSE, Config, Outputs

# Up to here, rounding a float32 logsumexp moves the probabilities by at most 2^-17.
_FINE_LSE = 256.0


class RowStats(NamedTuple):
    """[B, N, T]. P is exp(score - offset - lse), and `mean` is the sum of P * dP."""

    offset: Array
    lse: Array
    mean: Array


def _row_sums(first: Array, second: Array, dtype: jnp.dtype) -> Array:
    return (first.astype(dtype) * second.astype(dtype)).sum(axis=-1).swapaxes(1, 2)


def given_stats(outputs: Outputs, d_out: Array) -> RowStats:
    offset = jnp.zeros_like(outputs.lse) if outputs.offset is None else outputs.offset
    out = outputs.out.astype(offset.dtype)
    out = out if outputs.remainder is None else out + outputs.remainder.astype(out.dtype)
    return RowStats(offset, outputs.lse, _row_sums(d_out, out, out.dtype))


def is_coarse(stats: RowStats) -> Array:
    """False where the logsumexp is NaN, or leaves the keys no weight."""
    has_weight = jnp.isfinite(stats.lse) & (stats.lse != UNREACHABLE_LSE)
    return has_weight & (jnp.abs(stats.offset + stats.lse) > _FINE_LSE)


def _within_rounding(given: RowStats, own: RowStats, out: Array, d_out: Array) -> RowStats:
    """A sink or other keys may hold weight, so `own` counts only where it agrees with `given`."""
    dtype = given.lse.dtype
    log_share = (own.offset - given.offset - given.lse) + own.lse
    holds_all = log_share >= -2 * float(jnp.finfo(dtype).eps) * jnp.abs(given.lse)
    # That of the output, and that of two sums.
    rounding = float(jnp.finfo(out.dtype).eps) + 16 * float(jnp.finfo(dtype).eps)
    agrees = jnp.abs(own.mean - given.mean) <= rounding * _row_sums(abs(d_out), abs(out), dtype)
    return RowStats(
        jnp.where(holds_all, own.offset, given.offset),
        jnp.where(holds_all, own.lse, given.lse),
        jnp.where(agrees, own.mean, given.mean),
    )


def refined(
    given: RowStats, own: RowStats, out: Array, d_out: Array, part_of_softmax: bool
) -> RowStats:
    """Takes the coarse rows from `own`, which was recomputed over the keys at hand."""
    better = _within_rounding(given, own, out, d_out) if part_of_softmax else own
    coarse = is_coarse(given)
    return RowStats(*(jnp.where(coarse, *pair) for pair in zip(better, given, strict=True)))


def has_slopes(config: Config) -> bool:
    return config.soft_cap is not None or config.score_mod is not None


def sums_of_tile(
    config: Config, rounded: Array, d_logits: Array, d_scores: Array, weighted_slopes: Array
) -> tuple[Array, ...]:
    """For `accurate_grad`, the members of RowSums. The first two arrays have the scale in them."""
    if not has_slopes(config):
        return (rounded.sum(axis=-1) / (config.scale or 1),)
    rounding = (rounded - d_logits).sum(axis=-1) / (config.scale or 1)
    return d_scores.sum(axis=-1), rounding, weighted_slopes.sum(axis=-1)
