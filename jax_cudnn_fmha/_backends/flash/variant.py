"""What a kernel is compiled for. Batch, heads, lengths and the band are run-time arguments."""

import dataclasses
from pathlib import Path
from typing import Literal, NamedTuple

from jax_cudnn_fmha._backends.flash import tiling
from jax_cudnn_fmha._backends.flash.generator.functions import generate
from jax_cudnn_fmha._backends.flash.products import products
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, WARPGROUP_ROWS, Gives, Tile
from jax_cudnn_fmha._core.cells import CELL, CELL_WORDS
from jax_cudnn_fmha._core.problem import Config, Modifier
from jax_cudnn_fmha._runtime.launches import TensorMap
from jax_cudnn_fmha._runtime.nvrtc import Program

# By dtype, PTX's name.
ELEMENTS = {"bfloat16": "bf16", "float16": "f16"}
KERNELS = Path(__file__).parent / "kernels"


class Hook(NamedTuple):
    """A struct of kernels/hooks.cuh, and the values of its members."""

    name: Literal["Scaled", "SoftCapped"]
    members: dict[str, float]


def score_hook(config: Config) -> Hook:
    if config.soft_cap is None:
        return Hook("Scaled", {"unit": config.scale})
    cap = config.soft_cap
    return Hook("SoftCapped", {"unit": cap, "scale_over_cap": config.scale / cap})


def mask_mod_lines(mask_mod: Modifier | None) -> list[str]:
    body, terms, same_query = (
        ("return true;", (), "true") if mask_mod is None else generate(mask_mod)
    )
    return [
        '#include "ptx/basics.cuh"',
        '#include "scalar.cuh"',
        f"constexpr int kMaskTerms = {max(len(terms), 1)};",
        f"DEVICE bool mask_mod(const Term* terms, Position at) {{\n{body}\n}}",
        "DEVICE bool same_query(const Term* terms, Position at, int other)",
        f"{{ return {same_query}; }}",
    ]


@dataclasses.dataclass(frozen=True)
class Variant:
    gives: Gives
    dtype: str
    # Rounded up to whole steps of a product. TMA fills the rest with zeros.
    head_size: int
    value_size: int
    tile: Tile
    hook: str
    # Whether each example has a band of its own.
    has_bands: bool
    has_ids: bool
    has_dead_rows: bool
    # In a tile of the backward pass's statistics.
    queries: int = 0
    # Whether the sums of dQ are added up in a fixed order.
    takes_turns: bool = False
    # For a mask array, and whether that or the mask_mod differs among the heads.
    has_bits: bool = False
    mask_mod: Modifier | None = None
    masks_by_head: bool = False

    @property
    def has_mask(self) -> bool:
        return self.has_bits or self.mask_mod is not None

    @property
    def has_tables(self) -> bool:
        """Whether a part of its schedule is built on the device."""
        return self.has_bands or self.has_ids or self.has_mask

    @property
    def threads(self) -> int:
        """One more warpgroup loads."""
        return 2 * (self.tile.rows + WARPGROUP_ROWS)

    @property
    def share_columns(self) -> int:
        """Of a warpgroup's share of dQ. See kernels/query_sums.cuh."""
        if self.head_size > PANEL_COLUMNS:
            return PANEL_COLUMNS
        return self.head_size if self.tile.columns == 128 else self.head_size // 2

    @property
    def spare_registers(self) -> int:
        """The reserves come from ptxas's log: with less, it spills or serialises the products."""
        columns, gives = self.tile.columns, self.gives
        for_slopes = columns // 2 * (self.hook != "Scaled" and Gives.KEY_GRADIENTS in gives)
        for_masks = 8 * self.has_bands + 8 * self.has_ids
        # With whole panels throughout, addresses take fewer registers.
        is_lean = Gives.KEY_GRADIENTS in gives and self.tile == (128, 64)
        is_lean &= self.head_size == self.value_size == 2 * PANEL_COLUMNS
        for_the_rest = 20 if is_lean else 24 + columns // 8
        reserved = for_slopes + for_masks + for_the_rest
        return tiling.spare_registers(gives, self.head_size, self.value_size, self.tile, reserved)

    @property
    def _note_bytes(self) -> int:
        """Of a MaskNote."""
        cells = self.tile.rows // CELL * (1 if self.tile.columns in (32, CELL) else 2)
        return cells * 4 * CELL_WORDS * self.has_bits + 16 * self.has_mask

    @property
    def budget(self) -> tiling.Budget:
        sizes = self.head_size, self.value_size
        return tiling.budget(self.gives, *sizes, self.tile, self.spare_registers, self._note_bytes)

    @property
    def fits_shared_memory(self) -> bool:
        """The sums of dQ leave through the staging."""
        budget, sums = self.budget, self.gives is Gives.ALL_GRADIENTS
        return budget.stages >= 2 and (budget.staging_panels > 0 or not sums)

    @property
    def _constants(self) -> dict[str, int]:
        warpgroups = self.tile.rows // WARPGROUP_ROWS
        producer, consumer = tiling.REGISTERS[warpgroups]
        return {
            "head_size": self.head_size,
            "value_size": self.value_size,
            "warpgroups": warpgroups,
            "columns": self.tile.columns,
            "queries": self.queries,
            "share_columns": self.share_columns,
            "owns_keys": self.gives.owns_keys,
            "gives_qk": self.gives.needs_d_weights,
            "gives_values": Gives.D_VALUE in self.gives,
            "sums_queries": self.gives is Gives.ALL_GRADIENTS,
            "takes_turns": self.takes_turns,
            "has_bands": self.has_bands,
            "has_ids": self.has_ids,
            "has_bits": self.has_bits,
            "has_mask_mod": self.mask_mod is not None,
            "masks_by_head": self.masks_by_head,
            "has_dead_rows": self.has_dead_rows,
            "shared_bytes": tiling.SHARED_BYTES,
            "producer_registers": producer,
            "consumer_registers": consumer,
            **self.budget._asdict(),
        }

    @property
    def program(self) -> Program:
        def declaration(name: str, value: int) -> str:
            name = name.title().replace("_", "")
            return f"  static constexpr {type(value).__name__} k{name} = {int(value)};"

        lines = [
            f'#define FMHA_ELEMENT "{ELEMENTS[self.dtype]}"',
            *mask_mod_lines(self.mask_mod),
            '#include "hooks.cuh"',
            '#include "ptx/wgmma.cuh"',
            *products((self.tile.columns, self.head_size, self.value_size, self.share_columns)),
            "struct Variant {",
            *(declaration(*constant) for constant in self._constants.items()),
            f"  using ScoreHook = {self.hook};",
            "};",
            f'#include "{"forward" if self.gives is Gives.OUT else "backward"}.cuh"',
        ]
        return Program("\n".join(lines), KERNELS)


def panels_of(buffer: str, tokens: int) -> TensorMap:
    """Moves that many tokens of one head of [B, tokens, heads, size] to or from a Tile."""
    return TensorMap(buffer, (1, tokens, 1, PANEL_COLUMNS), swizzle_bytes=2 * PANEL_COLUMNS)
