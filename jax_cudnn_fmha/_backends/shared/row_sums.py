"""`accurate_grad`, which keeps a mean that the keys share out of dQ.

dQ is dS K, so whatever a row of dS adds up to is multiplied by that mean. Rounding dS to 16 bits
moves this sum, and so does any error in the row's delta. The right sum is known: it is zero, but
for the logsumexp's cotangent.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Config, Cotangents, Operands, Outputs
from jax_cudnn_fmha._core.sharing import spread
from jax_cudnn_fmha._core.visibility import indices, reach

# A key's squared distance from the mean may be this many times its squared length.
_FARTHEST = 1.25

Forward = Callable[[Config, Operands], Outputs]


class RowSums(NamedTuple):
    """Sums over each row's keys, [B, N, T]. A slope is a logit's derivative by its QK product."""

    # The sum of dS.
    d_scores: Array | float
    # The sum of what rounding added to dS times the slope. If the slope is the same for all keys,
    # this may be the sum of the whole rounded product, with 0 for `d_scores`.
    rounding: Array
    # The sum of P times the slope, through which an error in delta reaches dQ.
    slopes: Array | float


def whole_scale(config: Config, operands: Operands) -> Array | float:
    """The static scale times any run-time one. It broadcasts to [B, N, T]."""
    return config.scale if operands.scale is None else operands.scale[..., None] * config.scale


def _mean_key(config: Config, operands: Operands) -> tuple[Array, Array]:
    """The mean key, [B, 1, N, D], and whether it is about as near to every key as zero, or nearer.

    Such a mean harms no row, whichever keys the row sees and weighs.
    """
    (_, _, s, n, k, *_), key = operands.sizes, spread(operands.key, operands.key_sharing)
    first, *_, end = (edge[:, None] for edge in reach(config, operands))
    is_read = (first <= indices(s)[None]) & (indices(s)[None] < end)
    if operands.segment_ids is not None:
        is_read &= operands.segment_ids.key >= 0
    counts, key = is_read[..., None, None] & jnp.isfinite(key), key.astype(jnp.float32)
    mean = jnp.nan_to_num(jnp.mean(key, axis=1, keepdims=True, where=counts))
    excess = jnp.sum((key - mean) ** 2 - _FARTHEST * key**2, axis=-1, where=counts)
    return jnp.repeat(mean, n // k, axis=2), (excess <= 0).all()


def _weighted_keys(forward: Forward, config: Config, operands: Operands) -> Array:
    """[B, T, N, D]: each row's mean of the keys, weighted by its probabilities."""
    plain = config.for_forward().replace(dropout_rate=0.0, keeps_remainder=False, fine_delta=False)
    keys_as_values = operands._replace(value=operands.key, dropout=None)
    return forward(plain, keys_as_values).out.astype(jnp.float32)


def corrected(
    d_query: Array,
    sums: RowSums,
    forward: Forward,
    config: Config,
    operands: Operands,
    outputs: Outputs,
    cotangents: Cotangents,
) -> Array:
    """Takes the error in each row's sum of dS, times a mean key, out of dQ.

    Any mean gives the right gradient, and one near the row's keys gives the least error.
    """
    right = 0 if cotangents.lse is None else cotangents.lse
    right = right if cotangents.share is None else right * cotangents.share
    error = sums.rounding + (sums.d_scores - right) * sums.slopes
    error = jnp.where(outputs.lse != -jnp.inf, error, 0).swapaxes(1, 2)[..., None]

    def without(mean: Array) -> Array:
        return (d_query.astype(jnp.float32) - error * mean).astype(d_query.dtype)

    mean, serves_all = _mean_key(config, operands)
    return lax.cond(
        serves_all,
        lambda: without(mean),
        lambda: without(_weighted_keys(forward, config, operands)),
    )
