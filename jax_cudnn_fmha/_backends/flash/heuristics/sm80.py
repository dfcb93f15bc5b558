"""The family of kernels for GPUs other than Hopper: when it runs, and how it spends an SM."""

from jax_cudnn_fmha._backends.flash.heuristics.tiling import (
    ROW_BYTES,
    Budget,
    Extras,
    Gives,
    Tile,
    panels,
)
from jax_cudnn_fmha._backends.shared.alignment import aligned
from jax_cudnn_fmha._runtime.gpus import Gpu

OLDEST_SM, HOPPER = 80, 90
# All that a block gets on Ada, and on the consumer cards of Ampere and Blackwell.
SHARED_BYTES = 99 * 1024
# What the driver adds to each block.
RESERVED_BYTES = 1024
REGISTERS = 255
# In 16-bit columns: the most of a token that leaves room for the smallest tiles.
WIDEST = 256


def serves(gpu: Gpu) -> bool:
    return (gpu.imitates or gpu.sm) != HOPPER


def sm_bytes(gpu: Gpu) -> int:
    """The shared memory of a whole SM."""
    sm = gpu.imitates or gpu.sm
    return 1024 * (164 if sm in (80, 87) else 228 if HOPPER <= sm < 120 else 100)


def shared_bytes(gives: Gives, d: int, e: int, tile: Tile, extras: Extras, budget: Budget) -> int:
    copies = 1 + (gives is Gives.TANGENT)
    qk, vo = (copies * panels(size * max(extras.parts, 1)) * ROW_BYTES for size in (d, e))
    own = qk if gives in (Gives.OUT, Gives.TANGENT, Gives.FROM_CACHE) else qk + vo
    exchange = panels(2 * tile.columns) * ROW_BYTES * (gives is Gives.ALL_GRADIENTS)
    # See kernels/sm80/backward.cuh.
    exchange *= exchange > vo or 16 * budget.held_values < e
    notes = 64 + budget.stages * (96 + extras.note + 8 * tile.columns * gives.owns_keys)
    tiles = tile.rows * (own + exchange) + budget.stages * tile.columns * (qk + vo)
    return aligned(notes, 1024) + tiles


def budget(gives: Gives, d: int, e: int, tile: Tile, spare: int, extras: Extras) -> Budget:
    """It may not fit. Registers take the block's own values first, which frees their slot."""
    held_values = min(max(spare, 0) // 4, e // 16) * gives.needs_d_weights
    held = min(max(spare - 4 * held_values - 16 * (gives is Gives.ALL_GRADIENTS), 0) // 4, d // 16)
    two = Budget(2, 1, 0, 0, held, held_values, reads_ahead=False)
    has_room = shared_bytes(gives, d, e, tile, extras, two) <= SHARED_BYTES
    may_have_one = gives in (Gives.OUT, Gives.FROM_CACHE) and not has_room
    return two._replace(stages=1) if may_have_one or gives is Gives.D_BIAS else two
