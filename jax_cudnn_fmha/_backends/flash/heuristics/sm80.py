"""Tiles and stages of the portable kernels, which serve every GPU from Ampere on but Hopper.

A thread block asks only for the shared memory that it needs, so that an SM may hold several.
"""

import math
from typing import Any

from jax_cudnn_fmha._backends.flash import specs, tiling
from jax_cudnn_fmha._backends.flash.heuristics import registers, search
from jax_cudnn_fmha._backends.flash.heuristics.registers import FOR_A_FEATURE, Registers
from jax_cudnn_fmha._backends.flash.heuristics.search import Candidate
from jax_cudnn_fmha._backends.flash.specs import Spec
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, ROW_BYTES, WARPGROUP_ROWS, Tile
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK
from jax_cudnn_fmha._core.problem import Operands
from jax_cudnn_fmha._runtime.gpus import Gpu

OLDEST_SM, HOPPER = 80, 90
# All that a thread block gets on Ada, and on the consumer cards of Ampere and Blackwell.
SHARED_BYTES = 99 * 1024
# The most 16-bit columns of a token that leave room for the smallest tiles.
WIDEST = 256
# The shared memory that the driver adds to each thread block.
_RESERVED_BYTES = 1024
_REGISTERS = 255
# Operands pass through registers here, and every thread holds the schedule.
_FOR_OPERANDS = 56


def serves(gpu: Gpu) -> bool:
    return (gpu.imitates or gpu.sm) != HOPPER


def sm_bytes(gpu: Gpu) -> int:
    """The shared memory of a whole SM."""
    sm = gpu.imitates or gpu.sm
    return 1024 * (164 if sm in (80, 87) else 228 if HOPPER <= sm < 120 else 100)


def _block(spec: Spec, tile: Tile, stages: int, row_bytes: int, copies: int = 1) -> dict[str, Any]:
    """The first fields of a Tiling. A stationary row takes `row_bytes`."""
    notes = 96 + spec.note_bytes(tile)
    streamed = stages * tile.columns * copies * sum(spec.tokens.row_bytes)
    return {
        "is_portable": True,
        "tile": tile,
        "threads": 2 * tile.rows,
        "stages": stages,
        "shared_bytes": aligned(64 + stages * notes, 1024) + tile.rows * row_bytes + streamed,
    }


def _forward_block(spec: specs.SoftmaxSpec, tile: Tile) -> dict[str, Any]:
    """The forward loop also runs with a single stage."""
    two, one = (_block(spec, tile, x, spec.tokens.row_bytes[0]) for x in (2, 1))
    return two if two["shared_bytes"] <= SHARED_BYTES else one


def _spare(spec: Spec, needed: Registers, park_tokens: int = 0) -> int:
    """Each thread loads its own entries of a bias."""
    more = (spec.scores.bias is not None) + (park_tokens > 0) + spec.tokens.parts
    return _REGISTERS - sum(needed) - _FOR_OPERANDS - FOR_A_FEATURE * more


def _candidate(gpu: Gpu, layout: tiling.Tiling, spare: int, slowness: float = 1) -> Candidate:
    """Two thread blocks of four warps fill each other's waits. One leaves the SM half idle."""
    is_alone = 2 * (layout.shared_bytes + _RESERVED_BYTES) > sm_bytes(gpu)
    slowness *= 1.0 if layout.threads == 256 else 1.4 if is_alone else 0.9
    return Candidate(layout, layout.shared_bytes <= SHARED_BYTES, spare >= 0, slowness)


def tiles(spec: Spec) -> list[Tile]:
    if spec.sums_dq:
        # Exactly eight warps share each tile of dQ.
        return [Tile(128, 32), Tile(128, 64)][: 1 + (spec.tokens.widest <= PANEL_COLUMNS)]
    return [Tile(rows, columns) for rows in (64, 128) for columns in (16, *search.widths(spec))]


