"""The GEMMs of a tile."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Config, Operands, stats_dtype
from jax_cudnn_fmha._core.token_lists import packed_heads


class Gemms(NamedTuple):
    """The three forms of GEMM in attention, over [B, heads, rows or keys, ...].

    A group's heads are stacked as rows, so each is a plain batched GEMM and needs no transpose.
    Under a selection each row has its own keys, [B, packs, rows, keys, size], and the GEMMs are
    batched over the rows too.
    """

    platform: str
    config: Config
    operands: Operands

    @property
    def rounds(self) -> bool:
        """Whether the GEMMs round their operands to 16 bits. A CPU has no fast GEMM for those."""
        return self.platform != "cpu" and self.operands.query.dtype.itemsize == 2

    def as_operand(self, array: Array) -> Array:
        """Rounds an array as a GEMM's operand. XLA may drop a pair of casts, but not this."""
        mantissa_bits = jnp.finfo(self.operands.query.dtype).nmant
        return lax.reduce_precision(array, 8, mantissa_bits) if self.rounds else array

    def _einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        """float16 goes as TF32, which has its digits and the range that P and dS need."""
        if self.operands.selection:
            subscripts = subscripts.replace("bkt", "bkht").replace("bks", "bkts")
        accumulator = stats_dtype(self.operands)
        is_narrow = self.rounds and self.operands.query.dtype == jnp.bfloat16
        dtype = jnp.bfloat16 if is_narrow else accumulator
        precision = lax.Precision.HIGH if self.config.tf32 or self.rounds else lax.Precision.HIGHEST
        return jnp.einsum(
            subscripts,
            left.astype(dtype),
            right.astype(dtype),
            precision=None if is_narrow else precision,
            preferred_element_type=accumulator,
        )

    def _stacked(self, array: Array) -> Array:
        if self.operands.selection:
            return array.reshape(len(array), -1, packed_heads(self.operands), *array.shape[2:])
        return array.reshape(len(array), self.operands.sizes.k, -1, array.shape[-1])

    def _unstacked(self, array: Array) -> Array:
        return array.reshape(len(array), self.operands.sizes.n, -1, array.shape[-1])

    def tile(self, rows: Array, keys: Array) -> Array:
        return self._unstacked(self._einsum("bktd,bksd->bkts", self._stacked(rows), keys))

    def per_row(self, tile: Array, keys: Array) -> Array:
        stacked = self._stacked(self.as_operand(tile))
        return self._unstacked(self._einsum("bkts,bksd->bktd", stacked, keys))

    def per_key(self, tile: Array, rows: Array) -> Array:
        stacked = self._stacked(self.as_operand(tile))
        return self._einsum("bkts,bktd->bksd", stacked, self._stacked(rows))


def swapped(array: Array) -> Array:
    """Swaps [B, tokens, heads, ...], as the operands are, and [B, heads, tokens, ...]."""
    return array.swapaxes(1, 2)
