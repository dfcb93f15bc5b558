"""How key-stationary thread blocks share out the backward pass's work on a key head.

A tile of keys is never split among blocks by its queries. So a few keys that all queries see can
bound a very sparse pass with few heads.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jax_cudnn_fmha._backends.flash.schedule.order import Band, Schedule, band_of
from jax_cudnn_fmha._backends.flash.specs import BackwardKernel
from jax_cudnn_fmha._backends.flash.tiling import Tile
from jax_cudnn_fmha._core.problem import Sizes

# In steps: a task's cost besides its steps, and the extra cost of summing its dK and dV over
# splits.
_TILE_STEPS, _SUM_STEPS = 3, 3
# Blocks of unequal length drift apart, and then miss the L2 cache. This share of the time is lost
# for each step between neighbours. Folding avoids it, but costs each tile about a step.
_LOSS_PER_STEP = 0.03
# Under dQ's semaphore, a tile of keys should start this many steps after the one before, or it
# waits for that one.
_SEMAPHORE_STEPS = 3
# A mask is not known at lowering. It counts as one in which all queries see a few keys, such as a
# prompt, and this share of the others.
_MASK_DENSITY = 0.2


class KeyWork(NamedTuple):
    """How the work on one key head is shared out."""

    # Among how many blocks its group of query heads is split.
    splits: int
    # Whether a block takes a tile of keys from each end.
    folded: bool


def _is_ramp(counts: np.ndarray) -> bool:
    """Whether each tile of keys has fewer steps than the one before, as under a causal mask."""
    return len(counts) > 1 and bool((np.diff(counts) < 0).all())


def choose_key_work(
    key_heads: int,
    group: int,
    counts: np.ndarray,
    sms: int,
    may_fold: bool,
    uses_semaphore: bool = False,
) -> KeyWork:
    """The fastest way by a cost model. `counts` has the tiles of queries for each tile of keys."""

    def duration(work: KeyWork) -> float:
        heads = group // work.splits
        steps = counts * heads + _TILE_STEPS + _SUM_STEPS * (work.splits > 1)
        if work.folded:
            steps = (steps + steps[::-1] + 2)[: math.ceil(len(steps) / 2)]
        elif _is_ramp(counts):
            steps = steps * (1 + _LOSS_PER_STEP * steps.mean() / sms)
        waves = key_heads * work.splits * len(steps) / sms
        # Short blocks fill the gaps that long ones leave, but equal blocks run in whole waves.
        idle = (math.ceil(waves) - waves) * np.quantile(steps, 0.1)
        # Under the semaphore, a head's short tasks wait for its long ones.
        idle += steps.max() / 3 * (uses_semaphore and _is_ramp(counts))
        return max(steps.max(), waves * steps.mean() + idle)

    splits = (x for x in range(1, group + 1) if group % x == 0)
    foldings = (False, True) if may_fold and not uses_semaphore and _is_ramp(counts) else (False,)
    return min(itertools.starmap(KeyWork, itertools.product(splits, foldings)), key=duration)


def _under_a_mask(sms: int, sizes: Sizes, band: Band, tile: Tile) -> Schedule:
    b, t, _, n, k, *_ = sizes
    counts = np.sort(band.tile_counts(tile))
    sparse = np.append(counts[-1], np.ceil(counts[:-1] * _MASK_DENSITY))
    heads = k * choose_key_work(b * k, n // k, sparse, sms, may_fold=False).splits
    ramp = np.linspace(t / tile.columns, 0, len(counts), endpoint=False)
    folds = choose_key_work(b * heads, 1, ramp * (n // heads), sms, may_fold=True).folded
    return Schedule(band, tile, b, heads, members=n // heads, may_fold=folds)


def schedule_of_keys(kernel: BackwardKernel) -> Schedule:
    """The schedule of a key-stationary launch. It has a head for each split of each key head."""
    (b, _, _, n, k, *_), tile, sms = kernel.sizes, kernel.tiling.tile, kernel.gpu.sms
    band = band_of(kernel.config, kernel.sizes).transposed()
    if kernel.spec.masks.has_block_mask:
        return _under_a_mask(sms, kernel.sizes, band, tile)
    counts = band.tile_counts(tile)
    may_fold, uses_semaphore = not kernel.spec.masks.has_tables, kernel.spec.uses_semaphore
    splits, folded = choose_key_work(b * k, n // k, counts, sms, may_fold, uses_semaphore)
    # Only unequal blocks need a last section, which then spans two waves.
    last_heads = 2 * sms // len(counts) if _is_ramp(counts) and not folded else 1
    heads, section_heads = k * splits, 1
    if uses_semaphore:
        steps_between_starts = (counts.mean() * n / heads + _TILE_STEPS) / sms
        section_heads = math.ceil(_SEMAPHORE_STEPS / steps_between_starts)
    sections = section_heads, max(last_heads, section_heads)
    return Schedule(band, tile, b, heads, *sections, folded, uses_semaphore, members=n // heads)
