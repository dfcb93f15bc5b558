"""Lends a function copies of its arguments for tracing, and finds what it changes in them.

The copies hold tracers, so the caller's own objects cannot be used. A change to a copy, such as an
nnx module's new statistics, leaves the trace as one more result and is then made to the original.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
_DELETED = object()


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and not isinstance(leaf, str)


class _Input(NamedTuple):
    place: int


class _Container(NamedTuple):
    original: Any
    # The treedef of this container alone, with its children as leaves.
    structure: Any
    children: list[Any]


class Arguments:
    """A pytree, taken apart. Unlike `jax.tree.flatten`, it keeps a shared container shared."""

    def __init__(self, traced: Any, closed_over: Any) -> None:
        self.arrays: list[Any] = []
        self._seen: dict[int, _Container] = {}
        self._roots = self._part(traced, True), self._part(closed_over, False)

    def _part(self, tree: Any, is_traced: bool) -> Any:
        if is_traced and _is_array(tree):
            self.arrays.append(tree)
            return _Input(len(self.arrays) - 1)
        if id(tree) not in self._seen:
            children, structure = jax.tree.flatten(tree, is_leaf=lambda x: x is not tree)
            if len(children) == 1 and children[0] is tree:
                return tree
            parts = [self._part(child, is_traced) for child in children]
            self._seen[id(tree)] = _Container(tree, structure, parts)
        return self._seen[id(tree)]

    def lend(self, arrays: Sequence[Any]) -> tuple[Any, Any, "Loan"]:
        """Copies of `traced` and `closed_over`, with `arrays` in the place of the traced ones."""
        copies: dict[int, Any] = {}
        loan = Loan()

        def copy(part: Any) -> Any:
            if not isinstance(part, _Container):
                return arrays[part.place] if isinstance(part, _Input) else part
            if id(part) not in copies:
                copies[id(part)] = part.structure.unflatten([*map(copy, part.children)])
                loan.watch(part.original, copies[id(part)])
            return copies[id(part)]

        return copy(self._roots[0]), copy(self._roots[1]), loan


def _contents(container: Any) -> dict[Any, Any]:
    """A container's items or attributes, or nothing if it is immutable."""
    if isinstance(container, dict | list):
        return dict(container if isinstance(container, dict) else enumerate(container))
    is_frozen = dataclasses.is_dataclass(container) and container.__dataclass_params__.frozen  # type: ignore[union-attr]
    if is_frozen or isinstance(container, tuple):
        return {}
    state: Any = object.__getstate__(container)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return (attributes or {}) | (slots or {})


def _write(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, list):
        if value is _DELETED:
            del container[key:]
        else:
            container[key : key + 1] = [value]
    elif isinstance(container, dict):
        if value is _DELETED:
            del container[key]
        else:
            container[key] = value
    elif value is _DELETED:
        delattr(container, key)
    else:
        setattr(container, key, value)


class _Lent(NamedTuple):
    original: Any
    copy: Any
    contents: dict[Any, Any]


class Loan:
    """The containers that were copied for one trace, and what each copy held at its start."""

    def __init__(self) -> None:
        self._lent: dict[int, _Lent] = {}

    def watch(self, original: Any, copy: Any) -> None:
        if copy is original or id(copy) in self._lent:
            return
        contents, own = _contents(copy), _contents(original)
        self._lent[id(copy)] = _Lent(original, copy, contents)
        # A class may keep its children in a dict or a list that the pytree does not show.
        for key, value in contents.items():
            if isinstance(value, dict | list) and type(own.get(key)) is type(value):
                self.watch(own[key], value)

    def _changes(self) -> list[tuple[Any, Any, Any]]:
        changes = []
        for original, copy, before in self._lent.values():
            after = _contents(copy)
            after |= {key: _DELETED for key in before if key not in after}
            changes += [(original, k, x) for k, x in after.items() if x is not before.get(k, self)]
        return changes

    def settle(self, result: Any) -> tuple[list[Any], Callable[[Any], Any]]:
        """The tracers in the result and in the changed copies, which must leave the trace.

        Also a function that takes their values, updates the originals and returns the result.
        """
        changes = self._changes()
        leaves, structure = jax.tree.flatten(
            (result, [value for *_, value in changes]), is_leaf=lambda x: id(x) in self._lent
        )
        places = [i for i, leaf in enumerate(leaves) if _is_array(leaf)]
        arrays = [leaves[i] for i in places]
        # `finish` must not close over tracers, which JAX would report as a leak.
        targets = [change[:2] for change in changes]
        others = [
            self._lent[id(x)].original if id(x) in self._lent else None if _is_array(x) else x
            for x in leaves
        ]

        def finish(values: Any) -> Any:
            given = dict(zip(places, values, strict=True))
            result, written = jax.tree.unflatten(
                structure, [given.get(*x) for x in enumerate(others)]
            )
            for (container, key), value in zip(targets, written, strict=True):
                _write(container, key, value)
            return result

        return arrays, finish
