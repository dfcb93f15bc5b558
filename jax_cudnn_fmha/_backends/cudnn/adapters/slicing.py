"""Adapters that run a problem in slices of its heads or its batch, within cuDNN's limits."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.adapters.shapes import BACKWARD_ROWS, TILE, aligned
from jax_cudnn_fmha._core.problem import (
    Arrays,
    Backend,
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    blank_outputs,
    differentiated,
    map_arrays,
)
from jax_cudnn_fmha._core.seeds import derive

# Batch and heads are dimensions of the launch grid.
MAX_GRID = 65535
# Stays clear of 32-bit element offsets.
MAX_ELEMENTS = 2**31 - 1
# The ragged kernels fault well below that. This keeps their float32 buffers within 2^31 bytes.
MAX_RAGGED_ELEMENTS = 2**29 - 1
# For the buffers that grow with T * S. Leaves room for the linear ones within 2 GB.
QUADRATIC_BUDGET = 1500 * 10**6
# A single head may exceed the budget up to here. Beyond, the blockwise backend is the better way.
QUADRATIC_LIMIT = 16 * 2**30

Result = TypeVar("Result", Outputs, Gradients)


def _may_want_bias_grad(config: Config, operands: Operands) -> bool:
    """A drawn dropout mask depends on the slices, so they cannot depend on what is wanted."""
    return config.bias_grad or (operands.bias is not None and operands.dropout_seed is not None)


def _bias_elements(config: Config, operands: Operands, batch: int, heads: int) -> int:
    arrays = operands.bias, operands.mask, operands.dropout_mask
    shapes = [array.shape for array in arrays if array is not None]
    if not shapes:
        return 0
    bias_batch, bias_heads, rows, _ = jnp.broadcast_shapes(*shapes)
    rows = operands.sizes.t if _may_want_bias_grad(config, operands) else rows
    return min(bias_batch, batch) * min(bias_heads, heads) * rows * operands.sizes.s


def _quadratic_bytes(config: Config, operands: Operands, batch: int, heads: int) -> int:
    """For a bias gradient or a deterministic one, cuDNN stores the gradient of every score."""
    if not (_may_want_bias_grad(config, operands) or config.deterministic):
        return 0
    _, t, s, *_ = operands.sizes
    workspace = 2 * batch * heads * aligned(t, BACKWARD_ROWS) * aligned(s, TILE)
    bias_bytes = 2 if operands.bias is None else operands.bias.dtype.itemsize
    return workspace + (bias_bytes + 2) * _bias_elements(config, operands, batch, heads)


def fits(
    config: Config, operands: Operands, batch: int, heads: int, budget: int = QUADRATIC_BUDGET
) -> bool:
    """Whether one cuDNN call can take that many examples and heads."""
    _, t, s, _, _, d, e = operands.sizes
    # With grouped heads the backward pass holds the keys' gradients for each query head.
    elements = batch * heads * max(t, s) * aligned(max(d, e), 16)
    may_be_packed = operands.q_segments is not None or operands.mask is not None
    return (
        max(batch, heads) <= MAX_GRID
        # Spreading spans adds a quarter to the rows.
        and elements <= (MAX_RAGGED_ELEMENTS * 4 // 5 if may_be_packed else MAX_ELEMENTS)
        and _bias_elements(config, operands, batch, heads) <= MAX_ELEMENTS
        and _quadratic_bytes(config, operands, batch, heads) <= budget
    )


def heads_per_slice(config: Config, operands: Operands) -> int:
    """Whole groups of heads, or an even part of one group, keeping the batch whole if possible."""
    b, _, _, n, k, *_ = operands.sizes
    group = n // k
    batch = b if fits(config, operands, b, 1) else 1
    parts = [size for size in range(group - 1, 0, -1) if group % size == 0]
    candidates = [*range(n, 0, -group), *parts]
    return next((heads for heads in candidates if fits(config, operands, batch, heads)), 1)


def examples_per_slice(config: Config, operands: Operands) -> int:
    b, _, _, n, *_ = operands.sizes
    batch = b
    while batch > 1 and not fits(config, operands, batch, n):
        batch = math.ceil(batch / 2)
    return batch


class _Slice(NamedTuple):
    """Entries `start` to `start + size` of `total`, along the axis that one of `letters` names."""

    letters: str
    total: int
    start: int | Array
    size: int

    def _locate(self, array: Array, axes: str) -> tuple[int, int | Array, int] | None:
        for axis, letter in enumerate(axes.lower()):
            if letter in self.letters:
                # An entry may serve several of the slice's: grouped heads, or a broadcast.
                share = self.total // array.shape[axis]
                return axis, self.start // share, max(self.size // share, 1)
        return None

    def read(self, arrays: Arrays) -> Arrays:
        def read(array: Array, axes: str) -> Array:
            if (place := self._locate(array, axes)) is None:
                return array
            axis, start, size = place
            return lax.dynamic_slice_in_dim(array, start, size, axis)

        return map_arrays(read, arrays)

    def read_operands(self, operands: Operands) -> Operands:
        operands = self.read(operands)
        if operands.dropout_seed is None or "g" in self.letters:
            return operands
        # Slices that share a seed must not draw the same mask.
        seed = derive(operands.dropout_seed, ord(self.letters[0]), self.start)
        return operands._replace(dropout_seed=seed)

    def is_shared(self, array: Array, axes: str) -> bool:
        place = self._locate(array, axes)
        return place is not None and self.total // array.shape[place[0]] > self.size

    def store(self, whole: Result, part: Result, shared: Result) -> Result:
        def store(array: Array, axes: str, piece: Array, accumulate: bool) -> Array:
            place = self._locate(array, axes)
            assert place is not None
            axis, start, size = place
            piece = piece.astype(array.dtype)
            if accumulate:
                piece += lax.dynamic_slice_in_dim(array, start, size, axis)
            return lax.dynamic_update_slice_in_dim(array, piece, start, axis)

        stored = map_arrays(store, whole, part, shared)
        if isinstance(part, Gradients):
            return stored._replace(captures=jax.tree.map(jnp.add, stored.captures, part.captures))
        return stored


def _in_slices(first: _Slice, run: Callable[[_Slice], Result], like: Result) -> Result:
    """Runs a loop over equal slices, and one more call for what is left."""
    count, rest = divmod(first.total, first.size)
    shared = map_arrays(first.is_shared, like)

    def zeros(array: Array, _: str, accumulate: bool) -> Array:
        return jnp.zeros(array.shape, jnp.float32 if accumulate else array.dtype)

    def step(start: int | Array, size: int, whole: Result) -> Result:
        piece = first._replace(start=start, size=size)
        return piece.store(whole, run(piece), shared)

    def loop_body(index: Array, whole: Any) -> Any:
        return step(index * first.size, first.size, whole)

    blank = jax.tree.map(jnp.zeros_like, like)
    whole = lax.fori_loop(0, count, loop_body, map_arrays(zeros, blank, shared))
    if rest:
        whole = step(count * first.size, rest, whole)
    return jax.tree.map(lambda array, model: array.astype(model.dtype), whole, like)


def _slicing(inner: Backend, letters: str, size: Callable[[Config, Operands], int]) -> Backend:
    def first(config: Config, operands: Operands) -> _Slice:
        return _Slice(letters, getattr(operands.sizes, letters[0]), 0, size(config, operands))

    def forward(config: Config, operands: Operands) -> Outputs:
        def run(piece: _Slice) -> Outputs:
            return inner.forward(config, piece.read_operands(operands))

        return _in_slices(first(config, operands), run, blank_outputs(operands))

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        def run(piece: _Slice) -> Gradients:
            arrays = piece.read_operands(operands), piece.read(outputs), piece.read(cotangents)
            return inner.backward(config, *arrays)

        return _in_slices(first(config, operands), run, differentiated(config, operands))

    return Backend(forward, backward)


def slice_heads(inner: Backend) -> Backend:
    return _slicing(inner, "nk", heads_per_slice)


def slice_batch(inner: Backend) -> Backend:
    return _slicing(inner, "b", examples_per_slice)


def _examples_per_seed(operands: Operands) -> int:
    assert operands.dropout_seed is not None
    return operands.sizes.b // len(operands.dropout_seed)


def one_seed_at_a_time(inner: Backend) -> Backend:
    """Gives each example of a vmap the dropout mask that it would get on its own."""
    return _slicing(inner, "bg", lambda _, operands: _examples_per_seed(operands))


def first_seeds_part(operands: Operands, *rest: Any) -> list[Any]:
    """The arguments of a pass as `one_seed_at_a_time` hands them on."""
    first = _Slice("bg", operands.sizes.b, 0, _examples_per_seed(operands))
    return [first.read(arrays) for arrays in (operands, *rest)]
