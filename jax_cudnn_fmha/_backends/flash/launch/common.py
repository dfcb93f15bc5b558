"""What all attention kernels are launched with: their program, schedule and arrays."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import mask_mod, score_mod, source, wgmma
from jax_cudnn_fmha._backends.flash.features import masks, scores
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.key_blocks import schedule_of_keys
from jax_cudnn_fmha._backends.flash.schedule.order import Schedule, band_of
from jax_cudnn_fmha._backends.flash.specs import (
    SPLIT_COLUMNS,
    AnyKernel,
    Gives,
    Kernel,
    SoftmaxSpec,
)
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS
from jax_cudnn_fmha._runtime import launches, nvrtc
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.nvrtc import Program

# The keys and values of the last section take up to a third of an H100's L2 cache.
_LAST_SECTION_BYTES = 2**24
# How many heads that share a bias tile run at a time. More would crowd their keys out of L2.
_NEIGHBOURS = 8
GRADIENTS = {Gives.DQ: "d_query", Gives.DK: "d_key", Gives.DV: "d_value"}


def _wgmmas(kernel: AnyKernel, widths: Sequence[int]) -> list[str]:
    """Hopper has an instruction for each width of accumulator. `widths` has the unusual ones."""
    tokens, columns = kernel.spec.tokens, kernel.tiling.tile.columns
    if tokens.parts:
        sizes = [SPLIT_COLUMNS]
    elif tokens.is_wide:
        # In the forward loop, each of two warpgroups holds half of the output's columns.
        sizes = [tokens.value_size // 2] if isinstance(kernel.spec, SoftmaxSpec) else []
    else:
        sizes = [tokens.head_size, tokens.value_size]
    mmas = wgmma.mmas([*sizes, *widths, columns, PANEL_COLUMNS, 8])
    return ['#include "ptx/wgmma.cuh"', *mmas, wgmma.mma_in_e4m3(columns)]


def program_of(
    kernel: AnyKernel,
    header: str,
    widths: Sequence[int] = (),
    folder: str = "",
    **constants: int | str,
) -> Program:
    """A kernel's generated prefix, and then that header, by default from its family's folder."""
    spec, is_portable = kernel.spec, kernel.tiling.is_portable
    lines = [
        *["#define FMHA_PORTABLE"] * is_portable,
        *["#define FMHA_WIDE"] * spec.tokens.is_wide,
        *["#define FMHA_GATHERS"] * spec.gathers,
        *["#define FMHA_BY_QUERY"] * spec.goes_by_queries,
        *mask_mod.lines(spec.masks.mask_mod),
        *score_mod.lines(spec.scores.score_mod),
        *(['#include "ptx/mma.cuh"'] if is_portable else _wgmmas(kernel, widths)),
        *source.spec_struct(kernel.constants() | constants),
    ]
    family = "sm80" if is_portable else "sm90"
    return source.program(spec.tokens.dtype, lines, f"{folder or family}/{header}")


def _schedule_of_queries(kernel: AnyKernel) -> Schedule:
    b, _, s, n, k, d, e = kernel.sizes
    last_key_heads = _LAST_SECTION_BYTES // (s * (d + e) * kernel.operands.key.dtype.itemsize)
    sections = n // k, last_key_heads * n // k
    return Schedule(band_of(kernel.config, kernel.sizes), kernel.tiling.tile, b, n, *sections)


def schedule_of(kernel: Kernel[Any, Any]) -> Schedule:
    """Heads or batch entries that share a bias run together, so that it stays in the L2 cache."""
    by_key, bias = kernel.spec.is_key_stationary, kernel.operands.bias
    schedule = schedule_of_keys(kernel) if by_key else _schedule_of_queries(kernel)
    if bias is None or not kernel.spec.scores.bias.is_matrix:
        return schedule
    b, n = bias.shape[:2]
    sharers = schedule.batch // b * (schedule.heads if n == 1 else 1)
    heads = max(schedule.section_heads, min(sharers, _NEIGHBOURS))
    return schedule._replace(section_heads=heads, last_heads=max(schedule.last_heads, heads))


def feature_arrays(kernel: AnyKernel, schedule: Schedule) -> dict[str, Array]:
    """All arrays that a kernel with a tile schedule reads besides Q, K and V."""
    gpu, config, operands, spec, _ = kernel
    arrays = masks.arrays(kernel) | tables.copies(operands)
    if spec.masks.has_tables:
        arrays |= tables.build(gpu.sms, config, operands, schedule, spec.is_key_stationary)
    return arrays | scores.arrays(kernel)


def unranked_arrays(kernel: AnyKernel, schedule: Schedule) -> dict[str, Array]:
    """As `feature_arrays`, for a kernel that picks its own tiles and needs no order of work."""
    arrays = feature_arrays(kernel, schedule)
    return {name: x for name, x in arrays.items() if name not in ("ranked", "counts")}


def gradient_buffers(kernel: AnyKernel, key_heads: int) -> dict[str, jax.ShapeDtypeStruct]:
    """dQ, dK and dV. `key_heads` counts each split of a group of query heads."""
    (b, t, s, n, _, d, e), dtype = kernel.sizes, kernel.operands.query.dtype
    return {
        "d_query": jax.ShapeDtypeStruct((b, t, n, d), dtype),
        "d_key": jax.ShapeDtypeStruct((b, s, key_heads, d), dtype),
        "d_value": jax.ShapeDtypeStruct((b, s, key_heads, e), dtype),
    }


def run_backward(plans: Sequence[launches.Plan], gpu: Gpu) -> dict[str, Array]:
    """Runs a backward pass's calls, of which the first writes "stats" for the others."""
    nvrtc.compile_together([plan.program for plan in plans], gpu)
    results = dict[str, Array]()
    for plan in plans:
        inputs = {**plan.inputs, **({"stats": results["stats"]} if results else {})}
        results |= launches.run("backward", plan._replace(inputs=inputs), gpu)
    return results
