"""Launches kernels/passes/bias_gradient.cuh."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import float32, masks, scores, tokens
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.schedule.order import Schedule, band_of
from jax_cudnn_fmha._backends.flash.specs import BiasGradientSpec, Kernel
from jax_cudnn_fmha._backends.flash.tiling import GradientTiling
from jax_cudnn_fmha._runtime.launches import Plan, Pointer, pointers

# In steps: a tile's cost besides its members, and the extra cost of writing and summing it in
# parts.
_TILE_STEPS, _PART_STEPS = 1, 3


def choose_parts(tiles: int, members: int, sms: int) -> int:
    """Among how many thread blocks to split a tile's members, so that few tiles fill the GPU."""

    def duration(parts: int) -> int:
        steps = math.ceil(members / parts) + _TILE_STEPS + _PART_STEPS * (parts > 1)
        return math.ceil(tiles * parts / sms) * steps

    return min(range(1, min(members, math.ceil(4 * sms / tiles)) + 1), key=duration)


def plan(kernel: Kernel[BiasGradientSpec, GradientTiling], d_out: Array) -> Plan:
    """The bias gradient's launch. `backward.run` adds the buffer "stats"."""
    gpu, config, operands, spec, tiling = kernel
    (b, t, s, n, k, *_), bias, form = operands.sizes, operands.bias, spec.scores.bias
    assert bias is not None and form is not None
    copies, heads = bias.shape[:2]
    members = b * n // (copies * heads)
    schedule = Schedule(band_of(config, operands.sizes), tiling.tile, b, n, members=members)
    tiles = copies * heads * schedule.row_tiles * schedule.column_tiles
    parts = choose_parts(tiles, members, gpu.sms)
    is_final = parts == 1 and bias.dtype.itemsize == 2
    dtype = bias.dtype if is_final else jnp.dtype(jnp.float32)
    outputs = {"d_bias": jax.ShapeDtypeStruct((parts * copies, heads, t, s), dtype)}

    arrays = tokens.qkv(kernel, d_out=d_out)
    arrays |= common.unranked_arrays(kernel, schedule._replace(members=1))
    if operands.bias_sharing is not None:
        arrays["sharers"] = jnp.asarray(operands.bias_sharing.sharers)
    arguments = {
        **{x: tokens.operand(kernel, x, arrays) for x in ("query", "d_out", "key", "value")},
        "stats": Pointer("stats"),
        "result": masks.grid("d_bias", outputs),
        **pointers(arrays, "sharers"),
        "scales": float32.all_scales(arrays),
        "schedule": schedule.arguments(arrays) | {"taken": None},
        "group": n // k,
        "query_tiles": math.ceil(t / tiling.stats_queries),
        **scores.arguments(kernel, arrays),
    }
    launch = kernel.launch("flash_bias_gradient", arguments, tiles * parts)
    program = common.program_of(
        kernel, "bias_gradient", bias_result=dtype.name, bias_is_aligned=form.has_aligned_rows
    )
    return Plan(program, arrays, outputs, {}, [launch])


def finished(parts: Array, bias: Array) -> Array:
    return parts.reshape(-1, *bias.shape).sum(axis=0).astype(bias.dtype)
