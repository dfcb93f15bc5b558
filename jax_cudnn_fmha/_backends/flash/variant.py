"""What a kernel is compiled for. Batch, heads, lengths and the band are run-time arguments."""

import dataclasses
import math
from pathlib import Path
from typing import Literal, NamedTuple

from jax_cudnn_fmha._backends.flash import bias, tiling
from jax_cudnn_fmha._backends.flash.bias import BiasForm
from jax_cudnn_fmha._backends.flash.generator import mask_mod, score_mod
from jax_cudnn_fmha._backends.flash.generator.score_mod import Function, Partial
from jax_cudnn_fmha._backends.flash.generator.terms import Term
from jax_cudnn_fmha._backends.flash.products import product_in_e4m3, products
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, WARPGROUP_ROWS, Gives, Tile
from jax_cudnn_fmha._core.cells import CELL, CELL_WORDS
from jax_cudnn_fmha._core.problem import Config, Modifier, Operands
from jax_cudnn_fmha._runtime.launches import TensorMap
from jax_cudnn_fmha._runtime.nvrtc import Program

# By dtype, PTX's name of what the tensor cores take.
ELEMENTS = {"bfloat16": "bf16", "float16": "f16", "float32": "f16"}
KERNELS = Path(__file__).parent / "kernels"
_FILES = {
    Gives.OUT: "forward",
    Gives.D_BIAS: "bias_gradient",
    Gives.TANGENT: "tangent",
    Gives.FROM_CACHE: "cache",
    Gives.FROM_BLOCKS: "wide_gradients",
}


class Hook(NamedTuple):
    """A struct of kernels/hooks.cuh, and the values of its members."""

    name: Literal["Scaled", "SoftCapped", "FinelyCapped"]
    members: dict[str, float]


