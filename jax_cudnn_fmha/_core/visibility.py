"""Which keys a row sees by lengths, band and segment ids."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, vmap

from jax_cudnn_fmha._core.problem import UNBOUNDED, Config, Lengths, Operands


def lengths(operands: Operands) -> Lengths:
    """The query and key lengths: [B], or [1] when nothing is padded."""
    _, t, s, *_ = operands.sizes
    return operands.lengths or Lengths(jnp.full(1, t, jnp.int32), jnp.full(1, s, jnp.int32))


def indices(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


def bounds(config: Config) -> tuple[int, int]:
    left, right = (UNBOUNDED if side is None else side for side in (config.left, config.right))
    return left, right


def _sides(config: Config, operands: Operands) -> tuple[Any, Any]:
    """The band's left and right side, narrowed by any run-time window: ints, or [B or 1]."""
    left, right = bounds(config)
    if operands.window is None:
        return left, right
    return jnp.minimum(operands.window[:, 0], left), jnp.minimum(operands.window[:, 1], right)


def band_edges(config: Config, operands: Operands) -> tuple[Array, Array]:
    """(low, high), each [B or 1]: row r sees the unpadded keys from r + low to r + high."""
    (q_length, kv_length), (left, right) = lengths(operands), _sides(config, operands)
    origin = kv_length - q_length if config.bottom_right else jnp.zeros_like(q_length)
    return origin - left, origin + right


def key_range(config: Config, operands: Operands, rows: Array) -> tuple[Array, Array]:
    """Each row sees the keys from `start` up to `stop`, which are [B or 1, rows]."""
    q_length, kv_length = (length[:, None] for length in lengths(operands))
    rows = rows[None]
    low, high = (edge[:, None] for edge in band_edges(config, operands))
    start, stop = rows + low, jnp.minimum(rows + high + 1, kv_length)
    if operands.draft:
        depths = jnp.take(operands.draft.depths, rows[0], axis=1, mode="clip")
        start, stop = jnp.minimum(depths + low, kv_length - q_length), kv_length
    start, stop = jnp.broadcast_arrays(jnp.maximum(start, 0), jnp.where(rows < q_length, stop, 0))
    return start, stop


def sees_keys(config: Config, operands: Operands) -> Array:
    """[B or 1, 1, T], true for the rows that see any key by position."""
    start, stop = key_range(config, operands, indices(operands.sizes.t))
    return (start < stop)[:, None, :]


class Reach(NamedTuple):
    """The keys that a run of rows sees. Each field is [B or 1], and 0 where no row sees a key.

    Some row sees each key from `first` up to `end`. Every row that sees anything sees the keys from
    `low` up to `high`, if there are any.
    """

    first: Array
    low: Array
    high: Array
    end: Array


def reach(config: Config, operands: Operands, first_row: Any = 0, rows: int | None = None) -> Reach:
    """The reach of a run of rows, by default all. A closed form spares a reduction's kernel."""
    (q_length, kv_length), (left, right) = lengths(operands), _sides(config, operands)
    if operands.draft:
        start, stop = key_range(config, operands, indices(operands.sizes.t))
        end = stop.max(axis=1)
        first = jnp.where(start < stop, start, end[:, None]).min(axis=1)
        return Reach(first, end, end, end)
    origin = kv_length - q_length if config.bottom_right else 0
    end_row = q_length if rows is None else jnp.minimum(q_length, first_row + rows)
    # The positions of the first and the last row that see a key.
    top = jnp.maximum(origin + first_row, -right)
    bottom = jnp.minimum(origin + end_row - 1, kv_length - 1 + left)
    edges = top - left, bottom - left, top + right + 1, bottom + right + 1
    return Reach(*(jnp.where(top <= bottom, jnp.clip(x, 0, kv_length), 0) for x in edges))


