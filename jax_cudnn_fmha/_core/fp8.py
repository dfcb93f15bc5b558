"""The 8-bit format, its scales, and its rounding.

Scales are powers of two. So a rounded value is exact in 16 bits too, and a tensor's parts round as
the whole does, apart from entries near underflow.
"""

import jax.numpy as jnp
from jax import Array, lax

_LIMITS = jnp.finfo(jnp.float8_e4m3fn)
# Under this bound, the product of two scales stays finite in float32.
_LARGEST_SCALE = 2.0**48

# The axes of [B, tokens, heads, size] that share a scale. Keys share theirs by head, since a scale
# for each key would cost each score a multiplication.
BY_TOKEN, BY_HEAD = (3,), (1, 3)


def scale_for(array: Array, axes: tuple[int, ...]) -> Array:
    """The largest scale that keeps every entry within e4m3, or NaN if an entry is not finite."""
    largest = jnp.abs(array).max(axes, keepdims=True).astype(jnp.float32)
    ratio = jnp.minimum(float(_LIMITS.max) / largest, _LARGEST_SCALE)
    power = lax.bitcast_convert_type(ratio, jnp.int32) & 0x7F800000
    return jnp.where(jnp.isfinite(largest), lax.bitcast_convert_type(power, jnp.float32), jnp.nan)


def rounded(array: Array, scale: Array | float) -> Array:
    """Scales, rounds to e4m3 and scales back, without the pair of casts that XLA might drop."""
    scaled = array.astype(jnp.float32) * scale
    step, largest = float(_LIMITS.smallest_subnormal), float(_LIMITS.max)
    is_subnormal = jnp.abs(scaled) < float(_LIMITS.tiny)
    near = jnp.where(
        is_subnormal,
        jnp.round(scaled / step) * step,
        lax.reduce_precision(scaled, 8, _LIMITS.nmant),
    )
    return jnp.clip(near, -largest, largest) * (1 / scale)
