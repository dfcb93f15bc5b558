"""Which blocks each device computes, and how the keys reach it. Each serves both passes.

A schedule takes a device's runs of queries and of keys, and returns a result for each run.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._context.blocks import Blocks
from jax_cudnn_fmha._context.tokens import TOKENS, Run, add, either, placed, rotate

Runs = Sequence[Run]
Results = tuple[Sequence[Any], Sequence[Any]]


def _ring(
    axis_name: Any,
    keys: Runs,
    at_home: Results,
    visit: Callable[[Sequence[Any], Runs, Array], Results],
) -> Results:
    """Passes the keys round. `visit` adds a block to the queries' results, and gives the keys'.

    The keys' gradients follow a step behind the keys, so no transfer waits for its step's kernels.
    """
    devices = lax.axis_size(axis_name)
    if devices == 1:
        return at_home

    def step(results: Results, keys: Runs, distance: Array) -> Results:
        arriving = rotate(results[1], axis_name)
        of_rows, of_keys = visit(results[0], keys, distance)
        return of_rows, add(arriving, of_keys)

    def step_and_pass_on(carry: tuple[Results, Runs], distance: Array) -> tuple[Any, None]:
        return (step(*carry, distance), rotate(carry[1], axis_name)), None

    carry = at_home, rotate(keys, axis_name)
    if devices > 2:
        carry, _ = lax.scan(step_and_pass_on, carry, jnp.arange(1, devices - 1, dtype=jnp.int32))
    of_rows, of_keys = step(*carry, jnp.int32(devices - 1))
    return of_rows, rotate(of_keys, axis_name)


def full_ring(blocks: Blocks, axis_name: Any, rows: Runs, keys: Runs) -> Results:
    def visit(results: Sequence[Any], keys: Runs, _: Array) -> Results:
        of_rows, of_keys = blocks.run(rows[0], keys[0])
        return (blocks.combine(results[0], of_rows),), (of_keys,)

    of_rows, of_keys = blocks.run(rows[0], keys[0])
    return _ring(axis_name, keys, ((of_rows,), (of_keys,)), visit)


def causal_ring(blocks: Blocks, axis_name: Any, rows: Runs, keys: Runs) -> Results:
    """A causal ring over the zigzag layout: two whole blocks a step on each device, no branch."""
    late = rows[1]

    def visit(results: Sequence[Any], keys: Runs, distance: Array) -> Results:
        # Our late queries see any device's early keys. Besides, the early queries see those of a
        # device before ours, and the late queries see the late keys of a device after ours.
        before = distance <= lax.axis_index(axis_name)
        of_late, of_early_keys = blocks.run(late, keys[0])
        of_rows, of_keys = blocks.run(either(before, *rows), either(before, *keys))
        nothing = jax.tree.map(jnp.zeros_like, of_keys)
        of_late = blocks.combine(of_late, blocks.only_if(~before, of_rows))
        return (
            (
                blocks.combine(results[0], blocks.only_if(before, of_rows)),
                blocks.combine(results[1], of_late),
            ),
            either(before, (add(of_early_keys, of_keys), nothing), (of_early_keys, of_keys)),
        )

    first, second = (blocks.run(*pair, right=0) for pair in zip(rows, keys, strict=True))
    below = blocks.run(late, keys[0])
    at_home = (first[0], blocks.combine(second[0], below[0])), (add(first[1], below[1]), second[1])
    return _ring(axis_name, keys, at_home, visit)


def _gathered(keys: Run, axis_name: Any) -> Run:
    def gather(array: Array) -> Array:
        return lax.all_gather(array, axis_name, axis=array.ndim + TOKENS, tiled=True)

    arrays, ids = jax.tree.map(gather, (keys.arrays, keys.ids))
    start = jnp.zeros_like(keys.start)
    return Run(arrays, ids, start, start + keys.size * lax.axis_size(axis_name))


def _scattered(of_keys: Any, axis_name: Any) -> Any:
    def scatter(array: Array) -> Array:
        return lax.psum_scatter(array, axis_name, scatter_dimension=array.ndim + TOKENS, tiled=True)

    return jax.tree.map(scatter, of_keys)


def full_gather(blocks: Blocks, axis_name: Any, rows: Runs, keys: Runs) -> Results:
    of_rows, of_keys = blocks.run(rows[0], _gathered(keys[0], axis_name))
    return (of_rows,), (_scattered(of_keys, axis_name),)


def causal_gather(blocks: Blocks, axis_name: Any, rows: Runs, keys: Runs) -> Results:
    """Gathers all keys for queries in the zigzag layout. A chunk's own keys come last."""
    whole = _gathered(keys[0], axis_name)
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
    return (early[0], late[0]), (_scattered(add(early[1], late[1]), axis_name),)


class _Reach(NamedTuple):
    """The corner of a block that a window reaches into: `size` queries and as many keys."""

    distance: int
    first_row: int
    first_key: int
    size: int
    left: int | None = None
    right: int | None = None


def _reaches(left: int | None, right: int | None, shard: int, devices: int) -> Iterator[_Reach]:
    for distance in range(1, devices):
        between = (distance - 1) * shard
        if (reach := 2 * shard if left is None else left - between) > 0:
            size = min(reach, shard)
            yield _Reach(distance, 0, shard - size, size, left=reach - size)
        if (reach := 2 * shard if right is None else right - between) > 0:
            size = min(reach, shard)
            yield _Reach(-distance, shard - size, 0, size, right=reach - size)


def window(blocks: Blocks, axis_name: Any, rows: Runs, keys: Runs) -> Results:
    """Fetches from each neighbour just the keys in reach."""
    (own_rows,), (own_keys,) = rows, keys
    left, right, shard = blocks.config.left, blocks.config.right, own_rows.size
    of_rows, of_keys = blocks.run(own_rows, own_keys, left, right)
    for reach in _reaches(left, right, shard, lax.axis_size(axis_name)):
        theirs = rotate(own_keys.part(reach.first_key, reach.size), axis_name, reach.distance)
        wrapped = (theirs.start < own_rows.start) != (reach.distance > 0)
        theirs = theirs._replace(stop=jnp.where(wrapped, 0, theirs.stop))
        ours = own_rows.part(reach.first_row, reach.size)
        block = blocks._replace(has_filler=True).run(ours, theirs, reach.left, reach.right)
        of_rows = blocks.combine(of_rows, blocks.placed(block[0], reach.first_row, shard))
        returned = rotate(block[1], axis_name, -reach.distance)
        of_keys = add(of_keys, placed(returned, reach.first_key, shard))
    return (of_rows,), (of_keys,)
