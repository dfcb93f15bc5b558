"""The part of a schedule that is built on the device, from all masks that are run-time data."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.flash.schedule import spans, tile_bits
from jax_cudnn_fmha._backends.flash.schedule.order import Band, Schedule
from jax_cudnn_fmha._backends.flash.specs.features import has_bands, has_spans
from jax_cudnn_fmha._core.problem import Config, Operands
from jax_cudnn_fmha._core.visibility import band_edges, indices, lengths

# A long task starts early enough to end with the others, even if it takes this factor longer than
# counted.
_MARGIN = 1.4
# Folding serves a head if it evens its rows out to within this factor.
_EVEN = 1.1
# Sorting more than _MANY_PIECES pieces takes longer than _FEW_STEPS steps, and can gain no more
# than one piece's time.
_MANY_PIECES, _FEW_STEPS = 1024, 8
# Rows of up to _SHORT steps are bound by memory, and share it in L2 with their neighbours. So they
# stay together, but for the last few waves, whose order lets all SMs end at once.
_SHORT, _LAST_WAVES = 15, 4


def copies(operands: Operands) -> dict[str, Array]:
    """The schedule's tables `key_copies` and `bias_copies`, which are constants."""
    given = {"key_copies": operands.key_sharing, "bias_copies": operands.bias_sharing}
    return {name: jnp.asarray(x.copies) for name, x in given.items() if x is not None}


def bands(config: Config, operands: Operands, sequences: int) -> Band:
    _, t, s, *_ = operands.sizes
    low, high = band_edges(config, operands)
    members = *lengths(operands), jnp.maximum(low, -t), jnp.minimum(high, s)
    return Band(*(jnp.broadcast_to(x, sequences)[:, None] for x in members))


def ids_in_32_bits(q_ids: Array, kv_ids: Array) -> tuple[Array, Array]:
    """Wider ids become their ranks, which keeps equal ones equal and their order."""
    if jnp.iinfo(q_ids.dtype).max < 2**31:
        return q_ids.astype(jnp.int32), kv_ids.astype(jnp.int32)
    ordered = jnp.sort(jnp.concatenate([q_ids, kv_ids], axis=1).ravel())
    q_ranks, kv_ranks = (
        jnp.where(x < 0, -1, jnp.searchsorted(ordered, x, method="sort").astype(jnp.int32))
        for x in (q_ids, kv_ids)
    )
    return q_ranks, kv_ranks


def _in_tiles(ids: Array, length: Array, size: int, padding: int) -> Array:
    """[B, tiles, size], with one id for all padding."""
    ids = jnp.where((ids >= 0) & (indices(ids.shape[1])[None] < length), ids, padding)
    ids = jnp.pad(ids, [(0, 0), (0, -ids.shape[1] % size)], constant_values=padding)
    return ids.reshape(len(ids), -1, size)


def _by_length(counts: Array, rows_at_once: float) -> Array:
    """Long rows first, so that short ones fill the gaps. Within a factor of two, order stays."""
    rows, counts = indices(counts.size), counts.ravel()
    is_early = rows < counts.size - math.ceil(_LAST_WAVES * rows_at_once)
    return lax.sort_key_val(lax.clz(jnp.where(is_early, counts | _SHORT, counts)), rows)[1]


def _folds(counts: Array) -> Array:
    """[B, heads, 1]: whether the rows form a ramp, as under a mask that is nearly causal."""

    def is_even(steps: Array) -> Array:
        return steps.max(axis=-1, keepdims=True) <= _EVEN * steps.mean(axis=-1, keepdims=True)

    return is_even(counts + counts[..., ::-1]) & ~is_even(counts)


def _by_deadline(counts: Array, schedule: Schedule, sms: int) -> Array:
    """Orders pieces head by head, which shares the most in L2, but starts a long piece in time."""
    counts = counts.astype(jnp.float32) + 1
    shape = schedule.batch, schedule.heads, schedule.row_tiles
    rows, mirror = indices(shape[-1])[None, None], indices(shape[-1])[None, None, ::-1]
    is_folded = _folds(counts) if schedule.may_fold else jnp.zeros((1, 1, 1), bool)
    steps = counts + jnp.where(is_folded & (rows < mirror), counts[..., ::-1], 0)
    steps = jnp.broadcast_to(jnp.where(is_folded & (rows > mirror), 0, steps), shape).ravel()
    done = jnp.cumsum(steps)
    # Pieces of about one length share a deadline, and so stay in the order of their heads.
    rounded = jnp.exp2(jnp.ceil(jnp.log2(steps)))
    starts = jnp.where(
        steps > 0, jnp.minimum(done - steps, done[-1] - _MARGIN * sms * rounded), jnp.inf
    )
    entries = 2 * indices(steps.size) + jnp.broadcast_to(is_folded, shape).ravel().astype(jnp.int32)
    return lax.sort_key_val(starts, jnp.where(steps > 0, entries, -1))[1]


def _ranked(counts: Array, schedule: Schedule, sms: int, ranks_heads: bool) -> Array:
    entries = schedule.batch * schedule.row_tiles * (schedule.heads if ranks_heads else 1)
    is_one_wave = schedule.batch * schedule.heads * schedule.row_tiles <= sms
    is_short = schedule.column_tiles * schedule.members <= _FEW_STEPS
    if is_one_wave or (entries > _MANY_PIECES and is_short):
        return indices(entries) * (2 if ranks_heads else 1)
    return (
        _by_deadline(counts, schedule, sms)
        if ranks_heads
        else _by_length(counts, sms / schedule.heads)
    )


def build(
    sms: int, config: Config, operands: Operands, schedule: Schedule, is_key_stationary: bool
) -> dict[str, Array]:
    """The run-time tables, by their names in `Schedule` of kernels/scheduler/schedule.cuh."""
    band, tile, blocks = bands(config, operands, schedule.batch), schedule.tile, operands.block_mask
    band = band.transposed() if is_key_stationary else band
    first, end = band.tile_range(tile, tile.rows * indices(schedule.row_tiles)[None], jnp)
    tables = {"bands": jnp.concatenate(band, axis=1)} if has_bands(operands) else {}
    tiled = None
    if operands.segment_ids:
        ids = ids_in_32_bits(*operands.segment_ids)[:: -1 if is_key_stationary else 1]
        tiled = (
            _in_tiles(ids[0], band.rows, tile.rows, -1),
            _in_tiles(ids[1], band.columns, tile.columns, -2),
        )
        tables["row_ids"], tables["column_ids"] = tiled
    if tiled and not blocks and has_spans(operands):
        span = spans.of_ids(*tiled, first, end, is_key_stationary)
        tables["spans"], counts = span.table, span.tiles[:, None]
    elif tiled or blocks:
        grid = tile_bits.Grid(schedule, is_key_stationary)
        if blocks and blocks.diagonals is not None:
            span, width = spans.of_diagonals(blocks.diagonals.shape[-1], schedule)
            tables["spans"], grid = span.table, grid._replace(first=span.first[0], width=width)
        flags = tile_bits.flags(config, operands, grid, tiled, band.columns, (first, end))
        tables["bits"], counts = flags.words, flags.visited.sum(axis=(3, 4), dtype=jnp.int32)
    else:
        return tables | {"ranked": _ranked(end - first, schedule, sms, False)}
    ranks_heads = blocks is not None and (is_key_stationary or blocks.kinds.shape[1] > 1)
    return tables | {"ranked": _ranked(counts, schedule, sms, ranks_heads), "counts": counts}
