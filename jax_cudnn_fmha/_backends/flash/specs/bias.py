"""How kernels/score/bias.cuh reads a bias."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, ROW_BYTES, Tile
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._runtime.launches import Pointer, TensorMap

# By dtype, an unsigned type of its size.
ELEMENTS = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "u8"),
    **dict.fromkeys(("bfloat16", "float16"), "u16"),
    "float32": "u32",
    "float64": "u64",
}
# If this many heads share a bias, a copy with rows aligned for TMA is small beside the scores, and
# is read faster. That does not hold for rows within one panel.
_SHARERS_FOR_PADDING = 8


class BiasForm(NamedTuple):
    dtype: str
    by_query: bool
    by_key: bool
    # The bytes of an entry if TMA can bring tiles, and otherwise 0.
    tile_entry_bytes: int
    has_aligned_rows: bool
    # Whether a table names each batch entry's copy.
    is_partly_shared: bool
    # Whether batch entries share the bias but heads do not, so that work is ordered by head first.
    goes_by_head: bool

    @property
    def is_matrix(self) -> bool:
        return self.by_query and self.by_key

    def constants(self) -> dict[str, int | str]:
        return {
            "has_bias": True,
            "bias_element": self.dtype,
            "bias_bits": ELEMENTS[self.dtype],
            "bias_by_query": self.by_query,
            "bias_by_key": self.by_key,
            "shares_bias": self.is_partly_shared,
            "goes_by_head": self.goes_by_head,
        }

    def slot_bytes(self, tile: Tile, is_key_stationary: bool) -> int:
        queries, keys = tile[::-1] if is_key_stationary else tile
        return queries * aligned(keys * self.tile_entry_bytes, ROW_BYTES)

    def tma_map(self, bias: Array, queries: int) -> TensorMap:
        """Moves one panel of a tile, whose rows are queries whichever side is stationary."""
        size, (_, n, t, s) = self.tile_entry_bytes, bias.shape
        box = ROW_BYTES // size, queries, 1, 1
        strides = size * s, size * s * t, size * s * t * n
        return TensorMap(Pointer("bias"), size, ROW_BYTES, bias.shape[::-1], strides, box)


def _missing_keys(bias: Array) -> int:
    """The padding that a row needs, since TMA's rows must start at multiples of 16 bytes."""
    return -bias.shape[-1] % (16 // bias.dtype.itemsize)


def _comes_in_tiles(bias: Array, operands: Operands) -> bool:
    b, n, t, s = bias.shape
    is_worth_padding = operands.sizes.b * operands.sizes.n >= _SHARERS_FOR_PADDING * b * n
    is_worth_padding &= s > PANEL_COLUMNS
    is_matrix = min(t, s) > 1 and bias.dtype.itemsize in (2, 4)
    return is_matrix and (is_worth_padding or not _missing_keys(bias))


def as_read(operands: Operands) -> Array | None:
    if (bias := operands.bias) is None or not _comes_in_tiles(bias, operands):
        return bias
    return jnp.pad(bias, [(0, 0)] * 3 + [(0, _missing_keys(bias))]) if _missing_keys(bias) else bias


def form_of(operands: Operands) -> BiasForm | None:
    if (bias := operands.bias) is None:
        return None
    b, n, t, s = bias.shape
    return BiasForm(
        bias.dtype.name,
        t > 1,
        s > 1,
        bias.dtype.itemsize * _comes_in_tiles(bias, operands),
        not _missing_keys(bias),
        operands.bias_sharing is not None,
        min(n, t, s) > 1 and b < operands.sizes.b,
    )