def visible(config: Config, operands: Operands, rows: Array, keys: Array) -> Array:
    """[B or 1, 1, rows, keys], true where the row sees the key."""
    start, stop = (edge[:, None, :, None] for edge in key_range(config, operands, rows))
    keys = lax.broadcast_to_rank(keys, 4)
    in_range = (start <= keys) & (keys < stop)
    if operands.draft is None:
        return in_range
    q_length, kv_length = lengths(operands)

    def kept(keys: Array, mask: Array = operands.draft.mask) -> Array:
        new = keys - (kv_length - q_length)[:, None, None]
        own = jnp.take(mask, rows, axis=1, mode="clip")
        is_kept = jnp.take_along_axis(own, jnp.maximum(new, 0), axis=2, mode="clip")
        return (new < 0) | is_kept

    # Under a selection, each head has keys of its own.
    return in_range & (kept(keys[:, 0])[:, None] if keys.shape[1] == 1 else vmap(kept, 1, 1)(keys))


def all_visible(config: Config, operands: Operands) -> Array:
    return visible(config, operands, indices(operands.sizes.t), indices(operands.sizes.s))


def same_segment(q_ids: Array, kv_ids: Array) -> Array:
    """The mask [B, 1, rows, keys] that segment ids [B, rows] and [B, keys] stand for."""
    return (q_ids[:, None, :, None] == kv_ids[:, None, None, :]) & (kv_ids[:, None, None, :] >= 0)


def id_ranges(ids: Array, size: int) -> tuple[Array, Array]:
    """The least and the greatest id in each run of `size` tokens. The least skips padding."""
    edges = [(0, 0)] * (ids.ndim - 1) + [(0, -ids.shape[-1] % size)]
    runs, limits = jnp.pad(ids, edges, "edge").reshape(*ids.shape[:-1], -1, size), jnp.iinfo(ids)
    return runs.min(axis=-1, where=runs >= 0, initial=limits.max), runs.max(axis=-1)


def hides_by_position(config: Config, operands: Operands) -> bool:
    limits = config.left, config.right, operands.lengths, operands.window
    return any(limit is not None for limit in limits)


def may_have_empty_rows(config: Config, operands: Operands) -> bool:
    """Whether position alone can leave a row without keys."""
    sizes = operands.sizes
    bound = config.right if config.bottom_right else config.left
    if operands.window is not None:
        bound = 0
    return operands.lengths is not None or (bound is not None and sizes.t > sizes.s + bound)


def real_tokens(lengths: Array | None, ids: Array | None, shape: tuple[int, ...]) -> Array:
    """[..., tokens], false for padding."""
    real = jnp.ones(shape, bool) if ids is None else ids >= 0
    if lengths is None:
        return real
    return real & (lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) < lengths[..., None])


def real_queries(operands: Operands) -> Array:
    """[..., T], false for padding."""
    shape, starts, ids = operands.query.shape[:-2], operands.query_starts, operands.segment_ids
    lengths = operands.lengths and operands.lengths.query
    if starts is None or lengths is None:
        return real_tokens(lengths, ids and ids.query, shape)
    # The first and the last ragged sequence own the rows outside the caller's offsets.
    return real_tokens(starts[..., -1], None, shape) & ~real_tokens(lengths[..., 0], None, shape)


def unpadded_keys(operands: Operands) -> Array:
    """[..., S], false for the keys that are padding by their length or their segment id."""
    lengths, ids = operands.lengths, operands.segment_ids
    shape = *operands.query.shape[:-3], operands.sizes.s
    return real_tokens(lengths and lengths.key, ids and ids.key, shape)


def zero_tokens(tokens: Array, keep: Array) -> Array:
    """Clears the tokens of [B, T, heads, size] where `keep`, [B, T], is false."""
    return jnp.where(keep[:, :, None, None], tokens, 0)


def zero_padding(tokens: Array, length: Array | None, start: Any = 0) -> Array:
    """Clears the tokens of [B, T, heads, size], counted from `start`, that lie past the length."""
    if length is None:
        return tokens
    positions = start + indices(tokens.shape[1])
    return zero_tokens(tokens, positions[None] < length[:, None])


def zero_rows(tokens: Array, keep: Array) -> Array:
    """Clears the rows of [B, T, N, size] where `keep`, which broadcasts to [B, N, T], is false."""
    return jnp.where(keep.swapaxes(-1, -2)[..., None], tokens, 0)
