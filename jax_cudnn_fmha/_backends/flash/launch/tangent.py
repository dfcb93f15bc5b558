"""Launches kernels/passes/tangent.cuh."""

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.features import float32, masks, scores, tokens
from jax_cudnn_fmha._backends.flash.heuristics.choice import tangent_kernel
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer


def plan(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Plan:
    kernel, sizes = tangent_kernel(gpu, config, operands), operands.sizes
    tile = kernel.tiling.tile
    schedule = common.schedule_of_queries(config, operands, tile)
    arrays = tokens.qkv(gpu, kernel, operands)
    arrays |= common.feature_arrays(gpu, kernel, config, operands, schedule)
    arrays |= tokens.as_read(
        gpu, kernel, d_query=tangents.query, d_key=tangents.key, d_value=tangents.value
    )
    names = "out", "lse", "offset", "remainder", "remainder_unit"
    given = {name: getattr(outputs, name) for name in names}
    given["d_bias"] = tangents.bias
    given["d_head_scales"] = None if tangents.scale is None else tangents.scale[..., None, None]
    arrays |= {name: x for name, x in given.items() if x is not None}
    boxes = {"query": tile.rows, "key": tile.columns, "value": tile.columns}
    results = {
        "d_out": jax.ShapeDtypeStruct(outputs.out.shape, outputs.out.dtype),
        "d_lse": jax.ShapeDtypeStruct(outputs.lse.shape, jnp.float32),
    }
    arguments = {
        "primals": {x: tokens.operand(kernel, x, arrays, box) for x, box in boxes.items()},
        "tangents": {x: tokens.operand(kernel, f"d_{x}", arrays, box) for x, box in boxes.items()},
        "d_out": tokens.result(kernel, "d_out", results),
        "out": tokens.for_threads("out", arrays),
        "remainders": tokens.remainders(arrays),
        **{name: Pointer(name) for name in ("lse", "offset", "d_lse")},
        "scales": float32.all_scales(arrays),
        "tangent_scales": float32.all_scales(arrays, "d_"),
        "schedule": schedule.arguments(arrays, masks.arguments(arrays)),
        **{name: masks.grid(name, arrays) for name in ("d_bias", "d_head_scales")},
        "group": sizes.n // sizes.k,
        "scale": config.scale,
        **scores.arguments(kernel, config, operands, arrays),
    }
    launch = kernel.launch("flash_tangent", kernel.most_blocks(gpu), arguments)
    program = common.program_of(kernel, "tangent")
    return Plan(program, arrays, results, WORKSPACES, schedule.launches(launch))


def run(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Cotangents:
    return Cotangents(*launches.run("forward", plan(gpu, config, operands, outputs, tangents), gpu))
