"""Launches kernels/cache.cuh with its merge, after kernels/cache_plan.cuh."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.flash import masks, scores
from jax_cudnn_fmha._backends.flash.choice import cache_variant
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, ROW_BYTES, SHARED_BYTES, Tile
from jax_cudnn_fmha._backends.flash.variant import KERNELS, Variant, panels_of
from jax_cudnn_fmha._core.cells import CELL, EMPTY, regridded
from jax_cudnn_fmha._core.problem import Config, Operands, Outputs
from jax_cudnn_fmha._core.ragged import by_sequence
from jax_cudnn_fmha._core.visibility import band_edges, indices, key_range, lengths, reach
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer, TensorMap
from jax_cudnn_fmha._runtime.nvrtc import Program

# As in the kernels: the ints of a Bundle and of a Cut, and the size of two blocks.
_BUNDLE_INTS, _CUT_INTS = 11, 3
_PLAN_THREADS, _MERGE_WARPS = 256, 8
# Up to so many rows of a unit, each gets a whole block of the merge.
_FEW_ROWS = 16


def _sequences(operands: Operands) -> int:
    return operands.sizes.b if operands.q_starts is None else operands.q_starts.size


def _team_size(gpu: Gpu, operands: Operands) -> int:
    return math.gcd(gpu.sms, operands.sizes.k)


def _pointers(arrays: Mapping[str, Any], *names: str) -> dict[str, Pointer | None]:
    return {name: Pointer(name) if name in arrays else None for name in names}


def _bands(config: Config, operands: Operands) -> Array:
    (_, t, s, *_), flat = operands.sizes, by_sequence(operands)
    low, high = band_edges(config, flat)
    if operands.draft_mask is not None:
        low = reach(config, flat).first
    members = *lengths(flat), jnp.maximum(low, -t), jnp.minimum(high, s)
    return jnp.stack([jnp.broadcast_to(x, _sequences(operands)) for x in members], axis=1)


def _tile_lists(config: Config, operands: Operands, columns: int) -> dict[str, Array]:
    """Of each example, the tiles of which a row sees something, and their number."""
    if operands.cell_kinds is None:
        return {}
    b, _, s, *_ = operands.sizes
    kinds = regridded(
        operands.cell_kinds.max(axis=(1, 2))[:, None], (1, CELL), (1, columns), (1, s)
    )
    tiles = jnp.broadcast_to(indices(math.ceil(s / columns)), (b, math.ceil(s / columns)))
    first, *_, end = (edge[:, None] for edge in reach(config, operands))
    is_seen = (kinds[:, 0] != EMPTY) & (first < (tiles + 1) * columns) & (tiles * columns < end)
    return {
        "tile_lists": lax.sort(jnp.where(is_seen, tiles, tiles.shape[1])),
        "tile_counts": is_seen.sum(axis=1, dtype=jnp.int32),
    }


def work_plan(
    gpu: Gpu, tile: Tile, config: Config, operands: Operands, tile_counts: Array | None = None
) -> Plan:
    """It reads no tokens, so XLA runs it once for all layers."""
    (b, t, _, n, k, *_), team_size = operands.sizes, _team_size(gpu, operands)
    given = {"first_tokens": operands.q_starts, "tile_counts": tile_counts}
    inputs = {"bands": _bands(config, operands)} | {x: y for x, y in given.items() if y is not None}
    # Each ragged sequence may start a tile of its own.
    row_tiles = b * math.ceil(t * n / k / tile.rows) + _sequences(operands) - b
    bundles, teams = row_tiles * k // team_size, gpu.sms // team_size
    outputs = {
        "bundles": jax.ShapeDtypeStruct((bundles, _BUNDLE_INTS), jnp.int32),
        "cuts": jax.ShapeDtypeStruct((teams + 1, _CUT_INTS), jnp.int32),
    }
    workspaces = {
        "first_bundles": jax.ShapeDtypeStruct((_sequences(operands), 2), jnp.uint32),
        "places": jax.ShapeDtypeStruct((bundles, 2), jnp.uint32),
    }
    arguments = {
        **_pointers(inputs, "bands", *given),
        **{name: Pointer(name) for name in outputs | workspaces},
        "sequences": _sequences(operands),
        "tokens": t,
        "key_heads": k,
        "group": n // k,
        "teams": teams,
        "team_size": team_size,
        "tile_rows": tile.rows,
        "tile_columns": tile.columns,
        "is_draft": operands.draft_mask is not None,
    }
    program = Program('#define FMHA_ELEMENT "bf16"\n#include "cache_plan.cuh"', KERNELS)
    launch = Launch("flash_plan", 1, _PLAN_THREADS, arguments)
    return Plan(program, inputs, outputs, workspaces, [launch])


def _inputs(gpu: Gpu, variant: Variant, config: Config, operands: Operands) -> dict[str, Array]:
    arrays = {"query": operands.query, "key": operands.key, "value": operands.value}
    if operands.page_table is not None:
        pools = {"key": operands.key[0], "value": operands.value[0]}
        arrays |= pools | {"page_table": operands.page_table}
    if operands.draft_mask is not None:
        first_keys = key_range(config, operands, indices(operands.sizes.t))[0]
        arrays |= {"draft_mask": operands.draft_mask, "first_keys": first_keys}
    arrays |= _tile_lists(config, operands, variant.tile.columns)
    work = work_plan(gpu, variant.tile, config, operands, arrays.pop("tile_counts", None))
    arrays |= dict(zip(work.outputs, launches.run("forward", work, gpu), strict=True))
    return arrays | masks.arrays(config, operands, False) | scores.arrays(gpu, variant, operands)


def _in_groups(name: str, pool: Array, tokens: int) -> tuple[Array, TensorMap]:
    """The pool as `Tile::load_groups` reads it. This reshape copies nothing."""
    panels = pool.shape[-1] // PANEL_COLUMNS
    groups = pool.reshape(-1, 8, pool.shape[-2] * panels, PANEL_COLUMNS)
    return groups, TensorMap(name, (tokens // 8, panels, 8, PANEL_COLUMNS), ROW_BYTES, (0, 2, 1, 3))


def plan(gpu: Gpu, config: Config, operands: Operands) -> Plan:
    variant, (b, t, s, n, k, d, e) = cache_variant(config, operands), operands.sizes
    inputs, rows = _inputs(gpu, variant, config, operands), min(variant.tile.rows, t * n // k)
    stats = jax.ShapeDtypeStruct((b, n, t), jnp.float32)
    out = jax.ShapeDtypeStruct((b, t, n, e), operands.query.dtype)
    partials = jax.ShapeDtypeStruct((gpu.sms, 2, rows, variant.value_size + 4), jnp.float32)
    shared: dict[str, Any] = {
        "work": {
            **_pointers(inputs, "bundles", "cuts"),
            "team_size": _team_size(gpu, operands),
            "sequences_per_example": _sequences(operands) // b,
            "tokens": t,
            "heads": n,
            "group": n // k,
            "most_rows": rows,
        },
        "results": {"size": e, **{x: Pointer(x) for x in ("out", "lse", "offset", "partials")}},
    }
    maps = {name: panels_of(name, variant.box_tokens) for name in ("key", "value")}
    if variant.interleaves:
        for name in maps:
            inputs[name], maps[name] = _in_groups(name, inputs[name], variant.box_tokens)
    arguments = {
        **maps,
        **shared,
        **_pointers(inputs, "query", "page_table", "tile_lists"),
        "draft": _pointers(inputs, "draft_mask", "first_keys"),
        "masks": masks.arguments(inputs),
        "query_size": d,
        "table_size": s // (variant.page_size or s),
        "list_size": math.ceil(s / variant.tile.columns),
        **scores.arguments(variant, config, operands, inputs),
    }
    warps_per_row = _MERGE_WARPS if rows <= _FEW_ROWS else 1
    merge = Launch(
        "flash_merge",
        gpu.sms * math.ceil(rows * warps_per_row / _MERGE_WARPS),
        32 * _MERGE_WARPS,
        shared | {"warps_per_row": warps_per_row},
    )
    return Plan(
        variant.program,
        inputs,
        {"out": out, "lse": stats, "offset": stats},
        {"partials": partials},
        [Launch("flash_cache", gpu.sms, variant.threads, arguments, SHARED_BYTES), merge],
    )


def run(gpu: Gpu, config: Config, operands: Operands) -> Outputs:
    return Outputs(*launches.run("forward", plan(gpu, config, operands), gpu))
