"""Launches kernels/backward.cuh once or several times, with those of kernels/query_rows.cuh."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash import (
    bias_gradient,
    masks,
    scores,
    tables,
    term_sums,
    tokens,
    wide_backward,
)
from jax_cudnn_fmha._backends.flash.bias import with_sharers_together
from jax_cudnn_fmha._backends.flash.blocks import schedule_of_keys
from jax_cudnn_fmha._backends.flash.choice import backward_variants
from jax_cudnn_fmha._backends.flash.forward import schedule_of_queries
from jax_cudnn_fmha._backends.flash.schedule import WORKSPACES
from jax_cudnn_fmha._backends.flash.source import program_of
from jax_cudnn_fmha._backends.flash.tiling import Gives
from jax_cudnn_fmha._backends.flash.variant import Variant
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._backends.shared.row_sums import RowSums, corrected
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
    """The buffer of kernels/row_sums.cuh, if this launch fills it."""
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
) -> Plan:
    given = {
        "remainder": outputs.remainder,
        "lse": outputs.lse,
        "offset": outputs.offset,
        "d_lse": d_lse,
    }
    inputs = {**plan.inputs, **tokens.as_read(gpu, variant, out=outputs.out)}
    inputs |= {name: x for name, x in given.items() if x is not None}
    names = "out", "remainder", "d_out", "lse", "offset", "d_lse"
    arguments = {
        **{name: Pointer(name) if name in inputs else None for name in names},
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
    first = _with_prepare(gpu, first, variants[0], stats, outputs, cotangents.lse)
    if variants[0].gives is Gives.ALL_GRADIENTS:
        first = _with_sums(first, variants[0], config.scale)
    return [first, *rest]


def _summed(parts: Array, primal: Array, sharing: Sharing | None) -> Array:
    """Over the blocks among which a group of query heads was split, and the examples that share."""
    if parts.shape == primal.shape:
        return parts
    parts = parts.reshape(len(parts), *primal.shape[1:-1], -1, primal.shape[-1])
    return summed(parts.sum(axis=-2, dtype=jnp.float32), sharing).astype(primal.dtype)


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
    if config.accurate:
        sums = RowSums(*jnp.unstack(results["row_sums"][:, :, : operands.sizes.t], axis=-1))
        d_query = corrected(d_query, sums, config, operands, outputs, cotangents)
    gradients = Gradients(
        d_query,
        _summed(results["d_key"], operands.key, operands.key_sharing),
        _summed(results["d_value"], operands.value, operands.key_sharing),
    )
    summing = backward_variants(gpu, config, operands)[0]
    if config.capture_grads:
        captures = term_sums.capture_gradients(summing, config, operands, results)
        gradients = gradients._replace(captures=captures)
    if summing.sums_bias:
        return gradients._replace(bias=term_sums.bias_gradient(operands, results))
    if operands.bias is not None and config.bias_grad:
        return gradients._replace(bias=bias_gradient.finished(results["d_bias"], operands.bias))
    return gradients
