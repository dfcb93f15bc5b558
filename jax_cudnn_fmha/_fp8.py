"""The 8-bit format, its scales, and its rounding.

Scales are powers of two. So a rounded value is exact in 16 bits too, and a tensor's parts round as
the whole does, apart from entries near underflow.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._problem import Config

DTYPE = jnp.float8_e4m3fn
_LIMITS = jnp.finfo(DTYPE)
WEIGHT_SCALE = 256.0
# Two scales can then be multiplied in float32.
_LARGEST_SCALE = 2.0**48


def has_kernel(config: Config) -> bool:
    return not config.bottom_right


def scale_for(array: Array) -> Array:
    """The largest that keeps every entry in range. NaN if one is not finite."""
    largest = jnp.abs(array).max().astype(jnp.float32)
    ratio = jnp.minimum(float(_LIMITS.max) / largest, _LARGEST_SCALE)
    power = lax.bitcast_convert_type(ratio, jnp.int32) & 0x7F800000
    return jnp.where(jnp.isfinite(largest), lax.bitcast_convert_type(power, jnp.float32), jnp.nan)


def encoded(array: Array, scale: Array) -> Array:
    return (array.astype(jnp.float32) * scale).astype(DTYPE)


def decoded(array: Array, scale: Array | float) -> Array:
    return array.astype(jnp.float32) * (1 / scale)


def rounded(array: Array, scale: Array | float) -> Array:
    """`decoded(encoded(...))`, spelt out because XLA may drop a narrowing cast and its inverse."""
    scaled = array.astype(jnp.float32) * scale
    step, largest = float(_LIMITS.smallest_subnormal), float(_LIMITS.max)
    is_subnormal = jnp.abs(scaled) < float(_LIMITS.tiny)
    near = jnp.where(
        is_subnormal,
        jnp.round(scaled / step) * step,
        lax.reduce_precision(scaled, 8, _LIMITS.nmant),
    )
    return decoded(jnp.clip(near, -largest, largest), scale)
