"""How the blockwise backend cuts the score matrix into tiles, and which tiles it may skip."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._problem import Config, Operands
from jax_cudnn_fmha._visibility import indices, reach

Carry = TypeVar("Carry")


class Block(NamedTuple):
    """A run of positions along one axis.

    The last block of an axis is moved back to fit, which saves padding the arrays. Its overlap
    with the block before is not `fresh`, and must not be counted twice.
    """

    start: Array
    positions: Array
    fresh: Array

    def read(self, array: Array, axis: int) -> Array:
        if array.shape[axis] == 1:
            return array
        return lax.dynamic_slice_in_dim(array, self.start, self.positions.size, axis)

    def write(self, array: Array, block: Array, axis: int) -> Array:
        return lax.dynamic_update_slice_in_dim(array, block.astype(array.dtype), self.start, axis)

    def add(self, array: Array, block: Array, axis: int) -> Array:
        return self.write(array, self.read(array, axis) + block, axis)


def _block(index: Array, block_size: int, length: int) -> Block:
    size = min(block_size, length)
    start = jnp.minimum(index * size, length - size).astype(jnp.int32)
    positions = start + indices(size)
    return Block(start, positions, positions >= index * size)


def for_row_blocks(
    operands: Operands, block_size: int, body: Callable[[Block, Carry], Carry], carry: Carry
) -> Carry:
    """Goes from last to first, so that what stays written in a row came from its fresh block."""
    queries = operands.sizes.t
    count = -(-queries // block_size)

    def step(index: Array, carry: Carry) -> Carry:
        return body(_block(count - 1 - index, block_size, queries), carry)

    return lax.fori_loop(0, count, step, carry)


def _keys_in_sight(config: Config, operands: Operands, rows: Block) -> Array:
    """[S], true at least for every key that one of the rows sees in some example."""
    keys = indices(operands.sizes.s)
    first, *_, end = reach(config, operands, rows.start, rows.positions.size)
    in_sight = (first[:, None] <= keys) & (keys < end[:, None])
    if operands.mask is not None:
        in_sight &= rows.read(operands.mask, 2).any(axis=(1, 2))
    if operands.q_segments is not None and operands.kv_segments is not None:
        ids = rows.read(operands.q_segments, 1)
        highest = ids.max(axis=1, keepdims=True)
        lowest = jnp.where(ids >= 0, ids, highest).min(axis=1, keepdims=True)
        in_sight &= (jnp.maximum(lowest, 0) <= operands.kv_segments) & (
            operands.kv_segments <= highest
        )
    return in_sight.any(axis=0)


def for_visible_key_blocks(
    config: Config,
    operands: Operands,
    rows: Block,
    block_size: int,
    body: Callable[[Block, Carry], Carry],
    carry: Carry,
) -> Carry:
    keys = operands.sizes.s
    if keys <= block_size:
        return body(_block(jnp.int32(0), block_size, keys), carry)
    in_sight = jnp.pad(_keys_in_sight(config, operands, rows), (0, -keys % block_size))
    needed = in_sight.reshape(-1, block_size).any(axis=1)
    (order,) = jnp.nonzero(needed, size=needed.size)

    def step(index: Array, carry: Carry) -> Carry:
        return body(_block(order[index], block_size, keys), carry)

    return lax.fori_loop(0, needed.sum(), step, carry)
