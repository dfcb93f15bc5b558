"""The forward and the backward pass of the dense kernels, and of those for a selection."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax_cudnn_fmha._backends.flash.heuristics.choice import decodes
from jax_cudnn_fmha._backends.flash.heuristics.selection import Side
from jax_cudnn_fmha._backends.flash.heuristics.small import small_kernel
from jax_cudnn_fmha._backends.flash.launch import (
    backward,
    by_query,
    decode,
    forward,
    small,
    sparse_backward,
    sparse_forward,
)
from jax_cudnn_fmha._core.problem import Config, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.remainder import rounded
from jax_cudnn_fmha._core.sinks import after_sinks
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan

Planner = Callable[[Gpu, Config, Operands], Plan]


class Kernels(NamedTuple):
    """Each takes the GPU, and then the arguments of a `Backend`'s pass."""

    forward: Callable[..., Outputs]
    backward: Callable[..., Gradients]
    forward_plans: Callable[..., list[Plan]]
    backward_plans: Callable[..., list[Plan]]


def _dense_plan(gpu: Gpu, config: Config, operands: Operands) -> Plan:
    if kernel := small_kernel(gpu, config, operands, is_backward=False):
        return small.forward_plan(kernel)
    return (decode if decodes(config, operands) else forward).plan(gpu, config, operands)


def _run_forward(planner: Planner, gpu: Gpu, config: Config, operands: Operands) -> Outputs:
    plan = planner(gpu, config, operands)
    outputs = Outputs(**launches.run("forward", plan, gpu))
    outputs = after_sinks(outputs, None if "sinks" in plan.inputs else operands.sinks)
    # The decode kernel leaves the remainder to XLA.
    needs_rounding = config.keeps_remainder and outputs.remainder is None
    return rounded(config, outputs, operands.query.dtype) if needs_rounding else outputs


def _in_one_call(
    planner: Planner, run: Callable[..., Gradients], plans: Callable[..., list[Plan]]
) -> Kernels:
    return Kernels(functools.partial(_run_forward, planner), run, lambda *x: [planner(*x)], plans)


KERNELS: dict[Side | None, Kernels] = {
    None: _in_one_call(_dense_plan, backward.run, backward.plans),
    "keys": _in_one_call(sparse_forward.plan, sparse_backward.run, sparse_backward.plans),
    "queries": Kernels(
        by_query.forward, by_query.backward, by_query.forward_plans, by_query.backward_plans
    ),
}
