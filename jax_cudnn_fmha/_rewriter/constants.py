"""Computes values that depend on no argument, at trace time and once for all layers."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jax_cudnn_fmha._jaxprs import LAYOUT_ONLY, bind
from jax_cudnn_fmha._rewriter.graph import Node, Value


@contextlib.contextmanager
def at_trace_time() -> Iterator[None]:
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.ensure_compile_time_eval():
        yield


def apply_anywhere(node: Node, arguments: Sequence[Any]) -> Sequence[Any]:
    """Without the shardings that the equation was traced with."""
    if node.name in LAYOUT_ONLY:
        return arguments
    unset = dict.fromkeys(node.params.keys() & {"sharding", "out_sharding"})
    return bind(node.equation, arguments, **unset)


class Constants:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._of_value: dict[Value, int] = {}
        self._results: dict[Hashable, Any] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_operation(self, node: Node) -> Hashable:
        return node.name, tuple(sorted(node.params.items()))

    def identity(self, value: Value) -> int:
        """Equal for values that are the same, or are constants that are computed alike."""
        if value not in self._of_value:
            self._of_value[value] = (
                self.identity(value.outer) if value.outer else self.number(self._key(value))
            )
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
            with at_trace_time():
                self._results[key] = compute()
        return self._results[key]

    def array(self, value: Value) -> Any:
        def compute() -> Any:
            if value.outer:
                return self.array(value.outer)
            if (node := value.producer) is None:
                is_array = isinstance(value.known, jax.Array)
                return value.known if is_array else np.asarray(value.known, value.aval.dtype)
            return apply_anywhere(node, [*map(self.array, node.inputs)])[node.outputs.index(value)]

        return self.once(self.identity(value), compute)
