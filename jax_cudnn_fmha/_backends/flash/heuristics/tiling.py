"""How a kernel spends an SM's registers and shared memory. Sizes are multiples of 16."""

import enum
import math
from typing import NamedTuple

# As in kernels/common/tile.cuh.
WARP_ROWS, WARPGROUP_ROWS, PANEL_COLUMNS = 16, 64, 64
ROW_BYTES = 2 * PANEL_COLUMNS
# The head sizes of float32 are padded to a multiple of this, at which each part starts.
SPLIT_COLUMNS = 32
# All that Hopper gives a block. The registers allow only one block on an SM anyway.
SHARED_BYTES = 227 * 1024
# Larger head sizes take the kernels for wide heads, which hold twice this many columns.
WIDEST_NARROW = 256
# More stages than these hide no more latency.
_MOST_STAGES, _MOST_OWN_STAGES, _MOST_CACHE_STAGES = 4, 2, 8
# Where memory is the limit, more bytes than these on their way to each SM only slow it down.
_QUEUED_BYTES = 128 * 1024
# Of all that the leader hands to the follower in kernels/sm90/wide_attention.cuh.
_HANDOVER_BYTES = 10 * 1024


class Gives(enum.Flag):
    """The results of one launch."""

    OUT = enum.auto()
    D_QUERY = enum.auto()
    D_KEY = enum.auto()
    D_VALUE = enum.auto()
    D_BIAS = enum.auto()
    TANGENT = enum.auto()
    # The output, with a group's heads packed into the rows.
    FROM_CACHE = enum.auto()
    # All gradients of wide heads, from stored blocks of the scores.
    FROM_BLOCKS = enum.auto()
    KEY_GRADIENTS = D_KEY | D_VALUE
    ALL_GRADIENTS = D_QUERY | D_KEY | D_VALUE

    @property
    def owns_keys(self) -> bool:
        """Whether a block's rows are keys, and queries pass by."""
        return bool(self & Gives.KEY_GRADIENTS)

    @property
    def needs_d_weights(self) -> bool:
        return bool(self & (Gives.D_QUERY | Gives.D_KEY))

    @property
    def needs_slopes(self) -> bool:
        return self.needs_d_weights or self in (Gives.TANGENT, Gives.FROM_BLOCKS)


class Tile(NamedTuple):
    """Each warpgroup owns 64 of its rows."""

    rows: int
    columns: int


class Budget(NamedTuple):
    # Slots for the passing tiles, and for the block's own rows.
    stages: int
    own_stages: int
    # For each warp's results on their way out.
    staging_panels: int
    bias_stages: int
    # How many times 16 columns of its own queries or keys a warp holds in registers, and of their
    # values or cotangents.
    held: int
    held_values: int
    # Whether registers take the passing queries' statistics while the products run.
    reads_ahead: bool
    # For wide heads, whose tokens pass by a panel at a time.
    panel_stages: int = 0
    # The slots in which pages of 8 bits wait to be widened, and the panels of each.
    raw_stages: int = 0
    raw_panels: int = 1


def panels(size: int) -> int:
    return math.ceil(size / PANEL_COLUMNS)


def live_registers(gives: Gives, d: int, e: int, columns: int, parts: int) -> int:
    """Those of the accumulators and the tile. Float32 adds scales, and a sum for each product."""
    if gives is Gives.D_BIAS:
        return columns * 3 // 2 + columns // 4 * bool(parts)
    sums = d * gives.needs_d_weights + e * bool(
        gives & (Gives.OUT | Gives.D_VALUE | Gives.TANGENT | Gives.FROM_CACHE)
    )
    tile = columns if gives.needs_slopes else columns * 3 // 4
    if parts:
        tile = columns * (7 if gives is Gives.TANGENT else 5) // 4 + PANEL_COLUMNS // 2
    return sums // 2 + tile


class Extras(NamedTuple):
    """In bytes: what each stage takes for a mask, and a slot for the bias, and the rest."""

    note: int = 0
    bias: int = 0
    # For dropout's bits, and the ones that sum dS.
    fixed: int = 0
    # The 16-bit parts of a float32, or 0.
    parts: int = 0
    # Whether the keys are in 8 bits for the tensor cores.
    is_fp8: bool = False


