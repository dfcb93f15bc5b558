"""Which kernels run a pass, and on which tiles. The rules read only the problem."""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_cudnn_fmha._backends.flash.features import bias, masks
from jax_cudnn_fmha._backends.flash.heuristics import sm80
from jax_cudnn_fmha._backends.flash.heuristics.tiling import (
    PANEL_COLUMNS,
    SPLIT_COLUMNS,
    WARP_ROWS,
    WARPGROUP_ROWS,
    WIDEST_NARROW,
    Gives,
    Tile,
)
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.order import Band, band_of
from jax_cudnn_fmha._backends.flash.variant import Variant, score_hook
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.long_sums import LONGEST_SUM, longest_sum
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK
from jax_cudnn_fmha._core.dropout import kept_of_65536
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.visibility import may_have_empty_rows
from jax_cudnn_fmha._runtime.gpus import Gpu

# In columns: what a step and a task cost besides their products.
_STEP_COLUMNS, _TASK_COLUMNS = 32, 64
# Up to this sum of the head sizes, a warpgroup's registers hold both dK and dV.
_WIDEST_PAIR, _WIDEST_SPLIT_PAIR = 320, 256
# So few tiles leave a quarter of Hopper's SMs idle.
_FEW_TILES = 100
_FORWARD = Gives.OUT, Gives.FROM_CACHE
# Over more keys than these, the output fades by more than its remainder's precision.
_LONGEST_FOR_DELTA = 4096
# For wide heads in float32 or with tangents, from the best to the one that takes the least memory.
_CRAMPED_TILES = Tile(128, 16), Tile(64, 32), Tile(64, 16)