def score_hook(config: Config, operands: Operands) -> Hook:
    if config.soft_cap is None:
        return Hook("Scaled", {"unit": config.scale})
    cap, is_narrow = config.soft_cap, operands.query.dtype.itemsize == 2
    return Hook(
        "SoftCapped" if is_narrow else "FinelyCapped",
        {"unit": cap, "scale_over_cap": config.scale / cap},
    )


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
    # Whether a table names the keys and values that each example reads.
    shares_keys: bool = False
    score_mod: Modifier | None = None
    # The modifier's arrays whose gradients this launch sums, and whether it does a bias's by key.
    capture_grads: tuple[int, ...] = ()
    sums_bias: bool = False
    bias: BiasForm | None = None
    # The dtype in which D_BIAS is written.
    bias_result: str = "float32"
    # Under `dropout_rng`, how many of 65536 weights are kept.
    kept: int | None = None
    has_dropout_mask: bool = False
    # The float16s that stand for a float32, or 0.
    parts: int = 0
    # Whether this launch has a part in `accurate_grad`.
    is_accurate: bool = False
    # Whether the bias has a tangent.
    moves_bias: bool = False
    # Over a KV cache.
    page_size: int | None = None
    has_draft: bool = False
    # See kernels/softmax.cuh.
    has_few_rows: bool = False
    # See kernels/tile.cuh.
    interleaves: bool = False
    # The dtype of pages that are widened from 8 bits.
    stored: str | None = None
    has_scales: bool = False
    # See kernels/wide_attention.cuh. A forward pass's value size is then that of one launch.
    is_wide: bool = False
    keeps_keys: bool = False
    # Whether queries and keys are multiplied in 8 bits.
    is_fp8: bool = False

    @property
    def function(self) -> Function | None:
        """Of the score_mod."""
        derivatives = self.capture_grads if self.gives.needs_slopes else None
        return score_mod.generate(self.score_mod, derivatives) if self.score_mod else None

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.function.terms if self.function else ()

    @property
    def partials(self) -> tuple[Partial, ...]:
        return self.function.partials if self.function else ()

    @property
    def adds_only(self) -> bool:
        return self.hook == "Scaled" and (self.function is None or self.function.adds_only)

    @property
    def is_modified(self) -> bool:
        return self.score_mod is not None or self.bias is not None

    @property
    def in_one_loop(self) -> bool:
        """See kernels/backward.cuh."""
        needs_more = not self.adds_only or bool(self.partials) or self.sums_bias
        sums_slopes = self.is_accurate and self.gives is Gives.D_QUERY
        return self.gives.needs_d_weights and (self.is_modified or sums_slopes) and needs_more

    @property
    def drops(self) -> bool:
        return self.kept is not None or self.has_dropout_mask

    @property
    def is_on_grid(self) -> bool:
        """Whether its tiles must start at multiples of their width."""
        reads_more = self.has_ids or self.has_mask or self.is_modified or self.drops
        return (
            self.gives.owns_keys or reads_more or self.parts > 0 or self.gives is Gives.FROM_BLOCKS
        )

    @property
    def has_mask(self) -> bool:
        return self.has_bits or self.mask_mod is not None

    @property
    def has_tables(self) -> bool:
        """Whether a part of its schedule is built on the device."""
        return self.has_bands or self.has_ids or self.has_mask

    @property
    def box_tokens(self) -> int:
        """How many of a cache's tokens TMA can move at once."""
        return math.gcd(self.page_size or 0, self.tile.columns)

    @property
    def has_follower(self) -> bool:
        return self.is_wide and self.gives is not Gives.FROM_BLOCKS

    @property
    def threads(self) -> int:
        """One more warpgroup loads."""
        return 2 * (self.tile.rows + WARPGROUP_ROWS * (1 + self.has_follower))

    @property
    def slice_columns(self) -> int:
        """See kernels/wide_gradients.cuh."""
        panels = tiling.panels(max(self.head_size, self.value_size))
        return PANEL_COLUMNS * math.ceil(panels / math.ceil(panels / 4))

    @property
    def share_columns(self) -> int:
        """Of a warpgroup's share of dQ. See kernels/query_sums.cuh."""
        if self.head_size > PANEL_COLUMNS:
            return PANEL_COLUMNS
        return self.head_size if self.tile.columns == 128 else self.head_size // 2

    @property
    def registers(self) -> tuple[int, int]:
        draws_much = self.kept is not None and self.gives is Gives.OUT
        is_busy = draws_much or self.is_wide or self.gives in (Gives.D_BIAS, Gives.FROM_CACHE)
        return tiling.registers(self.tile, is_busy, self.stored is not None)

    @property
    def spare_registers(self) -> int:
        """The reserves come from ptxas's log: with less, it spills or serialises the products."""
        columns, gives = self.tile.columns, self.gives
        for_slopes = columns // 2 * (self.hook != "Scaled" and Gives.KEY_GRADIENTS in gives)
        for_slopes *= not self.is_modified
        for_slopes += columns // 2 * (gives is Gives.TANGENT and not self.adds_only)
        for_scores = 8 * (self.bias is not None) + 8 * self.drops
        for_scores += 8 * (self.score_mod is not None) + (columns // 2 - 16) * self.in_one_loop
        for_scores += columns // 4 * max(len(self.partials) - 1, 0)
        for_scores += 8 * (self.is_accurate and gives.needs_d_weights) + 8 * (
            gives is Gives.TANGENT
        )
        for_scores += columns // 4 * self.moves_bias
        for_scores += 16 * (self.parts > 0 and Gives.KEY_GRADIENTS in gives)
        for_scores += (8 * self.has_draft + 16 * self.has_mask) * (gives is Gives.FROM_CACHE)
        for_scores += (self.head_size // 8 + 4) * self.is_fp8
        for_masks = 8 * (self.has_bands and gives is not Gives.FROM_CACHE) + 8 * self.has_ids
        # With whole panels throughout, addresses take fewer registers.
        is_lean = Gives.KEY_GRADIENTS in gives and self.tile == (128, 64)
        is_lean &= self.head_size == self.value_size == 2 * PANEL_COLUMNS and not self.parts
        for_the_rest = 20 if is_lean else 24 + columns // 8 * (gives is not Gives.D_BIAS)
        reserved = for_slopes + for_scores + for_masks + for_the_rest
        live = tiling.live_registers(gives, self.head_size, self.value_size, columns, self.parts)
        return self.registers[1] - reserved - live

    @property
    def _note_bytes(self) -> int:
        """Of a MaskNote."""
        cells = self.tile.rows // CELL * (1 if CELL % self.tile.columns == 0 else 2)
        return cells * 4 * CELL_WORDS * self.has_bits + 16 * self.has_mask

    @property
    def budget(self) -> tiling.Budget:
        sizes = self.head_size, self.value_size
        slot_bytes = self.bias.slot_bytes(self.tile, self.gives.owns_keys) if self.bias else 0
        cells = self.tile.rows // CELL * -(-self.tile.columns // CELL)
        drawn_bytes = 0 if self.kept is None else 128 + 3 * cells * 4 * CELL_WORDS
        ones_bytes = 1024 * (self.is_accurate and self.gives is Gives.ALL_GRADIENTS)
        fixed_bytes, widens = drawn_bytes + ones_bytes, self.stored is not None
        extras = tiling.Extras(self._note_bytes, slot_bytes, fixed_bytes, self.parts, self.is_fp8)
        if self.is_wide:
            loads = tiling.panels(self.head_size + self.value_size * (not self.keeps_keys))
            return tiling.wide_budget(self.gives, self.head_size, loads, extras, widens)
        budget = tiling.budget(self.gives, *sizes, self.tile, self.spare_registers, extras)
        return tiling.with_raw_slots(budget, *sizes, self.tile) if widens else budget

    @property
    def fits_shared_memory(self) -> bool:
        """The sums of dQ leave through the staging."""
        budget, sums = self.budget, self.gives is Gives.ALL_GRADIENTS
        return budget.stages >= 2 and (budget.staging_panels > 0 or not sums)

    @property
    def _constants(self) -> dict[str, int]:
        producer, consumer = self.registers
        form = self.bias or BiasForm("", False, False, 0, False, False, False)
        return {
            "head_size": self.head_size,
            "value_size": self.value_size,
            "warpgroups": self.tile.rows // WARPGROUP_ROWS,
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
            "is_on_grid": self.is_on_grid,
            "shares_keys": self.shares_keys,
            "has_score_mod": self.score_mod is not None,
            "adds_only": self.adds_only,
            "in_one_loop": self.in_one_loop,
            "has_bias": self.bias is not None,
            "bias_by_query": form.by_query,
            "bias_by_key": form.by_key,
            "bias_is_aligned": form.has_aligned_rows,
            "shares_bias": form.is_partly_shared,
            "goes_by_head": form.goes_by_head,
            "sums_bias": self.sums_bias,
            "draws": self.kept is not None,
            "kept": self.kept or 0,
            "has_dropout_mask": self.has_dropout_mask,
            "parts": self.parts,
            "is_accurate": self.is_accurate,
            "moves_bias": self.moves_bias,
            "loads_in_all_warps": self.gives is Gives.FROM_CACHE,
            "page_size": self.page_size or 0,
            "interleaves": self.interleaves,
            "box_tokens": self.box_tokens,
            "has_draft": self.has_draft,
            "has_few_rows": self.has_few_rows,
            "has_scales": self.has_scales,
            "has_follower": self.has_follower,
            "keeps_keys": self.keeps_keys,
            "slice_columns": self.slice_columns,
            "is_fp8": self.is_fp8,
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

        element = self.bias.dtype if self.bias else "float32"
        kernel = _FILES.get(self.gives, "backward")
        widths = [self.head_size, self.value_size]
        if self.parts or self.is_wide:
            of_wide = self.value_size // 2 if self.has_follower else self.slice_columns
            widths = [tiling.SPLIT_COLUMNS if self.parts else of_wide, PANEL_COLUMNS]
        has_loop = self.gives in (Gives.OUT, Gives.FROM_CACHE)
        lines = [
            f'#define FMHA_ELEMENT "{ELEMENTS[self.dtype]}"',
            *mask_mod.lines(self.mask_mod),
            *score_mod.lines(self.function),
            *(f'#include "{name}.cuh"' for name in ("hooks", "ptx/floats", "ptx/tma")),
            '#include "ptx/wgmma.cuh"',
            *products([*widths, self.tile.columns, self.share_columns, 8]),
            product_in_e4m3(self.tile.columns),
            "struct Variant {",
            *(declaration(*constant) for constant in self._constants.items()),
            f"  using Element = {'float16' if self.parts else self.dtype};",
            f"  using Stored = {self.stored or 'int8'};",
            f"  using ScoreHook = {self.hook};",
            f"  using BiasElement = {element};",
            f"  using BiasBits = {bias.ELEMENTS[element]};",
            f"  using BiasMap = {'TensorMap' if self.budget.bias_stages else 'const void*'};",
            f"  using BiasResult = {self.bias_result};",
            "};",
            *[f'#include "{"wide_" * self.is_wide}attention.cuh"'] * has_loop,
            f'#include "{kernel}.cuh"',
        ]
        return Program("\n".join(lines), KERNELS)


def panels_of(buffer: str, tokens: int) -> TensorMap:
    """Moves that many tokens of one head of [B, tokens, heads, size] to or from a Tile."""
    return TensorMap(buffer, (1, tokens, 1, PANEL_COLUMNS), swizzle_bytes=2 * PANEL_COLUMNS)
