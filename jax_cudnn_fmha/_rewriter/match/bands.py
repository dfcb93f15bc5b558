"""Finds the causal masks and windows among constant masks, without an array of T x S.

A mask that depends only on the distance of query and key is known from its first row and column.
Any other is compared with those, a few rows at a time.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._core.problem import Config
from jax_cudnn_fmha._rewriter.ir import axes, expressions
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.constants import evaluator, is_small_constant, work
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, Expression, varies
from jax_cudnn_fmha._rewriter.ir.operations import CAST, COMPARISONS
from jax_cudnn_fmha._rewriter.ir.reader import Reader

_BLOCK_ENTRIES = 2**21
# The most work for a constant that is scanned row by row. That much takes seconds.
_MOST_WORK = 2**32


def row_blocks(reader: Reader, expr: Expression, scores: Layout) -> Iterator[np.ndarray]:
    """A constant's entries in blocks of rows, each [..., some rows, S or 1]."""
    leaves, evaluate = reader.leaves(expr, scores), evaluator(expr)
    rows = max(x.shape[-2] for x in leaves)
    step = max(_BLOCK_ENTRIES * rows // axes.size_of(expr.axes), 1)
    for start in range(0, rows, step):
        yield evaluate([x[..., start : start + step, :] if x.shape[-2] > 1 else x for x in leaves])


def can_be_scanned(expr: Expression) -> bool:
    return expr.is_constant and work(expr) <= _MOST_WORK


class _Line(NamedTuple):
    """The whole number `start + by_query * query + by_key * key`."""

    start: int
    by_query: int = 0
    by_key: int = 0


class _Form(NamedTuple):
    """Whether a subexpression depends only on key - query, and its line if it is affine."""

    by_distance: bool
    line: _Line | None = None


def _form_of_vector(array: np.ndarray) -> _Form:
    """The form of a constant [..., T, 1] or [..., 1, S]."""
    first, is_uniform = array.flat[0], bool((array == array.flat[0]).all())
    numbers = array.reshape(-1, max(array.shape[-2:])).astype(np.float64)
    if not ((abs(numbers) < 2**52).all() and (numbers % 1 == 0).all()):
        return _Form(is_uniform)
    step = int(numbers[0, 1] - numbers[0, 0]) if numbers.shape[1] > 1 else 0
    if (numbers != int(first) + step * np.arange(numbers.shape[1])).any():
        return _Form(False)
    return _Form(is_uniform, _Line(int(first), *((step, 0) if array.shape[-2] > 1 else (0, step))))


def _line_of(name: str, lines: Sequence[_Line]) -> _Line | None:
    if name in ("add", "sub"):
        return _Line(*(x + y if name == "add" else x - y for x, y in zip(*lines, strict=True)))
    if name == "neg":
        return _Line(*(-x for x in lines[0]))
    if name == "mul":
        number, line = sorted(lines, key=lambda x: any(x[1:]))
        return None if any(number[1:]) else _Line(*(number.start * x for x in line))
    return lines[0] if name == CAST else None


def _is_exact(line: _Line, dtype: Any, t: int, s: int) -> bool:
    """Whether the dtype holds all the line's values, without rounding or overflow."""
    if is_float(dtype):
        low, high = -(2 ** jnp.finfo(dtype).nmant), 2 ** jnp.finfo(dtype).nmant
    elif jnp.issubdtype(dtype, jnp.integer):
        low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    else:
        return False
    corners = (line.by_query * i + line.by_key * j for i in (0, t - 1) for j in (0, s - 1))
    return all(low <= line.start + x <= high for x in corners)


def _is_by_distance(reader: Reader, expr: Expression, scores: Layout) -> bool:
    """Whether a mask's operations prove it the same along each diagonal, and in every head."""
    t, s = map(axes.size_of, scores[-2:])

    def is_vector(part: Expression) -> bool:
        return not varies(part, *scores[-2:]) and is_small_constant(part)

    def of_leaf(part: Expression) -> _Form:
        return _form_of_vector(reader.array(part, scores)) if is_vector(part) else _Form(False)

    def of_operation(part: expressions.Operation, forms: list[_Form]) -> _Form:
        by_distance, lines = all(x.by_distance for x in forms), [x.line for x in forms if x.line]
        is_comparison = part.name in COMPARISONS
        if len(lines) == len(forms):
            line = _line_of("sub" if is_comparison else part.name, lines)
            if line and is_comparison:
                return _Form(line.by_query == -line.by_key)
            if line and _is_exact(line, part.dtype, t, s):
                return _Form(line.by_query == -line.by_key, line)
        return _Form(by_distance)

    return expressions.fold(expr, of_leaf, of_operation, is_vector).by_distance


def _entries(reader: Reader, expr: Expression, scores: Layout, *places: np.ndarray) -> np.ndarray:
    """A constant's entries at `places`: row and key indices, in pairs, clamped to the array."""

    def picked(array: Any) -> Any:
        pairs = zip(places, array.shape[-2:], strict=True)
        return array[..., *(np.minimum(index, size - 1) for index, size in pairs)]

    return evaluator(expr)([*map(picked, reader.leaves(expr, scores))])


def _diagonals(reader: Reader, expr: Expression, scores: Layout) -> np.ndarray:
    """The first head's first column and row, for key - query from 1 - T up to S - 1."""
    distances = np.arange(1 - axes.size_of(scores[-2]), axes.size_of(scores[-1]))
    entries = _entries(reader, expr, scores, np.maximum(-distances, 0), np.maximum(distances, 0))
    return entries.reshape(-1, len(distances))[0]


def _band(diagonals: np.ndarray, t: int, s: int) -> Config | None:
    (kept,) = np.nonzero(diagonals)
    if not kept.size or kept[-1] - kept[0] >= kept.size:
        return None
    for bottom_right in False, True:
        middle = (s if bottom_right else t) - 1
        if kept[0] <= middle <= kept[-1]:
            left = int(middle - kept[0]) if kept[0] > 0 else None
            right = int(kept[-1] - middle) if kept[-1] < t + s - 2 else None
            return Config(1.0, left=left, right=right, bottom_right=bottom_right)
    return None


class _Survey(NamedTuple):
    band: Config | None
    may_have_empty_rows: bool


def _is_that_band(reader: Reader, expr: Expression, scores: Layout, diagonals: np.ndarray) -> bool:
    if not all(varies(expr, group) or axes.size_of(group) == 1 for group in scores[-2:]):
        return False
    rows = np.lib.stride_tricks.sliding_window_view(diagonals, axes.size_of(scores[-1]))[::-1]
    for block in row_blocks(reader, expr, scores):
        expected, rows = np.split(rows, [block.shape[-2]])
        if (block != expected).any():
            return False
    return True


def _survey(reader: Reader, expr: Expression, scores: Layout, scans: bool) -> _Survey:
    t, s = map(axes.size_of, scores[-2:])
    if _is_by_distance(reader, expr, scores):
        diagonals = _diagonals(reader, expr, scores)
        counts = np.cumsum(np.insert(diagonals, 0, False))
        return _Survey(_band(diagonals, t, s), bool((counts[s:] == counts[:t]).any()))
    if not scans:
        return _Survey(None, True)
    # Nearly all masks keep each query's own key.
    has_keys = bool(_entries(reader, expr, scores, np.arange(t), np.arange(t)).all())
    if not can_be_scanned(expr):
        return _Survey(None, not has_keys)
    diagonals = _diagonals(reader, expr, scores)
    band = _band(diagonals, t, s)
    is_band = band and _is_that_band(reader, expr, scores, diagonals)
    has_keys = has_keys or all(x.any(axis=-1).all() for x in row_blocks(reader, expr, scores))
    return _Survey(band if is_band else None, not has_keys)


def _is_reflexive(reader: Reader, condition: Condition, scores: Layout) -> bool:
    """Whether the condition compares integers with their transpose, and so keeps the diagonal."""
    expr, names = condition.expr, ("eq", "ge", "le") if condition.keeps else ("ne", "gt", "lt")
    if not (isinstance(expr, expressions.Operation) and expr.name in names):
        return False
    (left, right), transposed = expr.arguments, (*scores[:-2], scores[-1], scores[-2])
    return not is_float(left.dtype) and reader.key(left, scores) == reader.key(right, transposed)


def _keeps_the_diagonal(reader: Reader, conditions: Sequence[Condition], scores: Layout) -> bool:
    if not all(x.expr.is_constant or _is_reflexive(reader, x, scores) for x in conditions):
        return False
    if (expr := expressions.all_of([x for x in conditions if x.expr.is_constant])) is None:
        return True
    own, key = np.arange(axes.size_of(scores[-2])), ("diagonal", reader.key(expr, scores))
    return reader.constants.once(key, lambda: bool(_entries(reader, expr, scores, own, own).all()))


def find_band(
    reader: Reader, conditions: Sequence[Condition], scores: Layout
) -> tuple[Config | None, list[Condition], bool]:
    """The band among the conditions, the other conditions, and whether a row may have no keys."""

    def survey(conditions: Sequence[Condition], scans: bool = False) -> _Survey:
        if (expr := expressions.all_of(conditions)) is None:
            return _Survey(None, False)
        key = "survey", reader.key(expr, scores), scans
        return reader.constants.once(key, functools.partial(_survey, reader, expr, scores, scans))

    banded = [x for x in conditions if x.expr.is_constant]
    band, may_have_empty_rows = survey(banded, scans=True)
    if len(banded) < len(conditions):
        may_have_empty_rows = not _keeps_the_diagonal(reader, conditions, scores)
    if band is None:
        banded = [x for x in banded if survey([x]).band]
        band = survey(banded).band
    return band, [x for x in conditions if not (band and x in banded)], may_have_empty_rows
