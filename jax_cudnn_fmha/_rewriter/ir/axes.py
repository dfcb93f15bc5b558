"""Tracks what each axis of an array is, through transposes, reshapes and broadcasts."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jax_cudnn_fmha._core.jaxprs import LAYOUT_ONLY
from jax_cudnn_fmha._rewriter.ir.graph import Node


class NearMiss(Exception):
    """Raised with the reason why a site cannot be fused, which the report shows."""


@dataclasses.dataclass(eq=False)
class Axis:
    """A logical axis, such as the heads. It is compared by identity, across a site's arrays."""

    size: int
    # The axes that this one consists of, once a reshape anywhere in the site has split it.
    parts: tuple["Axis", ...] = ()


Group = tuple[Axis, ...]
# For each dimension of an array, the axes that it merges, major first.
Layout = tuple[Group, ...]

# Primitives that keep the order of the entries whenever they keep their number.
_REGROUPING = {"reshape", "squeeze", "broadcast_in_dim", "reduce_sum"}
_SAME_ENTRIES = {"copy", *LAYOUT_ONLY}


def finest(axes: Iterable[Axis]) -> Group:
    """Splits the axes as far as any reshape has, and drops those of size 1."""
    return tuple(
        part for axis in axes for part in (finest(axis.parts) or (axis,) * (axis.size != 1))
    )


def all_axes(layout: Iterable[Group]) -> Group:
    return finest(axis for group in layout for axis in group)


def size_of(group: Group) -> int:
    return math.prod(axis.size for axis in group)


def at(layout: Layout, dimensions: Iterable[int]) -> Group:
    return tuple(axis for d in dimensions for axis in layout[d])


def other_axes(layout: Layout, dimensions: Sequence[int]) -> Group:
    return all_axes(group for d, group in enumerate(layout) if d not in dimensions)


def fresh(shape: Sequence[int]) -> Layout:
    return tuple((Axis(size),) for size in shape)


def _regrouped(layout: Layout, shape: Sequence[int]) -> Layout:
    pending, groups = deque(all_axes(layout)), []
    for size in shape:
        group = []
        while size > 1:
            axis = pending.popleft()
            if size % axis.size == 0:
                group.append(axis)
                size //= axis.size
            elif axis.size % size == 0:
                axis.parts = Axis(size), Axis(axis.size // size)
                pending.extendleft(reversed(axis.parts))
            else:
                raise NearMiss("a reshape mixes the axes of the scores")
        groups.append(tuple(group))
    return tuple(groups)


def _changes_mesh(node: Node) -> bool:
    """At the edge of `auto_axes` or `explicit_axes`, one side cannot use the other's arrays."""
    given, made = (x[0].aval.sharding.mesh for x in (node.inputs, node.outputs))
    return not given.empty and given != made


def only_moves(node: Node) -> bool:
    """Whether the node's output has just the entries of its input, perhaps in another layout."""
    if node.name in _REGROUPING:
        same_size = node.inputs[0].size == node.outputs[0].size
        return same_size and not (node.name == "reshape" and node.params["dimensions"])
    return node.name == "transpose" or (node.name in _SAME_ENTRIES and not _changes_mesh(node))


def after(node: Node, layout: Layout) -> Layout:
    if node.name == "transpose":
        return tuple(layout[dimension] for dimension in node.params["permutation"])
    return _regrouped(layout, node.outputs[0].shape) if only_moves(node) else layout


def before(node: Node, layout: Layout) -> Layout:
    """The layout of a move's or broadcast's input, from that of its output."""
    shape = node.inputs[0].shape
    if node.name == "transpose":
        return tuple(layout[node.params["permutation"].index(d)] for d in range(len(shape)))
    if node.name == "broadcast_in_dim":
        return of_operand(shape, tuple(layout[d] for d in node.params["broadcast_dimensions"]))
    return _regrouped(layout, shape)


def of_operand(shape: Sequence[int], layout: Layout) -> Layout:
    """The layout of an operand of an elementwise operation, from that of the result."""
    return tuple(group if size > 1 else () for size, group in zip(shape, layout, strict=False))


def free_dimensions(node: Node, side: int) -> list[int]:
    contracted, batch = (dimensions[side] for dimensions in node.params["dimension_numbers"])
    return [d for d in range(len(node.inputs[side].shape)) if d not in (*contracted, *batch)]


def through_product(node: Node, side: int, layout: Layout) -> tuple[Layout, Layout]:
    """The layouts of a `dot_general`'s other operand and result, from that of operand `side`."""
    contracted, batch = node.params["dimension_numbers"]
    other = list(fresh(node.inputs[1 - side].shape))
    for pairs in contracted, batch:
        for own, theirs in zip(pairs[side], pairs[1 - side], strict=True):
            other[theirs] = layout[own]
    sides = {side: layout, 1 - side: tuple(other)}
    free = (sides[s][d] for s in (0, 1) for d in free_dimensions(node, s))
    return sides[1 - side], (*(layout[d] for d in batch[side]), *free)


def before_product(node: Node, layout: Layout) -> tuple[Layout, Layout]:
    """The layouts of a `dot_general`'s operands, from that of its result."""
    (contracted, batch), groups = node.params["dimension_numbers"], iter(layout)
    shared = [next(groups) for _ in batch[0]]
    summed = fresh([node.inputs[0].shape[d] for d in contracted[0]])

    def operand(side: int) -> Layout:
        own = dict(zip((*batch[side], *contracted[side]), (*shared, *summed), strict=True))
        own |= {d: next(groups) for d in free_dimensions(node, side)}
        return tuple(own[d] for d in sorted(own))

    return operand(0), operand(1)


def arranged(array: Any, layout: Layout, wanted: Layout, expand: bool = False) -> Any:
    """The array in the wanted layout. Dimensions that it lacks get size 1, unless `expand`."""
    own, groups = all_axes(layout), [finest(group) for group in wanted]
    order = all_axes(groups)
    # On explicit mesh axes, jax 0.10 cannot split one dimension and drop another in one reshape.
    array = array.squeeze().reshape([axis.size for axis in own])
    array = array.transpose([own.index(axis) for axis in order if axis in own])
    array = array.reshape([axis.size if axis in own else 1 for axis in order])
    kept = [group if expand or any(axis in own for axis in group) else () for group in groups]
    full = all_axes(kept)
    shape = tuple(axis.size if axis in full else 1 for axis in order)
    array = array if shape == array.shape else jnp.broadcast_to(array, shape)
    return array.reshape([size_of(group) for group in kept])
