"""Computes values that depend on no argument, at trace time and once for all layers."""

import functools
from collections.abc import Callable, Container, Hashable
from typing import Any

import jax
import numpy as np

from jax_cudnn_fmha._core.jaxprs import bind_without_mesh, without_mesh
from jax_cudnn_fmha._rewriter.graph import Node, Value


def _sources_first(value: Value, done: Container[Value]) -> list[Value]:
    """The value and those that it still needs. A long chain would overflow a recursion."""
    order: dict[Value, None] = {}
    pending = [value]
    while pending:
        last = pending[-1]
        sources = last.producer.inputs if last.producer and last.is_constant else []
        sources = [last.outer] if last.outer else sources
        missing = [x for x in sources if x not in done and x not in order]
        if missing:
            pending += missing
        else:
            order[pending.pop()] = None
    return [*order]


class Constants:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._of_value: dict[Value, int] = {}
        self._arrays: dict[Value, Any] = {}
        self._results: dict[Hashable, Any] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_operation(self, node: Node) -> Hashable:
        return node.name, tuple(sorted(node.params.items()))

    def identity(self, value: Value) -> int:
        """Equal for values that are the same, or are constants that are computed alike."""
        if value not in self._of_value:
            for x in _sources_first(value, self._of_value):
                self._of_value[x] = self.identity(x.outer) if x.outer else self.number(self._key(x))
        return self._of_value[value]

    def _key(self, value: Value) -> Hashable:
        if not value.is_constant:
            return value
        if (node := value.producer) is None:
            is_array = value.shape or isinstance(value.known, jax.Array)
            content = id(value.known) if is_array else np.asarray(value.known).tobytes()
            return value.aval.dtype, content
        inputs = tuple(map(self.identity, node.inputs))
        return self.of_operation(node), inputs, node.outputs.index(value)

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            # This is compilation, which a guard against transfers of data does not mean.
            with without_mesh(), jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
                self._results[key] = compute()
        return self._results[key]

    def array(self, value: Value) -> Any:
        if value not in self._arrays:
            for x in _sources_first(value, self._arrays):
                self._arrays[x] = self.once(self.identity(x), functools.partial(self._compute, x))
        return self._arrays[value]

    def _compute(self, value: Value) -> Any:
        if value.outer:
            return self.array(value.outer)
        if (node := value.producer) is None:
            is_array = isinstance(value.known, jax.Array)
            return value.known if is_array else np.asarray(value.known, value.aval.dtype)
        arguments = [*map(self.array, node.inputs)]
        return bind_without_mesh(node.equation, arguments)[node.outputs.index(value)]
