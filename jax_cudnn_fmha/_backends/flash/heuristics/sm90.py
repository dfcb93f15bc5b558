"""Tiles and stages on Hopper, where one persistent thread block has a whole SM.

A kernel's function lays it out for one of `tiles`, and search.py picks the fastest. sm80.py has the
same functions for the other GPUs.
"""

import math
from typing import Any, NamedTuple

from jax_cudnn_fmha._backends.flash import specs, tiling
from jax_cudnn_fmha._backends.flash.heuristics import registers, search
from jax_cudnn_fmha._backends.flash.heuristics.registers import Registers
from jax_cudnn_fmha._backends.flash.heuristics.search import Candidate
from jax_cudnn_fmha._backends.flash.specs import Spec
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, ROW_BYTES, WARPGROUP_ROWS, Tile
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK, MASK_BLOCK_WORDS
from jax_cudnn_fmha._core.problem import Operands, Sizes
from jax_cudnn_fmha._runtime.gpus import Gpu

# All that Hopper gives a thread block.
SHARED_BYTES = 227 * 1024
# More stages than these hide no more latency.
_MOST_STAGES, _MOST_DECODE_STAGES = 4, 8
# Where memory is the limit, more bytes than these on their way to each SM only slow it down.
_QUEUED_BYTES = 128 * 1024
# Of all that the leader hands to the follower in kernels/sm90/wide_attention.cuh.
_HANDOVER_BYTES = 10 * 1024
_PANEL_BYTES = WARPGROUP_ROWS * ROW_BYTES
# A thread's registers in the producer warpgroup and in a consumer. They add up to the SM's 64K.
_IDLE_PRODUCER, _BUSY_PRODUCER, _WIDENING_PRODUCER = (24, 240), (40, 232), (56, 224)
_THREE_CONSUMERS = 32, 160
# A lone consumer trades none, as each thread has all that it can address.
_ONE_CONSUMER = 248, 248
# What a consumer needs for addresses and the schedule.
_FOR_ADDRESSES = 24


class _Memory(NamedTuple):
    """What a kernel keeps in shared memory, in bytes."""

    stationary: int
    # For each stage.
    streamed: int
    # Whatever the stages.
    fixed: int = 0
    # For each warp, if there is room.
    staging_panels: int = 0


def _dropout_bytes(spec: Spec, tile: Tile) -> int:
    """For three steps' bits. See kernels/score/dropout.cuh."""
    mask_blocks = tile.rows // MASK_BLOCK * math.ceil(tile.columns / MASK_BLOCK)
    return 0 if spec.scores.kept is None else 128 + 3 * mask_blocks * 4 * MASK_BLOCK_WORDS


