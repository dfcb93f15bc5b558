"""Launches kernels/passes/bias_gradient.cuh."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen.source import program_of
from jax_cudnn_fmha._backends.flash.features import masks, scores, tokens
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.order import Schedule, band_of
from jax_cudnn_fmha._backends.flash.variant import Variant
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer

# In steps: what a tile costs besides its members, and what it adds to write and sum it in parts.
_TILE_STEPS, _PART_STEPS = 1, 3


def choose_parts(tiles: int, members: int, sms: int) -> int:
    """Among how many blocks a tile's members are split. Few tiles alone leave SMs idle."""

    def duration(parts: int) -> int:
        steps = math.ceil(members / parts) + _TILE_STEPS + _PART_STEPS * (parts > 1)
        return math.ceil(tiles * parts / sms) * steps

    return min(range(1, min(members, math.ceil(4 * sms / tiles)) + 1), key=duration)


def plan(gpu: Gpu, variant: Variant, config: Config, operands: Operands, d_out: Array) -> Plan:
    """It still lacks the buffer of the statistics."""
    (b, t, s, n, k, *_), tile, bias = operands.sizes, variant.tile, operands.bias
    assert bias is not None
    copies, heads = bias.shape[:2]
    members = b * n // (copies * heads)
    schedule = Schedule(band_of(config, operands.sizes), tile, b, n, 1, 1, members=members)
    tiles = copies * heads * schedule.row_tiles * schedule.column_tiles
    parts = choose_parts(tiles, members, gpu.sms)
    is_final = parts == 1 and bias.dtype.itemsize == 2
    dtype = bias.dtype if is_final else jnp.dtype(jnp.float32)
    outputs = {"d_bias": jax.ShapeDtypeStruct((parts * copies, heads, t, s), dtype)}

    arrays = tokens.with_cotangent(gpu, variant, operands, d_out)
    arrays |= masks.arrays(config, operands, False) | scores.arrays(gpu, variant, operands)
    arrays |= tables.copies(operands)
    if variant.has_tables:
        built = tables.build(gpu.sms, config, operands, schedule._replace(members=1), False)
        arrays |= {name: x for name, x in built.items() if name not in ("ranked", "counts")}
    if operands.bias_sharing is not None:
        arrays["sharers"] = jnp.asarray(operands.bias_sharing.sharers)
    arguments = {
        **{x: tokens.operand_map(variant, x, arrays, tile.rows) for x in ("query", "d_out")},
        **{x: tokens.operand_map(variant, x, arrays, tile.columns) for x in ("key", "value")},
        "stats": Pointer("stats"),
        "result": masks.grid("d_bias", outputs),
        "sharers": Pointer("sharers") if "sharers" in arrays else None,
        "scales": tokens.all_scales(arrays),
        "schedule": schedule.arguments(arrays, masks.arguments(arrays)) | {"taken": None},
        "group": n // k,
        "query_tiles": math.ceil(t / variant.queries),
        **scores.arguments(variant, config, operands, arrays),
    }
    blocks = min(tiles * parts, variant.resident_blocks(gpu))
    launch = variant.launch("flash_bias_gradient", blocks, arguments)
    return Plan(
        program_of(dataclasses.replace(variant, bias_result=dtype.name)),
        arrays,
        outputs,
        {},
        [launch],
    )


def finished(parts: Array, bias: Array) -> Array:
    return parts.reshape(-1, *bias.shape).sum(axis=0).astype(bias.dtype)
