"""The lift: the power of two by which the backward kernels multiply P in float16.

The P and dS of a long row lie below float16's normal range. The kernels divide their results by the
lift again.
"""

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import masks
from jax_cudnn_fmha._core.problem import Config, Cotangents, Operands, Outputs
from jax_cudnn_fmha._core.sharing import spread
from jax_cudnn_fmha._core.visibility import unpadded_keys

# The largest power of two in float16 has this exponent.
_LARGEST_EXPONENT = 15


def _largest(magnitudes: Array, counts: Array) -> Array:
    return jnp.where(counts & jnp.isfinite(magnitudes), magnitudes, 0).max()


def _lengths(tokens: Array) -> Array:
    return jnp.linalg.norm(tokens.astype(jnp.float32), axis=-1)


def exponent(config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents) -> Array:
    """The lift's highest exponent at which no dS overflows. |dO| |V| bounds dP and delta."""
    is_live = outputs.lse != -jnp.inf
    is_real = unpadded_keys(operands)
    if (by_masks := masks.real_keys(config, operands)) is not None:
        is_real &= by_masks
    value = _largest(spread(_lengths(operands.qkv[2]), operands.key_sharing), is_real[..., None])
    d_out = _largest(_lengths(cotangents.out).swapaxes(1, 2), is_live)
    bound = 2 * d_out * value / (1 - config.dropout_rate)
    if cotangents.lse is not None:
        bound += _largest(jnp.abs(cotangents.lse), is_live)
    if operands.scale is not None:
        bound *= jnp.abs(operands.scale).max()
    highest = _LARGEST_EXPONENT - jnp.ceil(jnp.log2(bound))
    return jnp.where(highest > 0, jnp.minimum(highest, _LARGEST_EXPONENT), 0)
