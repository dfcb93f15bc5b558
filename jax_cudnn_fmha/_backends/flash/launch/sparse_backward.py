"""Launches kernels/sparse/backward.cuh once or several times, each with its finish kernels."""

import math
from typing import Any

from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import terms
from jax_cudnn_fmha._backends.flash.features import float32, scores, term_sums, tokens
from jax_cudnn_fmha._backends.flash.features.sums import Sums, finish, of_keys
from jax_cudnn_fmha._backends.flash.heuristics.sparse import backward_kernels
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.launch.prepare_finish import with_prepare
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.schedule.runs import Runs
from jax_cudnn_fmha._backends.flash.specs import SparseBackwardKernel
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
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Plan, Pointer


def _together(kernel: SparseBackwardKernel) -> int:
    """The rows of dQ that one bulk addition takes. They must belong to one query."""
    return math.gcd(kernel.spec.packed_heads, WARP_ROWS) if kernel.tiling.staging_panels else 1


def _sum_columns(kernel: SparseBackwardKernel) -> int:
    """Of dQ's sums. The warps' shares may reach past the head size."""
    tile, share = kernel.tiling.tile, kernel.tiling.share_columns
    return (
        tile.rows // tile.columns * share if kernel.spec.sums_dq else kernel.spec.tokens.head_size
    )


def _sums(kernel: SparseBackwardKernel) -> dict[str, Sums]:
    """For the gradients that this launch gives. flash_prepare knows dQ's sums by their name."""
    b, t, _, n, *_ = kernel.sizes
    shape = b, 1, aligned(t * n, kernel.tiling.stats_queries), _sum_columns(kernel)
    each = {
        "d_query": Sums("sums", shape, _together(kernel), kernel.config.scale),
        **of_keys(kernel, kernel.config.scale, 1.0),
    }
    return {
        name: each[name] for flag, name in common.GRADIENTS.items() if flag in kernel.spec.gives
    }


def _main_plan(kernel: SparseBackwardKernel, d_out: Array) -> Plan:
    (b, t, s, n, k, d, _), runs, sums = kernel.sizes, Runs.of(kernel), _sums(kernel)
    gradients = common.gradient_buffers(kernel, k)
    gradients["d_query"] = gradients["d_query"].update(shape=(b, t * n, 1, d))
    results = {name: gradients[name] for name in sums}
    workspaces = {x.name: x.buffer for x in sums.values()}
    arrays = tokens.qkv(kernel, d_out=d_out) | runs.arrays()
    arrays["query"] = tokens.by_row(kernel.operands.query)
    of_queries = (tokens.gathered(kernel, name, arrays) for name in ("query", "d_out"))
    of_keys = (tokens.operand(kernel, name, arrays) for name in ("key", "value"))
    arguments = {
        "of_queries": dict(zip(("qk", "vo"), of_queries, strict=True)),
        "of_keys": dict(zip(("qk", "vo"), of_keys, strict=True)),
        "stats": Pointer("stats"),
        **{name: Pointer(sums[name].name) if name in sums else None for name in gradients},
        "scales": float32.all_scales(arrays),
        "schedule": runs.arguments(arrays),
        "query_tiles": math.ceil(t * n / kernel.tiling.stats_queries),
        "key_heads": k,
        "key_tokens": s,
        "term_sums": terms.arguments("term_sums", {}),
        **scores.arguments(kernel, arrays),
    }
    layout: Any = {"sum_columns": _sum_columns(kernel), "together": _together(kernel)}
    layout["box_rows"] = tokens.box_rows(kernel)
    program = common.program_of(kernel, "sparse_backward", [kernel.tiling.share_columns], **layout)
    uncleared = [x for x in workspaces if x != "sums" or not kernel.spec.sums_dq]
    steps = [
        *(term_sums.clearing(x, workspaces[x]) for x in uncleared),
        *runs.launches(kernel.launch("flash_sparse_backward", arguments)),
        *(finish(kernel, *x, results) for x in sums.items()),
    ]
    return Plan(program, arrays, results, WORKSPACES | workspaces, steps)


def _as_one_head(array: Array, axes: str) -> Array:
    """Makes the axes T and N one axis of T * N rows, with a single head."""
    by_token = array.swapaxes(1, 2) if axes.startswith("bnt") else array
    rows = by_token.reshape(len(array), -1, 1, *array.shape[3:])
    return rows.swapaxes(1, 2) if axes.startswith("bnt") else rows


def plans(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> list[Plan]:
    kernels, by_row = backward_kernels(gpu, config, operands), map_arrays(_as_one_head, cotangents)
    first, *rest = (_main_plan(kernel, by_row.out) for kernel in kernels)
    return [with_prepare(first, kernels[0], map_arrays(_as_one_head, outputs), by_row), *rest]


def run(
    gpu: Gpu, config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> Gradients:
    found = common.run_backward(plans(gpu, config, operands, outputs, cotangents), gpu)
    return Gradients(
        found["d_query"].reshape(operands.query.shape), found["d_key"], found["d_value"]
    )
