"""Launches kernels/passes/forward.cuh."""

import jax

from jax_cudnn_fmha._backends.flash.features import float32, masks, scores, tokens
from jax_cudnn_fmha._backends.flash.heuristics.choice import forward_kernel
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._core.problem import Config, Operands, Outputs, blank_outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer, present


def plan(gpu: Gpu, config: Config, operands: Operands) -> Plan:
    kernel, (_, _, _, n, k, _, e) = forward_kernel(gpu, config, operands), operands.sizes
    outputs = present(**jax.eval_shape(lambda: blank_outputs(operands, config))._asdict())
    schedule = common.schedule_of(kernel)
    arrays = tokens.qkv(kernel) | common.feature_arrays(kernel, schedule)
    arrays |= tokens.in_8_bits(operands) if kernel.spec.is_fp8 else {}
    arguments = {
        **{name: tokens.operand(kernel, name, arrays) for name in tokens.QKV},
        "out": tokens.result(kernel, "out", outputs),
        "remainders": tokens.remainders(outputs),
        "lse": Pointer("lse"),
        "offset": Pointer("offset"),
        "scales": float32.all_scales(arrays),
        "key_units": masks.grid("key_units", arrays),
        "schedule": schedule.arguments(arrays),
        "group": n // k,
        "first_column": 0,
        **scores.arguments(kernel, arrays),
    }
    steps = list[Launch]()
    for first in range(0, e, kernel.spec.tokens.value_size):
        launch = kernel.launch("flash_forward", arguments | {"first_column": first})
        steps += schedule.launches(launch)
    return Plan(common.program_of(kernel, "forward"), arrays, outputs, WORKSPACES, steps)


def run(gpu: Gpu, config: Config, operands: Operands) -> Outputs:
    return Outputs(**launches.run("forward", plan(gpu, config, operands), gpu))
