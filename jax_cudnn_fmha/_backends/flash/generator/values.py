"""The values of a jaxpr while its code is written, and the primitives that only rearrange them.

A small array is a NumPy array of C++ names, so NumPy does the rearranging. A large one is never
more than a view of an array in memory, from which single entries are loaded.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn_fmha._backends.flash.generator import scalars
from jax_cudnn_fmha._backends.flash.generator.scalars import NotCompiled
from jax_cudnn_fmha._core.jaxprs import type_of

# The code has a line for each entry of an array, and is repeated for each score of a thread.
MOST_ENTRIES = 16

_REDUCTIONS = {"sum": "add", "prod": "mul"} | {x: x for x in ("and", "or", "xor", "max", "min")}


class View(NamedTuple):
    pointer: str
    offset: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def sliced(self, starts: Sequence[str], sizes: Sequence[int]) -> "View":
        """As in XLA, a start is moved so that the slice fits."""
        axes = zip(starts, self.shape, sizes, self.strides, strict=True)
        steps = [
            f"clamped({x}, {full - size}) * {step}" for x, full, size, step in axes if full > size
        ]
        return self._replace(offset=" + ".join([self.offset, *steps]), shape=tuple(sizes))

    def without(self, axes: Sequence[int]) -> "View":
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        shape, strides = (tuple(x[axis] for axis in kept) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


Value = View | np.ndarray


def is_small(atom: Any) -> bool:
    return 0 < math.prod(type_of(atom).shape) <= MOST_ENTRIES


def is_view(equation: JaxprEqn) -> bool:
    """Whether it takes one slice of its first operand."""
    name, params = equation.primitive.name, equation.params
    if name != "gather":
        return name in ("dynamic_slice", "squeeze") or (name == "slice" and not params["strides"])
    is_filled = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return type_of(equation.invars[1]).ndim == 1 and (is_small(*equation.outvars) or not is_filled)


def _names(function: Any, *arrays: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


class Writer:
    """Collects statements, of which each defines one scalar."""

    def __init__(self, sources: Callable[[Any], Collection[int]]) -> None:
        self._sources = sources
        self._defined: dict[tuple[str, str], str] = {}

    @property
    def lines(self) -> list[str]:
        return [f"const {kind} {x} = {kind}({code});" for (kind, code), x in self._defined.items()]

    def define(self, dtype: Any, code: str) -> str:
        key = scalars.type_name(dtype), code
        return self._defined.setdefault(key, f"x{len(self._defined)}")

    def entries(self, value: Value, dtype: Any) -> np.ndarray:
        if not isinstance(value, View):
            return value
        if not 0 < math.prod(value.shape) <= MOST_ENTRIES:
            raise NotCompiled(f"work on an array of shape {value.shape}")
        places = [int(np.dot(index, value.strides)) for index in np.ndindex(value.shape)]
        loads = [f"load({value.pointer} + ({value.offset} + {place}))" for place in places]
        return np.array([self.define(dtype, x) for x in loads], object).reshape(value.shape)

    def _gather(self, equation: JaxprEqn, view: View, index: np.ndarray) -> Value:
        params, dtype = equation.params, type_of(equation.outvars[0]).dtype
        numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
        given = dict(zip(numbers.start_index_map, index, strict=True))
        starts = [given.get(axis, "0") for axis in range(len(sizes))]
        result = view.sliced(starts, sizes).without(numbers.collapsed_slice_dims)
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return result
        fits = " && ".join(f"is_within({x}, {view.shape[i] - sizes[i]})" for i, x in given.items())
        fill = scalars.literal(params["fill_value"], dtype)
        found = self.entries(result, dtype)
        return _names(lambda x: self.define(dtype, f"{fits} ? {x} : {fill}"), found)

    def _view(self, equation: JaxprEqn, view: View, indices: list[np.ndarray]) -> Value:
        name, params = equation.primitive.name, equation.params
        if name == "squeeze":
            return view.without(params["dimensions"])
        if name == "gather":
            return self._gather(equation, view, *indices)
        starts = params["start_indices"] if name == "slice" else [x.item() for x in indices]
        return view.sliced([*map(str, starts)], type_of(equation.outvars[0]).shape)

    def _elementwise(self, name: str, equation: JaxprEqn, dtypes: list[Any]) -> Any:
        result = type_of(equation.outvars[0]).dtype
        is_constant = not self._sources(equation.outvars[0])
        form = scalars.form(name, equation.params, dtypes, result, is_constant)
        return lambda *operands: self.define(result, form.format(*operands))

    def apply(self, equation: JaxprEqn, arguments: Sequence[Value]) -> Sequence[Value]:
        name, dtypes = equation.primitive.name, [type_of(x).dtype for x in equation.invars]
        if is_view(equation) and isinstance(arguments[0], View):
            indices = [*map(self.entries, arguments[1:], dtypes[1:])]
            return [self._view(equation, arguments[0], indices)]
        if name == "unstack":
            array = self.entries(arguments[0], dtypes[0])
            return [np.asarray(x, object) for x in np.moveaxis(array, equation.params["axis"], 0)]
        if name not in (*scalars.PRIMITIVES, *_REARRANGING, *map("reduce_{}".format, _REDUCTIONS)):
            raise NotCompiled(name)
        arrays, shape = [*map(self.entries, arguments, dtypes)], type_of(equation.outvars[0]).shape
        if not is_small(equation.outvars[0]):
            raise NotCompiled(f"work on an array of shape {shape}")
        if name in _REARRANGING:
            return [np.asarray(_REARRANGING[name](equation.params, *arrays), object).reshape(shape)]
        if name.startswith("reduce_"):
            step = self._elementwise(
                _REDUCTIONS[name.removeprefix("reduce_")], equation, dtypes * 2
            )
            axes = equation.params["axes"]
            rows = np.moveaxis(arrays[0], axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
            return [np.array([functools.reduce(step, row) for row in rows], object).reshape(shape)]
        if np.broadcast_shapes(*(x.shape for x in arrays)) != shape:
            raise NotCompiled(f"{name} to another size")
        return [_names(self._elementwise(name, equation, dtypes), *arrays)]


def _broadcast(params: Any, array: np.ndarray) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], array.shape, strict=True))
    spread = array.reshape([sizes.get(axis, 1) for axis in range(len(params["shape"]))])
    return np.broadcast_to(spread, params["shape"])


def _slice(params: Any, array: np.ndarray) -> Any:
    steps = params["strides"] or [1] * array.ndim
    return array[*map(slice, params["start_indices"], params["limit_indices"], steps)]


# The results are then given their shape.
_REARRANGING: dict[str, Any] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda _, array: array,
    "reshape": lambda params, array: array.transpose(params["dimensions"] or range(array.ndim)),
    "transpose": lambda params, array: array.transpose(params["permutation"]),
    "rev": lambda params, array: np.flip(array, params["dimensions"]),
    "concatenate": lambda params, *arrays: np.concatenate(arrays, params["dimension"]),
    "stack": lambda params, *arrays: np.stack(arrays, params["axis"]),
}
