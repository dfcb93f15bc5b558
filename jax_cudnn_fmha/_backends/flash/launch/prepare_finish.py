"""Adds kernels/passes/prepare.cuh and finish.cuh to the backward pass's first call."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.features import float32, lift, tokens
from jax_cudnn_fmha._backends.flash.specs import BackwardKernel, Kernel
from jax_cudnn_fmha._backends.flash.tiling import GradientTiling
from jax_cudnn_fmha._core.problem import Cotangents, Outputs
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer, pointers, present


def _query_blocks(
    kernel: Kernel[Any, GradientTiling], shape: tuple[int, ...]
) -> tuple[tuple[int, ...], dict[str, int]]:
    """The grid [B, N, tiles of queries] of both kernels, and the members of QueryBlocks."""
    b, t, n, _ = shape
    tiles = math.ceil(t / kernel.tiling.stats_queries)
    return (b, n, tiles), {"tokens": t, "heads": n, "tiles": tiles}


def with_prepare(
    plan: Plan, kernel: Kernel[Any, GradientTiling], outputs: Outputs, cotangents: Cotangents
) -> Plan:
    """The prepare kernel writes each query's statistics, and clears any sums of dQ."""
    names = "remainder", "remainder_unit", "lse", "offset"
    given = present(**{name: getattr(outputs, name) for name in names}, d_lse=cotangents.lse)
    if kernel.spec.tokens.lifts:
        given["lift"] = lift.exponent(kernel.config, kernel.operands, outputs, cotangents)
    inputs = {**plan.inputs, **tokens.as_read(kernel, out=outputs.out), **given}
    (grid, blocks), queries = _query_blocks(kernel, outputs.out.shape), kernel.tiling.stats_queries
    arguments = {
        **{name: tokens.for_threads(name, inputs) for name in ("out", "d_out")},
        "remainders": tokens.remainders(inputs),
        **pointers(inputs, "lse", "offset", "d_lse", "lift"),
        **{f"{name}_scales": float32.scales(name, inputs) for name in ("out", "d_out")},
        "stats": Pointer("stats"),
        **pointers(plan.workspaces, "sums"),
        "blocks": blocks,
    }
    tile_stats = jax.ShapeDtypeStruct((*grid, 3 * queries + 8), jnp.float32)
    return plan._replace(
        inputs=inputs,
        outputs={**plan.outputs, "stats": tile_stats},
        launches=[Launch("flash_prepare", math.prod(grid), 2 * queries, arguments), *plan.launches],
    )


def with_finish(plan: Plan, kernel: BackwardKernel) -> Plan:
    """The finish kernel scales and rounds the float32 sums of dQ."""
    tiling = kernel.tiling
    grid, blocks = _query_blocks(kernel, kernel.operands.query.shape)
    arguments = {
        **{name: Pointer(name) for name in ("stats", "sums")},
        "d_query": tokens.for_threads("d_query", plan.outputs),
        "blocks": blocks,
        "scale": kernel.config.scale,
    }
    sums = jax.ShapeDtypeStruct((*grid, tiling.tile.rows, tiling.share_columns), jnp.float32)
    finish = Launch("flash_finish", math.prod(grid), 2 * tiling.tile.rows, arguments)
    return plan._replace(
        workspaces={**plan.workspaces, "sums": sums}, launches=[*plan.launches, finish]
    )
