"""What all attention kernels are launched with: their program, and the arrays of their features."""

from collections.abc import Sequence

from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import mask_mod, score_mod, source, wgmma
from jax_cudnn_fmha._backends.flash.features import masks, scores
from jax_cudnn_fmha._backends.flash.schedule import tables
from jax_cudnn_fmha._backends.flash.schedule.order import Schedule, band_of
from jax_cudnn_fmha._backends.flash.specs import SPLIT_COLUMNS, AnyKernel
from jax_cudnn_fmha._backends.flash.specs.bias import form_of
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, Tile
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu
from jax_cudnn_fmha._runtime.nvrtc import Program

# The keys and values of the last section take up to a third of an H100's L2 cache.
_LAST_SECTION_BYTES = 2**24
# How many heads that share a bias tile run at a time. More would crowd their keys out of L2.
_NEIGHBOURS = 8


def _wgmmas(kernel: AnyKernel, widths: Sequence[int]) -> list[str]:
    """Hopper has an instruction for each width of accumulator. `widths` has the unusual ones."""
    tokens, columns = kernel.spec.tokens, kernel.tiling.tile.columns
    if tokens.parts:
        sizes = [SPLIT_COLUMNS]
    else:
        sizes = [] if tokens.is_wide else [tokens.head_size, tokens.value_size]
    mmas = wgmma.mmas([*sizes, *widths, columns, PANEL_COLUMNS, 8])
    return ['#include "ptx/wgmma.cuh"', *mmas, wgmma.mma_in_e4m3(columns)]


def program_of(
    kernel: AnyKernel, header: str, widths: Sequence[int] = (), **constants: int | str
) -> Program:
    """A kernel's generated prefix, and then the header of that name in its family's folder."""
    spec, is_portable = kernel.spec, kernel.tiling.is_portable
    lines = [
        *["#define FMHA_PORTABLE"] * is_portable,
        *["#define FMHA_WIDE"] * spec.tokens.is_wide,
        *mask_mod.lines(spec.masks.mask_mod),
        *score_mod.lines(spec.scores.score_mod),
        *(['#include "ptx/mma.cuh"'] if is_portable else _wgmmas(kernel, widths)),
        *source.spec_struct(kernel.constants() | constants),
    ]
    family = "sm80" if is_portable else "sm90"
    return source.program(spec.tokens.dtype, lines, f"{family}/{header}")


def with_forward_loop(kernel: AnyKernel, header: str) -> Program:
    """The program of the forward or the decode kernel."""
    tokens = kernel.spec.tokens
    # With wide heads, each of two warpgroups holds half of the output's columns.
    return program_of(kernel, header, widths=[tokens.value_size // 2] * tokens.is_wide)


def with_sharers_together(schedule: Schedule, operands: Operands) -> Schedule:
    """Orders the work so that a bias which heads or batch entries share stays in the L2 cache."""
    form = form_of(operands)
    if operands.bias is None or form is None or not form.is_matrix:
        return schedule
    b, n = operands.bias.shape[:2]
    sharers = schedule.batch // b * (schedule.heads if n == 1 else 1)
    heads = max(schedule.section_heads, min(sharers, _NEIGHBOURS))
    return schedule._replace(section_heads=heads, last_heads=max(schedule.last_heads, heads))


def schedule_of_queries(config: Config, operands: Operands, tile: Tile) -> Schedule:
    """For a kernel whose stationary tokens are queries."""
    b, _, s, n, k, d, e = operands.sizes
    last_key_heads = _LAST_SECTION_BYTES // (s * (d + e) * operands.key.dtype.itemsize)
    sections = n // k, last_key_heads * n // k
    schedule = Schedule(band_of(config, operands.sizes), tile, b, n, *sections)
    return with_sharers_together(schedule, operands)


def feature_arrays(
    gpu: Gpu, kernel: AnyKernel, config: Config, operands: Operands, schedule: Schedule
) -> dict[str, Array]:
    """All arrays that a kernel with a tile schedule reads besides Q, K and V."""
    by_key = kernel.spec.is_key_stationary
    arrays = masks.arrays(config, operands, by_key) | tables.copies(operands)
    if kernel.spec.masks.has_tables:
        arrays |= tables.build(gpu.sms, config, operands, schedule, by_key)
    return arrays | scores.arrays(gpu, kernel, operands)


def unranked_arrays(
    gpu: Gpu, kernel: AnyKernel, config: Config, operands: Operands, schedule: Schedule
) -> dict[str, Array]:
    """As `feature_arrays`, for a kernel that picks its own tiles and needs no order of work."""
    arrays = feature_arrays(gpu, kernel, config, operands, schedule)
    return {name: x for name, x in arrays.items() if name not in ("ranked", "counts")}
