"""The arguments of kernels/schedule.cuh: the band, and the order of the blocks' work."""

from typing import NamedTuple

import numpy as np

from jax_cudnn_fmha._core.problem import Config, Sizes


class Band(NamedTuple):
    """Row r sees the columns from r + low to r + high, of those that exist."""

    rows: int
    columns: int
    low: int
    high: int

    def transposed(self) -> "Band":
        return Band(self.columns, self.rows, -self.high, -self.low)

    def tile_counts(self, rows: int, columns: int) -> np.ndarray:
        """For each tile of rows, how many tiles its TileSchedule has."""
        top = np.arange(0, self.rows, rows)
        edges = top + self.low, np.minimum(top + rows, self.rows) - 1 + self.high
        first, last = (np.clip(edge, 0, self.columns - 1) // columns for edge in edges)
        return last - first + 1


def band_of(config: Config, sizes: Sizes) -> Band:
    """With queries as rows. An open side lies just outside the scores."""
    origin = sizes.s - sizes.t if config.bottom_right else 0
    low = -sizes.t if config.left is None else max(origin - config.left, -sizes.t)
    high = sizes.s if config.right is None else min(origin + config.right, sizes.s)
    return Band(sizes.t, sizes.s, low, high)


class WorkOrder(NamedTuple):
    batch: int
    heads: int
    tiles: int
    section_heads: int
    last_section: int

    @property
    def size(self) -> int:
        return self.batch * self.heads * self.tiles


def work_order(
    batch: int, heads: int, tiles: int, section_heads: int, last_heads: int
) -> WorkOrder:
    """Small sections share the most in L2. A larger last one lets all SMs end together."""
    last_section = max(batch * heads - max(last_heads, 1), 0) // section_heads
    return WorkOrder(batch, heads, tiles, section_heads, last_section)