def _stages(gives: Gives, d: int, e: int, tile: Tile, extras: Extras) -> tuple[int, int, int, int]:
    """Staging comes first, since it frees the block's own slot early."""
    copies = 1 + (gives is Gives.TANGENT)
    qk, vo = (copies * panels(size * max(extras.parts, 1)) * ROW_BYTES for size in (d, e))
    own = tile.rows * (qk if gives in (Gives.OUT, Gives.TANGENT) else qk + vo)
    passing = tile.columns * (vo + (panels(d // 2) * ROW_BYTES if extras.is_fp8 else qk))
    if gives is Gives.FROM_CACHE:
        return min((SHARED_BYTES - 1024 - tile.rows * qk) // passing, _MOST_CACHE_STAGES), 1, 0, 0
    if gives is Gives.D_BIAS:
        own, passing = 0, own + passing
    exchange = 3 * tile.rows * panels(tile.columns) * ROW_BYTES * (gives is Gives.ALL_GRADIENTS)

    def fits(stages: int, own_stages: int, staging_panels: int, bias_stages: int) -> bool:
        notes = (
            256 + extras.fixed + stages * (64 + extras.note + 8 * tile.columns * gives.owns_keys)
        )
        tiles = stages * passing + own_stages * own + exchange + bias_stages * extras.bias
        return notes + tiles + staging_panels * tile.rows * ROW_BYTES <= SHARED_BYTES

    staging = 2 if gives not in (Gives.OUT, Gives.TANGENT) or e > PANEL_COLUMNS else 1
    staging *= gives is not Gives.D_BIAS and not extras.parts and fits(2, 1, staging, 1)
    bias = (1 + fits(2, 1, staging, 2)) * bool(extras.bias)
    own_stages = _MOST_OWN_STAGES if fits(3, _MOST_OWN_STAGES, staging, bias) else 1
    stages = sum(fits(1 + x, own_stages, staging, bias) for x in range(_MOST_STAGES))
    return stages, own_stages, staging, bias


def registers(tile: Tile, has_busy_producer: bool, widens: bool) -> tuple[int, int]:
    """A thread's, for the producer and for a consumer."""
    if tile.rows == 3 * WARPGROUP_ROWS:
        return 32, 160
    return (56, 224) if widens else (40, 232) if has_busy_producer else (24, 240)


def budget(gives: Gives, d: int, e: int, tile: Tile, spare: int, extras: Extras) -> Budget:
    reads_ahead = gives.owns_keys and spare >= tile.columns // 4
    spare = max(spare - tile.columns // 4 * reads_ahead, 0)
    held = min(spare // 4, d // 16)
    held_values = min(spare // 4 - held, e // 16) * gives.needs_d_weights
    return Budget(*_stages(gives, d, e, tile, extras), held, held_values, reads_ahead)


def with_raw_slots(given: Budget, d: int, e: int, tile: Tile) -> Budget:
    """For pages of 8 bits. The loads are under way in the raw slots, so two stages are enough."""
    raw_panels, passing = panels(max(d, e)), tile.columns * (panels(d) + panels(e))
    free = SHARED_BYTES - 1024 - (tile.rows * panels(d) + 2 * passing) * ROW_BYTES
    raw_stages = min(free // (raw_panels * tile.columns * PANEL_COLUMNS), _MOST_CACHE_STAGES)
    return given._replace(stages=2, raw_stages=raw_stages, raw_panels=raw_panels)


def with_short_queue(given: Budget, d: int, e: int, tile: Tile) -> Budget:
    step_bytes = tile.columns * (panels(d) + panels(e)) * ROW_BYTES
    return given._replace(stages=min(given.stages, max(_QUEUED_BYTES // step_bytes, 2)))


def wide_budget(gives: Gives, d: int, loads: int, extras: Extras, widens: bool) -> Budget:
    """`loads` counts the panels of a step. The stages are those of the masks' notes."""
    if gives is Gives.FROM_BLOCKS:
        return Budget(4, 0, 2, 0, 0, 0, False, panel_stages=5)
    panel, staging = WARPGROUP_ROWS * ROW_BYTES, int(gives is Gives.OUT)
    most_notes = 5
    small = _HANDOVER_BYTES + 1024 + extras.fixed + most_notes * extras.note * staging
    free = (SHARED_BYTES - small) // panel - panels(d) - 2 * staging
    raw = min(free // 3, 5) * widens
    panel_stages = min(free - raw, (most_notes - 1) * loads)
    # Whole steps make the places of their panels constants.
    panel_stages -= panel_stages % loads * (panel_stages >= 2 * loads)
    notes = math.ceil(panel_stages / loads) + 1
    return Budget(notes, 1, staging, 0, 0, 0, False, panel_stages, 2 * raw)
