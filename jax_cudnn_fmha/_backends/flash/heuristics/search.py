"""Picks the fastest of a GPU family's tilings for a band."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_cudnn_fmha._backends.flash.schedule.order import Band
from jax_cudnn_fmha._backends.flash.specs import Spec
from jax_cudnn_fmha._backends.flash.tiling import WARPGROUP_ROWS, Tile, Tiling

# What a step and a work tile cost besides their GEMMs, in columns.
_STEP_COLUMNS, _TASK_COLUMNS = 32, 64
# For large heads in float32 or with tangents, from the best to the one that takes least memory.
_CRAMPED_TILES = Tile(128, 16), Tile(64, 32), Tile(64, 16)


class Candidate(NamedTuple):
    tiling: Tiling
    fits_shared_memory: bool
    fits_registers: bool
    # The time that it takes for each score, beside the family's other candidates.
    slowness: float


def widths(spec: Spec) -> list[int]:
    """Those that a tile may have. At 112, it could touch three mask blocks."""
    reads_mask_blocks = spec.masks.has_block_mask or spec.scores.has_dropout_mask
    return [x for x in range(32, 129, 16) if x != 112 or not reads_mask_blocks]


def _work(spec: Spec, tile: Tile, band: Band) -> float:
    """Counts the columns that each row goes through, hidden ones too."""
    if spec.is_on_grid:
        steps = band.tile_counts(tile)
    else:
        steps = -(-band.tile_counts(tile._replace(columns=1)) // tile.columns)
    rows = steps.sum() * tile.rows
    if spec.is_key_stationary and not spec.sums_dq:
        # Without an exchange of dS, a warpgroup skips the tiles that its own keys do not see.
        seen = band.tile_counts(tile._replace(rows=WARPGROUP_ROWS)).sum() * WARPGROUP_ROWS
        rows = (rows + seen) / 2
    return rows * (tile.columns + _STEP_COLUMNS) + len(steps) * tile.rows * _TASK_COLUMNS


def fastest(
    spec: Spec,
    band: Band,
    candidate: Callable[[Tile], Candidate],
    tiles: Sequence[Tile],
    more: Sequence[Candidate],
) -> Tiling:
    """The first tile competes even if it spills. The band's rows are queries."""
    band = band.transposed() if spec.is_key_stationary else band
    first, *others = map(candidate, tiles)
    others += more
    if not first.fits_shared_memory:
        cramped = [*map(candidate, _CRAMPED_TILES)]
        return next((x for x in cramped if x.fits_shared_memory), cramped[-1]).tiling
    return min(
        [first, *(x for x in others if x.fits_registers and x.fits_shared_memory)],
        key=lambda x: _work(spec, x.tiling.tile, band) * x.slowness,
    ).tiling
