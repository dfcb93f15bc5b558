"""Launches the backward kernel once or several times, between the prepare and finish kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.features import lift, masks, scores, term_sums, tokens
from jax_cudnn_fmha._backends.flash.features.bias import with_sharers_together
from jax_cudnn_fmha._backends.flash.heuristics.choice import backward_kernels
from jax_cudnn_fmha._backends.flash.launch import bias_gradient, common, wide_backward
from jax_cudnn_fmha._backends.flash.launch.forward import run as run_forward
from jax_cudnn_fmha._backends.flash.schedule.key_blocks import schedule_of_keys
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.specs.backward import (
    BackwardSpec,
    BiasGradientSpec,
    Gives,
    WideBackwardSpec,
)
from jax_cudnn_fmha._backends.flash.specs.features import Spec, is_wide
from jax_cudnn_fmha._backends.flash.specs.kernel import BackwardKernel, Kernel
from jax_cudnn_fmha._backends.flash.specs.tiling import GradientTiling
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.row_sums import RowSums, corrected, whole_scale
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.sharing import Sharing, summed
from jax_cudnn_fmha._runtime import launches, nvrtc
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer

_NAMES = {Gives.DQ: "d_query", Gives.DK: "d_key", Gives.DV: "d_value"}


def _sums_dq(spec: Spec) -> bool:
    return isinstance(spec, BackwardSpec) and spec.sums_dq


def _stats(kernel: Kernel[Spec, GradientTiling], operands: Operands) -> jax.ShapeDtypeStruct:
    """An array of TileStats."""
    b, t, _, n, *_ = operands.sizes
    shape = b, n, math.ceil(t / kernel.tiling.stats_queries), 3 * kernel.tiling.stats_queries + 8
    return jax.ShapeDtypeStruct(shape, jnp.float32)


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
    """It still lacks the buffer of the statistics, and any of sums."""
    (b, t, s, n, k, d, e), gives, tile = operands.sizes, kernel.spec.gives, kernel.tiling.tile
    own, passing = ("query", "d_out"), ("key", "value")
    if kernel.spec.is_key_stationary:
        own, passing = passing, own
        schedule = with_sharers_together(
            schedule_of_keys(gpu.sms, config, operands, kernel), operands
        )
    else:
        schedule = common.schedule_of_queries(config, operands, tile)
    arrays = tokens.with_cotangent(gpu, kernel, operands, d_out)
    arrays |= common.feature_arrays(gpu, kernel, config, operands, schedule)
    sums = term_sums.buffers(kernel, operands)
    shapes = {
        "d_query": (b, t, n, d),
        "d_key": (b, s, schedule.heads, d),
        "d_value": (b, s, schedule.heads, e),
    }
    results = [name for flag, name in _NAMES.items() if flag in gives]
    # A map that the launch does not use may be of any buffer.
    of_own_rows = {"qk": results[-2:][0], "vo": results[-1]}
    row_sums = _row_sums(kernel, operands)

    def maps(names: tuple[str, str], count: int) -> dict[str, Any]:
        qk, vo = (tokens.operand_map(kernel, name, arrays, count) for name in names)
        return {"qk": qk, "vo": vo}

    arguments = {
        "own": maps(own, tile.rows),
        "passing": maps(passing, tile.columns),
        "gradients": {
            side: tokens.result_map(kernel, name, shapes[name])
            for side, name in of_own_rows.items()
        },
        "stats": Pointer("stats"),
        "sums": Pointer("sums") if gives is Gives.ALL else None,
        "row_sums": Pointer("row_sums") if row_sums else None,
        "scales": tokens.all_scales(arrays),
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
        outputs={name: jax.ShapeDtypeStruct(shapes[name], d_out.dtype) for name in results}
        | row_sums,
        workspaces=WORKSPACES,
        launches=schedule.launches(
            kernel.launch("flash_backward", kernel.most_blocks(gpu), arguments)
        ),
    )
    return term_sums.with_cleared(plan, sums | row_sums if kernel.spec.is_key_stationary else sums)


def _query_blocks(stats: jax.ShapeDtypeStruct, rows: Array) -> dict[str, int]:
    _, t, n, size = rows.shape
    return {"tokens": t, "heads": n, "tiles": stats.shape[2], "parts": size // 8}


def _with_prepare(
    gpu: Gpu,
    plan: Plan,
    kernel: Kernel[Spec, GradientTiling],
    stats: jax.ShapeDtypeStruct,
    outputs: Outputs,
    d_lse: Array | None,
    exponent: Array | None,
) -> Plan:
    given = {
        name: getattr(outputs, name) for name in ("remainder", "remainder_unit", "lse", "offset")
    }
    given |= {"d_lse": d_lse, "lift": exponent}
    inputs = {**plan.inputs, **tokens.as_read(gpu, kernel, out=outputs.out)}
    inputs |= {name: x for name, x in given.items() if x is not None}
    arguments = {
        **{name: Pointer(name) for name in ("out", "d_out")},
        "remainders": tokens.remainders(inputs),
        **{x: Pointer(x) if x in inputs else None for x in ("lse", "offset", "d_lse", "lift")},
        **{f"{name}_scales": tokens.scales(name, inputs) for name in ("out", "d_out")},
        "stats": Pointer("stats"),
        "sums": Pointer("sums") if _sums_dq(kernel.spec) else None,
        "blocks": _query_blocks(stats, inputs["out"]),
    }
    prepare = Launch(
        "flash_prepare", math.prod(stats.shape[:3]), 2 * kernel.tiling.stats_queries, arguments
    )
    return plan._replace(
        inputs=inputs,
        outputs={**plan.outputs, "stats": stats},
        launches=[prepare, *plan.launches],
    )


def _with_sums(plan: Plan, kernel: BackwardKernel, scale: float) -> Plan:
    stats = plan.outputs["stats"]
    arguments = {
        **{name: Pointer(name) for name in ("stats", "sums", "d_query")},
        "blocks": _query_blocks(stats, plan.inputs["query"]),
        "scale": scale,
    }
    shape = *stats.shape[:3], kernel.tiling.tile.rows, kernel.tiling.share_columns
    finish = Launch("flash_finish", math.prod(shape[:3]), 2 * kernel.tiling.tile.rows, arguments)
    return plan._replace(
        workspaces={**plan.workspaces, "sums": jax.ShapeDtypeStruct(shape, jnp.float32)},
        launches=[*plan.launches, finish],
    )


def plans(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> list[Plan]:
    """The first gives the statistics, which the others take as one more input."""
    kernels = backward_kernels(gpu, config, operands)

    def plan(kernel: Kernel[Any, Any]) -> Plan:
        if isinstance(kernel.spec, WideBackwardSpec):
            return wide_backward.plan(gpu, kernel, config, operands, outputs.lse, cotangents.out)
        planner = bias_gradient.plan if isinstance(kernel.spec, BiasGradientSpec) else _main_plan
        return planner(gpu, kernel, config, operands, cotangents.out)

    first, *rest = map(plan, kernels)
    stats = _stats(kernels[0], operands)
    exponent = (
        lift.exponent(config, operands, outputs, cotangents)
        if kernels[0].spec.tokens.lifts
        else None
    )
    first = _with_prepare(gpu, first, kernels[0], stats, outputs, cotangents.lse, exponent)
    if _sums_dq(kernels[0].spec):
        first = _with_sums(first, kernels[0], config.scale)
    return [first, *rest]


def _summed(parts: Array, primal: Array, sharing: Sharing | None) -> Array:
    """Over the blocks among which a group of query heads was split, and the examples that share."""
    if parts.shape == primal.shape:
        return parts
    parts = parts.reshape(len(parts), *primal.shape[1:-1], -1, primal.shape[-1])
    return summed(parts.sum(axis=-2, dtype=jnp.float32), sharing).astype(primal.dtype)


def _read_row_sums(sums: Array, config: Config, operands: Operands) -> RowSums:
    """From the buffer of kernels/epilogue/row_sums.cuh."""
    columns, scale = (
        jnp.unstack(sums[:, :, : operands.sizes.t], axis=-1),
        whole_scale(config, operands),
    )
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
    d_query, unit = (
        results["d_query"],
        jnp.exp2(-all_plans[0].inputs.get("lift", 0.0)).astype(jnp.float32),
    )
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
