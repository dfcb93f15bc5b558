"""Writes new keys or values into a paged cache."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_fmha._api.arrays import checked_array, checked_tokens, with_rank
from jax_cudnn_fmha._api.caches import make_offsets, make_table, owners, ragged_tokens
from jax_cudnn_fmha._api.operands import checked_lengths
from jax_cudnn_fmha._api.pools import checked_pool, make_scale
from jax_cudnn_fmha._core.problem import wide_dtype
from jax_cudnn_fmha._core.sharding import replicated
from jax_cudnn_fmha._core.visibility import indices


def append_to_pages(
    pages: ArrayLike,
    new: ArrayLike,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    query_offsets: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> Array:
    """Returns the pool with each sequence's newest keys, or values, at their places.

    Under `jax.jit` it works in place if `pages` is donated. A token is dropped if its position is
    negative or past the page table, or if its page is out of range.

    Args:
      pages: `[pages, page_size, K, D]`.
      new: `[B, T, K, D]`, or `[tokens, K, D]` with `query_offsets`. It takes the pool's dtype.
      page_table: integers `[B, pages_per_sequence]`.
      key_value_seq_lengths: `[B]`, each sequence's tokens, the real new ones included.
      query_seq_lengths: `[B]`, how many of the T rows, from the first, are real, as in
        `paged_attention`. The rest is padding, which is never written and may hold NaN.
      query_offsets: integers `[B + 1]`, as `ragged_paged_attention` takes them.
      scale: a scalar or `[K]`, which pages of 8 bits need. The tokens are divided by it, rounded to
        the nearest and saturated. Pass the same as `key_scale` or `value_scale` to read them.
    """
    if query_seq_lengths is not None and query_offsets is not None:
        raise ValueError(
            "append_to_pages takes query_seq_lengths for padded rows [B, T, K, D], or "
            "query_offsets for ragged rows [tokens, K, D]; got both."
        )
    pool = checked_pool("pages", pages, "pages, page_size, K, D")
    divisor = make_scale("scale", scale, pool, "pages")
    if query_offsets is None:
        rows, offsets = checked_tokens("new", new, "B, T, K, D"), None
        sequences = len(rows)
    else:
        rows = ragged_tokens("new", new, "tokens, K, D")
        offsets = make_offsets(query_offsets, rows.shape[1])
        sequences = len(offsets) - 1
    if rows.shape[2:] != pool.shape[2:]:
        raise ValueError(
            f"new must end in the heads and head size of pages, {pool.shape[2:]}; "
            f"got {rows.shape[2:]}."
        )
    lengths = checked_array("key_value_seq_lengths", key_value_seq_lengths, jnp.integer)
    lengths = with_rank("key_value_seq_lengths", lengths, (sequences,), "the batch shape")
    counts = checked_lengths("query_seq_lengths", query_seq_lengths, (sequences,), rows.shape[1])
    return _append(pool, rows, make_table(page_table, sequences), lengths, counts, offsets, divisor)


def _stored(rows: Array, scale: Array | None, dtype: Any) -> Array:
    if scale is None:
        return rows.astype(dtype)
    wide = wide_dtype(dtype)
    rows = rows.astype(wide) / scale.astype(wide).reshape(1, 1, -1, 1)
    if dtype == jnp.int8:
        return jnp.clip(jnp.round(rows), -128, 127).astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(rows, -largest, largest).astype(dtype)


def _in_32_bits(integers: Array, largest: int) -> Array:
    """Clamps to int32 from -1 to `largest`, so that a negative entry stays negative."""
    limits = jnp.iinfo(integers.dtype)
    return jnp.clip(integers, max(limits.min, -1), min(limits.max, largest)).astype(jnp.int32)


@jax.jit
def _append(
    pool: Array,
    rows: Array,
    table: Array,
    lengths: Array,
    counts: Array,
    offsets: Array | None,
    scale: Array | None,
) -> Array:
    """Scatters rows into the pool. Without `offsets`, sequence b has `counts[b]` real rows."""
    (pages, page_size), tokens = pool.shape[:2], rows.shape[1]
    if 0 in (pool.size, table.size, tokens):
        return pool
    table, room = replicated(_in_32_bits(table, pages)), table.shape[1] * page_size
    lengths = jnp.broadcast_to(replicated(_in_32_bits(lengths, room + tokens)), len(table))
    if offsets is None:
        sequences = indices(len(table))[:, None]
        from_the_end = indices(tokens)[None] - replicated(counts)[:, None]
        positions, is_owned = lengths[:, None] + from_the_end, from_the_end < 0
    else:
        sequences, positions, is_owned = (x[None] for x in owners(lengths, offsets, tokens))
    page = table.at[sequences, positions // page_size].get(mode="clip")
    is_kept = is_owned & (positions >= 0) & (positions < room) & (page >= 0)
    place = jnp.where(is_kept, page, pages), positions % page_size
    layout = jax.typeof(pool).sharding
    return pool.at[place].set(
        _stored(rows, scale, pool.dtype),
        mode="drop",
        out_sharding=layout if any(layout.spec) else None,
    )
