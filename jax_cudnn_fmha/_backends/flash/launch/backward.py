"""Launches the backward kernel once or several times, between the prepare and finish kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import float32, lift, masks, scores, term_sums, tokens
from jax_cudnn_fmha._backends.flash.heuristics.choice import backward_kernels
from jax_cudnn_fmha._backends.flash.launch import bias_gradient, common, wide_backward
from jax_cudnn_fmha._backends.flash.launch.forward import run as run_forward
from jax_cudnn_fmha._backends.flash.launch.prepare_finish import with_finish, with_prepare
from jax_cudnn_fmha._backends.flash.schedule.key_blocks import schedule_of_keys
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.specs import (
    BackwardKernel,
    BackwardSpec,
    BiasGradientSpec,
    Gives,
    Kernel,
    WideBackwardSpec,
    is_wide,
)
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.row_sums import RowSums, corrected, whole_scale
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.sharing import Sharing, summed
from jax_cudnn_fmha._runtime import launches, nvrtc
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer

_NAMES = {Gives.DQ: "d_query", Gives.DK: "d_key", Gives.DV: "d_value"}


def _row_sums(kernel: BackwardKernel, operands: Operands) -> dict[str, jax.ShapeDtypeStruct]:
    """The buffer of kernels/epilogue/row_sums.cuh, if this launch fills it."""
    if not (kernel.spec.is_accurate and Gives.DQ in kernel.spec.gives):
        return {}
    b, t, _, n, *_ = operands.sizes
    shape = b, n, aligned(t, kernel.tiling.stats_queries), 1 if kernel.spec.scores.adds_only else 3
    return {"row_sums": jax.ShapeDtypeStruct(shape, jnp.float32)}


def _main_plan(
    gpu: Gpu, kernel: BackwardKernel, config: Config, operands: Operands, d_out: Array
) -> Plan:
    """One launch of the backward kernel. `run` or `with_prepare` adds the buffer "stats"."""
    b, t, s, n, k, d, e = operands.sizes
    gives, tile = kernel.spec.gives, kernel.tiling.tile
    stationary, streamed = ("query", "d_out"), ("key", "value")
    if kernel.spec.is_key_stationary:
        stationary, streamed = streamed, stationary
        schedule = schedule_of_keys(gpu.sms, config, operands, kernel)
        schedule = common.with_sharers_together(schedule, operands)
    else:
        schedule = common.schedule_of_queries(config, operands, tile)
    arrays = tokens.qkv(gpu, kernel, operands, d_out=d_out)
    arrays |= common.feature_arrays(gpu, kernel, config, operands, schedule)
    sums = term_sums.buffers(kernel, operands)
    shapes = {
        "d_query": (b, t, n, d),
        "d_key": (b, s, schedule.heads, d),
        "d_value": (b, s, schedule.heads, e),
    }
    results = {
        name: jax.ShapeDtypeStruct(shapes[name], d_out.dtype)
        for flag, name in _NAMES.items()
        if flag in gives
    }
    # A map that the launch does not use may be of any buffer.
    of_stationary = {"qk": [*results][-2:][0], "vo": [*results][-1]}
    row_sums = _row_sums(kernel, operands)

    def maps(names: tuple[str, str], count: int) -> dict[str, Any]:
        qk, vo = (tokens.operand(kernel, name, arrays, count) for name in names)
        return {"qk": qk, "vo": vo}

    arguments = {
        "stationary": maps(stationary, tile.rows),
        "streamed": maps(streamed, tile.columns),
        "gradients": {
            side: tokens.result(kernel, name, results) for side, name in of_stationary.items()
        },
        "stats": Pointer("stats"),
        "sums": Pointer("sums") if gives is Gives.ALL else None,
        "row_sums": Pointer("row_sums") if row_sums else None,
        "scales": float32.all_scales(arrays),
        "schedule": schedule.arguments(arrays, masks.arguments(arrays)),
        "sharing": schedule.heads // k,
        "query_tiles": math.ceil(t / kernel.tiling.stats_queries),
        "scale": config.scale,
        **term_sums.arguments(kernel, operands, sums),
        **scores.arguments(kernel, config, operands, arrays),
    }
    plan = Plan(
        common.program_of(kernel, "backward", widths=[kernel.tiling.share_columns]),
        inputs=arrays,
        outputs=results | row_sums,
        workspaces=WORKSPACES,
        launches=schedule.launches(
            kernel.launch("flash_backward", kernel.most_blocks(gpu), arguments)
        ),
    )
    return term_sums.with_cleared(plan, sums | row_sums if kernel.spec.is_key_stationary else sums)


def plans(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> list[Plan]:
    """The backward pass's calls. The first writes "stats", which the others take as an input."""
    kernels = backward_kernels(gpu, config, operands)

    def plan(kernel: Kernel[Any, Any]) -> Plan:
        if isinstance(kernel.spec, WideBackwardSpec):
            return wide_backward.plan(gpu, kernel, config, operands, outputs.lse, cotangents.out)
        planner = bias_gradient.plan if isinstance(kernel.spec, BiasGradientSpec) else _main_plan
        return planner(gpu, kernel, config, operands, cotangents.out)

    first, *rest = map(plan, kernels)
    spec = kernels[0].spec
    if isinstance(spec, BackwardSpec) and spec.sums_dq:
        first = with_finish(first, kernels[0], outputs.lse, config.scale)
    exponent = lift.exponent(config, operands, outputs, cotangents) if spec.tokens.lifts else None
    first = with_prepare(gpu, first, kernels[0], outputs, cotangents.lse, exponent)
    return [first, *rest]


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
    all_plans, results = plans(gpu, config, operands, outputs, cotangents), dict[str, Array]()
    nvrtc.compile_together([plan.program for plan in all_plans], gpu)
    for plan in all_plans:
        inputs = {**plan.inputs, **({"stats": results["stats"]} if results else {})}
        arrays = launches.run("backward", plan._replace(inputs=inputs), gpu)
        results.update(zip(plan.outputs, arrays, strict=True))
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
    if is_wide(operands):
        return gradients
    summing = backward_kernels(gpu, config, operands)[0]
    gradients = gradients._replace(**term_sums.gradients(summing, config, operands, results, unit))
    if operands.bias is not None and "d_bias" in results:
        return gradients._replace(bias=bias_gradient.finished(results["d_bias"], operands.bias))
    return gradients
