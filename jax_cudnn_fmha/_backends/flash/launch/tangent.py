"""Launches kernels/passes/tangent.cuh."""

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.features import float32, masks, scores, tokens
from jax_cudnn_fmha._backends.flash.heuristics.choice import tangent_kernel
from jax_cudnn_fmha._backends.flash.heuristics.small import small_kernel
from jax_cudnn_fmha._backends.flash.launch import common, forward
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer, present


def plan(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Plan:
    kernel, sizes = tangent_kernel(gpu, config, operands), operands.sizes
    schedule = common.schedule_of(kernel)
    assert tangents.value is not None, "an adapter slices latents"
    arrays = tokens.qkv(kernel) | common.feature_arrays(kernel, schedule)
    arrays |= tokens.as_read(
        kernel, d_query=tangents.query, d_key=tangents.key, d_value=tangents.value
    )
    names = "out", "lse", "offset", "remainder", "remainder_unit"
    arrays |= present(
        **{name: getattr(outputs, name) for name in names},
        d_bias=tangents.bias,
        d_head_scales=None if tangents.scale is None else tangents.scale[..., None, None],
    )
    results = {
        "d_out": jax.ShapeDtypeStruct(outputs.out.shape, outputs.out.dtype),
        "d_lse": jax.ShapeDtypeStruct(outputs.lse.shape, jnp.float32),
    }
    arguments = {
        "primals": {x: tokens.operand(kernel, x, arrays) for x in tokens.QKV},
        "tangents": {x: tokens.operand(kernel, f"d_{x}", arrays) for x in tokens.QKV},
        "d_out": tokens.result(kernel, "d_out", results),
        "out": tokens.for_threads("out", arrays),
        "remainders": tokens.remainders(arrays),
        **{name: Pointer(name) for name in ("lse", "offset", "d_lse")},
        "scales": float32.all_scales(arrays),
        "tangent_scales": float32.all_scales(arrays, "d_"),
        "schedule": schedule.arguments(arrays),
        **{name: masks.grid(name, arrays) for name in ("d_bias", "d_head_scales")},
        "group": sizes.n // sizes.k,
        "scale": config.scale,
        **scores.arguments(kernel, arrays),
    }
    steps = schedule.launches(kernel.launch("flash_tangent", arguments))
    return Plan(common.program_of(kernel, "tangent"), arrays, results, WORKSPACES, steps)


def run(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, tangents: Gradients
) -> Cotangents:
    is_small = operands.query.dtype.itemsize == 4 and small_kernel(gpu, config, operands, False)
    if is_small and not config.part_of_softmax:
        # The small forward kernel rounds float32 scores otherwise, which huge logits would show.
        outputs = forward.run(gpu, config, operands)
    results = launches.run("forward", plan(gpu, config, operands, outputs, tangents), gpu)
    return Cotangents(results["d_out"], results["d_lse"])
