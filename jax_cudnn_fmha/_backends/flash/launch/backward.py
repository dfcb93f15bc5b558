"""Launches the backward kernel once or several times, between the prepare and finish kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen.source import program_of
from jax_cudnn_fmha._backends.flash.features import lift, masks, scores, term_sums, tokens
from jax_cudnn_fmha._backends.flash.features.bias import with_sharers_together
from jax_cudnn_fmha._backends.flash.heuristics.choice import backward_variants
from jax_cudnn_fmha._backends.flash.heuristics.tiling import Gives
from jax_cudnn_fmha._backends.flash.launch import bias_gradient, wide_backward
from jax_cudnn_fmha._backends.flash.launch.forward import run as run_forward
from jax_cudnn_fmha._backends.flash.launch.forward import schedule_of_queries
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.key_blocks import schedule_of_keys
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.variant import Variant
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.row_sums import RowSums, corrected, whole_scale
from jax_cudnn_fmha._core.problem import Config, Cotangents, Gradients, Operands, Outputs
from jax_cudnn_fmha._core.sharing import Sharing, summed
from jax_cudnn_fmha._runtime import launches, nvrtc
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer

_NAMES = {Gives.D_QUERY: "d_query", Gives.D_KEY: "d_key", Gives.D_VALUE: "d_value"}


def _stats(variant: Variant, operands: Operands) -> jax.ShapeDtypeStruct:
    """An array of TileStats."""
    b, t, _, n, *_ = operands.sizes
    shape = b, n, math.ceil(t / variant.queries), 3 * variant.queries + 8
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _row_sums(variant: Variant, operands: Operands) -> dict[str, jax.ShapeDtypeStruct]:
    """The buffer of kernels/epilogue/row_sums.cuh, if this launch fills it."""
    if not (variant.is_accurate and Gives.D_QUERY in variant.gives):
        return {}
    b, t, _, n, *_ = operands.sizes
    shape = b, n, aligned(t, variant.queries), 1 if variant.adds_only else 3
    return {"row_sums": jax.ShapeDtypeStruct(shape, jnp.float32)}


def _main_plan(
    gpu: Gpu, variant: Variant, config: Config, operands: Operands, d_out: Array
) -> Plan:
    """It still lacks the buffer of the statistics, and any of sums."""
    (b, t, s, n, k, d, e), gives, tile = operands.sizes, variant.gives, variant.tile
    own, passing = ("query", "d_out"), ("key", "value")
    if gives.owns_keys:
        own, passing = passing, own
        schedule = with_sharers_together(
            schedule_of_keys(gpu.sms, config, operands, variant), operands
        )
    else:
        schedule = schedule_of_queries(config, operands, tile)
    arrays = tokens.with_cotangent(gpu, variant, operands, d_out)
    arrays |= masks.arrays(config, operands, gives.owns_keys) | tables.copies(operands)
    arrays |= scores.arrays(gpu, variant, operands)
    sums = term_sums.buffers(variant, operands)
    if variant.has_tables:
        arrays |= tables.build(gpu.sms, config, operands, schedule, gives.owns_keys)
    shapes = {
        "d_query": (b, t, n, d),
        "d_key": (b, s, schedule.heads, d),
        "d_value": (b, s, schedule.heads, e),
    }
    results = [name for flag, name in _NAMES.items() if flag in gives]
    # A map that the launch does not use may be of any buffer.
    of_own_rows = {"qk": results[-2:][0], "vo": results[-1]}
    row_sums = _row_sums(variant, operands)

    def maps(names: tuple[str, str], count: int) -> dict[str, Any]:
        qk, vo = (tokens.operand_map(variant, name, arrays, count) for name in names)
        return {"qk": qk, "vo": vo}

    arguments = {
        "own": maps(own, tile.rows),
        "passing": maps(passing, tile.columns),
        "gradients": {
            side: tokens.result_map(variant, name, shapes[name])
            for side, name in of_own_rows.items()
        },
        "stats": Pointer("stats"),
        "sums": Pointer("sums") if gives is Gives.ALL_GRADIENTS else None,
        "row_sums": Pointer("row_sums") if row_sums else None,
        "scales": tokens.all_scales(arrays),
        "schedule": schedule.arguments(arrays, masks.arguments(arrays)),
        "sharing": schedule.heads // k,
        "query_tiles": math.ceil(t / variant.queries),
        "scale": config.scale,
        **term_sums.arguments(variant, operands, sums),
        **scores.arguments(variant, config, operands, arrays),
    }
    plan = Plan(
        program_of(variant),
        inputs=arrays,
        outputs={name: jax.ShapeDtypeStruct(shapes[name], d_out.dtype) for name in results}
        | row_sums,
        workspaces=WORKSPACES,
        launches=schedule.launches(
            variant.launch("flash_backward", variant.resident_blocks(gpu), arguments)
        ),
    )
    return term_sums.with_cleared(plan, sums | row_sums if gives.owns_keys else sums)


def _query_blocks(stats: jax.ShapeDtypeStruct, rows: Array) -> dict[str, int]:
    _, t, n, size = rows.shape
    return {"tokens": t, "heads": n, "tiles": stats.shape[2], "parts": size // 8}


def _with_prepare(
    gpu: Gpu,
    plan: Plan,
    variant: Variant,
    stats: jax.ShapeDtypeStruct,
    outputs: Outputs,
    d_lse: Array | None,
    exponent: Array | None,
) -> Plan:
    given = {
        name: getattr(outputs, name) for name in ("remainder", "remainder_unit", "lse", "offset")
    }
    given |= {"d_lse": d_lse, "lift": exponent}
    inputs = {**plan.inputs, **tokens.as_read(gpu, variant, out=outputs.out)}
    inputs |= {name: x for name, x in given.items() if x is not None}
    arguments = {
        **{name: Pointer(name) for name in ("out", "d_out")},
        "remainders": tokens.remainders(inputs),
        **{x: Pointer(x) if x in inputs else None for x in ("lse", "offset", "d_lse", "lift")},
        **{f"{name}_scales": tokens.scales(name, inputs) for name in ("out", "d_out")},
        "stats": Pointer("stats"),
        "sums": Pointer("sums") if variant.gives is Gives.ALL_GRADIENTS else None,
        "blocks": _query_blocks(stats, inputs["out"]),
    }
    prepare = Launch("flash_prepare", math.prod(stats.shape[:3]), 2 * variant.queries, arguments)
    return plan._replace(
        inputs=inputs,
        outputs={**plan.outputs, "stats": stats},
        launches=[prepare, *plan.launches],
    )


def _with_sums(plan: Plan, variant: Variant, scale: float) -> Plan:
    stats = plan.outputs["stats"]
    arguments = {
        **{name: Pointer(name) for name in ("stats", "sums", "d_query")},
        "blocks": _query_blocks(stats, plan.inputs["query"]),
        "scale": scale,
    }
    shape = *stats.shape[:3], variant.tile.rows, variant.share_columns
    finish = Launch("flash_finish", math.prod(shape[:3]), 2 * variant.tile.rows, arguments)
    return plan._replace(
        workspaces={**plan.workspaces, "sums": jax.ShapeDtypeStruct(shape, jnp.float32)},
        launches=[*plan.launches, finish],
    )


def plans(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> list[Plan]:
    """The first gives the statistics, which the others take as one more input."""
    variants = backward_variants(gpu, config, operands)

    def plan(variant: Variant) -> Plan:
        if variant.is_wide:
            return wide_backward.plan(gpu, variant, config, operands, outputs.lse, cotangents.out)
        planner = bias_gradient.plan if variant.gives is Gives.D_BIAS else _main_plan
        return planner(gpu, variant, config, operands, cotangents.out)

    first, *rest = map(plan, variants)
    stats = _stats(variants[0], operands)
    exponent = lift.exponent(config, operands, outputs, cotangents) if variants[0].lifts else None
    first = _with_prepare(gpu, first, variants[0], stats, outputs, cotangents.lse, exponent)
    if variants[0].gives is Gives.ALL_GRADIENTS:
        first = _with_sums(first, variants[0], config.scale)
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
    summing = backward_variants(gpu, config, operands)[0]
    gradients = gradients._replace(**term_sums.gradients(summing, config, operands, results, unit))
    if operands.bias is not None and "d_bias" in results:
        return gradients._replace(bias=bias_gradient.finished(results["d_bias"], operands.bias))
    return gradients