def _duration(variant: Variant, band: Band) -> float:
    """In no unit. It counts the columns that each row goes through, hidden ones too."""
    tile, gives = variant.tile, variant.gives
    # Without an exchange or a lagging product, a warpgroup skips the tiles that it does not see.
    skips = gives not in (Gives.OUT, Gives.ALL_GRADIENTS, Gives.D_BIAS, Gives.TANGENT)
    if variant.is_on_grid:
        steps = band.tile_counts(tile)
    else:
        columns = band.tile_counts(tile._replace(columns=1))
        steps = -(-columns // tile.columns)
    work = steps.sum() * tile.rows
    if skips and gives.owns_keys:
        work = (
            work + band.tile_counts(tile._replace(rows=WARPGROUP_ROWS)).sum() * WARPGROUP_ROWS
        ) / 2
    total = work * (tile.columns + _STEP_COLUMNS) + len(steps) * tile.rows * _TASK_COLUMNS
    if variant.is_portable:
        # Two blocks of four warps fill each other's waits. One alone leaves the SM half idle.
        is_alone = 2 * (variant.shared_bytes + sm80.RESERVED_BYTES) > variant.sm_bytes
        factor = 1.0 if variant.threads == 256 else 1.4 if is_alone else 0.9
        return float(total * factor * (0.7 if variant.strips == 2 else 1))
    # A third warpgroup hides the waits of a backward step. In the forward pass two do better.
    factor = 1.0 if tile.rows == 128 else 0.85 if skips else 1.1
    factor *= 1 if variant.budget.staging_panels else 1.08
    factor *= 1.1 if variant.budget.bias_stages == 1 else 1
    return float(total * factor)


def _tiles(variant: Variant) -> list[Tile]:
    """The first serves if no other fits."""
    is_narrow = max(variant.head_size, variant.value_size) <= PANEL_COLUMNS
    if variant.gives is Gives.ALL_GRADIENTS:
        columns = 32 if variant.is_portable else 64
        return [Tile(128, columns), *[Tile(128, 2 * columns)] * is_narrow]
    # At that width, a tile may touch three of a mask's cells.
    has_cells = variant.has_mask or variant.has_dropout_mask
    widths = [x for x in range(32, 129, 16) if x != 112 or not has_cells]
    if variant.is_portable:
        return [Tile(rows, x) for rows in (64, 128) for x in (16, *widths)]
    may_be_tall = is_narrow and variant.gives is not Gives.D_BIAS
    return [Tile(rows, x) for rows in (128, *[192] * may_be_tall) for x in widths]


def _with_best_tile(variant: Variant, band: Band) -> Variant:
    """`band` has the block's own side as its rows."""
    narrowest, *others = (dataclasses.replace(variant, tile=tile) for tile in _tiles(variant))
    if not narrowest.fits_shared_memory and variant.gives is not Gives.ALL_GRADIENTS:
        cramped = [dataclasses.replace(variant, tile=tile) for tile in _CRAMPED_TILES]
        return next((x for x in cramped if x.fits_shared_memory), cramped[-1])
    has_more_sums = variant.parts or variant.splits_weights
    if variant.is_portable and variant.gives is Gives.OUT and not has_more_sums:
        others += [dataclasses.replace(x, strips=2) for x in others if x.tile.rows == 128]
    fitting = [x for x in others if x.spare_registers >= 0 and x.fits_shared_memory]
    return min([narrowest, *fitting], key=lambda x: _duration(x, band))


def _parts_of_a_float(config: Config, operands: Operands) -> int:
    return 0 if operands.query.dtype.itemsize == 2 else 1 if config.tf32 else 2


def token_columns(config: Config, operands: Operands) -> int:
    """Of 16 bits, in the wider of a key and a value."""
    return max(operands.sizes[-2:]) * max(_parts_of_a_float(config, operands), 1)


def is_wide(operands: Operands) -> bool:
    return max(operands.sizes[-2:]) > WIDEST_NARROW


def _head_sizes(config: Config, operands: Operands) -> tuple[int, int]:
    multiple = SPLIT_COLUMNS if _parts_of_a_float(config, operands) else 16
    multiple = PANEL_COLUMNS if is_wide(operands) else multiple
    d, e = operands.sizes[-2:]
    return aligned(d, 32 if config.fp8 else multiple), aligned(e, multiple)


def _for_wide_heads(variant: Variant) -> Variant:
    variant = dataclasses.replace(variant, is_wide=True)
    if variant.gives is Gives.FROM_BLOCKS:
        return dataclasses.replace(
            variant, tile=Tile(2 * MASK_BLOCK, 2 * MASK_BLOCK), queries=2 * MASK_BLOCK
        )
    launches = math.ceil(variant.value_size / (2 * WIDEST_NARROW))
    columns = aligned(variant.value_size // launches, 2 * PANEL_COLUMNS)
    return dataclasses.replace(variant, tile=Tile(WARPGROUP_ROWS, MASK_BLOCK), value_size=columns)


def _park_tokens(gives: Gives, config: Config, operands: Operands) -> int:
    """The longer a row, the smaller its gradients are beside an error in delta."""
    tokens = longest_sum(config, operands.sizes, gives.owns_keys)
    if gives is Gives.OUT and config.keeps_remainder and tokens > _LONGEST_FOR_DELTA:
        return _LONGEST_FOR_DELTA >> (tokens > 2**14) + (tokens > 2**16)
    has_no_sums = gives in (Gives.D_BIAS, Gives.FROM_BLOCKS)
    return 0 if has_no_sums or tokens <= LONGEST_SUM else LONGEST_SUM // 8


def _untiled(gpu: Gpu, gives: Gives, config: Config, operands: Operands) -> Variant:
    has_ids, kinds = (
        operands.segment_ids is not None,
        operands.block_mask and operands.block_mask.kinds,
    )
    may_hide_rows = has_ids or kinds is not None or may_have_empty_rows(config, operands)
    may_hide_rows |= operands.bias is not None or config.score_mod is not None
    form, gives_sums = bias.form_of(operands), Gives.D_KEY in gives
    # Otherwise each thread loads its own entries.
    has_bias_tiles = not (sm80.serves(gpu) or is_wide(operands) or gives is Gives.FROM_CACHE)
    return Variant(
        gives,
        operands.query.dtype.name,
        *_head_sizes(config, operands),
        Tile(0, 0),
        score_hook(config, operands).name,
        has_bands=tables.has_bands(operands),
        has_ids=has_ids,
        has_dead_rows=gives is not Gives.OUT and may_hide_rows,
        is_portable=sm80.serves(gpu),
        sm_bytes=sm80.sm_bytes(gpu),
        takes_turns=gives is Gives.ALL_GRADIENTS and config.deterministic,
        has_bits=operands.has_mask_bits,
        mask_mod=config.mask_mod,
        masks_by_head=kinds is not None and kinds.shape[1] > 1,
        has_real_keys=masks.has_real_keys(config, operands),
        shares_keys=operands.key_sharing is not None,
        score_mod=config.score_mod,
        capture_grads=config.capture_grads * gives_sums,
        sums_bias=gives_sums and config.bias_grad and form is not None and not form.by_query,
        has_head_scales=operands.scale is not None,
        sums_scale=gives_sums and config.scale_grad,
        bias=form if has_bias_tiles else form and form._replace(tile_entry_bytes=0),
        kept=None if operands.dropout_seed is None else kept_of_65536(config.dropout_rate),
        has_dropout_mask=operands.dropout_mask is not None,
        parts=_parts_of_a_float(config, operands),
        is_accurate=config.accurate and gives.needs_d_weights,
        keeps_remainder=config.keeps_remainder,
        rounds_lse=config.rounds_lse and gives in _FORWARD,
        fine_delta=config.fine_delta,
        has_long_rows=gives in _FORWARD and longest_sum(config, operands.sizes, False) > 2**17,
        park_tokens=_park_tokens(gives, config, operands),
        moves_bias=gives is Gives.TANGENT and config.bias_grad,
        moves_scale=gives is Gives.TANGENT and config.scale_grad,
        is_fp8=config.fp8,
    )


def _variant(gpu: Gpu, gives: Gives, config: Config, operands: Operands) -> Variant:
    if is_wide(operands):
        return _for_wide_heads(_untiled(gpu, gives, config, operands))
    band = band_of(config, operands.sizes)
    band = band.transposed() if gives.owns_keys else band
    return _with_best_tile(_untiled(gpu, gives, config, operands), band)


def reads_cache(config: Config, operands: Operands) -> bool:
    """Whether the forward pass takes the kernel for caches, as few queries over many keys do."""
    if operands.paging is not None:
        return True
    lacks: tuple[Any, ...] = operands.segment_ids, operands.dropout
    lacks += operands.key_sharing, operands.bias_sharing
    if any(x is not None for x in lacks) or _parts_of_a_float(config, operands):
        return False
    b, t, s, n, k, *_ = operands.sizes
    has_few_queries = t == 1 or (t <= 32 and s >= 8 * t) or (t <= 128 and s >= 16 * t)
    # It starts a unit more slowly, and gains by packing heads, by cutting keys, or by balance.
    gains = (n > k and t <= WARPGROUP_ROWS) or b * n <= _FEW_TILES or (t <= 32 and s >= 2048)
    return has_few_queries and gains


def cache_variant(gpu: Gpu, config: Config, operands: Operands) -> Variant:
    (_, t, _, n, k, *_), variant = operands.sizes, _untiled(gpu, Gives.FROM_CACHE, config, operands)
    page_size = None if operands.paging is None else operands.key.shape[-3]
    widens, is_latent = operands.key.dtype.itemsize == 1, operands.is_latent
    variant = dataclasses.replace(
        variant,
        page_size=page_size,
        has_draft=operands.draft is not None,
        has_few_rows=t * n // k <= WARP_ROWS // 2,
        stored=operands.key.dtype.name if widens else None,
        has_scales=operands.kv_scales is not None,
    )
    if is_wide(operands):
        variant = _for_wide_heads(variant)
        has_all = operands.sizes.e <= variant.value_size <= variant.head_size
        has_room = variant.budget.panel_stages > variant.head_size // PANEL_COLUMNS
        return dataclasses.replace(variant, keeps_keys=is_latent and has_all and has_room)
    rows = WARPGROUP_ROWS * (1 + (t * n > WARPGROUP_ROWS * k))
    if variant.is_portable:
        rows = 2 * WARPGROUP_ROWS if variant.has_few_rows else rows
        tall, low = (
            dataclasses.replace(variant, tile=Tile(x, MASK_BLOCK)) for x in (rows, WARPGROUP_ROWS)
        )
        return tall if tall.fits_shared_memory else low
    has_small_pages = math.gcd(page_size or 0, MASK_BLOCK) in (8, 16, 32) and not widens
    has_whole_panels = math.gcd(*operands.sizes[-2:]) % PANEL_COLUMNS == 0 and not is_latent
    variant = dataclasses.replace(variant, interleaves=has_small_pages and has_whole_panels)
    wide, narrow = (
        dataclasses.replace(variant, tile=Tile(rows, x)) for x in (2 * MASK_BLOCK, MASK_BLOCK)
    )
    has_room = max(wide.budget.stages, wide.budget.raw_stages) >= 3
    variant = wide if wide.spare_registers >= 0 and has_room else narrow
    is_memory_bound = rows == WARPGROUP_ROWS and not (widens or variant.is_modified)
    return dataclasses.replace(variant, is_memory_bound=is_memory_bound)


def forward_variant(gpu: Gpu, config: Config, operands: Operands) -> Variant:
    return _variant(gpu, Gives.OUT, config, operands)


def tangent_variant(gpu: Gpu, config: Config, operands: Operands) -> Variant:
    return _variant(gpu, Gives.TANGENT, config, operands)


def sums_pay(gpu: Gpu, config: Config, operands: Operands) -> bool:
    """Clearing and rounding the sums of dQ costs by the row, and two more products by the key."""
    keys = np.mean(band_of(config, operands.sizes).tile_counts(Tile(WARPGROUP_ROWS, 1)))
    # Taking turns adds to that. Portable products are slower.
    per_column = 4 if sm80.serves(gpu) else 14 if config.deterministic else 7
    return bool(keys >= per_column * operands.sizes.d)


def _can_take_turns(config: Config, operands: Operands) -> bool:
    """The tasks must come in the order of their keys, and all start from the last query."""
    band = band_of(config, operands.sizes)
    is_static = operands.segment_ids is None and operands.block_mask is None
    return is_static and not tables.has_bands(operands) and band.rows + band.low <= 1


def _may_sum(gpu: Gpu, config: Config, operands: Operands) -> bool:
    """Whether one launch can give all gradients. Its row sums have no order and know no slopes."""
    if _parts_of_a_float(config, operands) or max(operands.sizes[-2:]) > 2 * PANEL_COLUMNS:
        return False
    if sm80.serves(gpu) and (config.deterministic or config.accurate):
        return False
    if config.deterministic and (config.accurate or not _can_take_turns(config, operands)):
        return False
    variant = _variant(gpu, Gives.ALL_GRADIENTS, config, operands)
    return variant.fits_shared_memory and (variant.adds_only or not config.accurate)


def _parts(gpu: Gpu, config: Config, operands: Operands) -> tuple[Gives, ...]:
    widest = _WIDEST_SPLIT_PAIR if _parts_of_a_float(config, operands) else _WIDEST_PAIR
    widest -= PANEL_COLUMNS * (sm80.serves(gpu) and _parts_of_a_float(config, operands) > 0)
    if sum(_head_sizes(config, operands)) > widest:
        return Gives.D_KEY, Gives.D_VALUE, Gives.D_QUERY
    if sums_pay(gpu, config, operands) and _may_sum(gpu, config, operands):
        return (Gives.ALL_GRADIENTS,)
    return Gives.KEY_GRADIENTS, Gives.D_QUERY


def backward_variants(gpu: Gpu, config: Config, operands: Operands) -> list[Variant]:
    """One for each launch. Those that own keys come first, and set the statistics' tile."""
    if is_wide(operands):
        return [_variant(gpu, Gives.FROM_BLOCKS, config, operands)]
    parts = [*_parts(gpu, config, operands)]
    if config.bias_grad and operands.bias is not None and operands.bias.shape[2] > 1:
        parts.append(Gives.D_BIAS)
    variants = [_variant(gpu, gives, config, operands) for gives in parts]
    tile = min(x.tile for x in variants if x.gives.owns_keys)
    return [
        dataclasses.replace(x, tile=tile if x.gives.owns_keys else x.tile, queries=tile.columns)
        for x in variants
    ]
