"""For each row of tiles, the run of tiles outside which it is empty.

A bit for every tile would grow with the square of the length, so long rows get these.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.flash.schedule.order import Schedule
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK
from jax_cudnn_fmha._core.visibility import indices


class Span(NamedTuple):
    """As in kernels/scheduler/schedule.cuh. Each member is [B, row tiles]."""

    first: Array
    tiles: Array
    first_full: Array
    full_tiles: Array
    has_padding: Array

    @property
    def table(self) -> Array:
        return jnp.stack([x.astype(jnp.int32) for x in self], axis=-1)


@jax.vmap
def _occurrences(wanted: Array, ids: Array) -> tuple[Array, Array, Array]:
    """Where each wanted id first comes in `ids`, where it ends, and how often it comes."""
    ordered, places = lax.sort_key_val(ids, indices(len(ids)))
    search = functools.partial(jnp.searchsorted, ordered, wanted, method="scan_unrolled")
    low, high = search(side="left"), search(side="right")
    start, last = (jnp.take(places, x, mode="clip") for x in (low, high - 1))
    return jnp.where(low < high, start, len(ids)), jnp.where(low < high, last + 1, 0), high - low


def _any_between(flags: Array, first: Array, end: Array) -> Array:
    counts = jnp.cumsum(jnp.pad(flags, [(0, 0), (1, 0)]), axis=1)
    before, after = (jnp.take_along_axis(counts, x, axis=1, mode="clip") for x in (first, end))
    return before < after


def of_ids(
    row_ids: Array, column_ids: Array, first: Array, end: Array, is_key_stationary: bool
) -> Span:
    """For ids [B, tiles, tokens] in any order, within the band's tiles from `first` up to `end`."""
    start, stop, count = _occurrences(row_ids, lax.collapse(column_ids, 1))
    size = column_ids.shape[-1]
    start, stop = start.min(axis=-1), stop.max(axis=-1)
    first, end = jnp.maximum(first, start // size), jnp.minimum(end, -(-stop // size))
    # Tiles are full only where the whole row belongs to a document that is in one piece.
    is_whole = (row_ids == row_ids[..., :1]).all(axis=-1) & (count[..., 0] == stop - start)
    first_full = -(-start // size)
    full_tiles = jnp.where(is_whole, jnp.maximum(stop // size - first_full, 0), 0)
    is_padded = ((row_ids if is_key_stationary else column_ids) < 0).any(axis=-1)
    has_padding = is_padded if is_key_stationary else _any_between(is_padded, first, end)
    return Span(first, jnp.maximum(end - first, 0), first_full - first, full_tiles, has_padding)


def of_diagonals(diagonals: int, schedule: Schedule) -> tuple[Span, int]:
    """For a block mask with so many diagonals. Also gives the tiles of every span."""
    (rows, columns), reach = schedule.tile, (diagonals // 2 - 1) * MASK_BLOCK
    tiles = (rows + 2 * reach - 2) // columns + 2
    first = jnp.maximum(indices(schedule.row_tiles) * rows - reach, 0) // columns
    first = jnp.broadcast_to(first, (schedule.batch, schedule.row_tiles))
    return Span(first, jnp.full_like(first, tiles), *[jnp.zeros_like(first)] * 3), tiles
