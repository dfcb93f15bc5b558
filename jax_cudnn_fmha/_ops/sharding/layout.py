"""Which mesh axes split each dimension of a pass."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn_fmha._core.problem import Arrays, map_arrays

# The mesh axes that split one dimension, major first.
MeshAxes = tuple[str, ...]


def mesh_axes_of(entry: Any) -> MeshAxes:
    """Reads one entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else (entry,) * (entry is not None)


def splits_under(sharding: NamedSharding, rank: int) -> list[MeshAxes]:
    """For each dimension of an array, the mesh axes that split it."""
    spec, sizes = [*sharding.spec], sharding.mesh.shape
    entries = map(mesh_axes_of, spec + [None] * (rank - len(spec)))
    return [tuple(name for name in axes if sizes[name] > 1) for axes in entries]


def devices_along(mesh_shape: Mapping[str, int], entry: Any) -> int:
    return math.prod(mesh_shape[name] for name in mesh_axes_of(entry))


def without(axes: MeshAxes, others: Any) -> MeshAxes:
    return tuple(name for name in axes if name not in others)


class Layout(NamedTuple):
    batch: tuple[MeshAxes, ...]
    heads: MeshAxes
    # A prefix of `heads`. Along the rest of those axes, devices share the keys and values.
    kv_heads: MeshAxes
    queries: MeshAxes = ()
    # Along these, each device attends to its own part of the keys, and the results are merged.
    keys: MeshAxes = ()
    # Along these, devices share keys and values that arrive split by their tokens. Each gathers
    # them, and their gradients are reduce-scattered.
    gathered: MeshAxes = ()
    # Whether each device's queries and keys fill whole blocks of a block mask.
    splits_blocks: bool = True
    # A prefix of `heads`, which splits a selection's groups. Along the rest, devices share them.
    groups: MeshAxes = ()

    @property
    def mesh_axes(self) -> MeshAxes:
        return (*itertools.chain(*self.batch), *self.heads, *self.queries, *self.keys)

    def __str__(self) -> str:
        sides = {"the batch": tuple(itertools.chain(*self.batch)), "heads": self.heads}
        sides |= {"queries": self.queries, "keys": self.keys}
        return ", ".join(
            f"{name} along {' and '.join(map(str, x))}" for name, x in sides.items() if x
        )

    def splits(self, array: Any, axes: str) -> list[MeshAxes]:
        """For each dimension of an array whose axes have these letters, the mesh axes."""
        keys = self.keys + self.gathered * ("sk" in axes)
        by_letter = {"n": self.heads, "k": self.kv_heads, "t": self.queries, "s": keys}
        by_letter |= {"j": self.groups}
        by_letter |= {"r": self.queries, "c": self.keys} if self.splits_blocks else {}
        splits = *self.batch, *(by_letter.get(letter, ()) for letter in axes[1:].lower())
        return [split * (size > 1) for split, size in zip(splits, array.shape, strict=True)]

    def specs(self, arrays: Arrays) -> Arrays:
        def spec(array: Any, axes: str) -> PartitionSpec:
            return PartitionSpec(*(split or None for split in self.splits(array, axes)))

        # An array without axes, such as a modifier's capture, is replicated.
        specs = map_arrays(spec, arrays)
        return jax.tree.map(lambda x: x if isinstance(x, PartitionSpec) else PartitionSpec(), specs)

    def shared_along(self, array: Any, axes: str) -> MeshAxes:
        """The mesh axes whose devices hold the same part of the array."""
        return without(self.mesh_axes, [*itertools.chain(*self.splits(array, axes))])
