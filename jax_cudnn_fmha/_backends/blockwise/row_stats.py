"""The row statistics of the blockwise backward pass, and when it recomputes the forward pass's.

With large logits, another program's scores differ from these by more than the probabilities bear.
And the softmax is then often one-hot, so that the scores' gradient P * (dP - delta) must cancel
exactly: large queries and keys would magnify what a delta taken from the output leaves over.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core.problem import Config, Cotangents, Outputs
from jax_cudnn_fmha._core.remainder import row_products, unrounded

# Two programs' sums for one logit are at most so many units in the last place apart.
_SAME_LOGIT = 32
# Beside its largest logit, a row whose logsumexp is below this has one key that counts.
_ONE_HOT_LSE = 1e-3


class RowStats(NamedTuple):
    """Each is [B, N, T]. P is exp(score - offset - lse), and `delta` the sum of P * dP."""

    offset: Array
    lse: Array
    delta: Array


def given_stats(outputs: Outputs, d_out: Array) -> RowStats:
    offset = jnp.zeros_like(outputs.lse) if outputs.offset is None else outputs.offset
    return RowStats(offset, outputs.lse, row_products(d_out, unrounded(outputs), offset.dtype))


def holds_all(given: RowStats, own: RowStats) -> Array:
    """Whether the keys that `own` was computed over have all of the row's weight."""
    eps, apart = float(jnp.finfo(given.lse.dtype).eps), own.offset - given.offset
    has_max = jnp.abs(apart) <= _SAME_LOGIT * eps * jnp.abs(given.offset)
    log_share = (apart - given.lse) + own.lse
    is_one_hot = jnp.abs(given.lse) < _ONE_HOT_LSE
    return (has_max & is_one_hot) | (log_share >= -2 * eps * jnp.abs(given.lse))


def refined(
    config: Config, given: RowStats, own: RowStats, out: Array, cotangents: Cotangents
) -> RowStats:
    """Picks between the forward pass's statistics and `own`, recomputed over this call's keys.

    If the softmax has other keys too, `own` counts only where it agrees with `given`.
    """
    if not config.part_of_softmax:
        # A sink's share of the probability is in the logsumexp, but not among the keys.
        share = cotangents.share
        return own if share is None else own._replace(lse=own.lse - jnp.log(share))
    dtype, is_whole = given.lse.dtype, holds_all(given, own)
    # The two deltas may differ by the rounding of the output and of two sums.
    rounding = float(jnp.finfo(out.dtype).eps) + 16 * float(jnp.finfo(dtype).eps)
    bound = rounding * row_products(abs(cotangents.out), abs(out), dtype)
    return RowStats(
        jnp.where(is_whole, own.offset, given.offset),
        jnp.where(is_whole, own.lse, given.lse),
        jnp.where(jnp.abs(own.delta - given.delta) <= bound, own.delta, given.delta),
    )
