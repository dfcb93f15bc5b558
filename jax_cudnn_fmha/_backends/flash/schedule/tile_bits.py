"""The table that says of each tile whether a task visits it, and what it must hide there."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.flash.features import masks
from jax_cudnn_fmha._backends.flash.schedule.order import Schedule
from jax_cudnn_fmha._core.block_mask import EMPTY, FULL, MASK_BLOCK, regridded
from jax_cudnn_fmha._core.problem import Config, MaskBlocks, Operands
from jax_cudnn_fmha._core.visibility import indices

_WORD = 32


class Flags(NamedTuple):
    """The flags of TileBits. Each broadcasts to [B, heads, row tiles, column tiles, members]."""

    visited: Array
    mixed: Array
    padded: Array

    def together(self, other: "Flags") -> "Flags":
        visited = self.visited & other.visited
        return Flags(visited, self.mixed | other.mixed, self.padded | other.padded)

    @property
    def words(self) -> Array:
        """As TileBits: [B, heads, row tiles, words, 3]."""
        bits = lax.collapse(jnp.stack(jnp.broadcast_arrays(*self), axis=3), 4)
        bits = jnp.pad(bits, [(0, 0)] * 4 + [(0, -bits.shape[-1] % _WORD)])
        bits = bits.reshape(*bits.shape[:-1], -1, _WORD).swapaxes(3, 4).astype(jnp.uint32)
        return (bits << lax.broadcasted_iota(jnp.uint32, bits.shape, 5)).sum(5, dtype=jnp.uint32)


class Grid(NamedTuple):
    """The tiles that the table covers: all, or in each row `width` of them from `first` on."""

    schedule: Schedule
    is_key_stationary: bool
    first: Array | None = None
    width: int = 0

    @property
    def columns(self) -> Array:
        """[row tiles or 1, tiles]: the column of each."""
        if self.first is None:
            return indices(self.schedule.column_tiles)[None]
        return self.first[:, None] + indices(self.width)[None]

    def by_row(self, values: Array) -> Array:
        """Gives values [B, row tiles] the axes of a flag."""
        return values[:, None, :, None, None]

    def by_column(self, values: Array) -> Array:
        """Gives values [B, column tiles] the axes of a flag."""
        if self.first is None:
            return values[:, None, None, :, None]
        return jnp.take(values, self.columns, axis=1, mode="clip")[:, None, :, :, None]


def _extremes(ids: Array) -> tuple[Array, Array, Array]:
    """For each tile: the least id, the least that is not padding, and the greatest."""
    real = jnp.where(ids >= 0, ids, jnp.iinfo(jnp.int32).max)
    return ids.min(axis=-1), real.min(axis=-1), ids.max(axis=-1)


def _by_ids(grid: Grid, row_ids: Array, column_ids: Array) -> Flags:
    row_least, row_low, row_high = map(grid.by_row, _extremes(row_ids))
    least, low, high = map(grid.by_column, _extremes(column_ids))
    mixed = (row_least != high) | (row_high != least)
    least_of_keys = row_least if grid.is_key_stationary else least
    return Flags((row_low <= high) & (low <= row_high), mixed, least_of_keys < 0)


def _kinds(grid: Grid, blocks: MaskBlocks) -> Array:
    """The kinds of the tiles, [B, N, row tiles, tiles]."""
    (height, width), (rows, columns, *_) = grid.schedule.tile, grid.schedule.band
    if grid.first is None:
        kinds = blocks.kinds.swapaxes(2, 3) if grid.is_key_stationary else blocks.kinds
        return regridded(kinds, (MASK_BLOCK, MASK_BLOCK), (height, width), (rows, columns))
    # A tile touches at most two columns of blocks: those of its first and its last token.
    top, left = indices(grid.schedule.row_tiles)[:, None] * height, grid.columns * width
    down = [jnp.minimum(top + x, rows - 1) // MASK_BLOCK for x in range(0, height, MASK_BLOCK)]
    across = [jnp.minimum(left + x, columns - 1) // MASK_BLOCK for x in (0, width - 1)]
    places = ((y, x) if grid.is_key_stationary else (x, y) for x in down for y in across)
    touched = jnp.stack([blocks.at(*place) for place in places])
    keeps_any, keeps_all = (touched != EMPTY).any(axis=0), (touched == FULL).all(axis=0)
    return keeps_any.astype(jnp.int8) + keeps_all.astype(jnp.int8)


def _by_blocks(grid: Grid, blocks: MaskBlocks) -> Flags:
    kinds = _kinds(grid, blocks)
    members = min(grid.schedule.members, kinds.shape[1])
    kinds = jnp.moveaxis(kinds.reshape(len(kinds), -1, members, *kinds.shape[2:]), 2, 4)
    return Flags(kinds != EMPTY, kinds != FULL, jnp.bool_(False))


def _by_padding(grid: Grid, is_harmless: Array) -> Flags:
    rows, columns = grid.schedule.tile
    if grid.is_key_stationary:
        padded = grid.by_row(masks.padded_tiles(is_harmless, rows))
    else:
        padded = grid.by_column(masks.padded_tiles(is_harmless, columns))
    return Flags(jnp.bool_(True), jnp.bool_(False), padded)


def _by_band(grid: Grid, first: Array, end: Array, length: Array, has_padding: bool) -> Flags:
    """No tile is mixed by the band, since the kernels find its edge."""
    column = grid.columns[None, None, :, :, None]
    first, end, length = map(grid.by_row, (first, end, length))
    padded = ((column + 1) * grid.schedule.tile.columns > length) & has_padding
    return Flags((first <= column) & (column < end), jnp.bool_(False), padded)


def flags(
    config: Config,
    operands: Operands,
    grid: Grid,
    ids: tuple[Array, Array] | None,
    length: Array,
    in_band: tuple[Array, Array],
) -> Flags:
    """From all masks. `ids` are in tiles, and `length` counts each example's streamed tokens."""
    sources = [_by_band(grid, *in_band, length, operands.lengths is not None)]
    if ids:
        sources.append(_by_ids(grid, *ids))
    if operands.block_mask:
        sources.append(_by_blocks(grid, operands.block_mask))
    if (is_harmless := masks.harmless_keys(config, operands)) is not None:
        sources.append(_by_padding(grid, is_harmless))
    return functools.reduce(Flags.together, sources)
