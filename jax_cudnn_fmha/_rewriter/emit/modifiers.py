"""Builds the fused call's `mask_mod` and `score_mod` from a site's formulas."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jax_cudnn_fmha._backends.flash.codegen.scalars import held_as
from jax_cudnn_fmha._core.problem import SCORE
from jax_cudnn_fmha._core.sharding import replicated
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, Operation, Read, computed, fold
from jax_cudnn_fmha._rewriter.match.formulas import Formula, rounds
from jax_cudnn_fmha._rewriter.match.options import Options


def _table(expr: Expression, read: Read, scores: Layout) -> Array:
    """A formula's table as [B or 1, N or 1, T or 1, S or 1], with all batch dimensions in B."""
    table = replicated(computed(expr, read, scores)).astype(held_as(expr.dtype))
    if any(size > 1 for size in table.shape[:-3]):
        table = jnp.broadcast_to(table, (*map(axes.size_of, scores[:-3]), *table.shape[-3:]))
    return table.reshape(math.prod(table.shape[:-3]), *table.shape[-3:])


def _as_function(formula: Formula, read: Read, scores: Layout) -> Partial:
    """The formula as a function of `(score, batch, head, q_index, kv_index)`.

    It holds 16-bit floats as float32, and is a pytree, so a branch can be passed its tables.
    """

    def of_operation(operation: Operation, arguments: list[Array]) -> Array:
        result = operation.operator._replace(dtype=held_as(operation.dtype))(arguments)
        # Positions are rounded as the model rounds them, since a comparison may follow.
        if rounds(operation) and not formula.operations[operation]:
            return lax.reduce_precision(result, 8, jnp.finfo(operation.dtype).nmant)
        return result

    def function(arrays: Sequence[Array], *inputs: Any) -> Array:
        tables = dict(zip(formula.tables, arrays, strict=True))

        def entry(part: Expression) -> Any:
            if part in tables:
                sizes = zip(inputs[SCORE + 1 :], tables[part].shape, strict=True)
                return tables[part][*(index if size > 1 else 0 for index, size in sizes)]
            if part in formula.arguments:
                return inputs[formula.arguments[part]]
            return formula.numbers[part]

        def of_leaf(part: Expression) -> Array:
            return jnp.asarray(entry(part)).astype(held_as(part.dtype))

        return fold(formula.expr, of_leaf, of_operation, lambda x: x not in formula.operations)

    return Partial(function, [_table(part, read, scores) for part in formula.tables])


def mask_mod(options: Options, read: Read, scores: Layout) -> Any:
    if not isinstance(options.mask, Formula):
        return None
    keeps = _as_function(options.mask, read, scores)
    return Partial(lambda function, *place: function(None, *place), keeps)


def score_mod(options: Options, read: Read, scores: Layout) -> Any:
    summands = [*filter(None, [options.modifier]), *options.added]
    functions = [_as_function(x, read, scores) for x, _ in summands]

    def modified(functions: Sequence[Partial], score: Array, *place: Array) -> Array:
        results = [] if options.modifier else [score]
        for function, (_, factor) in zip(functions, summands, strict=True):
            result = jnp.asarray(function(score, *place), score.dtype)
            results.append(result if factor == 1 else result * factor)
        return sum(results[1:], results[0])

    return Partial(modified, functions) if functions else None
