"""Launches kernels/sparse/forward.cuh and its merge, in as many rounds as bound the workspace."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.features import scores, tokens
from jax_cudnn_fmha._backends.flash.heuristics.sparse import forward_kernel
from jax_cudnn_fmha._backends.flash.launch import common
from jax_cudnn_fmha._backends.flash.schedule.order import WORKSPACES
from jax_cudnn_fmha._backends.flash.schedule.runs import Runs
from jax_cudnn_fmha._backends.flash.specs import SparseForwardSpec
from jax_cudnn_fmha._backends.flash.tiling import WARP_ROWS
from jax_cudnn_fmha._core.problem import Config, Operands, blank_outputs
from jax_cudnn_fmha._core.repeats import distinct
from jax_cudnn_fmha._core.token_lists import selection_of
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer, present

# A round's partial results take about as much as dQ's sums will, but at least and at most so many
# bytes. Smaller rounds would leave the GPU idle between their launches.
_LEAST_BYTES, _MOST_BYTES = 2**28, 2**30
# As in kernels/sparse/merge.cuh.
_MERGING_WARPS = 4
_PARTIALS = {"rows": Pointer("partial_rows"), "stats": Pointer("partial_stats")}


def _partial_words(spec: SparseForwardSpec) -> int:
    """Of one row of kernels/sparse/partials.cuh."""
    return 16 * math.ceil(spec.tokens.value_size // 16 * (2 + (spec.remainder_bytes > 0)) / 4)


def _merge(runs: Runs, outputs: Mapping[str, Any], round_index: int) -> Launch:
    first = round_index * runs.round_sections
    rows = runs.chunk_tokens * runs.kernel.spec.packed_heads
    section_blocks = math.ceil(rows / WARP_ROWS / _MERGING_WARPS)
    arguments = {
        "partials": _PARTIALS,
        "indices": Pointer("indices"),
        "out": tokens.for_threads("out", outputs),
        "remainders": tokens.remainders(outputs),
        **{name: Pointer(name) for name in ("lse", "offset")},
        "first_section": first,
        "chunks": runs.chunks,
        "chunk_tokens": runs.chunk_tokens,
        "groups": runs.lists.shape[1],
        "section_blocks": section_blocks,
    }
    blocks = min(runs.round_sections, runs.sections - first) * section_blocks
    return Launch("flash_sparse_merge", blocks, 32 * _MERGING_WARPS, arguments)


def plan(gpu: Gpu, config: Config, operands: Operands) -> Plan:
    kernel = forward_kernel(gpu, config, operands)
    words, room = _partial_words(kernel.spec), 4 * operands.query.size
    room = min(max(room, _LEAST_BYTES), _MOST_BYTES)
    runs = Runs.of(kernel, most_entries=room / (4 * words * kernel.spec.packed_heads))
    outputs = present(**jax.eval_shape(lambda: blank_outputs(operands, config))._asdict())
    arrays = tokens.qkv(kernel) | runs.arrays()
    arrays["indices"] = distinct(selection_of(operands)).indices
    arrays["query"] = tokens.by_row(operands.query)
    steps = list[Launch]()
    for round_index in range(runs.rounds):
        arguments = {
            "query": tokens.gathered(kernel, "query", arrays),
            **{name: tokens.operand(kernel, name, arrays) for name in ("key", "value")},
            "partials": _PARTIALS,
            "schedule": runs.arguments(arrays, round_index),
            **scores.arguments(kernel, arrays),
        }
        steps += runs.launches(kernel.launch("flash_sparse_forward", arguments))
        steps.append(_merge(runs, outputs, round_index))
    workspaces = WORKSPACES | {
        "partial_rows": jax.ShapeDtypeStruct((runs.round_rows, words), jnp.uint32),
        "partial_stats": jax.ShapeDtypeStruct((runs.round_rows, 2), jnp.float32),
    }
    program = common.program_of(kernel, "sparse_forward", box_rows=tokens.box_rows(kernel))
    return Plan(program, arrays, outputs, workspaces, steps)
