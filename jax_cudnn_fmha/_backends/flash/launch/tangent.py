"""Launches kernels/passes/tangent.cuh."""

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.codegen.source import program_of
from jax_cudnn_fmha._backends.flash.features import masks, scores, tokens
from jax_cudnn_fmha._backends.flash.heuristics.choice import tangent_variant
from jax_cudnn_fmha._backends.flash.launch.forward import arrays_for_queries, schedule_of_queries
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer


def plan(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Plan:
    variant, sizes = tangent_variant(gpu, config, operands), operands.sizes
    schedule = schedule_of_queries(config, operands, variant.tile)
    arrays = arrays_for_queries(gpu, variant, config, operands, schedule)
    arrays |= tokens.as_read(
        gpu, variant, d_query=tangents.query, d_key=tangents.key, d_value=tangents.value
    )
    given = {
        name: getattr(outputs, name)
        for name in ("out", "lse", "offset", "remainder", "remainder_unit")
    }
    given["d_bias"] = tangents.bias
    given["d_head_scales"] = None if tangents.scale is None else tangents.scale[..., None, None]
    arrays |= {name: x for name, x in given.items() if x is not None}
    boxes = {"query": variant.tile.rows, "key": variant.tile.columns, "value": variant.tile.columns}
    arguments = {
        "primals": {x: tokens.operand_map(variant, x, arrays, box) for x, box in boxes.items()},
        "tangents": {
            x: tokens.operand_map(variant, f"d_{x}", arrays, box) for x, box in boxes.items()
        },
        "d_out": tokens.result_map(variant, "d_out", outputs.out.shape),
        "out": tokens.token_array("out", outputs.out.shape),
        "remainders": tokens.remainders(arrays),
        **{name: Pointer(name) for name in ("lse", "offset", "d_lse")},
        "scales": tokens.all_scales(arrays),
        "tangent_scales": tokens.all_scales(arrays, "d_"),
        "schedule": schedule.arguments(arrays, masks.arguments(arrays)),
        **{name: masks.grid(name, arrays) for name in ("d_bias", "d_head_scales")},
        "group": sizes.n // sizes.k,
        "scale": config.scale,
        **scores.arguments(variant, config, operands, arrays),
    }
    results = {
        "d_out": jax.ShapeDtypeStruct(outputs.out.shape, outputs.out.dtype),
        "d_lse": jax.ShapeDtypeStruct(outputs.lse.shape, jnp.float32),
    }
    launch = variant.launch("flash_tangent", variant.resident_blocks(gpu), arguments)
    return Plan(program_of(variant), arrays, results, WORKSPACES, schedule.launches(launch))


def run(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Cotangents:
    return Cotangents(*launches.run("forward", plan(gpu, config, operands, outputs, tangents), gpu))