def _stages(spec: Spec, tile: Tile, memory: _Memory) -> dict[str, Any]:
    """Staging gets its room first, since it frees the stationary tile's slot early."""
    form = spec.scores.bias
    bias_bytes = form.slot_bytes(tile, spec.is_key_stationary) if form else 0
    stage_bytes = memory.streamed + 64 + spec.note_bytes(tile)
    room = SHARED_BYTES - 256 - memory.fixed - _dropout_bytes(spec, tile)

    def most_stages(stationary: int, staging: int, bias: int) -> int:
        taken = stationary * memory.stationary + staging * tile.rows * ROW_BYTES + bias * bias_bytes
        return min(max(room - taken, 0) // stage_bytes, _MOST_STAGES)

    can_stage = not spec.tokens.parts and most_stages(1, memory.staging_panels, 1) >= 2
    staging = memory.staging_panels * can_stage
    bias = 0 if not bias_bytes else 2 if most_stages(1, staging, 2) >= 2 else 1
    stationary = 2 if most_stages(2, staging, bias) >= 3 else 1
    return {
        "stages": most_stages(stationary, staging, bias),
        "stationary_stages": stationary,
        "staging_panels": staging,
        "bias_stages": bias,
    }


def _block(tile: Tile, shares: tuple[int, int], has_follower: bool = False) -> dict[str, Any]:
    """The fields of a Tiling that follow from its warpgroups: the consumers, and one producer."""
    consumers = tile.rows // WARPGROUP_ROWS + has_follower
    producer, consumer = {1: _ONE_CONSUMER, 2: shares, 3: _THREE_CONSUMERS}[consumers]
    return {
        "is_portable": False,
        "tile": tile,
        "threads": 128 * (consumers + 1),
        "shared_bytes": SHARED_BYTES,
        "producer_registers": producer,
        "consumer_registers": consumer,
    }


def _spare(block: dict[str, Any], needed: Registers) -> int:
    for_addresses = _FOR_ADDRESSES + block["tile"].columns // 8
    return block["consumer_registers"] - sum(needed) - for_addresses


def _candidate(layout: tiling.Tiling, spare: int, other_rows: float = 1.1) -> Candidate:
    """As a rule two consumers do best. `other_rows` is the slowness of one or three."""
    slowness = 1.0 if layout.tile.rows == 128 else other_rows
    slowness *= 1 if layout.staging_panels else 1.08
    slowness *= 1.1 if layout.bias_stages == 1 else 1
    return Candidate(layout, layout.stages >= 2, spare >= 0, slowness)


def tiles(spec: Spec) -> list[Tile]:
    has_small_heads = spec.tokens.widest <= PANEL_COLUMNS
    if spec.sums_dq:
        # Exactly two consumers share each tile of dQ.
        return [Tile(128, 64), Tile(128, 128)][: 1 + has_small_heads]
    # Only with small heads do three consumers have enough registers.
    has_room = has_small_heads and not isinstance(spec, specs.BiasGradientSpec)
    heights = (128, 192) if has_room else (128,)
    return [Tile(rows, columns) for rows in heights for columns in search.widths(spec)]


def _output_staging(spec: Spec) -> int:
    return min(tiling.panels(spec.tokens.value_size), 2)


def _wide_stages(spec: Spec, loads: int, staging: int, widens: bool) -> tuple[int, ...]:
    """The slots for masks, for panels of K and V, and for 8-bit panels. A step loads `loads`."""
    tile, most_notes = Tile(WARPGROUP_ROWS, MASK_BLOCK), 5
    small = _HANDOVER_BYTES + 1024 + _dropout_bytes(spec, tile)
    small += most_notes * spec.masks.note_bytes(tile) * staging
    free = (SHARED_BYTES - small) // _PANEL_BYTES
    free -= tiling.panels(spec.tokens.head_size) + 2 * staging
    raw = min(free // 3, 5) * widens
    slots = min(free - raw, (most_notes - 1) * loads)
    # Whole steps make the places of their panels constants.
    slots -= slots % loads * (slots >= 2 * loads)
    return math.ceil(slots / loads) + 1, slots, 2 * raw


def wide_forward(spec: specs.ForwardSpec) -> tiling.Tiling:
    _, d, e, *_ = spec.tokens
    notes, slots, _ = _wide_stages(spec, tiling.panels(d + e), staging=1, widens=False)
    block = _block(Tile(WARPGROUP_ROWS, MASK_BLOCK), _BUSY_PRODUCER, has_follower=True)
    return tiling.ForwardTiling(**block, stages=notes, staging_panels=1, panel_stages=slots)


def forward(gpu: Gpu, spec: specs.ForwardSpec, tile: Tile) -> Candidate:
    (qk, vo), d = spec.tokens.row_bytes, spec.tokens.head_size
    key_bytes = tiling.panels(d // 2) * ROW_BYTES if spec.is_fp8 else qk
    # With dropout, the producer's warps must draw the bits as fast as the consumers go.
    block = _block(tile, _IDLE_PRODUCER if spec.scores.kept is None else _BUSY_PRODUCER)
    memory = _Memory(tile.rows * qk, tile.columns * (key_bytes + vo), 0, _output_staging(spec))
    spare = _spare(block, registers.forward(spec, tile.columns))
    held = registers.held(spare, d)
    layout = tiling.ForwardTiling(**block, **_stages(spec, tile, memory), held=held)
    return _candidate(layout, spare)


def sparse_tiles(spec: specs.SparseForwardSpec) -> list[Tile]:
    """A task of one step never holds S and the output at once, so three consumers have room."""
    if max(spec.block_size, spec.tokens.widest) <= 2 * PANEL_COLUMNS:
        return [Tile(192, aligned(spec.block_size, 16))]
    return [Tile(128, columns) for columns in search.widths(spec)]


def sparse_forward(spec: specs.SparseForwardSpec, tile: Tile) -> Candidate:
    """Where the stages are a multiple of a block's steps, the block is loaded only for each run."""
    (qk, vo), block = spec.tokens.row_bytes, _block(tile, _BUSY_PRODUCER)
    room, step_bytes = SHARED_BYTES - 3072, tile.columns * (qk + vo)
    stationary = 1 + (room - 2 * tile.rows * qk >= 2 * step_bytes)
    stages = min((room - stationary * tile.rows * qk) // step_bytes, _MOST_STAGES)
    steps = math.ceil(spec.block_size / tile.columns)
    stages = max(steps, 2) if steps <= stages else stages
    spare = _spare(block, registers.forward(spec, tile.columns)) - 2 * registers.FOR_A_FEATURE
    held = registers.held(spare, spec.tokens.head_size) * (steps > 1)
    layout = tiling.ForwardTiling(**block, stages=stages, stationary_stages=stationary, held=held)
    return _candidate(layout, spare)


def tangent(gpu: Gpu, spec: specs.TangentSpec, tile: Tile) -> Candidate:
    qk, vo = (2 * x for x in spec.tokens.row_bytes)  # Each token comes with its tangent.
    block = _block(tile, _IDLE_PRODUCER)
    memory = _Memory(tile.rows * qk, tile.columns * (qk + vo), 0, _output_staging(spec))
    spare = _spare(block, registers.tangent(spec, tile.columns))
    held = registers.held(spare, spec.tokens.head_size)
    return _candidate(tiling.Tiling(**block, **_stages(spec, tile, memory), held=held), spare)


def _backward_memory(spec: specs.BackwardSpec, tile: Tile) -> _Memory:
    token_bytes = sum(spec.tokens.row_bytes)
    # Three tiles of dS for kernels/sm90/dq_exchange.cuh, and the ones that sum its rows.
    exchange = 3 * tile.rows * tiling.panels(tile.columns) * ROW_BYTES + 1024 * spec.is_accurate
    staging = 2 * (spec.sums_dq or not spec.gathers)
    return _Memory(
        tile.rows * token_bytes, tile.columns * token_bytes, exchange * spec.sums_dq, staging
    )


def _share_columns(spec: specs.BackwardSpec, tile: Tile) -> int:
    d = spec.tokens.head_size
    if d > PANEL_COLUMNS or tile.columns == 128:
        return min(d, PANEL_COLUMNS)
    return aligned(d // 2, 16) if spec.gathers else d // 2


def backward(gpu: Gpu, spec: specs.BackwardSpec, tile: Tile) -> Candidate:
    _, d, e, parts, _ = spec.tokens
    block = _block(tile, _BUSY_PRODUCER if spec.gathers else _IDLE_PRODUCER)
    spare = _spare(block, registers.backward(spec, tile.columns))
    if specs.Gives.DKV in spec.gives and (*tile, d, e, parts) == (128, 64, 128, 128, 0):
        spare += 12  # With whole panels throughout, addresses take fewer registers.
    spare -= 4 * spec.gathers  # The rows to which dQ is added.
    spare -= 12 * spec.has_keyless_warpgroup
    # NVRTC 13.5 spills without these. On an H100, holding less of K costs head size 64 up to 1.4%.
    spare -= 4 * (spec.sums_dq and tile.columns == 128)
    spare -= 4 * (spec.sums_dq and spec.masks.has_bits and spec.masks.mask_mod is not None)
    reads_ahead = spec.is_key_stationary and spare >= tile.columns // 4
    left = spare - tile.columns // 4 * reads_ahead
    layout = tiling.BackwardTiling(
        **block,
        **_stages(spec, tile, _backward_memory(spec, tile)),
        held=(held := registers.held(left, d)),
        held_values=registers.held(left - 4 * held, e) * spec.needs_ds,
        reads_ahead=reads_ahead,
        share_columns=_share_columns(spec, tile),
    )
    if not spec.sums_dq:
        # Here a third consumer hides the others' waits.
        return _candidate(layout, spare, other_rows=0.85)
    found = _candidate(layout, spare)
    # The sums of dQ leave through the staging panels.
    return found._replace(fits_shared_memory=found.fits_shared_memory and layout.staging_panels > 0)


def bias_gradient(gpu: Gpu, spec: specs.BiasGradientSpec, tile: Tile) -> Candidate:
    block = _block(tile, _BUSY_PRODUCER)
    # The tile of the gradient is what stays. Q, dO, K and V are all streamed.
    stages = _stages(spec, tile, _Memory(0, sum(tile) * sum(spec.tokens.row_bytes)))
    spare = block["consumer_registers"] - sum(registers.bias_gradient(spec, tile.columns))
    return _candidate(tiling.GradientTiling(**block, **stages), spare - _FOR_ADDRESSES)


def wide_backward(spec: specs.WideBackwardSpec) -> tiling.Tiling:
    widest = tiling.panels(spec.tokens.widest)
    return tiling.WideBackwardTiling(
        **_block(Tile(128, 128), _BUSY_PRODUCER),
        stages=4,
        staging_panels=2,
        stats_queries=128,
        panel_stages=5,
        # Equal slices of up to four panels, which is what a warpgroup's registers hold.
        slice_columns=PANEL_COLUMNS * math.ceil(widest / math.ceil(widest / 4)),
    )


def _by_query_block() -> dict[str, Any]:
    return _block(Tile(WARPGROUP_ROWS, MASK_BLOCK), _WIDENING_PRODUCER, has_follower=True)


def by_query_forward(spec: specs.ByQueryForwardSpec) -> tiling.Tiling:
    """The ring holds whole steps. Beside three of those, the next unit's queries get a slot."""
    _, d, e, *_ = spec.tokens
    queries, loads = tiling.panels(d), tiling.panels(d + e * (not spec.is_latent))
    free = (SHARED_BYTES - _HANDOVER_BYTES - 1024) // _PANEL_BYTES
    stationary = 1 + (free >= 2 * queries + 3 * loads)
    steps = min((free - stationary * queries) // loads, _MOST_STAGES)
    return tiling.ForwardTiling(
        **_by_query_block(), stages=steps, stationary_stages=stationary, panel_stages=steps * loads
    )


def by_query_backward(spec: specs.ByQueryBackwardSpec) -> tiling.GradientTiling:
    """It has no stage if the tiles do not fit. Two panels hold P and dS."""
    _, d, e, *_ = spec.tokens
    queries, keys = tiling.panels(d + e), tiling.panels(d + e * (not spec.is_latent))
    free = (SHARED_BYTES - 2048) // _PANEL_BYTES - 2
    stationary = 1 + (free >= 2 * queries + 2 * keys)
    stages = min(max(free - stationary * queries, 0) // keys, 2)
    return tiling.GradientTiling(
        **_by_query_block(),
        stages=stages,
        stationary_stages=stationary,
        stats_queries=WARPGROUP_ROWS,
    )


def by_query_weights(spec: specs.ByQueryWeightsSpec) -> tiling.Tiling:
    """It has no stationary stage if the tiles do not fit."""
    tiles = (SHARED_BYTES - 1024) // (tiling.panels(spec.tokens.head_size) * _PANEL_BYTES)
    stages = 4 if tiles >= 6 else 2
    return tiling.Tiling(
        **_by_query_block(), stages=stages, stationary_stages=min(tiles - stages, 2)
    )


def _decode_block(spec: specs.DecodeSpec, tile: Tile) -> dict[str, Any]:
    shares = _WIDENING_PRODUCER if spec.widens else _BUSY_PRODUCER
    box_tokens = math.gcd(spec.page_size, tile.columns)
    return _block(tile, shares, spec.tokens.is_wide) | {"box_tokens": box_tokens}


def _scale_stages(spec: specs.DecodeSpec, loads_under_way: int, loads: int) -> int:
    """The slots for an 8-bit cache's scales by token, where a step has so many `loads`."""
    return (math.ceil(loads_under_way / loads) + 1) * (spec.widens and spec.has_token_scales)


def _scale_bytes(columns: int) -> int:
    return 2 * (4 * columns + columns // 8)


def _wide_decode(spec: specs.DecodeSpec, sizes: Sizes, is_latent: bool) -> tiling.DecodeTiling:
    _, d, e, *_ = spec.tokens
    notes, slots, raw = _wide_stages(spec, loads := tiling.panels(d + e), 0, spec.widens)
    keeps_keys = is_latent and sizes.e <= e <= d and slots > tiling.panels(d)
    if keeps_keys:
        notes, slots, raw = _wide_stages(spec, loads := tiling.panels(d), 0, spec.widens)
    scale_stages = _scale_stages(spec, slots + raw, loads)
    raw -= math.ceil(_scale_bytes(MASK_BLOCK) * scale_stages / (MASK_BLOCK * PANEL_COLUMNS))
    block = _decode_block(spec, Tile(WARPGROUP_ROWS, MASK_BLOCK))
    return tiling.DecodeTiling(
        **block,
        stages=notes,
        panel_stages=slots,
        raw_stages=raw,
        scale_stages=scale_stages,
        keeps_keys=keeps_keys,
    )


def is_memory_bound(spec: specs.DecodeSpec, rows: int) -> bool:
    """Whether a decode kernel waits for memory, and not for many rows, widening or a modifier."""
    has_more_work = spec.widens or spec.scores.is_modified or spec.tokens.is_wide
    return rows == WARPGROUP_ROWS and not has_more_work


def _decode_stages(spec: specs.DecodeSpec, tile: Tile) -> dict[str, Any]:
    qk, vo = spec.tokens.row_bytes
    free, step_bytes = SHARED_BYTES - 1024 - tile.rows * qk, tile.columns * (qk + vo)
    if not spec.widens:
        return {"stages": min(free // step_bytes, _MOST_DECODE_STAGES)}
    # The loads are under way in the raw slots, so two stages of widened tiles are enough.
    raw_panels = tiling.panels(spec.tokens.widest)
    scale_stages = _scale_stages(spec, _MOST_DECODE_STAGES + 4, 2)
    free -= 2 * step_bytes + aligned(scale_stages * _scale_bytes(tile.columns), 1024)
    raw_stages = free // (raw_panels * tile.columns * PANEL_COLUMNS)
    return {
        "stages": 2,
        "raw_stages": min(raw_stages, _MOST_DECODE_STAGES),
        "raw_panels": raw_panels,
        "scale_stages": scale_stages,
    }


def decode(spec: specs.DecodeSpec, operands: Operands) -> tiling.DecodeTiling:
    sizes, is_latent = operands.sizes, operands.is_latent
    if spec.tokens.is_wide:
        return _wide_decode(spec, sizes, is_latent)
    rows = WARPGROUP_ROWS * (1 + (sizes.t * sizes.n > WARPGROUP_ROWS * sizes.k))
    # The last one is for want of registers.
    for tile in (
        Tile(rows, 2 * MASK_BLOCK),
        Tile(rows, MASK_BLOCK),
        Tile(WARPGROUP_ROWS, MASK_BLOCK),
    ):
        block, stages = _decode_block(spec, tile), _decode_stages(spec, tile)
        spare = _spare(block, registers.decode(spec, tile.columns))
        if spare >= 0 and stages.get("raw_stages", stages["stages"]) >= 3:
            break
    if is_memory_bound(spec, tile.rows):
        step_bytes = tile.columns * sum(spec.tokens.row_bytes)
        stages["stages"] = min(stages["stages"], max(_QUEUED_BYTES // step_bytes, 2))
    # TMA takes as long for a smaller box as for 4 KB, so a small page should come in one.
    has_small_pages = math.gcd(spec.page_size, MASK_BLOCK) in (8, 16, 32) and not spec.widens
    has_whole_panels = math.gcd(sizes.d, sizes.e) % PANEL_COLUMNS == 0 and not is_latent
    block["interleaves"] = has_small_pages and has_whole_panels
    return tiling.DecodeTiling(**block | stages, held=registers.held(spare, spec.tokens.head_size))
