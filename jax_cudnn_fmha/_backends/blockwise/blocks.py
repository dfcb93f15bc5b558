"""A run of consecutive queries or keys, which is one side of a tile."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._core.dropout import drawn_mask
from jax_cudnn_fmha._core.sharing import Sharing, spread, summed
from jax_cudnn_fmha._core.visibility import indices


class Block(NamedTuple):
    """A run of positions along one axis.

    The last block of an axis is moved back to fit, which saves padding the arrays. Its overlap
    with the block before is not `fresh`, and must not be counted twice.
    """

    start: Any  # an int32 scalar
    positions: Array
    fresh: Array

    def read(self, array: Array, axis: int) -> Array:
        if array.shape[axis] == 1:
            return array
        return lax.dynamic_slice_in_dim(array, self.start, self.positions.size, axis)

    def write(self, array: Array, block: Array, axis: int) -> Array:
        return lax.dynamic_update_slice_in_dim(array, block.astype(array.dtype), self.start, axis)

    def add(self, array: Array, block: Array, axis: int) -> Array:
        return self.write(array, self.read(array, axis).astype(block.dtype) + block, axis)

    # The methods below are for a block of keys. `ChosenKeys` has them too.

    def read_scores(self, array: Array, rows: "Block", sharing: Sharing | None = None) -> Array:
        """The tile's part of an array that broadcasts to [B, N, T, S]."""
        return spread(self.read(rows.read(array, 2), 3), sharing)

    def add_scores(
        self, array: Array, tile: Array, rows: "Block", sharing: Sharing | None
    ) -> Array:
        """The transpose of `read_scores`."""
        shared = tuple(axis for axis in range(4) if array.shape[axis] == 1)
        tile = summed(tile, sharing).sum(axis=shared, keepdims=True)
        # Starts are clamped, which makes them 0 along an axis of size 1.
        start = (jnp.int32(0), jnp.int32(0), rows.start, self.start)
        tile += lax.dynamic_slice(array, start, tile.shape)
        return lax.dynamic_update_slice(array, tile, start)

    def add_tokens(self, array: Array, tokens: Array, sharing: Sharing | None) -> Array:
        """Adds [B, K, keys, size] to the gradient of the keys or the values."""
        return self.add(array, summed(tokens, sharing).swapaxes(1, 2), 1)

    def drawn(self, philox_keys: Array, rate: float, queries: Array) -> Array:
        """The tile's dropout mask."""
        return drawn_mask(philox_keys, rate, queries, self.positions)


def nth_block(index: Array, block_size: int, length: int) -> Block:
    size, index = min(block_size, length), jnp.int32(index)
    start = jnp.minimum(index * size, length - size)
    positions = start + indices(size)
    return Block(start, positions, positions >= index * size)


def fixed_block(start: int, stop: int) -> Block:
    return Block(np.int32(start), start + indices(stop - start), jnp.ones(stop - start, bool))
