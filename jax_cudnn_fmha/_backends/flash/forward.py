"""Launches kernels/forward.cuh."""

import math

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.schedule import band_of, work_order
from jax_cudnn_fmha._backends.flash.variant import (
    SHARED_BYTES,
    THREADS,
    WARP_ROWS,
    choose_variant,
    panels_of,
    score_hook,
)
from jax_cudnn_fmha._core.problem import Config, Operands, Outputs
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer

# The keys and values of the last section take up to a third of an H100's L2 cache.
_LAST_SECTION_BYTES = 2**24


def plan(gpu: Gpu, config: Config, operands: Operands) -> Plan:
    variant, dtype = choose_variant("forward", config, operands), operands.query.dtype
    b, t, s, n, k, d, e = operands.sizes
    group, last_key_heads = n // k, _LAST_SECTION_BYTES // (s * (d + e) * dtype.itemsize)
    order = work_order(b, n, math.ceil(t / variant.queries), group, last_key_heads * group)
    arguments = {
        "query": panels_of("query", variant.queries),
        "key": panels_of("key", variant.keys),
        "value": panels_of("value", variant.keys),
        "out": panels_of("out", WARP_ROWS),
        "lse": Pointer("lse"),
        "taken": Pointer("taken"),
        "order": order._asdict(),
        "band": band_of(config, operands.sizes)._asdict(),
        "group": group,
        "hook": score_hook(config).members,
    }
    reset = Launch("flash_reset", 1, 1, {"taken": Pointer("taken")})
    attend = Launch("flash_forward", min(order.size, gpu.sms), THREADS, arguments, SHARED_BYTES)
    return Plan(
        variant.program,
        inputs={"query": operands.query, "key": operands.key, "value": operands.value},
        outputs={
            "out": jax.ShapeDtypeStruct((b, t, n, e), dtype),
            "lse": jax.ShapeDtypeStruct((b, n, t), jnp.float32),
        },
        workspaces={"taken": jax.ShapeDtypeStruct((1,), jnp.uint32)},
        launches=[reset, attend] if order.size > gpu.sms else [attend],
    )


def run(gpu: Gpu, config: Config, operands: Operands) -> Outputs:
    return Outputs(*launches.run("forward", plan(gpu, config, operands), gpu))
