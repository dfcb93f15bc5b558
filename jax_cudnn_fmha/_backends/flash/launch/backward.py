"""Launches the backward kernel once or several times, between the prepare and finish kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.features import float32, scores, term_sums, tokens
from jax_cudnn_fmha._backends.flash.heuristics.choice import backward_kernels
from jax_cudnn_fmha._backends.flash.heuristics.small import small_kernel
from jax_cudnn_fmha._backends.flash.launch import bias_gradient, common, small, wide_backward
from jax_cudnn_fmha._backends.flash.launch.forward import run as run_forward
from jax_cudnn_fmha._backends.flash.launch.prepare_finish import with_finish, with_prepare
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.specs import BackwardKernel, Gives, Kernel
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.row_sums import RowSums, corrected, whole_scale
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.sharing import Sharing, summed
from jax_cudnn_fmha._runtime import launches
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer, pointers


def _row_sums(kernel: BackwardKernel) -> dict[str, jax.ShapeDtypeStruct]:
    """The buffer of kernels/epilogue/row_sums.cuh, if this launch fills it."""
    if not (kernel.spec.is_accurate and Gives.DQ in kernel.spec.gives):
        return {}
    b, t, _, n, *_ = kernel.sizes
    shape = b, n, aligned(t, kernel.tiling.stats_queries), 1 if kernel.spec.scores.adds_only else 3
    return {"row_sums": jax.ShapeDtypeStruct(shape, jnp.float32)}


def _main_plan(kernel: BackwardKernel, d_out: Array) -> Plan:
    """One launch of the backward kernel. `run` or `with_prepare` adds the buffer "stats"."""
    spec, schedule = kernel.spec, common.schedule_of(kernel)
    arrays = tokens.qkv(kernel, d_out=d_out) | common.feature_arrays(kernel, schedule)
    gradients = common.gradient_buffers(kernel, schedule.heads)
    results = {
        name: gradients[name] for flag, name in common.GRADIENTS.items() if flag in spec.gives
    }
    sums, row_sums = term_sums.buffers(kernel), _row_sums(kernel)

    def maps(qk: str, vo: str) -> dict[str, Any]:
        return {"qk": tokens.operand(kernel, qk, arrays), "vo": tokens.operand(kernel, vo, arrays)}

    of_queries, of_keys = maps("query", "d_out"), maps("key", "value")
    # A map that the launch does not use may be of any buffer.
    of_stationary = {"qk": [*results][-2:][0], "vo": [*results][-1]}
    arguments = {
        "stationary": of_keys if spec.is_key_stationary else of_queries,
        "streamed": of_queries if spec.is_key_stationary else of_keys,
        "gradients": {side: tokens.result(kernel, x, results) for side, x in of_stationary.items()},
        "stats": Pointer("stats"),
        "sums": Pointer("sums") if spec.sums_dq else None,
        **pointers(row_sums, "row_sums"),
        "scales": float32.all_scales(arrays),
        "schedule": schedule.arguments(arrays),
        "sharing": schedule.heads // kernel.sizes.k,
        "query_tiles": math.ceil(kernel.sizes.t / kernel.tiling.stats_queries),
        "scale": kernel.config.scale,
        "term_sums": term_sums.arguments(kernel, sums),
        **scores.arguments(kernel, arrays),
    }
    program = common.program_of(kernel, "backward", widths=[kernel.tiling.share_columns])
    steps = schedule.launches(kernel.launch("flash_backward", arguments))
    plan = Plan(program, arrays, results | row_sums, WORKSPACES, steps)
    return term_sums.with_cleared(plan, sums | row_sums if spec.is_key_stationary else sums)


def plans(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> list[Plan]:
    if kernel := small_kernel(gpu, config, operands, is_backward=True):
        return [small.backward_plan(kernel, outputs, cotangents)]
    return _plans(backward_kernels(gpu, config, operands), outputs, cotangents)


def _plans(kernels: list[Kernel[Any, Any]], outputs: Outputs, cotangents: Cotangents) -> list[Plan]:
    def plan(kernel: Kernel[Any, Any]) -> Plan:
        if isinstance(kernel.spec, specs.WideBackwardSpec):
            return wide_backward.plan(kernel, outputs.lse, cotangents.out)
        if isinstance(kernel.spec, specs.BiasGradientSpec):
            return bias_gradient.plan(kernel, cotangents.out)
        return _main_plan(kernel, cotangents.out)

    first, *rest = map(plan, kernels)
    if kernels[0].spec.sums_dq:
        first = with_finish(first, kernels[0])
    return [with_prepare(first, kernels[0], outputs, cotangents), *rest]


def _summed(parts: Array, primal: Array, sharing: Sharing | None) -> Array:
    """Sums dK or dV over a group's splits, and over the batch entries that share the keys."""
    if parts.shape == primal.shape:
        return parts
    parts = parts.reshape(len(parts), *primal.shape[1:-1], -1, primal.shape[-1])
    return summed(parts.sum(axis=-2, dtype=jnp.float32), sharing).astype(primal.dtype)


def _read_row_sums(sums: Array, config: Config, operands: Operands) -> RowSums:
    """Unpacks the buffer of kernels/epilogue/row_sums.cuh."""
    columns = jnp.unstack(sums[:, :, : operands.sizes.t], axis=-1)
    scale = whole_scale(config, operands)
    if len(columns) == 1:
        return RowSums(0, columns[0] * config.scale, scale)
    return RowSums(columns[0], columns[1] * config.scale, columns[2] * scale)


def run(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    if kernel := small_kernel(gpu, config, operands, is_backward=True):
        found = launches.run("backward", small.backward_plan(kernel, outputs, cotangents), gpu)
        return Gradients(found["d_query"], found["d_key"], found["d_value"])
    kernels = backward_kernels(gpu, config, operands)
    all_plans = _plans(kernels, outputs, cotangents)
    results = common.run_backward(all_plans, gpu)
    d_query = results["d_query"]
    unit = jnp.exp2(-all_plans[0].inputs.get("lift", 0.0)).astype(jnp.float32)
    if config.accurate:
        sums = _read_row_sums(results["row_sums"] * unit, config, operands)
        forward = functools.partial(run_forward, gpu)
        d_query = corrected(d_query, sums, forward, config, operands, outputs, cotangents)
    gradients = Gradients(
        d_query,
        _summed(results["d_key"], operands.key, operands.key_sharing),
        _summed(results["d_value"], operands.qkv[2], operands.key_sharing),
    )
    if isinstance(kernels[0].spec, specs.WideBackwardSpec):
        return gradients
    gradients = gradients._replace(**term_sums.gradients(kernels[0], results, unit))
    if operands.bias is not None and "d_bias" in results:
        return gradients._replace(bias=bias_gradient.finished(results["d_bias"], operands.bias))
    return gradients
