"""Attends to a range of a cache that needs no mask, in pieces that keep the whole GPU busy."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._adapters.shapes import TILE, aligned
from jax_cudnn_fmha._caches import page_size
from jax_cudnn_fmha._problem import Backend, Config, Operands, Pieces
from jax_cudnn_fmha._visibility import indices, key_range

# Starting a piece, and merging its result, take about as long as this many tiles of keys.
_TILES_PER_START = 2
_MOST_PIECES = 128


class Parts(NamedTuple):
    """Attention over several disjoint sets of keys. G counts the query heads of a group."""

    out: Array  # broadcasts to [B, parts, K, T, G, Dv]
    lse: Array  # [B, parts, K, T, G]


def piece_count(tasks: int, keys: int, processors: int) -> int:
    """Into how many pieces to cut each task, a tile of rows against its keys, to end soonest."""

    def duration(count: int) -> int:
        waves = math.ceil(tasks * count / processors)
        return waves * (math.ceil(keys / count / TILE) + _TILES_PER_START)

    return min(range(1, _MOST_PIECES + 1), key=duration)


def by_group(operands: Operands, tokens: Array) -> Array:
    """From [B, T, N, size] to [B, 1, K, T, G, size]."""
    b, t, _, size = tokens.shape
    return tokens.reshape(b, 1, t, operands.sizes.k, -1, size).swapaxes(2, 3)


def _most_keys(config: Config, operands: Operands) -> int:
    _, t, s, *_ = operands.sizes
    # The last row of a bottom-right band sees nothing to its right.
    right = 0 if config.bottom_right and t == 1 else config.right
    return s if config.left is None or right is None else min(s, config.left + right + 1)


def _page_table(operands: Operands, starts: Array, lengths: Array, most_keys: int) -> Array:
    """One row for each piece. cuDNN reads on to the end of a tile, so the first page fills it."""
    assert operands.page_table is not None
    page = page_size(operands)
    offsets = indices(most_keys // page) * page
    positions = starts[..., None] + jnp.where(offsets < lengths[..., None], offsets, 0)
    example = indices(len(starts))[:, None, None]
    return (
        operands.page_table.at[example, positions // page].get(mode="clip").reshape(starts.size, -1)
    )


def over_pieces(
    inner: Backend, config: Config, operands: Operands, start: Array, stop: Array
) -> Parts:
    """Each example's keys from `start` up to `stop`, which lie on page borders."""
    b, t, _, n, k, d, e = operands.sizes
    # With a group's heads as rows, each key is read once, and a few queries fill more of a tile.
    rows, keys = t * n // k, _most_keys(config, operands)
    count = piece_count(b * k * math.ceil(rows / TILE), keys, config.processors)

    # The cuts follow the true lengths, so that short examples keep all their pieces busy too.
    step = (-((start - stop) // (count * TILE)) * TILE)[:, None]
    starts = jnp.minimum(start[:, None] + indices(count) * step, stop[:, None])
    lengths = jnp.minimum(stop[:, None] - starts, step)

    shape = b, count, k, t, n // k
    query = jnp.broadcast_to(by_group(operands, operands.query), (*shape, d))
    call = Operands(query.reshape(-1, k, rows, d).swapaxes(1, 2), operands.key, operands.value)
    if operands.page_table is None:
        first_tokens = starts + indices(b)[:, None] * operands.sizes.s
        call = call._replace(pieces=Pieces(lengths.reshape(-1), first_tokens.reshape(-1)))
    else:
        table = _page_table(operands, starts, lengths, aligned(math.ceil(keys / count), TILE))
        call = call._replace(pieces=Pieces(lengths.reshape(-1)), page_table=table)
    out, lse, *_ = inner.forward(config.unbanded(), call)

    # Rows that see any key see all of these.
    first, end = key_range(config, operands, indices(t))
    live = (first < end)[:, None, None, :, None] & (lengths > 0)[:, :, None, None, None]
    return Parts(
        jnp.where(live[..., None], out.swapaxes(1, 2).reshape(*shape, e), 0),
        jnp.where(live, lse.reshape(shape), -jnp.inf),
    )
