"""What the blockwise backward pass needs of each row, and where the forward pass's will not do.

With large logits, another program's scores differ from these by more than the probabilities bear.
And the softmax is then often one-hot, so that the scores' gradient P * (dP - mean) must cancel
exactly: large queries and keys would magnify what a mean taken from the output leaves over.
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
    """[B, N, T]. P is exp(score - offset - lse), and `mean` is the sum of P * dP."""

    offset: Array
    lse: Array
    mean: Array


def given_stats(outputs: Outputs, d_out: Array) -> RowStats:
    offset = jnp.zeros_like(outputs.lse) if outputs.offset is None else outputs.offset
    return RowStats(offset, outputs.lse, row_products(d_out, unrounded(outputs), offset.dtype))


def holds_all(given: RowStats, own: RowStats) -> Array:
    """Whether the keys that `own` was computed over have all of the row's weight."""
    eps, apart = float(jnp.finfo(given.lse.dtype).eps), own.offset - given.offset
    has_peak = jnp.abs(apart) <= _SAME_LOGIT * eps * jnp.abs(given.offset)
    log_share = (apart - given.lse) + own.lse
    is_one_hot = jnp.abs(given.lse) < _ONE_HOT_LSE
    return (has_peak & is_one_hot) | (log_share >= -2 * eps * jnp.abs(given.lse))


def beside_sinks(own: RowStats, share: Array | None) -> RowStats:
    return own if share is None else own._replace(lse=own.lse - jnp.log(share))


def refined(
    config: Config, given: RowStats, own: RowStats, out: Array, cotangents: Cotangents
) -> RowStats:
    """`own` was recomputed over the keys at hand. Beside others, it counts only where it agrees."""
    if not config.part_of_softmax:
        return beside_sinks(own, cotangents.share)
    dtype, is_whole = given.lse.dtype, holds_all(given, own)
    # That of the output, and that of two sums.
    rounding = float(jnp.finfo(out.dtype).eps) + 16 * float(jnp.finfo(dtype).eps)
    bound = rounding * row_products(abs(cotangents.out), abs(out), dtype)
    return RowStats(
        jnp.where(is_whole, own.offset, given.offset),
        jnp.where(is_whole, own.lse, given.lse),
        jnp.where(jnp.abs(own.mean - given.mean) <= bound, own.mean, given.mean),
    )