def _two_strips(gpu: Gpu, spec: specs.ForwardSpec, tile: Tile) -> Candidate:
    """With 32 rows, a warp reads half as much shared memory. One stage leaves room for a block."""
    block = _block(spec, tile, 1, spec.tokens.row_bytes[0])
    block["threads"] //= 2
    features = registers.forward(spec, tile.columns).features
    features += FOR_A_FEATURE * (spec.scores.bias is not None)
    spare = _REGISTERS - _FOR_OPERANDS - 2 * features - spec.tokens.value_size - tile.columns
    return _candidate(gpu, tiling.ForwardTiling(**block, strips=2), spare, slowness=0.7)


def with_two_strips(gpu: Gpu, spec: specs.ForwardSpec) -> list[Candidate]:
    has_one_p = not (spec.tokens.parts or spec.splits_p)
    return [_two_strips(gpu, spec, x) for x in tiles(spec) if x.rows == 128 and has_one_p]


def forward(gpu: Gpu, spec: specs.ForwardSpec, tile: Tile) -> Candidate:
    spare = _spare(spec, registers.forward(spec, tile.columns), spec.park_tokens)
    held = registers.held(spare, spec.tokens.head_size)
    return _candidate(gpu, tiling.ForwardTiling(**_forward_block(spec, tile), held=held), spare)


def tangent(gpu: Gpu, spec: specs.TangentSpec, tile: Tile) -> Candidate:
    block = _block(spec, tile, 2, 2 * spec.tokens.row_bytes[0], copies=2)
    spare = _spare(spec, registers.tangent(spec, tile.columns), spec.park_tokens)
    held = registers.held(spare, spec.tokens.head_size)
    return _candidate(gpu, tiling.Tiling(**block, held=held), spare)


def backward(gpu: Gpu, spec: specs.BackwardSpec, tile: Tile) -> Candidate:
    (_, d, e, *_), (qk, vo) = spec.tokens, spec.tokens.row_bytes
    spare = _spare(spec, registers.backward(spec, tile.columns), spec.park_tokens)
    spare += 10 * spec.sums_dq - 16 * (spec.is_key_stationary and tile.columns > 96)
    # Registers take V first. Once they hold all of it, its slot can take dS for the dQ GEMM.
    held_values = registers.held(spare, e) * spec.needs_ds
    ds_bytes = tiling.panels(2 * tile.columns) * ROW_BYTES * spec.sums_dq
    ds_bytes *= ds_bytes > vo or 16 * held_values < e
    share = math.ceil(d * tile.columns / 128)
    layout = tiling.BackwardTiling(
        **_block(spec, tile, 2, qk + vo + ds_bytes),
        held=registers.held(spare - 4 * held_values - 16 * spec.sums_dq, d),
        held_values=held_values,
        reads_ahead=False,
        share_columns=max(1 << (share - 1).bit_length(), 16),
    )
    return _candidate(gpu, layout, spare)


def bias_gradient(gpu: Gpu, spec: specs.BiasGradientSpec, tile: Tile) -> Candidate:
    block = _block(spec, tile, 1, sum(spec.tokens.row_bytes))
    spare = _spare(spec, registers.bias_gradient(spec, tile.columns))
    return _candidate(gpu, tiling.GradientTiling(**block), spare)


def decode(spec: specs.DecodeSpec, operands: Operands) -> tiling.DecodeTiling:
    """With few rows, a second warpgroup does the copies."""
    _, t, _, n, k, *_ = operands.sizes
    is_tall = spec.has_few_rows or t * n > WARPGROUP_ROWS * k
    tall, low = (_forward_block(spec, Tile(rows, MASK_BLOCK)) for rows in (128, 64))
    block = tall if is_tall and tall["shared_bytes"] <= SHARED_BYTES else low
    spare = _spare(spec, registers.decode(spec, MASK_BLOCK), spec.park_tokens)
    return tiling.DecodeTiling(**block, held=registers.held(spare, spec.tokens.head_size))
