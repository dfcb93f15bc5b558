"""How the blockwise backend cuts the score matrix into tiles, and which tiles it may skip."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.blockwise import chosen
from jax_cudnn_fmha._backends.blockwise.blocks import Block, fixed_block, nth_block
from jax_cudnn_fmha._core.block_mask import EMPTY, MASK_BLOCK
from jax_cudnn_fmha._core.modifiers.grid import kept_by
from jax_cudnn_fmha._core.problem import Config, MaskBlocks, Operands
from jax_cudnn_fmha._core.visibility import bounds, indices, reach, visible

Carry = TypeVar("Carry")
# The keys of a tile.
Keys = Block | chosen.ChosenKeys

_LARGE_TILE = 2**26
_MOST_STRIPS = 8


class Tiling(NamedTuple):
    rows: int
    # The keys of a tile. None gives each block of rows one tile, a strip as wide as its band.
    keys: int | None


def _block_size(platform: str, operands: Operands) -> int:
    """A tile's side, such that it fits a CPU's cache, or outlasts its launches on a GPU."""
    block_size, tile_elements = (256, 2**21) if platform == "cpu" else (1024, _LARGE_TILE)
    sizes = operands.sizes
    while block_size > 128 and sizes.b * sizes.n * block_size**2 > tile_elements:
        block_size //= 2
    return block_size


def choose_tiling(platform: str, config: Config, operands: Operands) -> Tiling:
    """Square tiles, but for large heads, where adding up the tiles costs as much as their GEMMs.

    Wider tiles need fewer additions. Strips need none, and no loop whose end the host waits for,
    but each is compiled by itself.
    """
    if operands.selection:
        return Tiling(chosen.tile_rows(platform, operands), chosen.keys_per_row(operands))
    size, (b, t, s, n, _, d, e) = _block_size(platform, operands), operands.sizes
    has_masks = operands.mask is not None or config.mask_mod or operands.segment_ids
    if platform == "cpu" or max(d, e) <= 128 or has_masks:
        return Tiling(size, size)
    width = s if config.left is None or config.right is None else size + config.left + config.right
    is_static = operands.lengths is None
    if is_static and t <= _MOST_STRIPS * size and b * n * size * min(width, s) <= _LARGE_TILE:
        return Tiling(size, None)
    is_wide = min(width, s) >= 16 * size and b * n * size * 2 * size <= _LARGE_TILE
    return Tiling(size, 2 * size if is_wide else size)


def for_row_blocks(
    operands: Operands, tiling: Tiling, body: Callable[[Block, Carry], Carry], carry: Carry
) -> Carry:
    """Loops over the blocks of rows, last first, so that a row's fresh block writes it last."""
    queries = operands.sizes.t
    count = -(-queries // tiling.rows)
    if tiling.keys is None:
        for start in range(0, queries, tiling.rows):
            carry = body(fixed_block(start, min(start + tiling.rows, queries)), carry)
        return carry

    def step(index: Array, carry: Carry) -> Carry:
        return body(nth_block(count - 1 - index, tiling.rows, queries), carry)

    return lax.fori_loop(0, count, step, carry)


def _strip(config: Config, operands: Operands, rows: Block) -> tuple[int, int]:
    (_, t, s, *_), (left, right) = operands.sizes, bounds(config)
    position = int(rows.start) + (s - t if config.bottom_right else 0)
    return max(position - left, 0), min(position + rows.positions.size + right, s)


def _keys_in_blocks(blocks: MaskBlocks, rows: Block, keys: int) -> Array:
    """[B, S]: the keys in a block of the mask that is not empty for one of the rows."""
    own = jnp.append(rows.positions[::MASK_BLOCK], rows.positions[-1]) // MASK_BLOCK
    kinds = blocks.at(own[:, None], indices(-(-keys // MASK_BLOCK))[None])
    is_seen = (kinds != EMPTY).any(axis=(1, 2))
    return jnp.take(is_seen, indices(keys) // MASK_BLOCK, axis=1, mode="clip")


def _keys_in_sight(config: Config, operands: Operands, rows: Block) -> Array:
    """[S], true at least for every key that one of the rows sees in some example."""
    keys = indices(operands.sizes.s)[None]
    first, *_, end = reach(config, operands, rows.start, rows.positions.size)
    in_sight = (first[:, None] <= keys) & (keys < end[:, None])
    if operands.mask is not None:
        in_sight &= rows.read(operands.mask, 2).any(axis=(1, 2))
    if config.mask_mod is not None and operands.block_mask is not None:
        in_sight &= _keys_in_blocks(operands.block_mask, rows, operands.sizes.s)
    elif config.mask_mod is not None and operands.mask_mod is not None:
        kept = kept_by(config.mask_mod, operands.mask_mod, rows.positions, keys[0])
        in_sight &= (kept & visible(config, operands, rows.positions, keys[0])).any(axis=(1, 2))
    if operands.segment_ids:
        q_ids, kv_ids = rows.read(operands.segment_ids.query, 1), operands.segment_ids.key
        highest = q_ids.max(axis=1, keepdims=True)
        lowest = jnp.where(q_ids >= 0, q_ids, highest).min(axis=1, keepdims=True)
        in_sight &= (jnp.maximum(lowest, 0) <= kv_ids) & (kv_ids <= highest)
    return in_sight.any(axis=0)


def for_visible_key_blocks(
    config: Config,
    operands: Operands,
    rows: Block,
    tiling: Tiling,
    body: Callable[[Keys, Carry], Carry],
    carry: Carry,
) -> Carry:
    if operands.selection:
        return body(chosen.ChosenKeys.of(operands, rows), carry)
    keys, block_size = operands.sizes.s, tiling.keys
    if block_size is None:
        start, stop = _strip(config, operands, rows)
        return body(fixed_block(start, stop), carry) if start < stop else carry
    if keys <= block_size:
        return body(nth_block(jnp.int32(0), block_size, keys), carry)
    in_sight = jnp.pad(_keys_in_sight(config, operands, rows), (0, -keys % block_size))
    needed = in_sight.reshape(-1, block_size).any(axis=1)
    (order,) = jnp.nonzero(needed, size=needed.size)

    def step(index: Array, carry: Carry) -> Carry:
        return body(nth_block(order[index], block_size, keys), carry)

    return lax.fori_loop(0, needed.sum(), step, carry)
