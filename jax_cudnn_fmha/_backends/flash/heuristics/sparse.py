"""The launches and tiles of the kernels that go by keys."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.heuristics import search, sm80, sm90
from jax_cudnn_fmha._backends.flash.heuristics.choice import apart, family
from jax_cudnn_fmha._backends.flash.schedule.order import Band
from jax_cudnn_fmha._backends.flash.specs import Gives, Kernel, SparseBackwardSpec, SparseSpec
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, Tile
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu

_TILE_ROWS = 128


def _fastest(
    spec: SparseSpec, candidate: Callable[[Tile], search.Candidate], tiles: Sequence[Tile]
) -> Any:
    """For many queries that see all of one block."""
    queries = 3 * _TILE_ROWS
    band = Band(queries, spec.block_size, -queries, spec.block_size)
    return search.fastest(spec, band, candidate, tiles, ())


def forward_kernel(gpu: Gpu, config: Config, operands: Operands) -> specs.SparseForwardKernel:
    spec = specs.SparseForwardSpec.of(config, operands)
    if sm80.serves(gpu):
        tiling = _fastest(spec, functools.partial(sm80.forward, gpu, spec), sm80.tiles(spec))
    else:
        tiling = _fastest(
            spec, functools.partial(sm90.sparse_forward, spec), sm90.sparse_tiles(spec)
        )
    return Kernel(gpu, config, operands, spec, tiling)


def _backward_tiles(gpu: Gpu, spec: SparseBackwardSpec) -> list[Tile]:
    """The four gathering warps need a power of two up to 64, or a multiple of that."""
    widths = (16, 32, 64) if spec.is_key_stationary else range(16, 129, 16)
    return [x for x in family(gpu).tiles(spec) if x.columns in widths and x.rows <= _TILE_ROWS]


def _backward_specs(gpu: Gpu, config: Config, operands: Operands) -> list[SparseBackwardSpec]:
    spec = SparseBackwardSpec.of(config, operands, Gives.ALL)
    fits = family(gpu).backward(gpu, spec, _backward_tiles(gpu, spec)[0]).fits_shared_memory
    if fits and spec.tokens.widest <= 2 * PANEL_COLUMNS:
        return [spec]
    return [SparseBackwardSpec.of(config, operands, x) for x in apart(gpu, spec.tokens)]


def backward_kernels(
    gpu: Gpu, config: Config, operands: Operands
) -> list[specs.SparseBackwardKernel]:
    """One for each launch. Each finds its queries' statistics in the tiles that the first has."""

    def tiling_of(spec: SparseBackwardSpec) -> Any:
        candidate = functools.partial(family(gpu).backward, gpu, spec)
        return _fastest(spec, candidate, _backward_tiles(gpu, spec))

    tilings = {spec: tiling_of(spec) for spec in _backward_specs(gpu, config, operands)}
    queries = next(iter(tilings.values())).tile.columns
    return [
        Kernel(gpu, config, operands, spec, dataclasses.replace(tiling, stats_queries=queries))
        for spec, tiling in tilings.items()
    ]
