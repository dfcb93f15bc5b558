"""Runs of tokens as pytrees, in which every array is [..., tokens, heads, size]."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._core.problem import Selection

TOKENS = -3

Tree = TypeVar("Tree")


class Run(NamedTuple):
    """Consecutive tokens of the whole sequence, as queries or as keys and values."""

    arrays: Any
    ids: Array | None
    # The position of the first token. Those from `stop` on are filler.
    start: Array
    stop: Array
    # The queries' choice among all keys of the sequence. Schedules never cut a run that has one.
    selection: Selection | None = None

    @property
    def size(self) -> int:
        return jax.tree.leaves(self.arrays)[0].shape[TOKENS]

    def part(self, first: int, size: int) -> "Run":
        """`size` tokens from the `first` on. What lies past this run's end becomes filler."""
        arrays, ids = placed((self.arrays, self.ids), -first, size)
        return Run(arrays, ids, self.start + first, self.stop)


Runs = Sequence[Run]


def placed(tree: Tree, first: int, size: int, fill: float = 0) -> Tree:
    """Moves token 0 to index `first` of `size` tokens, cropping and filling at either end."""

    def place(array: Array) -> Array:
        edges = [(0, 0, 0)] * array.ndim
        edges[TOKENS] = (first, size - first - array.shape[TOKENS], 0)
        return lax.pad(array, jnp.array(fill, array.dtype), edges)

    return jax.tree.map(place, tree)


def either(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def add(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.add, first, second)


def rotate(tree: Tree, axis_name: Any, steps: int = 1) -> Tree:
    """Hands each device's tree to the device `steps` further on."""
    devices = lax.axis_size(axis_name)
    return lax.ppermute(tree, axis_name, [(i, (i + steps) % devices) for i in range(devices)])
