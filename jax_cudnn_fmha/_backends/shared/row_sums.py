"""The part of `accurate_grad` that keeps a mean which the keys share out of dQ.

dQ is dS K, so whatever a row of dS adds up to is multiplied by that mean. Rounding dS to 16 bits
moves this sum, and so does any error in the row's delta. The right sum is known: it is zero, but
for the logsumexp's cotangent.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._core.problem import Config, Cotangents, Operands, Outputs
from jax_cudnn_fmha._core.sharing import spread
from jax_cudnn_fmha._core.visibility import indices, reach


class RowSums(NamedTuple):
    """[B, N, T], over a row's keys. A slope is the derivative of the cap and the score_mod."""

    # Of dS. Where every slope is 1, this may be taken after rounding, and stand for all three.
    d_scores: Array
    # Of what rounding added to dS times the slope.
    rounding: Array | float = 0.0
    # Of P times the slope, through which an error in the delta reaches dQ.
    slopes: Array | float = 1.0


def _mean_key(config: Config, operands: Operands) -> Array:
    """[B, 1, N, D]. Any vector gives the right gradient, and one near the keys the least error."""
    (_, _, s, n, k, *_), key = operands.sizes, spread(operands.key, operands.key_sharing)
    first, *_, end = (edge[:, None] for edge in reach(config, operands))
    is_read = (first <= indices(s)[None]) & (indices(s)[None] < end)
    if operands.kv_segments is not None:
        is_read &= operands.kv_segments >= 0
    counts = is_read[..., None, None] & jnp.isfinite(key)
    mean = jnp.mean(key, axis=1, dtype=jnp.float32, keepdims=True, where=counts)
    return jnp.repeat(jnp.where(jnp.isfinite(mean), mean, 0), n // k, axis=2)


def corrected(
    d_query: Array,
    sums: RowSums,
    config: Config,
    operands: Operands,
    outputs: Outputs,
    cotangents: Cotangents,
) -> Array:
    right = 0 if cotangents.lse is None else cotangents.lse
    right = right if cotangents.share is None else right * cotangents.share
    error = sums.rounding + (sums.d_scores - right) * sums.slopes
    error = jnp.where(outputs.lse != -jnp.inf, error * config.scale, 0).swapaxes(1, 2)[..., None]
    wide = d_query.astype(jnp.float32)
    return (wide - error * _mean_key(config, operands)).astype(d_query.dtype)
