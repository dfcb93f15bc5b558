"""The part of a tile schedule that is known at trace time: the band and the order of work."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_fmha._backends.flash.features import masks
from jax_cudnn_fmha._backends.flash.tiling import Tile
from jax_cudnn_fmha._core.problem import Config, Sizes
from jax_cudnn_fmha._runtime.launches import Launch, Pointer, pointers

# The arrays that tables.py builds on the device.
TABLES = "bands", "ranked", "counts", "bits", "spans", "row_ids", "column_ids"
# Which copy of shared keys, or of a shared bias, each example reads.
COPIES = "key_copies", "bias_copies"
WORKSPACES = {"taken": jax.ShapeDtypeStruct((1,), jnp.uint32)}


class Band(NamedTuple):
    """Row r sees the columns from r + low to r + high. Each member is an int, or [B, 1]."""

    rows: Any
    columns: Any
    low: Any
    high: Any

    def transposed(self) -> "Band":
        return Band(self.columns, self.rows, -self.high, -self.low)

    def tile_range(self, tile: Tile, top: Any, xp: Any = np) -> tuple[Any, Any]:
        """The range (first, end) of tiles that are not empty, in the row at each `top`."""
        bottom = xp.minimum(top + tile.rows, self.rows) - 1
        first = xp.maximum(top + self.low, 0)
        last = xp.minimum(bottom + self.high, self.columns - 1)
        is_seen = (top <= bottom) & (first <= last)
        return (
            xp.where(is_seen, first // tile.columns, 0),
            xp.where(is_seen, last // tile.columns + 1, 0),
        )

    def tile_counts(self, tile: Tile) -> np.ndarray:
        """How many tiles are not empty in each row of tiles."""
        first, end = self.tile_range(tile, np.arange(0, self.rows, tile.rows))
        return end - first


def band_of(config: Config, sizes: Sizes) -> Band:
    """The static band, with queries as rows. An open side lies just outside the scores."""
    origin = sizes.s - sizes.t if config.bottom_right else 0
    low = -sizes.t if config.left is None else max(origin - config.left, -sizes.t)
    high = sizes.s if config.right is None else min(origin + config.right, sizes.s)
    return Band(sizes.t, sizes.s, low, high)


class Schedule(NamedTuple):
    band: Band
    tile: Tile
    batch: int
    heads: int
    # Small sections of heads share the most in L2. A larger last one lets all SMs end together.
    section_heads: int = 1
    last_heads: int = 1
    # Whether a piece of work takes a row of tiles from each end.
    folded: bool = False
    uses_semaphore: bool = False
    # The query heads that a key-stationary task streams.
    members: int = 1
    # Whether a head is folded if its mask turns out to be like a causal one.
    may_fold: bool = False

    @property
    def row_tiles(self) -> int:
        return math.ceil(self.band.rows / self.tile.rows)

    @property
    def column_tiles(self) -> int:
        return math.ceil(self.band.columns / self.tile.columns)

    @property
    def pieces(self) -> int:
        return math.ceil(self.row_tiles / (1 + self.folded))

    @property
    def last_section(self) -> int:
        return max(self.batch * self.heads - max(self.last_heads, 1), 0) // self.section_heads

    def arguments(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        sizes = "batch", "heads", "row_tiles", "column_tiles"
        order = "pieces", "section_heads", "last_section", "members"
        return {
            "taken": Pointer("taken"),
            **pointers(arrays, *TABLES, *COPIES),
            "masks": masks.arguments(arrays),
            "band": self.band._asdict(),
            **{name: getattr(self, name) for name in sizes + order},
        }

    def launches(self, kernel: Launch) -> list[Launch]:
        return after_reset(kernel, self.batch * self.heads * self.pieces, self.uses_semaphore)


def after_reset(kernel: Launch, pieces: int, always: bool = False) -> list[Launch]:
    """The kernel's launch, after a reset of the counter if its blocks take pieces from that."""
    if pieces <= kernel.blocks and not always:
        return [kernel._replace(blocks=pieces)]
    return [Launch("flash_reset", 1, 1, {"taken": Pointer("taken")}), kernel]
