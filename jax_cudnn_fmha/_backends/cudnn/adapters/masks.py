"""Adapters that find the structure in a dense mask on the device, so that cuDNN can skip tiles.

One pass over the mask reduces each row to an interval of keys. Segments are guessed from the
intervals, and used only if they give back every interval exactly, with or without causality.

cuDNN needs a plan for each band, and building one while a program runs can deadlock several GPUs.
So a window that only the mask knows runs as a bias.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.cudnn.adapters.branches import Branch, branching
from jax_cudnn_fmha._backends.cudnn.adapters.varlen import (
    find_runs,
    packed_branches,
    previous,
    slot_counts,
)
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands, Varlen
from jax_cudnn_fmha._core.problem import Backend
from jax_cudnn_fmha._core.visibility import bounds, indices, key_range

# With fewer scores than this, examining a mask takes about as long as it can save.
FEWEST_SCORES = 2**27


def worth_examining(config: Config, operands: Operands) -> bool:
    b, t, s, n, *_ = operands.sizes
    return config.examine_mask and min(t, s) > 1 and b * n * t * s >= FEWEST_SCORES


class _Intervals(NamedTuple):
    """[B, T]: each row sees the keys from `start` up to `stop`."""

    start: Array
    stop: Array

    @property
    def live(self) -> Array:
        return self.start < self.stop

    def equal(self, other: "_Intervals") -> Array:
        same = (self.start == other.start) & (self.stop == other.stop)
        return jnp.where(self.live, same, ~other.live).all()


def _intervals(config: Config, operands: Operands) -> tuple[_Intervals, Array]:
    """Also returns whether the intervals have no holes, and are the same in every head."""
    assert operands.mask is not None
    b, t, s, *_ = operands.sizes
    mask = jnp.broadcast_to(operands.mask, (*operands.mask.shape[:3], s))
    first = jnp.where(mask, indices(s), s).min(axis=3).min(axis=1)
    last = jnp.where(mask, indices(s), -1).max(axis=3).max(axis=1)
    kept = mask.sum(axis=3, dtype=jnp.int32)
    solid = (kept == jnp.maximum(last + 1 - first, 0)[:, None]).all()
    start, stop = key_range(config, operands, indices(t))
    edges = jnp.maximum(start, first), jnp.minimum(stop, last + 1)
    return _Intervals(*(jnp.broadcast_to(edge, (b, t)) for edge in edges)), solid


class _Segments(NamedTuple):
    varlen: Varlen
    total: Array
    disjoint: Array
    # For each row: the keys of its segment, and the one on the diagonal from its top-left corner.
    keys: _Intervals
    diagonal: Array

    def give(self, rows: _Intervals, band: Config) -> Array:
        left, right = bounds(band)
        start = jnp.maximum(self.keys.start, self.diagonal - left)
        stop = jnp.where(rows.live, jnp.minimum(self.keys.stop, self.diagonal + right + 1), 0)
        return self.disjoint & rows.equal(_Intervals(start, stop))


def _segments(operands: Operands, rows: _Intervals) -> _Segments:
    b, t, s, *_ = operands.sizes
    # A segment goes on for as long as each row shares a key with the row before.
    runs = find_runs(rows.live, rows.start < previous(rows.stop), slot_counts(operands)[1])
    used = runs.lengths > 0
    first_key = rows.start.reshape(-1).at[runs.starts].get(mode="clip")
    end_key = rows.stop.reshape(-1).at[runs.starts + runs.lengths - 1].get(mode="clip")
    kv_starts = jnp.where(used, runs.starts // t * s + first_key, b * s)
    varlen = Varlen(runs.starts, runs.lengths, kv_starts, jnp.where(used, end_key - first_key, 0))
    disjoint = ((kv_starts + varlen.kv_lengths)[:-1] <= kv_starts[1:]).all()

    segment = _Intervals(first_key[runs.slot_of_token], end_key[runs.slot_of_token])
    diagonal = indices(b * t).reshape(b, t) - runs.starts[runs.slot_of_token] + segment.start
    return _Segments(varlen, runs.total, disjoint, segment, diagonal)


def _likely_bands(config: Config) -> list[Config]:
    """The call's own, with and without causality."""
    own = config.unbanded() if config.bottom_right else config
    return list(dict.fromkeys([own.replace(right=0), own]))


def _recognising(inner: Backend, segments: bool) -> Backend:
    def branches(config: Config, operands: Operands) -> list[Branch]:
        (rows, solid), (_, t, s, *_) = _intervals(config, operands), operands.sizes
        unmasked, result = operands._replace(mask=None), []
        for band in _likely_bands(config):
            # Whole examples are segments too, which spares a plan for the rarer band.
            if t <= s and (band.right == 0 or not segments):
                is_band = rows.equal(_Intervals(*key_range(band, unmasked, indices(t))))
                result.append(Branch(solid & is_band, inner, band, unmasked))
        if segments:
            found = _segments(operands, rows)
            for band in _likely_bands(config):
                exact = solid & found.give(rows, band)
                result += packed_branches(inner, band, unmasked, found.varlen, found.total, exact)
        return [*result, Branch(True, inner, config, operands)]

    return branching(branches)


def recognise_documents(inner: Backend) -> Backend:
    return _recognising(inner, segments=True)


def recognise_band(inner: Backend) -> Backend:
    return _recognising(inner, segments=False)
