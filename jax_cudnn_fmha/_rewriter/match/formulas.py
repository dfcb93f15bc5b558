"""An expression as a function of one score and its place, such as a `score_mod` is.

What varies along only one of the two sequences is computed ahead, and looked up.
"""

from typing import NamedTuple

import numpy as np

from jax_cudnn_fmha._backends.flash.codegen.scalars import NotCompiled, form, held_as
from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._core.problem import KEY, ROW, SCORE
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.constants import is_small_constant
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, Operation, View, parts, varies
from jax_cudnn_fmha._rewriter.ir.graph import Value
from jax_cudnn_fmha._rewriter.ir.operations import CAST, WITH_A_RULE
from jax_cudnn_fmha._rewriter.ir.reader import Reader

# The kernels repeat the code for each score of a thread, and keep each gradient in registers.
_MOST_OPERATIONS, _MOST_FLOAT_TABLES = 128, 16
_EXACT = {"select_n", "max", "min", "clamp", "neg", "abs", "sign", "stop_gradient"}


class Formula(NamedTuple):
    expr: Expression
    # Each leaf is an argument of the `score_mod` (by position), a constant, or a table to look up.
    arguments: dict[Expression, int]
    numbers: dict[Expression, np.ndarray]
    tables: list[Expression]
    # The operations that run for each score, and whether each depends on the score.
    operations: dict[Operation, bool]


def _index(reader: Reader, part: Expression, scores: Layout) -> int | None:
    """ROW or KEY, if the part is just the query's or the key's index."""
    if part.dtype != np.int32 or not is_small_constant(part):
        return None
    for place, group in zip((ROW, KEY), scores[-2:], strict=True):
        if {*part.axes} == {*axes.finest(group)}:
            counts = (reader.array(part, (group,)) == np.arange(axes.size_of(group))).all()
            return place if counts else None
    return None


def formula(
    reader: Reader, expr: Expression, scores: Layout, score: Value | None = None
) -> Formula:
    of_score: set[Expression] = set()
    for part in parts(expr):
        if part.value is score if isinstance(part, View) else of_score.intersection(part.arguments):
            of_score.add(part)

    def is_ahead(part: Expression) -> bool:
        return part not in of_score and not varies(part, *scores[-2:])

    result = Formula(expr, {}, {}, [], {})
    for part in parts(expr, is_ahead):
        if isinstance(part, Operation) and not is_ahead(part):
            result.operations[part] = part in of_score
        elif part in of_score:
            result.arguments[part] = SCORE
        elif reader.scalar(part) is not None:
            result.numbers[part] = reader.array(part, ())
        elif (place := _index(reader, part, scores)) is not None:
            result.arguments[part] = place
        else:
            result.tables.append(part)
    return result


def rounds(operation: Operation) -> bool:
    """Whether the operation's result is rounded to fewer bits than the kernels compute with."""
    is_exact = operation.name in _EXACT or operation.arguments[0].dtype == np.bool_
    return is_float(operation.dtype) and operation.dtype.itemsize < 4 and not is_exact


def obstacle(formula: Formula) -> str | None:
    """Why flash's kernels cannot compile the formula, or None if they can."""
    if len(formula.operations) > _MOST_OPERATIONS:
        return f"over {_MOST_OPERATIONS} operations"
    if sum(is_float(x.dtype) for x in formula.tables) > _MOST_FLOAT_TABLES:
        return f"over {_MOST_FLOAT_TABLES} arrays"
    if any(axes.size_of(x.axes) >= 2**31 for x in formula.tables):
        return "an array of 2^31 entries"
    for operation in formula.operations:
        (name, dtype, params), given = operation.operator, [x.dtype for x in operation.arguments]
        if rounds(operation) and dtype.itemsize < 2:
            return f"{CAST} to {dtype}"
        try:
            if name not in WITH_A_RULE:
                form(name, dict(params), [*map(held_as, given)], held_as(dtype), is_constant=False)
        except NotCompiled as cause:
            return str(cause)
    return None
