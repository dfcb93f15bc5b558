"""What a kernel is compiled for. Batch, heads, lengths and the band are run-time arguments."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jax_cudnn_fmha._backends.flash.codegen import score_mod
from jax_cudnn_fmha._backends.flash.codegen.score_mod import Function, Partial
from jax_cudnn_fmha._backends.flash.codegen.terms import Term
from jax_cudnn_fmha._backends.flash.features.bias import BiasForm
from jax_cudnn_fmha._backends.flash.heuristics import sm80, tiling
from jax_cudnn_fmha._backends.flash.heuristics.tiling import (
    PANEL_COLUMNS,
    WARPGROUP_ROWS,
    Gives,
    Tile,
)
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK, MASK_BLOCK_WORDS
from jax_cudnn_fmha._core.problem import Config, Modifier, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch


class Hook(NamedTuple):
    """A struct of kernels/score/hooks.cuh, and the values of its members."""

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
    is_portable: bool
    # The shared memory of a whole SM.
    sm_bytes: int
    # In a tile of the backward pass's statistics.
    queries: int = 0
    # Whether the sums of dQ are added up in a fixed order.
    takes_turns: bool = False
    # For a mask array, and whether that or the mask_mod differs among the heads.
    has_bits: bool = False
    mask_mod: Modifier | None = None
    masks_by_head: bool = False
    # Whether they say which keys are padding.
    has_real_keys: bool = False
    # Whether a table names the keys and values that each example reads.
    shares_keys: bool = False
    score_mod: Modifier | None = None
    # The modifier's arrays whose gradients this launch sums, and whether it does a bias's by key.
    capture_grads: tuple[int, ...] = ()
    sums_bias: bool = False
    # Whether the scale is run-time data, and whether this launch sums its gradient.
    has_head_scales: bool = False
    sums_scale: bool = False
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
    # As in the config.
    keeps_remainder: bool = False
    fine_delta: bool = False
    rounds_lse: bool = False
    # After so many tokens it parks its accumulators, or never. See kernels/common/parking.cuh.
    park_tokens: int = 0
    # Whether float32 would lose digits in the plain sum of a row's weights.
    has_long_rows: bool = False
    # Whether the bias has a tangent, and the scale.
    moves_bias: bool = False
    moves_scale: bool = False
    # Over a KV cache.
    page_size: int | None = None
    has_draft: bool = False
    # See kernels/common/softmax.cuh.
    has_few_rows: bool = False
    # Whether it waits for memory, and not for many rows, for widening or for a modifier.
    is_memory_bound: bool = False
    # See kernels/common/tile.cuh.
    interleaves: bool = False
    # The dtype of pages that are widened from 8 bits.
    stored: str | None = None
    has_scales: bool = False
    # See kernels/sm90/wide_attention.cuh. A forward pass's value size is then one launch's.
    is_wide: bool = False
    keeps_keys: bool = False
    # Whether queries and keys are multiplied in 8 bits.
    is_fp8: bool = False
    # How many times 16 rows a warp has. See kernels/sm80/attention.cuh.
    strips: int = 1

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
        """See kernels/passes/backward.cuh."""
        needs_more = not self.adds_only or bool(self.partials) or self.sums_bias
        sums_slopes = self.is_accurate and self.gives is Gives.D_QUERY
        is_needed = (self.is_modified or sums_slopes) and needs_more
        return self.gives.needs_d_weights and (is_needed or self.sums_scale)

    @property
    def splits_weights(self) -> bool:
        return self.fine_delta and self.gives in (Gives.OUT, Gives.FROM_CACHE) and not self.is_wide

    @property
    def lifts(self) -> bool:
        """Whether it scales P up to use float16's range."""
        return self.dtype == "float16"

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
        """On Hopper, one more warpgroup loads."""
        return 2 * (
            self.tile.rows // self.strips
            + WARPGROUP_ROWS * ((not self.is_portable) + self.has_follower)
        )

    @property
    def slice_columns(self) -> int:
        """See kernels/sm90/wide_gradients.cuh."""
        panels = tiling.panels(max(self.head_size, self.value_size))
        return PANEL_COLUMNS * math.ceil(panels / math.ceil(panels / 4))

    @property
    def share_columns(self) -> int:
        """Of a warp's share of dQ. See kernels/epilogue/dq_sums.cuh."""
        if self.is_portable:
            needed = math.ceil(self.head_size * self.tile.columns / 128)
            return max(1 << (needed - 1).bit_length(), 16)
        if self.head_size > PANEL_COLUMNS:
            return PANEL_COLUMNS
        return self.head_size if self.tile.columns == 128 else self.head_size // 2

    @property
    def registers(self) -> tuple[int, int]:
        if self.is_portable:
            return 0, sm80.REGISTERS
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
        for_scores += (
            8 * (self.score_mod is not None or self.sums_scale)
            + (columns // 2 - 16) * self.in_one_loop
        )
        for_scores += columns // 4 * max(len(self.partials) - 1, 0)
        for_scores += 8 * self.is_accurate + (8 + columns // 4) * (gives is Gives.TANGENT)
        for_scores += columns // 4 * (self.moves_bias + self.splits_weights)
        for_scores += columns // 2 * self.moves_scale
        for_scores += 8 * (self.park_tokens > 0 and self.is_portable and self.strips == 1)
        for_scores += 16 * (self.parts > 0 and Gives.KEY_GRADIENTS in gives)
        for_scores += (8 * self.has_draft + 16 * self.has_mask) * (gives is Gives.FROM_CACHE)
        for_scores += (self.head_size // 8 + 4) * self.is_fp8
        for_masks = 8 * (self.has_bands and gives is not Gives.FROM_CACHE) + 8 * self.has_ids
        # With whole panels throughout, addresses take fewer registers.
        is_lean = Gives.KEY_GRADIENTS in gives and self.tile == (128, 64)
        is_lean &= self.head_size == self.value_size == 2 * PANEL_COLUMNS and not self.parts
        for_the_rest = 20 if is_lean else 24 + columns // 8 * (gives is not Gives.D_BIAS)
        # Operands pass through registers there, and every thread holds the schedule.
        if self.is_portable:
            for_the_rest = 46 if gives is Gives.ALL_GRADIENTS else 56 + 8 * self.parts
            for_scores += 8 * (self.bias is not None) + 16 * (gives.owns_keys and columns > 96)
        reserved = for_slopes + for_scores + for_masks + for_the_rest
        live = tiling.live_registers(gives, self.head_size, self.value_size, columns, self.parts)
        if self.strips == 2:
            reserved, live = 2 * reserved - for_the_rest, self.value_size + columns
        return self.registers[1] - reserved - live

    @property
    def _note_bytes(self) -> int:
        """Of a MaskNote."""
        cells = self.tile.rows // MASK_BLOCK * (1 if MASK_BLOCK % self.tile.columns == 0 else 2)
        return cells * 4 * MASK_BLOCK_WORDS * self.has_bits + 16 * self.has_mask

    @property
    def _extras(self) -> tiling.Extras:
        slot_bytes = self.bias.slot_bytes(self.tile, self.gives.owns_keys) if self.bias else 0
        cells = self.tile.rows // MASK_BLOCK * -(-self.tile.columns // MASK_BLOCK)
        drawn_bytes = 0 if self.kept is None else 128 + 3 * cells * 4 * MASK_BLOCK_WORDS
        ones_bytes = 1024 * (self.is_accurate and self.gives is Gives.ALL_GRADIENTS)
        fixed_bytes = drawn_bytes + ones_bytes
        return tiling.Extras(self._note_bytes, slot_bytes, fixed_bytes, self.parts, self.is_fp8)

    @property
    def budget(self) -> tiling.Budget:
        sizes, extras = (self.head_size, self.value_size), self._extras
        widens = self.stored is not None
        if self.is_portable:
            budget = sm80.budget(self.gives, *sizes, self.tile, self.spare_registers, extras)
            # That leaves room for a second block.
            return budget._replace(stages=1, held=0) if self.strips == 2 else budget
        if self.is_wide:
            loads = tiling.panels(self.head_size + self.value_size * (not self.keeps_keys))
            return tiling.wide_budget(self.gives, self.head_size, loads, extras, widens)
        budget = tiling.budget(self.gives, *sizes, self.tile, self.spare_registers, extras)
        if self.is_memory_bound:
            return tiling.with_short_queue(budget, *sizes, self.tile)
        return tiling.with_raw_slots(budget, *sizes, self.tile) if widens else budget

    @property
    def shared_bytes(self) -> int:
        """A portable block asks only for what it needs, so that an SM may hold several."""
        if not self.is_portable:
            return tiling.SHARED_BYTES
        sizes = self.head_size, self.value_size
        return sm80.shared_bytes(self.gives, *sizes, self.tile, self._extras, self.budget)

    @property
    def fits_shared_memory(self) -> bool:
        if self.is_portable:
            return self.shared_bytes <= sm80.SHARED_BYTES
        # The sums of dQ leave through the staging.
        budget, sums = self.budget, self.gives is Gives.ALL_GRADIENTS
        return budget.stages >= 2 and (budget.staging_panels > 0 or not sums)

    def launch(self, kernel: str, blocks: int, arguments: Mapping[str, Any]) -> Launch:
        return Launch(kernel, blocks, self.threads, arguments, self.shared_bytes)

    def resident_blocks(self, gpu: Gpu) -> int:
        """How many blocks share out a launch's work. Portable ones each take a single piece."""
        return 2**31 - 1 if self.is_portable else gpu.sms
