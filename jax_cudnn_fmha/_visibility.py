"""Which keys a row sees by position alone: the lengths, causality and the window."""

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._problem import Config, Operands


def lengths(operands: Operands) -> tuple[Array, Array]:
    """The query and key lengths: [B], or [1] when nothing is padded."""
    if operands.q_lengths is None or operands.kv_lengths is None:
        sizes = operands.sizes
        return jnp.full(1, sizes.t, jnp.int32), jnp.full(1, sizes.s, jnp.int32)
    return operands.q_lengths, operands.kv_lengths


def indices(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


def key_range(config: Config, operands: Operands, rows: Array) -> tuple[Array, Array]:
    """Each row sees the keys from `start` up to `stop`, which are [B or 1, rows]."""
    q_length, kv_length = (length[:, None] for length in lengths(operands))
    position = rows + (kv_length - q_length if config.bottom_right else 0)
    start = jnp.zeros((1, 1), jnp.int32) if config.left is None else position - config.left
    stop = (
        kv_length if config.right is None else jnp.minimum(position + config.right + 1, kv_length)
    )
    start, stop = jnp.broadcast_arrays(jnp.maximum(start, 0), jnp.where(rows < q_length, stop, 0))
    return start, stop


def visible(config: Config, operands: Operands, rows: Array, keys: Array) -> Array:
    """[B or 1, 1, rows, keys], true where the row sees the key."""
    start, stop = (edge[:, None, :, None] for edge in key_range(config, operands, rows))
    return (start <= keys) & (keys < stop)


def hides_by_position(config: Config, operands: Operands) -> bool:
    return not (config.left is None and config.right is None and operands.q_lengths is None)


def may_have_empty_rows(config: Config, operands: Operands) -> bool:
    """Whether position alone can leave a row without keys."""
    sizes = operands.sizes
    reach = config.right if config.bottom_right else config.left
    return operands.q_lengths is not None or (reach is not None and sizes.t > sizes.s + reach)


def zero_padding(tokens: Array, positions: Array, length: Array | None) -> Array:
    """Clears the tokens of [B, positions, heads, size] that lie past their example's length."""
    if length is None:
        return tokens
    return jnp.where((positions < length[:, None])[:, :, None, None], tokens, 0)


def zero_rows(tokens: Array, keep: Array) -> Array:
    """Clears the rows of [B, T, N, size] where `keep`, which broadcasts to [B, N, T], is false."""
    return jnp.where(keep.swapaxes(1, 2)[..., None], tokens, 0)
