"""The 8-bit formats, their scales, and their rounding.

Scales are powers of two. So a rounded value is exact in 16 bits too, and a tensor's parts round as
the whole does, apart from entries near underflow.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._problem import Config, Operands

# For queries, keys, values, weights and the output.
PRECISE = jnp.float8_e4m3fn
# For gradients, whose size is harder to foresee.
WIDE = jnp.float8_e5m2
WEIGHT_SCALE = 256.0
# The backward pass rounds the weights after dividing by their sum. With more keys they underflow.
MOST_KEYS = 2**14
# Two scales can then be multiplied in float32.
_LARGEST_SCALE = 2.0**48


def has_forward_kernel(config: Config) -> bool:
    return not config.bottom_right


def has_backward_kernel(config: Config, operands: Operands) -> bool:
    _, _, s, _, _, d, e = operands.sizes
    keys = s if config.left is None or config.right is None else config.left + config.right + 1
    return has_forward_kernel(config) and d == e == 128 and min(keys, s) <= MOST_KEYS


def peak(array: Array) -> Array:
    return jnp.abs(array).max().astype(jnp.float32)


def scale_for(largest: Array, dtype: Any) -> Array:
    """The largest that keeps such an entry in range. NaN if that is not finite."""
    ratio = jnp.minimum(float(jnp.finfo(dtype).max) / largest, _LARGEST_SCALE)
    power = lax.bitcast_convert_type(ratio, jnp.int32) & 0x7F800000
    return jnp.where(jnp.isfinite(largest), lax.bitcast_convert_type(power, jnp.float32), jnp.nan)


def encoded(array: Array, scale: Array, dtype: Any) -> Array:
    return (array.astype(jnp.float32) * scale).astype(dtype)


def decoded(array: Array, scale: Array | float) -> Array:
    return array.astype(jnp.float32) * (1 / scale)


def with_mantissa(array: Array, dtype: Any) -> Array:
    """Rounds as the format would if it had float32's range."""
    return lax.reduce_precision(array.astype(jnp.float32), 8, jnp.finfo(dtype).nmant)


def rounded(array: Array, scale: Array | float, dtype: Any) -> Array:
    """`decoded(encoded(...))`, spelt out because XLA may drop a narrowing cast and its inverse."""
    scaled, limits = array.astype(jnp.float32) * scale, jnp.finfo(dtype)
    step, largest = float(limits.smallest_subnormal), float(limits.max)
    is_subnormal = jnp.abs(scaled) < float(limits.tiny)
    near = jnp.where(is_subnormal, jnp.round(scaled / step) * step, with_mantissa(scaled, dtype))
    return decoded(jnp.clip(near, -largest, largest), scale)
