"""The one grid on which masks are examined, whatever tiles a kernel then takes.

A mask has a kind for each cell of 64 x 64 scores, as int8 [..., N, query cells, key cells]. An axis
along which it broadcasts keeps size 1. What lies past the end of a sequence does not count.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

CELL = 64
# In this order, the kind of two masks together is at most the lesser of theirs.
EMPTY, PARTIAL, FULL = range(3)
# Of 32 bits, for the entries of one cell. docs/architecture.md gives their order.
CELL_WORDS = CELL * CELL // 32

# For the queries and for the keys.
Pair = tuple[int, int]


def cell_counts(size: Pair) -> Pair:
    return math.ceil(size[0] / CELL), math.ceil(size[1] / CELL)


def _any_in(flags: Array, axis: int, old: int, new: int, tokens: int) -> Array:
    """From a flag for every `old` tokens to one for every `new`."""
    if flags.shape[axis] == 1 or old == new:
        return flags
    before, count, after = flags.shape[:axis], flags.shape[axis], flags.shape[axis + 1 :]
    unit = math.gcd(old, new)
    fine = jnp.broadcast_to(jnp.expand_dims(flags, axis + 1), (*before, count, old // unit, *after))
    fine = lax.slice_in_dim(lax.collapse(fine, axis, axis + 2), 0, -(-tokens // unit), axis=axis)
    padding = [(0, -fine.shape[axis] % (new // unit) * (i == axis)) for i in range(flags.ndim)]
    coarse = jnp.pad(fine, padding).reshape(*before, -(-tokens // new), new // unit, *after)
    return coarse.any(axis=axis + 1)


def regridded(kinds: Array, old: Pair, new: Pair, size: Pair) -> Array:
    """From blocks of one size to those of another. `size` counts tokens."""

    def any_in_block(flags: Array) -> Array:
        for side in 1, 0:
            flags = _any_in(flags, flags.ndim - 2 + side, old[side], new[side], size[side])
        return flags

    keeps, hides = any_in_block(kinds != EMPTY), any_in_block(kinds != FULL)
    return keeps.astype(jnp.int8) + (~hides).astype(jnp.int8)


def kinds_of(blocks: Array, block_size: Pair, size: Pair) -> Array:
    """Of a boolean array in which each entry stands for a block."""
    return regridded(blocks.astype(jnp.int8) * FULL, block_size, (CELL, CELL), size)
