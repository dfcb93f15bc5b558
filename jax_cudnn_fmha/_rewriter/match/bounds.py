"""Bounds the magnitude of an expression, without computing an array of T x S."""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, Operation, View, fold, varies
from jax_cudnn_fmha._rewriter.ir.graph import MOST_ENTRIES, Value
from jax_cudnn_fmha._rewriter.ir.operations import CAST
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.bands import row_blocks
from jax_cudnn_fmha._rewriter.match.logits import Modifier
from jax_cudnn_fmha._rewriter.match.terms import HIDING, Bias, Term

# A site is planned for scores up to this size. Larger ones are noticed at run time.
ORDINARY_SCORE = -HIDING
_NO_LARGER = {CAST, "neg", "abs", "max", "min", "clamp", "relu", "relu6", "stop_gradient"}
_UP_TO_ONE = {"sin", "cos", "tanh", "logistic", "erf", "sign"}


def _of_dtype(expr: Expression) -> float:
    if jnp.issubdtype(expr.dtype, jnp.integer):
        return 2.0 ** jnp.iinfo(expr.dtype).bits
    return 1 if expr.dtype == np.bool_ else math.inf


def _magnitude(
    reader: Reader, expr: Expression, scores: Layout, known: Mapping[Value, float]
) -> float:
    """A bound on the expression's magnitude, or infinity. `known` has bounds for some leaves."""

    def is_measured(part: Expression) -> bool:
        is_vector = not varies(part, *scores[-2:]) and axes.size_of(part.axes) <= MOST_ENTRIES
        return part.is_constant and (is_vector or isinstance(part, View))

    def measure(part: Expression) -> float:
        blocks = row_blocks(reader, part, scores)
        largest = float(np.max([abs(x.astype(np.float64)).max() for x in blocks]))
        return math.inf if math.isnan(largest) else largest

    def of_leaf(part: Expression) -> float:
        if isinstance(part, View) and part.value in known:
            return known[part.value]
        if not is_measured(part):
            return _of_dtype(part)
        return reader.constants.once(("magnitude", reader.key(part, scores)), lambda: measure(part))

    def of_operation(part: Operation, bounds: list[float]) -> float:
        # In an unsigned dtype, a small negative result wraps around to a huge one.
        if jnp.issubdtype(part.dtype, jnp.unsignedinteger) or part.dtype == np.bool_:
            return _of_dtype(part)
        if part.name in ("add", "sub"):
            return sum(bounds)
        if part.name == "mul":
            return math.inf if math.inf in bounds else math.prod(bounds)
        if part.name == "div" and (divisor := reader.scalar(part.arguments[1])):
            return bounds[0] / abs(divisor)
        if part.name == "select_n":
            return max(bounds[1:])
        if part.name == CAST and is_float(part.dtype):
            return bounds[0] if bounds[0] <= float(jnp.finfo(part.dtype).max) else math.inf
        if part.name in _NO_LARGER:
            return max(bounds)
        return 1 if part.name in _UP_TO_ONE else _of_dtype(part)

    return fold(expr, of_leaf, of_operation, is_measured)


def of_biases(reader: Reader, terms: Sequence[Term], scores: Layout) -> float:
    """A bound on the magnitude of the sum of the biases among the terms."""

    def largest(bias: Bias) -> float:
        decided = reader.two_values(bias.expr)
        bound = np.abs(decided[1:]).max() if decided else _magnitude(reader, bias.expr, scores, {})
        return float(bound) * abs(bias.factor)

    return sum(largest(x) for x in terms if isinstance(x, Bias))


def of_modifier(
    reader: Reader, modifier: Modifier, scores: Layout, largest_score: float = ORDINARY_SCORE
) -> float:
    """A bound on the magnitude of the modifier's result."""
    known = {modifier.scores: largest_score}
    return _magnitude(reader, modifier.expr, scores, known) * abs(modifier.factor)
