"""Which blocks each device computes, and how the keys reach it. Each serves both passes.

A schedule takes the keys' layout, and a device's runs of queries and of keys. It returns a result
for each run.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._context.blocks import Blocks, Results
from jax_cudnn_fmha._context.layout import Layout
from jax_cudnn_fmha._context.ring import ring
from jax_cudnn_fmha._context.tokens import TOKENS, Run, Runs, add, either, placed


def _all_pairs(blocks: Blocks, rows: Runs, keys: Runs) -> Results:
    grid = [[blocks.run(queries, run) for run in keys] for queries in rows]
    return (
        tuple(functools.reduce(blocks.combine, (x[0] for x in line)) for line in grid),
        tuple(functools.reduce(add, (x[1] for x in line)) for line in zip(*grid, strict=True)),
    )


def full_ring(blocks: Blocks, layout: Layout, rows: Runs, keys: Runs) -> Results:
    size = layout.run_size

    def at_home(first: int, stop: int, keys: Runs) -> Results:
        parts = [run.part(first, stop - first) for run in keys]
        of_rows, of_keys = _all_pairs(blocks, rows, parts)
        return of_rows, placed(of_keys, first, size)

    # The backward pass has two transfers to hide at home. Each block draws its own dropout mask, so
    # with a seed the forward pass must run the same blocks.
    in_halves = blocks.is_backward or blocks.shared.dropout_seed is not None
    edges = (0, size // 2, size) if in_halves and min(size, layout.devices) > 1 else (0, size)
    parts = [functools.partial(at_home, *x) for x in itertools.pairwise(edges)]
    return ring(blocks, layout, keys, parts, lambda keys, _: _all_pairs(blocks, rows, keys))


def causal_ring(blocks: Blocks, layout: Layout, rows: Runs, keys: Runs) -> Results:
    """A causal ring over the balanced layout: two whole blocks a step on each device, no branch."""
    late = rows[1]

    def diagonals(keys: Runs) -> Results:
        first, second = (blocks.run(*pair, right=0) for pair in zip(rows, keys, strict=True))
        return (first[0], second[0]), (first[1], second[1])

    def below(keys: Runs) -> Results:
        of_late, of_early_keys = blocks.run(late, keys[0])
        return (None, of_late), (of_early_keys, None)

    def visit(keys: Runs, distance: Array) -> Results:
        # Our late queries see any device's early keys. Besides, the early queries see those of a
        # device before ours, and the late queries see the late keys of a device after ours.
        before = distance <= layout.rank
        of_rows, of_keys = blocks.run(either(before, *rows), either(before, *keys))
        nothing = jax.tree.map(jnp.zeros_like, of_keys)
        by_run = blocks.only_if(before, of_rows), blocks.only_if(~before, of_rows)
        chosen = by_run, either(before, (of_keys, nothing), (nothing, of_keys))
        return blocks.joined(chosen, below(keys))

    return ring(blocks, layout, keys, [diagonals, below], visit)


def _gathered(keys: Runs, layout: Layout) -> Run:
    arrays, ids = jax.tree.map(layout.gathered, layout.joined([(x.arrays, x.ids) for x in keys]))
    start = jnp.zeros_like(keys[0].start)
    return Run(arrays, ids, start, start + layout.shard * layout.devices)


def _scattered(of_keys: Any, layout: Layout) -> Sequence[Any]:
    def scatter(array: Array) -> Array:
        array, axis = layout.by_device(array), array.ndim + TOKENS
        return lax.psum_scatter(array, layout.axis_name, scatter_dimension=axis, tiled=True)

    return layout.parts(jax.tree.map(scatter, of_keys))


def full_gather(blocks: Blocks, layout: Layout, rows: Runs, keys: Runs) -> Results:
    whole = _gathered(keys, layout)
    of_rows, (of_keys,) = _all_pairs(blocks._replace(has_all_keys=True), rows, [whole])
    return of_rows, _scattered(of_keys, layout)


def chosen_gather(blocks: Blocks, layout: Layout, rows: Runs, keys: Runs) -> Results:
    """Under a selection, any key may be chosen, and the work is even whatever the band."""
    has_band = (blocks.config.left, blocks.config.right) != (None, None)
    return full_gather(blocks._replace(shifts_band=has_band), layout, rows, keys)


def causal_gather(blocks: Blocks, layout: Layout, rows: Runs, keys: Runs) -> Results:
    """Gathers all keys for queries in the balanced layout. A chunk's own keys come last."""
    whole = _gathered(keys, layout)
    size, room = whole.size, whole.size + blocks.has_filler

    def attend(chunk: Run, reach: int) -> tuple[Any, Any]:
        def own(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(placed(array, 0, room), chunk.start, chunk.size, TOKENS)

        def with_own(before: Array, diagonal: Array) -> Array:
            before = placed(before, 0, room)
            return lax.dynamic_update_slice_in_dim(before, diagonal, chunk.start, TOKENS)

        prefix = whole.part(0, reach)._replace(stop=chunk.start)
        before = blocks._replace(has_filler=True).run(chunk, prefix)
        arrays, ids = jax.tree.map(own, (whole.arrays, whole.ids))
        diagonal = blocks.run(chunk, chunk._replace(arrays=arrays, ids=ids), right=0)
        of_keys = placed(jax.tree.map(with_own, before[1], diagonal[1]), 0, size)
        return blocks.combine(before[0], diagonal[0]), of_keys

    early, late = attend(rows[0], -(-size // 2)), attend(rows[1], size)
    return (early[0], late[0]), _scattered(add(early[1], late[1]), layout)


class _Reach(NamedTuple):
    """The corner of a block that a window reaches into: `size` queries and as many keys."""

    distance: int
    first_row: int
    first_key: int
    size: int
    left: int | None = None
    right: int | None = None


def _reaches(left: int | None, right: int | None, shard: int, runs: int) -> Iterator[_Reach]:
    for distance in range(1, runs):
        between = (distance - 1) * shard
        if (reach := 2 * shard if left is None else left - between) > 0:
            size = min(reach, shard)
            yield _Reach(distance, 0, shard - size, size, left=reach - size)
        if (reach := 2 * shard if right is None else right - between) > 0:
            size = min(reach, shard)
            yield _Reach(-distance, shard - size, 0, size, right=reach - size)


def window(blocks: Blocks, layout: Layout, rows: Runs, keys: Runs) -> Results:
    """Fetches from each neighbouring run just the keys in reach."""
    left, right, size = blocks.config.left, blocks.config.right, layout.run_size

    def corner(reach: _Reach, ours: Run, theirs: Run) -> tuple[Any, Any]:
        wrapped = (theirs.start < ours.start) != (reach.distance > 0)
        theirs = theirs._replace(stop=jnp.where(wrapped, 0, theirs.stop))
        ours = ours.part(reach.first_row, reach.size)
        block = blocks._replace(has_filler=True).run(ours, theirs, reach.left, reach.right)
        return blocks.placed(block[0], reach.first_row, size), block[1]

    own = (blocks.run(*pair, left, right) for pair in zip(rows, keys, strict=True))
    results: Any = tuple(zip(*own, strict=True))
    for reach in _reaches(left, right, size, len(keys) * layout.devices):
        parts = [run.part(reach.first_key, reach.size) for run in keys]
        corners = map(functools.partial(corner, reach), rows, layout.shifted(parts, reach.distance))
        of_rows, of_keys = zip(*corners, strict=True)
        returned = layout.shifted(of_keys, -reach.distance)
        results = blocks.joined(results, (of_rows, placed(returned, reach.first_key, size)))
    return results
