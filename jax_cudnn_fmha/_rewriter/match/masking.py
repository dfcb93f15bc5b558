"""Turns a site's fills into masks and biases, and says what a row without keys gets."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jax_cudnn_fmha._core.problem import ABSORBING_BIAS, Config
from jax_cudnn_fmha._rewriter.ir.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, Expression, varies
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.bands import can_be_scanned, find_band, row_blocks
from jax_cudnn_fmha._rewriter.match.bounds import of_biases, of_modifier
from jax_cudnn_fmha._rewriter.match.levels import Levels, levels_of
from jax_cudnn_fmha._rewriter.match.logits import Logits
from jax_cudnn_fmha._rewriter.match.mild_fills import MildFills, find_mild_fills
from jax_cudnn_fmha._rewriter.match.probabilities import Probabilities
from jax_cudnn_fmha._rewriter.match.terms import HIDING, Bias, Fill, Term, is_lowest

# What the model gives a row without keys: "mean" is that of the values. Under an added fill, the
# scores of such a row still get gradients. "evened" is the mean too, taken by the kernels.
EmptyRows = Literal["zero", "nan", "mean", "mean with score gradients", "evened"]


class NeedsABranch(NearMiss):
    """A decoding step could be exact only with a check at run time."""

    def __init__(self) -> None:
        super().__init__(
            "with so few queries, the branch for rows whose logits are as low as a fill would "
            "cost more than fusing saves"
        )


class Use(NamedTuple):
    """What a site does with its softmax, as far as that decides how its masks are passed."""

    subtracts_maximum: bool = True
    # Whether a row's max or sum is read, and whether the model normalises the rows itself.
    has_statistics: bool = False
    is_unnormalised: bool = False
    # Whether the call is so short that a branch or a pass over K or V would cost its gain.
    is_step: bool = False
    # cuDNN skips no tiles under a run-time mask.
    skips_tiles: bool = True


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
    # The conditions after the softmax that keep or clear a whole row.
    kept_rows: Sequence[Condition] = ()
    levels: Levels | None = None

    def expressions(self) -> Iterator[Expression]:
        yield from (x.expr for x in (*self.conditions, *self.dropout))
        yield from (bias.expr for bias in self.biases)
        fills = (term for term in self.masked_logits if isinstance(term, Fill))
        yield from (x.expr for fill in fills for x in fill.conditions)
        yield from self.mild_fills.expressions() if self.mild_fills else ()
        yield from filter(None, [self.levels and self.levels.visible])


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


def _as_biases(masking: Masking, fills: Sequence[Fill]) -> Masking:
    """Added fills skip no tiles as biases, but are then exact in every row."""
    biases = masking.biases + [x.bias for x in fills if x.bias]
    return Masking(biases, None, [], masking.dropout, kept_rows=masking.kept_rows)


def _levelled(
    reader: Reader, masking: Masking, fills: Sequence[Fill], scores: Layout
) -> Masking | None:
    visible = [x for fill in fills if fill.value == -math.inf for x in fill.conditions]
    band, rest, may_have_empty_rows = find_band(reader, visible, scores)
    finite = [x for x in fills if x.value > -math.inf and x.conditions]
    if (
        masking.mild_fills
        or may_have_empty_rows
        or not (levels := levels_of(finite, visible, scores))
    ):
        return None
    biases, conditions = [*masking.biases, levels.bias], [*rest, levels.condition]
    return dataclasses.replace(
        masking, biases=biases, band=band, conditions=conditions, levels=levels
    )


def _with_empty_rows(
    reader: Reader, masking: Masking, logits: Logits, scores: Layout, use: Use
) -> Masking:
    """Completes the plan of a site in which a row may lose all its keys."""
    fills = [term for term in logits.terms if isinstance(term, Fill)]
    if masking.masks_weights and not use.has_statistics:
        return masking
    if not use.subtracts_maximum:
        # A row without keys has exponentials of 0 only, and divides them by their sum.
        return dataclasses.replace(masking, empty_rows="nan")
    is_plain = logits.is_linear and not (masking.dropout or use.is_unnormalised or use.is_step)
    if empty_rows := _empty_rows(logits.terms, is_plain):
        # Where the model divides by the sums itself, it makes its own NaN.
        is_zero = masking.masks_weights or (use.is_unnormalised and empty_rows == "nan")
        fill = fills[0].value if fills else -math.inf
        if use.is_step and empty_rows == "mean" and not is_zero:
            if masking.biases or logits.modifier:
                raise NeedsABranch
            whole = [condition for x in fills for condition in x.conditions]
            masking = dataclasses.replace(masking, band=None, conditions=whole)
            empty_rows = "evened"
        return dataclasses.replace(masking, empty_rows="zero" if is_zero else empty_rows, fill=fill)
    are_added = all(fill.bias for fill in fills)
    if not masking.masks_weights:
        is_worth_it = use.skips_tiles or not are_added
        if is_worth_it and (levelled := _levelled(reader, masking, fills, scores)):
            return levelled
        if are_added:
            return _as_biases(masking, fills)
    raise NearMiss("a row may lose all its keys, and what it then gets depends on several terms")


def _after_the_softmax(
    reader: Reader, masking: Masking, mask: Sequence[Condition], scores: Layout
) -> Masking:
    """Sorts `masking.dropout` into the mask again (as in Keras), cleared rows and true dropout."""

    def keys(conditions: Sequence[Condition]) -> set[Any]:
        return {(reader.key(x.expr, scores), x.keeps) for x in conditions}

    after = masking.dropout
    if masks_weights := bool(mask and after and (own := keys(mask)) <= keys(after)):
        after = [x for x in after if not keys([x]) <= own]
    return dataclasses.replace(
        masking,
        dropout=[x for x in after if varies(x.expr, scores[-1])],
        kept_rows=[x for x in after if not varies(x.expr, scores[-1])],
        masks_weights=masks_weights,
    )


def plan_masking(
    reader: Reader, logits: Logits, probs: Probabilities, scores: Layout, use: Use
) -> Masking:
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
    masking = _after_the_softmax(reader, masking, conditions, scores)
    # Without the maximum, the exponential of a fill is 0 whatever the other logits are.
    if use.subtracts_maximum and not masked:
        masking.mild_fills = find_mild_fills(reader, logits, terms, scores)
    are_added = all(x.bias for x in fills) and not masking.masks_weights
    if use.is_step and masking.mild_fills and are_added:
        # To see whether a score reaches an added fill would take another pass over the keys.
        return _as_biases(masking, fills)
    if use.is_step and (masked or masking.mild_fills):
        raise NeedsABranch

    # A modifier may hide a row by itself.
    may_have_empty_rows |= bool(logits.modifier) and all(x.value == -math.inf for x in fills)
    if len(masked) > 1 or not may_have_empty_rows:
        return masking
    return _with_empty_rows(
        reader, masking, dataclasses.replace(logits, terms=(*terms,)), scores, use
    )
