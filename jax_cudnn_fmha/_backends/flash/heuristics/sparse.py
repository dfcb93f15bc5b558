"""Which passes under a selection take the kernels that go by keys, and those kernels' tiles."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.heuristics import search, sm80, sm90
from jax_cudnn_fmha._backends.flash.heuristics.choice import apart, family
from jax_cudnn_fmha._backends.flash.schedule.order import Band, band_of
from jax_cudnn_fmha._backends.flash.specs import Gives, Kernel, SparseBackwardSpec, SparseSpec
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, Tile
from jax_cudnn_fmha._core.offers import Call
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.token_lists import (
    SMALLEST_BLOCK,
    block_count,
    chunk_tokens,
    packed_heads,
    selection_of,
)
from jax_cudnn_fmha._runtime.gpus import Gpu

# On Hopper, a chosen score takes so many times as long as one of the masked dense kernels. In the
# forward pass, each row's partial result for a block costs as much as so many keys.
_SLOWNESS = {"forward": 1.0, "backward": 1.45}
_PARTIAL_KEYS = 150
# The lists, the schedule and the further launches take as long as so many dense scores.
_START_SCORES = {"forward": 2e7, "backward": 1.5e7}
_TILE_ROWS = 128


def obstacle(call: Call) -> str | None:
    """Why the pass does not go by keys, or None."""
    config, operands, is_backward = call.config, call.operands, call.pass_name == "backward"
    lacks = {
        "paged cache": operands.paging is not None,
        f"blocks of fewer than {SMALLEST_BLOCK} keys": (
            selection_of(operands).block_size < SMALLEST_BLOCK
        ),
        "selection whose blocks times entries reach 2^32": not chunk_tokens(operands),
        "forward mode": call.pass_name == "tangent",
        "float32": operands.query.dtype.itemsize > 2,
        f"head size above {specs.WIDEST_NARROW}": specs.is_wide(operands),
        "bias or score_mod": operands.bias is not None or config.score_mod is not None,
        "further mask": operands.mask is not None or config.mask_mod is not None,
        "dropout": operands.dropout is not None,
        "traced scale": operands.scale is not None,
        "8-bit GEMM or scaled cache": config.fp8 or operands.kv_scales is not None,
        "deterministic_grad": is_backward and config.deterministic,
        "accurate_grad": is_backward and config.accurate,
    }
    if name := next((name for name, is_asked in lacks.items() if is_asked), None):
        return f"the kernels that go by keys take no {name}"
    return None if pays(call) else "at these sizes, going by keys would not pay"


def pays(call: Call) -> bool:
    """Whether gathering beats the dense kernels, if the queries' choices are scattered."""
    operands, selection = call.operands, selection_of(call.operands)
    (b, t, _, n, *_), packed = operands.sizes, packed_heads(operands)
    visible = np.mean(band_of(call.config, operands.sizes).tile_counts(Tile(_TILE_ROWS, 1)))
    entries = chunk_tokens(operands) * min(selection.count, visible / selection.block_size + 1)
    # Each block's last tile of rows is half empty, or nearly all empty.
    rows = entries * packed + min(block_count(operands), entries) * _TILE_ROWS
    if call.pass_name == "forward":
        keys = selection.block_size + _PARTIAL_KEYS
    else:
        keys = math.ceil(selection.block_size / _TILE_ROWS) * _TILE_ROWS
    scores = b * n / packed * t / chunk_tokens(operands) * rows * keys
    cost = scores * _SLOWNESS[call.pass_name] + _START_SCORES[call.pass_name]
    return bool(cost < b * n * t * visible)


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
