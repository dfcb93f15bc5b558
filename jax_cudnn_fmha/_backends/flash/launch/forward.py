"""Launches kernels/passes/forward.cuh."""

import jax

from jax_cudnn_fmha._backends.flash.features import float32, masks, scores, tokens
from jax_cudnn_fmha._backends.flash.heuristics.choice import forward_kernel
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._core.problem import Config, Operands, Outputs, blank_outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer


def plan(gpu: Gpu, config: Config, operands: Operands) -> Plan:
    kernel, (_, _, _, n, k, _, e) = forward_kernel(gpu, config, operands), operands.sizes
    tile, blank = kernel.tiling.tile, jax.eval_shape(lambda: blank_outputs(operands, config))
    outputs = {name: x for name, x in blank._asdict().items() if x is not None}
    schedule = common.schedule_of_queries(config, operands, tile)
    arrays = tokens.qkv(gpu, kernel, operands)
    arrays |= common.feature_arrays(gpu, kernel, config, operands, schedule)
    arrays |= tokens.in_8_bits(operands) if kernel.spec.is_fp8 else {}
    arguments = {
        "query": tokens.operand(kernel, "query", arrays, tile.rows),
        **{x: tokens.operand(kernel, x, arrays, tile.columns) for x in ("key", "value")},
        "out": tokens.result(kernel, "out", outputs),
        "remainders": tokens.remainders(outputs),
        "lse": Pointer("lse"),
        "offset": Pointer("offset"),
        "scales": float32.all_scales(arrays),
        "key_units": masks.grid("key_units", arrays),
        "schedule": schedule.arguments(arrays, masks.arguments(arrays)),
        "group": n // k,
        "first_column": 0,
        **scores.arguments(kernel, config, operands, arrays),
    }
    launch = kernel.launch("flash_forward", kernel.most_blocks(gpu), arguments)
    slices = (
        launch._replace(arguments=arguments | {"first_column": first})
        for first in range(0, e, kernel.spec.tokens.value_size)
    )
    steps = [step for x in slices for step in schedule.launches(x)]
    return Plan(common.with_forward_loop(kernel, "forward"), arrays, outputs, WORKSPACES, steps)


def run(gpu: Gpu, config: Config, operands: Operands) -> Outputs:
    planned = plan(gpu, config, operands)
    return Outputs(**dict(zip(planned.outputs, launches.run("forward", planned, gpu), strict=True)))
