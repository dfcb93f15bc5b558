"""Which kernels run a pass. The rules read only the problem and the kind of GPU."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from jax_cudnn_fmha._backends.flash import specs
from jax_cudnn_fmha._backends.flash.heuristics import search, sm80, sm90
from jax_cudnn_fmha._backends.flash.heuristics.search import Candidate
from jax_cudnn_fmha._backends.flash.schedule.order import band_of
from jax_cudnn_fmha._backends.flash.specs import Gives, Kernel
from jax_cudnn_fmha._backends.flash.specs.features import MaskSpec, Spec, TokenSpec
from jax_cudnn_fmha._backends.flash.tiling import PANEL_COLUMNS, WARPGROUP_ROWS, Tile, Tiling
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._runtime.gpus import Gpu

S = TypeVar("S", bound=Spec)

# So few work tiles leave a quarter of Hopper's SMs idle, or half.
_FEW_TILES, _VERY_FEW_TILES = 100, 66


def can_decode(config: Config, operands: Operands) -> bool:
    """Whether the decode kernel has what the call needs."""
    lacks = operands.dropout, operands.key_sharing, operands.bias_sharing
    return all(x is None for x in lacks) and not specs.float16_parts(config, operands)


def decodes(config: Config, operands: Operands) -> bool:
    """Whether the forward pass takes the decode kernel.

    That kernel starts a work tile more slowly, so it must gain by packing a group's heads, by
    filling idle SMs, or by splitting many keys evenly. On an H100, with (B, T, S, N/K, D), it takes
    32 us against 71 at (64, 1, 256, 32/8, 128), but 42 against 37 at (64, 32, 256, 16/16, 64).
    """
    if not can_decode(config, operands):
        return False
    if operands.paging or operands.kv_scales:
        return True
    b, t, s, n, k, *_ = operands.sizes
    has_few_queries = t == 1 or (t <= 32 and s >= 8 * t) or (t <= 128 and s >= 16 * t)
    gains = (n > k and t <= WARPGROUP_ROWS) or b * n <= _FEW_TILES or (t <= 32 and s >= 2048)
    # A block for wide heads has one warpgroup's rows. An image decoder has few, over many keys.
    is_starved = b * n * math.ceil(t / WARPGROUP_ROWS) <= _VERY_FEW_TILES and s >= 2048
    return (has_few_queries and gains) or (is_starved and specs.is_wide(operands))


def family(gpu: Gpu) -> ModuleType:
    return sm80 if sm80.serves(gpu) else sm90


def _fastest(
    gpu: Gpu,
    config: Config,
    operands: Operands,
    spec: S,
    candidate: Callable[[Gpu, S, Tile], Candidate],
    more: Sequence[Candidate] = (),
) -> Kernel[S, Tiling]:
    band, tiles = band_of(config, operands.sizes), family(gpu).tiles(spec)
    tiling = search.fastest(spec, band, functools.partial(candidate, gpu, spec), tiles, more)
    return Kernel(gpu, config, operands, spec, tiling)


def decode_kernel(gpu: Gpu, config: Config, operands: Operands) -> specs.DecodeKernel:
    spec = specs.DecodeSpec.of(config, operands)
    return Kernel(gpu, config, operands, spec, family(gpu).decode(spec, operands))


def forward_kernel(gpu: Gpu, config: Config, operands: Operands) -> specs.ForwardKernel:
    spec = specs.ForwardSpec.of(config, operands)
    if spec.tokens.is_wide:
        return Kernel(gpu, config, operands, spec, sm90.wide_forward(spec))
    more = sm80.with_two_strips(gpu, spec) if sm80.serves(gpu) else ()
    return _fastest(gpu, config, operands, spec, family(gpu).forward, more)


def tangent_kernel(gpu: Gpu, config: Config, operands: Operands) -> specs.AnyKernel:
    spec = specs.TangentSpec.of(config, operands)
    return _fastest(gpu, config, operands, spec, family(gpu).tangent)


def sums_pay(gpu: Gpu, config: Config, operands: Operands) -> bool:
    """Whether summing dQ in the launch for dK and dV beats a launch of its own.

    The sums cost by the query, for clearing and rounding them. A launch costs two more GEMMs by the
    key, and portable GEMMs are slower. A semaphore makes the sums dearer: on an H100 at head size
    128, it takes 1.10x the plain time against a launch's 1.16x at 4096 causal tokens, but 1.13x
    against 1.08x at 2048.
    """
    keys = np.mean(band_of(config, operands.sizes).tile_counts(Tile(WARPGROUP_ROWS, 1)))
    per_column = 4 if sm80.serves(gpu) else 14 if config.deterministic else 7
    return bool(keys >= per_column * operands.sizes.d)


def _can_use_semaphore(config: Config, operands: Operands) -> bool:
    """The work tiles must come in the order of their keys, and all start from the last query."""
    band = band_of(config, operands.sizes)
    return not MaskSpec.of(config, operands).has_tables and band.rows + band.low <= 1


def _can_sum_dq(gpu: Gpu, config: Config, operands: Operands) -> bool:
    """Such a launch sums the rows of dS for `accurate_grad` in no order, and without slopes."""
    if specs.float16_parts(config, operands) or max(operands.sizes[-2:]) > 2 * PANEL_COLUMNS:
        return False
    if sm80.serves(gpu) and (config.deterministic or config.accurate):
        return False
    if config.deterministic and (config.accurate or not _can_use_semaphore(config, operands)):
        return False
    spec = specs.BackwardSpec.of(config, operands, Gives.ALL)
    smallest = family(gpu).backward(gpu, spec, family(gpu).tiles(spec)[0])
    return smallest.fits_shared_memory and (spec.scores.adds_only or not config.accurate)


def apart(gpu: Gpu, tokens: TokenSpec) -> tuple[Gives, ...]:
    """The launches where dQ has one of its own."""
    # Up to this sum of the head sizes, a warpgroup's registers hold both dK and dV.
    widest = 320 if not tokens.parts else 192 if sm80.serves(gpu) else 256
    if tokens.head_size + tokens.value_size > widest:
        return Gives.DK, Gives.DV, Gives.DQ
    return Gives.DKV, Gives.DQ


def _launches(gpu: Gpu, config: Config, operands: Operands) -> tuple[Gives, ...]:
    """One launch takes five GEMMs for each tile, two take seven, and three take eight."""
    if sums_pay(gpu, config, operands) and _can_sum_dq(gpu, config, operands):
        return (Gives.ALL,)
    return apart(gpu, TokenSpec.of(config, operands))


def backward_kernels(gpu: Gpu, config: Config, operands: Operands) -> list[Kernel[Any, Any]]:
    """One for each launch. All read the queries' statistics in the tiles that the first streams."""
    if specs.is_wide(operands):
        wide = specs.WideBackwardSpec.of(config, operands)
        return [Kernel(gpu, config, operands, wide, sm90.wide_backward(wide))]
    fastest = functools.partial(_fastest, gpu, config, operands)
    each = [specs.BackwardSpec.of(config, operands, x) for x in _launches(gpu, config, operands)]
    kernels: list[Kernel[Any, Any]] = [fastest(spec, family(gpu).backward) for spec in each]
    if config.bias_grad and operands.bias is not None and operands.bias.shape[2] > 1:
        kernels.append(
            fastest(specs.BiasGradientSpec.of(config, operands), family(gpu).bias_gradient)
        )
    of_keys = min(x.tiling.tile for x in kernels if x.spec.is_key_stationary)

    def sharing_stats(kernel: Kernel[Any, Any]) -> Kernel[Any, Any]:
        tiling = kernel.tiling
        if kernel.spec.is_key_stationary:
            tiling = family(gpu).backward(gpu, kernel.spec, of_keys).tiling
        return kernel._replace(tiling=dataclasses.replace(tiling, stats_queries=of_keys.columns))

    return [*map(sharing_stats, kernels)]
