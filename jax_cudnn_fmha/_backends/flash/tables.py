"""The part of a schedule that is built on the device, from lengths, a traced window and ids."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.flash.schedule import Band
from jax_cudnn_fmha._backends.flash.tiling import Tile
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.visibility import band_edges, indices, lengths

_WORD = 32


def _bands(config: Config, operands: Operands) -> Band:
    b, t, s, *_ = operands.sizes
    low, high = band_edges(config, operands)
    members = *lengths(operands), jnp.maximum(low, -t), jnp.minimum(high, s)
    return Band(*(jnp.broadcast_to(x, b)[:, None] for x in members))


def _in_32_bits(q_ids: Array, kv_ids: Array) -> tuple[Array, Array]:
    """Wider ids become their ranks, which keeps equal ones equal and their order."""
    if jnp.iinfo(q_ids.dtype).max < 2**31:
        return q_ids.astype(jnp.int32), kv_ids.astype(jnp.int32)
    ordered = jnp.sort(jnp.concatenate([q_ids, kv_ids], axis=1).ravel())
    q_ranks, kv_ranks = (
        jnp.where(x < 0, -1, jnp.searchsorted(ordered, x, method="sort").astype(jnp.int32))
        for x in (q_ids, kv_ids)
    )
    return q_ranks, kv_ranks


def _in_tiles(ids: Array, length: Array, size: int, padding: int) -> Array:
    """[B, tiles, size], with one id for all padding."""
    ids = jnp.where((ids >= 0) & (indices(ids.shape[1])[None] < length), ids, padding)
    ids = jnp.pad(ids, [(0, 0), (0, -ids.shape[1] % size)], constant_values=padding)
    return ids.reshape(len(ids), -1, size)


def _extremes(ids: Array) -> tuple[Array, Array, Array]:
    """Of each tile: the least id, the least that is no padding, and the greatest."""
    real = jnp.where(ids >= 0, ids, jnp.iinfo(jnp.int32).max)
    return ids.min(axis=-1), real.min(axis=-1), ids.max(axis=-1)


def _tile_flags(row_ids: Array, column_ids: Array, first: Array, end: Array) -> Array:
    """[B, row tiles, 3, column tiles], as TileBits names them."""
    row_least, row_low, row_high = (x[:, :, None] for x in _extremes(row_ids))
    least, low, high = (x[:, None, :] for x in _extremes(column_ids))
    column = indices(column_ids.shape[1])[None, None]
    in_band = (first[..., None] <= column) & (column < end[..., None])
    visited = in_band & (row_low <= high) & (low <= row_high)
    mixed = (row_least != high) | (row_high != least)
    return jnp.stack(jnp.broadcast_arrays(visited, mixed, least < 0), axis=2)


def _as_words(flags: Array) -> Array:
    """[B, row tiles, words, 3]."""
    flags = jnp.pad(flags, [(0, 0)] * 3 + [(0, -flags.shape[-1] % _WORD)])
    flags = flags.reshape(*flags.shape[:-1], -1, _WORD).swapaxes(2, 3).astype(jnp.uint32)
    return (flags << lax.broadcasted_iota(jnp.uint32, flags.shape, 4)).sum(4, dtype=jnp.uint32)


def _ranked(counts: Array) -> Array:
    """Long rows first, so that short ones fill the gaps. Within a factor of two, order stays."""
    classes = lax.clz(counts).ravel()
    return lax.sort_key_val(classes, indices(classes.size))[1]


def build(config: Config, operands: Operands, tile: Tile, owns_keys: bool) -> dict[str, Array]:
    """By their names in kernels/schedule.cuh."""
    band, rows = _bands(config, operands), operands.sizes.t
    if owns_keys:
        band, rows = band.transposed(), operands.sizes.s
    tops = tile.rows * indices(math.ceil(rows / tile.rows))[None]
    first, end = band.tile_range(tile, tops, jnp)
    bands = jnp.concatenate(band, axis=1)
    if operands.q_segments is None or operands.kv_segments is None:
        return {"bands": bands, "ranked": _ranked(end - first)}
    ids = _in_32_bits(operands.q_segments, operands.kv_segments)[:: -1 if owns_keys else 1]
    row_ids = _in_tiles(ids[0], band.rows, tile.rows, -1)
    column_ids = _in_tiles(ids[1], band.columns, tile.columns, -2)
    flags = _tile_flags(row_ids, column_ids, first, end)
    counts = flags[:, :, 0].sum(axis=-1, dtype=jnp.int32)
    return {
        "bands": bands,
        "ranked": _ranked(counts),
        "counts": counts,
        "bits": _as_words(flags),
        "row_ids": row_ids,
        "column_ids": column_ids,
    }
