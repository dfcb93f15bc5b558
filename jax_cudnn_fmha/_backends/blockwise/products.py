"""The matrix products of a tile."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Config, Operands, stats_dtype


def _takes_16_bits(platform: str) -> bool:
    """CPUs have no fast 16-bit products."""
    return platform != "cpu"


class Products(NamedTuple):
    """The three matrix products of attention, over [B, heads, rows or keys, ...].

    A group's heads are stacked as rows, so each is a plain batched product and needs no transpose.
    """

    platform: str
    config: Config
    operands: Operands

    def rounded(self, array: Array) -> Array:
        """To the query's dtype and back. XLA may drop a pair of casts that nothing parts."""
        return lax.optimization_barrier(array.astype(self.operands.query.dtype)).astype(array.dtype)

    def as_operand(self, array: Array) -> Array:
        """What a product takes from it. A sum over this then reads the same 16-bit array."""
        return self.rounded(array) if _takes_16_bits(self.platform) else array

    def _einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        accumulator = stats_dtype(self.operands)
        dtype = self.operands.query.dtype if _takes_16_bits(self.platform) else accumulator
        precision = lax.Precision.HIGH if self.config.tf32 else lax.Precision.HIGHEST
        return jnp.einsum(
            subscripts,
            left.astype(dtype),
            right.astype(dtype),
            precision=precision if dtype == accumulator else None,
            preferred_element_type=accumulator,
        )

    def _stacked(self, array: Array) -> Array:
        return array.reshape(len(array), self.operands.sizes.k, -1, array.shape[-1])

    def _unstacked(self, array: Array) -> Array:
        return array.reshape(len(array), self.operands.sizes.n, -1, array.shape[-1])

    def tile(self, rows: Array, keys: Array) -> Array:
        return self._unstacked(self._einsum("bktd,bksd->bkts", self._stacked(rows), keys))

    def per_row(self, tile: Array, keys: Array) -> Array:
        return self._unstacked(self._einsum("bkts,bksd->bktd", self._stacked(tile), keys))

    def per_key(self, tile: Array, rows: Array) -> Array:
        return self._einsum("bkts,bktd->bksd", self._stacked(tile), self._stacked(rows))


def swapped(array: Array) -> Array:
    """Between tokens first, as the operands are, and heads first."""
    return array.swapaxes(1, 2)
