"""Decides at trace time whether QK products can be large enough to reach a mask's fill.

A finite fill such as -1e4 becomes a true mask in the fused call. The two differ in a row
whose kept logits are no higher than its masked ones. `emit/finite_fills.py` finds such rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cudnn_fmha._api.finite_fill import NEGLIGIBLE
from jax_cudnn_fmha._core.problem import Config
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, all_of
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.bands import find_band
from jax_cudnn_fmha._rewriter.match.bounds import of_biases, of_modifier
from jax_cudnn_fmha._rewriter.match.logits import Logits
from jax_cudnn_fmha._rewriter.match.terms import Bias, Fill, Term

# The assumed bound on scores. With a higher one, every model that fills with -1e9 would have to
# check its rows at run time, for which the host waits.
_LARGEST_PRODUCT = 1e8


class MaskedFill(NamedTuple):
    """One fill of several. It keeps the scores where both the band and the expression do."""

    value: float
    is_added: bool
    band: Config | None
    expr: Expression | None


class MildFills(NamedTuple):
    # The highest fill that logits can reach.
    value: float
    # Whether a fill is added, so that a masked key's own score counts too.
    is_added: bool
    # A bound on the sum of the biases.
    biases: float
    # A bound on the modifier's result for ordinary scores, or None without a modifier.
    modified: float | None
    # The terms from the first fill on. Empty if `value` alone gives every masked logit.
    steps: Sequence[MaskedFill | Bias]

    def expressions(self) -> Iterator[Expression]:
        return (step.expr for step in self.steps if step.expr is not None)


def _steps(reader: Reader, terms: Sequence[Term], scores: Layout) -> list[MaskedFill | Bias]:
    def step(fill: Fill) -> MaskedFill:
        band, rest, _ = find_band(reader, fill.conditions, scores)
        return MaskedFill(fill.value, fill.bias is not None, band, all_of(rest))

    first, *later = itertools.dropwhile(lambda x: isinstance(x, Bias), terms)
    assert isinstance(first, Fill)
    if first.bias:
        is_uniform = all(isinstance(x, Bias) for x in later)
    else:
        alike = (isinstance(x, Fill) and not x.bias and x.value == first.value for x in later)
        is_uniform = all(alike)
    return [] if is_uniform else [x if isinstance(x, Bias) else step(x) for x in (first, *later)]


def find_mild_fills(
    reader: Reader, logits: Logits, terms: Sequence[Term], scores: Layout
) -> MildFills | None:
    """The fills that scores may reach, or None if no kept logit can come near a masked one."""
    mild = [x for x in terms if isinstance(x, Fill) and x.conditions and not x.is_lowest]
    if not mild:
        return None
    value, biases = max(x.value for x in mild), of_biases(reader, terms, scores)
    largest, modified = abs(logits.cap or _LARGEST_PRODUCT), None
    if modifier := logits.modifier:
        largest = of_modifier(reader, modifier, scores, largest)
        modified = of_modifier(reader, modifier, scores)
    # A kept logit may be `largest + biases` below 0, and a masked one as far above its fill.
    if 2 * (largest + biases) + NEGLIGIBLE < -value:
        return None
    is_added = any(x.bias for x in mild)
    return MildFills(value, is_added, biases, modified, _steps(reader, terms, scores))
