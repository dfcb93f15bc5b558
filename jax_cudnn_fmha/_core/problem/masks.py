"""The groups of operands for masks and modifiers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class ModifierInputs(NamedTuple):
    """What a `score_mod` or a `mask_mod` reads, besides the score and the two positions."""

    # The indices are arrays, so that they stay global however a call is sharded or sliced.
    batch_index: Array
    head_index: Array
    # The arrays that the modifier closes over. Each has a first axis for the copies that vmap
    # maps, of size 1 if all examples share the array.
    captures: tuple[Array, ...]
    # Which of those copies each example reads.
    capture_index: Array

    def axes(self) -> dict[str, str]:
        return {"batch_index": "b", "head_index": "Bn", "capture_index": "b"}


class MaskBlocks(NamedTuple):
    """A block mask: what the kernels read of a mask. _core/block_mask.py describes the blocks."""

    # EMPTY, PARTIAL or FULL for each block.
    kinds: Array
    # A mask array's entries packed into bits, with the queries as rows and with the keys as rows.
    # A mask_mod has no bits: the kernels evaluate it in partial blocks.
    query_bits: Array | None = None
    key_bits: Array | None = None
    # A long mask_mod that keeps only nearby keys has its kinds here, for an odd number of diagonals
    # around the main one. The outermost are EMPTY, and stand for all beyond them. A block's kind is
    # then the lesser of this and `kinds`.
    diagonals: Array | None = None
    # Only below the lowering, from a selection: the keys that some query chose.
    real_keys: Array | None = None

    def axes(self) -> dict[str, str]:
        bits = {"query_bits": "BNRC.", "key_bits": "BNCR."}
        return bits | {"kinds": "BNRC", "diagonals": "BN..", "real_keys": "bs"}

    def at(self, rows: Array, columns: Array) -> Array:
        """The kinds [..., N, *indices] of the blocks at indices that broadcast together."""

        def read(kinds: Array, *place: Array) -> Array:
            own = (jnp.clip(x, 0, n - 1) for x, n in zip(place, kinds.shape[-2:], strict=True))
            return kinds[..., *jnp.broadcast_arrays(*own)]

        kinds, near = read(self.kinds, rows, columns), self.diagonals
        if near is None:
            return kinds
        return jnp.minimum(kinds, read(near, rows, columns - rows + near.shape[-1] // 2))

    def within(self, other: "MaskBlocks | None") -> "MaskBlocks":
        """The intersection with any other block mask. At most one of the two has bits."""
        if other is None:
            return self
        with_bits = self if other.query_bits is None else other
        kinds = jnp.minimum(self.kinds, other.kinds)
        return with_bits._replace(kinds=kinds, diagonals=_lesser(self.diagonals, other.diagonals))


def _lesser(one: Array | None, other: Array | None) -> Array | None:
    if one is None or other is None:
        return other if one is None else one
    narrow, wide = sorted((one, other), key=lambda x: x.shape[-1])
    margin = (wide.shape[-1] - narrow.shape[-1]) // 2
    return jnp.minimum(narrow, wide[..., margin : margin + narrow.shape[-1]])


class MaskSource(NamedTuple):
    """What a block mask is computed from: a mask array, or else the inputs of a `mask_mod`."""

    mask: Array | None = None
    mask_mod: ModifierInputs | None = None

    def axes(self) -> dict[str, str]:
        return {"mask": "BNTS"}

    def size(self, of_mask_mod: Any) -> tuple[int, int]:
        """The queries and keys. An array has its own, which shrink when it is sharded."""
        return of_mask_mod if self.mask is None else (self.mask.shape[-2], self.mask.shape[-1])

    def along_heads(self, of: Callable[[Any], Any]) -> tuple[Any, ...]:
        """The entries for [..., N] of `of(array)`, which is an array's shape or its sharding."""
        if self.mask_mod is None:
            return tuple(of(self.mask))[:-2]
        return *of(self.mask_mod.batch_index), of(self.mask_mod.head_index)[-1]
