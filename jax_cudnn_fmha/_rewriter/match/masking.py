"""Turns a site's fills into masks and biases, and says what a row without keys gets."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from jax_cudnn_fmha._core.problem import ABSORBING_BIAS, Config
from jax_cudnn_fmha._rewriter.ir.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, Expression
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.bands import can_be_scanned, find_band, row_blocks
from jax_cudnn_fmha._rewriter.match.bounds import of_biases, of_modifier
from jax_cudnn_fmha._rewriter.match.logits import Logits
from jax_cudnn_fmha._rewriter.match.mild_fills import MildFills, find_mild_fills
from jax_cudnn_fmha._rewriter.match.probabilities import Probabilities
from jax_cudnn_fmha._rewriter.match.terms import HIDING, Bias, Fill, Term, is_lowest

# What the model gives a row without keys: "mean" is that of the values. Under an added fill, the
# scores of such a row still get gradients.
EmptyRows = Literal["zero", "nan", "mean", "mean with score gradients"]


@dataclasses.dataclass
class Masking:
    biases: list[Bias]
    band: Config | None
    # The conditions of the mask that the band does not cover.
    conditions: list[Condition]
    dropout: list[Condition]
    empty_rows: EmptyRows = "zero"
    # The logit of every key in a row that averages the values.
    fill: float = -math.inf
    # If a bias may push kept logits as low as masked ones: the terms that give the masked logits.
    masked_logits: Sequence[Term] = ()
    # Set instead if only unusually large scores can take kept logits that low.
    mild_fills: MildFills | None = None
    masks_weights: bool = False

    def expressions(self) -> Iterator[Expression]:
        yield from (x.expr for x in (*self.conditions, *self.dropout))
        yield from (bias.expr for bias in self.biases)
        fills = (term for term in self.masked_logits if isinstance(term, Fill))
        yield from (x.expr for fill in fills for x in fill.conditions)
        yield from self.mild_fills.expressions() if self.mild_fills else ()


def _as_fill(reader: Reader, term: Term, scores: Layout) -> Term:
    """A constant bias of zeros and one huge negative number is a fill, if each row has a zero."""
    if not (isinstance(term, Bias) and can_be_scanned(term.expr)):
        return term

    def only_level() -> float | None:
        level = None
        for block in row_blocks(reader, term.expr, scores):
            others = block[block != 0]
            level = others[0] if level is None and others.size else level
            if (others != level).any() or not (block == 0).any(axis=-1).all():
                return None
        return None if level is None else float(level)

    level = reader.constants.once(("level", reader.key(term.expr, scores)), only_level)
    if level is None or not level * term.factor <= HIDING:
        return term
    conditions, value = [Condition(term.expr, keeps=False)], level * term.factor
    return Fill(conditions, value, is_lowest(level, term.expr.dtype), term)


def _empty_rows(terms: Sequence[Term], is_plain: bool) -> EmptyRows | None:
    """What the site gives a row without keys, or None if the fused call cannot match that."""
    fills = [term for term in terms if isinstance(term, Fill)]
    if all(fill.value == -math.inf for fill in fills):
        return "nan"
    if all(fill.bias is None for fill in fills):
        last = terms[-len(fills) :]
        alike = all(isinstance(x, Fill) and x.value == fills[0].value for x in last)
        return "mean" if alike else None
    is_absorbed = len(terms) == 1 and fills[0].value <= -ABSORBING_BIAS
    return "mean with score gradients" if is_plain and is_absorbed else None


def _may_reach_a_fill(
    reader: Reader, logits: Logits, terms: Sequence[Term], scores: Layout
) -> bool:
    """Whether the biases or the modifier can take a kept logit near a masked one."""
    depth = min((-x.value for x in terms if isinstance(x, Fill)), default=math.inf)
    if depth == math.inf:
        return False
    total = of_biases(reader, terms, scores)
    total += of_modifier(reader, logits.modifier, scores) if logits.modifier else 0
    return not total < depth / 2


def _masked_logits(terms: Sequence[Term]) -> list[Term]:
    """The first fill, and the later terms that can change what it leaves."""
    first, *rest = itertools.dropwhile(lambda x: isinstance(x, Bias), terms)
    assert isinstance(first, Fill)
    later = itertools.dropwhile(lambda x: isinstance(x, Fill) and x.value == first.value, rest)
    return [first._replace(conditions=[]), *later]


def plan_masking(
    reader: Reader, logits: Logits, probs: Probabilities, scores: Layout, subtracts_maximum: bool
) -> Masking:
    def keys(conditions: Sequence[Condition]) -> set[Any]:
        return {(reader.key(x.expr, scores), x.keeps) for x in conditions}

    terms = [*logits.terms]
    if len(terms) == 1:
        terms = [_as_fill(reader, terms[0], scores)]
    if may_be_reached := _may_reach_a_fill(reader, logits, terms, scores):
        # Added fills are exact as biases. Those of a `where` need `attend_with_fill`.
        terms = [
            x.bias if isinstance(x, Fill) and x.bias and x.value > -math.inf else x for x in terms
        ]
    fills = [term for term in terms if isinstance(term, Fill)]
    biases = [term for term in terms if isinstance(term, Bias)]
    conditions = [condition for fill in fills for condition in fill.conditions]
    band, rest, may_have_empty_rows = find_band(reader, conditions, scores)
    is_reached = may_be_reached and any(x.conditions and x.value > -math.inf for x in fills)
    masked = _masked_logits(terms) if is_reached else []
    masking = Masking(biases, band, rest, probs.conditions, masked_logits=masked)
    # Without the maximum, the exponential of a fill is 0 whatever the other logits are.
    if subtracts_maximum and not masked:
        masking.mild_fills = find_mild_fills(reader, logits, terms, scores)

    if conditions and probs.conditions and (own := keys(conditions)) <= keys(probs.conditions):
        # The mask is applied again after the softmax, as in Keras.
        dropout = [x for x in probs.conditions if not keys([x]) <= own]
        return dataclasses.replace(masking, dropout=dropout, masks_weights=True)
    # A modifier may hide a row by itself.
    may_have_empty_rows |= bool(logits.modifier) and all(x.value == -math.inf for x in fills)
    if len(masked) > 1 or not may_have_empty_rows:
        return masking
    if not subtracts_maximum:
        # A row without keys has exponentials of 0 only, and divides them by their sum.
        return dataclasses.replace(masking, empty_rows="nan")
    if empty_rows := _empty_rows(terms, logits.is_linear and not probs.conditions):
        fill = fills[0].value if fills else -math.inf
        return dataclasses.replace(masking, empty_rows=empty_rows, fill=fill)
    if all(fill.bias for fill in fills):
        # Added fills are slower as biases, but then exact in rows without keys too.
        return Masking(biases + [x.bias for x in fills if x.bias], None, [], probs.conditions)
    raise NearMiss("a row may lose all its keys, and what it then gets depends on several terms")
