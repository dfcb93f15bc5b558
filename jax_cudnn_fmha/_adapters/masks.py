"""Adapters that find the structure in a dense mask on the device, so that cuDNN can skip tiles.

One pass over the mask reduces each row to an interval of keys. Documents and a band are guessed
from the intervals, and used only if they give back every interval exactly.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._adapters.branches import Branch, branching
from jax_cudnn_fmha._adapters.spans import find_runs, packed_branches, previous, slot_counts
from jax_cudnn_fmha._problem import UNBOUNDED, Backend, Config, Operands, Spans
from jax_cudnn_fmha._visibility import indices, key_range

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


class _Structure(NamedTuple):
    spans: Spans
    documents: Array
    # Counted from each document's top-left corner.
    bounds: Array
    exact: Array


def _structure(operands: Operands, rows: _Intervals) -> _Structure:
    b, t, s, *_ = operands.sizes
    # A document goes on for as long as each row shares a key with the row before.
    runs = find_runs(rows.live, rows.start < previous(rows.stop), slot_counts(operands)[1])
    used = runs.lengths > 0
    first_key = rows.start.reshape(-1).at[runs.starts].get(mode="clip")
    end_key = rows.stop.reshape(-1).at[runs.starts + runs.lengths - 1].get(mode="clip")
    kv_starts = jnp.where(used, runs.starts // t * s + first_key, b * s)
    spans = Spans(runs.starts, runs.lengths, kv_starts, jnp.where(used, end_key - first_key, 0))
    disjoint = ((kv_starts + spans.kv_lengths)[:-1] <= kv_starts[1:]).all()

    document = _Intervals(first_key[runs.slot_of_token], end_key[runs.slot_of_token])
    diagonal = indices(b * t).reshape(b, t) - runs.starts[runs.slot_of_token] + document.start

    def bound(cut_short: Array, reach: Array) -> Array:
        # Only a bound that hides something counts: any other would change with the data.
        return jnp.where(rows.live & cut_short, jnp.maximum(reach, 0), UNBOUNDED).min()

    left = bound(rows.start > document.start, diagonal - rows.start)
    right = bound(rows.stop < document.stop, rows.stop - 1 - diagonal)
    guess = _Intervals(
        jnp.maximum(document.start, diagonal - left),
        jnp.where(rows.live, jnp.minimum(document.stop, diagonal + right + 1), 0),
    )
    bounds = jnp.array([left, right], jnp.int32)
    return _Structure(spans, runs.total, bounds, disjoint & rows.equal(guess))


def _recognising(inner: Backend, documents: bool) -> Backend:
    def branches(config: Config, operands: Operands) -> list[Branch]:
        rows, solid = _intervals(config, operands)
        found = _structure(operands, rows)
        left, right = found.bounds
        one_sided = (right == 0) | (right == UNBOUNDED)
        # Each new pair of bounds builds a plan. A lone right bound is typically the offset of a
        # chunk in a cache, which would be new in every call.
        usable = solid & (one_sided | (left < UNBOUNDED))

        unbanded = config.unbanded()
        banded = operands._replace(mask=None, bounds=found.bounds)
        result = []
        if operands.sizes.t <= operands.sizes.s:
            band = _Intervals(*key_range(unbanded, banded, indices(operands.sizes.t)))
            # The backward pass skips tiles of a two-sided band only when it runs as documents.
            is_band = usable & rows.equal(band) & (one_sided | (not documents))
            result.append(Branch(is_band, inner, unbanded, banded))
        if documents:
            exact = usable & found.exact
            result += packed_branches(inner, unbanded, banded, found.spans, found.documents, exact)
        return [*result, Branch(True, inner, config, operands)]

    return branching(branches)


def recognise_documents(inner: Backend) -> Backend:
    return _recognising(inner, documents=True)


def recognise_band(inner: Backend) -> Backend:
    return _recognising(inner, documents=False)
