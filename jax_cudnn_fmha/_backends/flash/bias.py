"""How kernels/bias.cuh reads a bias, and the order of work that keeps a shared one in L2."""

from typing import NamedTuple

from jax import Array

from jax_cudnn_fmha._backends.flash.schedule import Schedule
from jax_cudnn_fmha._backends.flash.tiling import ROW_BYTES, Tile
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._runtime.launches import TensorMap

# By dtype, an unsigned type of its size.
ELEMENTS = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "u8"),
    **dict.fromkeys(("bfloat16", "float16"), "u16"),
    "float32": "u32",
    "float64": "u64",
}
# So many of those who share a tile run at a time. More would crowd their keys out of the L2 cache.
_NEIGHBOURS = 8


class BiasForm(NamedTuple):
    dtype: str
    by_query: bool
    by_key: bool
    # Of an entry, if TMA brings tiles. Otherwise 0.
    tile_entry_bytes: int
    # Whether a table names each example's copy.
    is_partly_shared: bool
    # Whether examples share what heads do not, so that a head goes through the batch.
    goes_by_head: bool

    @property
    def is_matrix(self) -> bool:
        return self.by_query and self.by_key

    def slot_bytes(self, tile: Tile, owns_keys: bool) -> int:
        queries, keys = tile[::-1] if owns_keys else tile
        return queries * -(-keys * self.tile_entry_bytes // ROW_BYTES) * ROW_BYTES

    def map(self, tile: Tile, owns_keys: bool) -> TensorMap | None:
        if not self.tile_entry_bytes:
            return None
        box = 1, 1, tile.columns if owns_keys else tile.rows, ROW_BYTES // self.tile_entry_bytes
        return TensorMap("bias", box, ROW_BYTES)


def suits_tma(bias: Array) -> bool:
    *_, t, s = bias.shape
    return min(t, s) > 1 and bias.dtype.itemsize in (2, 4) and s * bias.dtype.itemsize % 16 == 0


def form_of(operands: Operands) -> BiasForm | None:
    if (bias := operands.bias) is None:
        return None
    b, n, t, s = bias.shape
    return BiasForm(
        bias.dtype.name,
        t > 1,
        s > 1,
        bias.dtype.itemsize * suits_tma(bias),
        operands.bias_sharing is not None,
        min(n, t, s) > 1 and b < operands.sizes.b,
    )


def with_sharers_together(schedule: Schedule, operands: Operands) -> Schedule:
    form = form_of(operands)
    if operands.bias is None or form is None or not form.is_matrix:
        return schedule
    b, n = operands.bias.shape[:2]
    sharers = schedule.batch // b * (schedule.heads if n == 1 else 1)
    heads = max(schedule.section_heads, min(sharers, _NEIGHBOURS))
    return schedule._replace(section_heads=heads, last_heads=max(schedule.last_heads, heads))
