"""Launches kernels/sparse/backward.cuh once or several times, and rounds its sums."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import terms
from jax_cudnn_fmha._backends.flash.features import float32, scores, term_sums, tokens
from jax_cudnn_fmha._backends.flash.features.sums import in_rows
from jax_cudnn_fmha._backends.flash.heuristics.sparse import backward_kernels
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.launch.prepare_finish import with_prepare
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.schedule.runs import Runs
from jax_cudnn_fmha._backends.flash.specs import Gives, SparseBackwardKernel
from jax_cudnn_fmha._backends.flash.tiling import WARP_ROWS
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._core.problem import (
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    map_arrays,
)
from jax_cudnn_fmha._core.visibility import zero_rows
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer, pointers


def _together(kernel: SparseBackwardKernel) -> int:
    """The rows of dQ that one bulk addition takes. They must belong to one query."""
    return math.gcd(kernel.spec.packed_heads, WARP_ROWS) if kernel.tiling.staging_panels else 1


def _sum_columns(kernel: SparseBackwardKernel) -> int:
    """Of dQ's sums. The warps' shares may reach past the head size."""
    tile, share = kernel.tiling.tile, kernel.tiling.share_columns
    return (
        tile.rows // tile.columns * share if kernel.spec.sums_dq else kernel.spec.tokens.head_size
    )


def _sums(kernel: SparseBackwardKernel) -> dict[str, jax.ShapeDtypeStruct]:
    """Those that this launch adds to. dQ's have the name under which flash_prepare clears them."""
    (b, t, s, n, k, *_), spec = kernel.sizes, kernel.spec
    shapes = {
        Gives.DQ: ("sums", (b, aligned(t * n, kernel.tiling.stats_queries), _sum_columns(kernel))),
        Gives.DK: ("d_key", (b, k, s, spec.tokens.head_size)),
        Gives.DV: ("d_value", (b, k, s, spec.tokens.value_size)),
    }
    own = (x for flag, x in shapes.items() if flag in spec.gives)
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in own}


def _main_plan(kernel: SparseBackwardKernel, d_out: Array) -> Plan:
    (_, t, s, n, k, *_), runs, sums = kernel.sizes, Runs.of(kernel), _sums(kernel)
    arrays = tokens.qkv(kernel, d_out=d_out) | runs.arrays()
    of_queries = (tokens.for_threads(name, arrays) for name in ("query", "d_out"))
    of_keys = (tokens.operand(kernel, name, arrays) for name in ("key", "value"))
    arguments = {
        "of_queries": dict(zip(("qk", "vo"), of_queries, strict=True)),
        "of_keys": dict(zip(("qk", "vo"), of_keys, strict=True)),
        "stats": Pointer("stats"),
        "d_query": Pointer("sums") if "sums" in sums else None,
        **pointers(sums, "d_key", "d_value"),
        "scales": float32.all_scales(arrays),
        "schedule": runs.arguments(arrays),
        "query_tiles": math.ceil(t * n / kernel.tiling.stats_queries),
        "key_heads": k,
        "key_tokens": s,
        "term_sums": terms.arguments("term_sums", {}),
        **scores.arguments(kernel, arrays),
    }
    layout: Any = {"sum_columns": _sum_columns(kernel), "together": _together(kernel)}
    program = common.program_of(kernel, "sparse_backward", [kernel.tiling.share_columns], **layout)
    steps = runs.launches(kernel.launch("flash_sparse_backward", arguments))
    uncleared = {name: x for name, x in sums.items() if name != "sums" or not kernel.spec.sums_dq}
    return term_sums.with_cleared(Plan(program, arrays, sums, WORKSPACES, steps), uncleared)


def _as_one_head(array: Array, axes: str) -> Array:
    """Makes the axes T and N one axis of T * N rows, with a single head."""
    by_token = array.swapaxes(1, 2) if axes.startswith("bnt") else array
    rows = by_token.reshape(len(array), -1, 1, *array.shape[3:])
    return rows.swapaxes(1, 2) if axes.startswith("bnt") else rows


def _plans(kernels: list[SparseBackwardKernel], outputs: Outputs, vector: Cotangents) -> list[Plan]:
    outputs, vector = map_arrays(_as_one_head, outputs), map_arrays(_as_one_head, vector)
    first, *rest = (_main_plan(kernel, vector.out) for kernel in kernels)
    operands = kernels[0].operands
    of_rows = kernels[0]._replace(
        operands=operands._replace(query=_as_one_head(operands.query, "btnd"))
    )
    return [with_prepare(first, of_rows, outputs, vector), *rest]


def plans(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> list[Plan]:
    return _plans(backward_kernels(gpu, config, operands), outputs, cotangents)


def run(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    kernels, (b, t, _, n, _, d, e) = backward_kernels(gpu, config, operands), operands.sizes
    sums, unit = common.run_backward(_plans(kernels, outputs, cotangents), gpu)
    is_portable = kernels[0].tiling.is_portable
    d_query = in_rows(sums["sums"], is_portable, _together(kernels[-1]))
    d_query = d_query[:, : t * n, :d].reshape(b, t, n, d) * (unit * config.scale)
    d_key, d_value = (in_rows(sums[x], is_portable).swapaxes(1, 2) for x in ("d_key", "d_value"))
    gradients = Gradients(
        zero_rows(d_query, outputs.lse != -jnp.inf),
        d_key[..., :d] * (unit * config.scale),
        d_value[..., :e] * unit,
    )
    return jax.tree.map(lambda x: x.astype(operands.query.dtype), gradients)
