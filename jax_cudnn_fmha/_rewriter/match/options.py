"""Decides which masks and biases are passed as arrays, and which as a `mask_mod` or `score_mod`."""

from typing import Any, NamedTuple

import numpy as np

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._core.problem import Implementation
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.constants import is_small_constant
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, Operation, all_of, fold, varies
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match import formulas
from jax_cudnn_fmha._rewriter.match.formulas import Formula
from jax_cudnn_fmha._rewriter.match.logits import Modifier
from jax_cudnn_fmha._rewriter.match.masking import Masking
from jax_cudnn_fmha._rewriter.match.terms import Bias


class Options(NamedTuple):
    # A NumPy array shows the fused call its segments at trace time.
    mask: Formula | Expression | np.ndarray | None
    biases: list[Bias]
    # The `score_mod`: what becomes of the score, and what is added to that, each times a number.
    modifier: tuple[Formula, float] | None
    added: list[tuple[Formula, float]]


def _has_a_gradient(expr: Expression) -> bool:
    def of_operation(part: Operation, arguments: list[bool]) -> bool:
        return is_float(part.dtype) and part.name != "stop_gradient" and any(arguments)

    return fold(expr, lambda x: is_float(x.dtype) and not x.value.is_constant, of_operation)


def _instead_of_an_array(reader: Reader, expr: Expression, scores: Layout) -> Formula | None:
    """A mask or bias as a formula, if that spares an array of T x S and flash compiles it."""
    if not varies(expr, *scores[-2:]):
        return None
    formula = formulas.formula(reader, expr, scores)
    if any(varies(x, *scores[-2:]) for x in formula.tables) or formulas.obstacle(formula):
        return None
    # Overflow and underflow in float16 could decide comparisons, and the kernels use float32.
    in_float16 = any(formulas.rounds(x) and x.dtype == np.float16 for x in formula.operations)
    return None if in_float16 else formula


def _for_modifier(reader: Reader, modifier: Modifier, scores: Layout) -> tuple[Formula, float]:
    formula = formulas.formula(reader, modifier.expr, scores, modifier.scores)
    if cause := formulas.obstacle(formula):
        raise NearMiss(f"the work on the scores needs a score_mod with {cause}")
    if any(varies(x, axes.all_axes(scores[:-3]), *scores[-2:]) for x in formula.tables):
        # A modifier's tables are replicated, so each device would hold the whole batch's.
        raise NearMiss("the work on the scores needs a score_mod that reads an array of B x T x S")
    return formula, modifier.factor


def _spared(reader: Reader, biases: list[Bias], scores: Layout) -> list[tuple[Bias, Formula]]:
    """The biases for each key or query that would make a T x S bias larger if added to it."""
    large = {axis for x in biases if varies(x.expr, *scores[-2:]) for axis in x.expr.axes}
    growing = (x for x in biases if large and not {*x.expr.axes} <= large)
    found = ((x, formulas.formula(reader, x.expr, scores)) for x in growing)
    return [x for x in found if not formulas.obstacle(x[1])]


def plan_options(
    reader: Reader,
    modifier: Modifier | None,
    masking: Masking,
    scores: Layout,
    implementation: Implementation,
) -> Options:
    # cuDNN needs the arrays anyway, and so does the search for rows as low as a fill.
    spares_arrays = implementation != "cudnn" and not masking.masked_logits
    mask: Any = all_of(masking.conditions)
    may_be_a_rule = spares_arrays and masking.empty_rows != "evened"
    if mask and may_be_a_rule and (formula := _instead_of_an_array(reader, mask, scores)):
        mask = formula
    elif mask and is_small_constant(mask):
        mask = reader.array(mask, scores)
    options = Options(mask, [], modifier and _for_modifier(reader, modifier, scores), [])
    for bias in masking.biases:
        # Flash takes the tangent of a bias, but not that of an array which a score_mod reads.
        may_move = spares_arrays and not _has_a_gradient(bias.expr)
        if may_move and (formula := _instead_of_an_array(reader, bias.expr, scores)):
            options.added.append((formula, bias.factor))
        else:
            options.biases.append(bias)
    for bias, formula in _spared(reader, options.biases, scores) if spares_arrays else ():
        # Flash refuses that tangent, and a deterministic gradient of a table for each query.
        may_fall_back = implementation != "flash" and not varies(bias.expr, scores[-2])
        if may_fall_back or not _has_a_gradient(bias.expr):
            options.biases.remove(bias)
            options.added.append((formula, bias.factor))
    return options
