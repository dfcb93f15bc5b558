"""Turns a site's fills into options of the fused call, and says what a row without keys gets."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jax_cudnn_fmha._api.constant_masks import simplify_mask
from jax_cudnn_fmha._api.options import simplest_band
from jax_cudnn_fmha._core.problem import ABSORBING_BIAS, Config, Operands
from jax_cudnn_fmha._rewriter import axes
from jax_cudnn_fmha._rewriter.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.expressions import Condition, Expression, Reader, is_constant
from jax_cudnn_fmha._rewriter.steps import HIDING, Bias, Fill, Logits, Weights

# Added fills leave the scores their gradient, although the row averages the values all the same.
EmptyRows = Literal["zero", "nan", "mean", "mean with score gradients"]


@dataclasses.dataclass
class Masking:
    biases: list[Bias]
    # The masks that are known now, as a band if they are one, or else as an array.
    band: Config | None
    known: np.ndarray | None
    conditions: list[Condition]
    dropout: list[Condition]
    empty_rows: EmptyRows
    # If a bias may push the kept logits as low as the masked ones: the terms that give those.
    masked_logits: Sequence[Bias | Fill] = ()
    masks_weights: bool = False

    def expressions(self) -> Iterator[Expression]:
        yield from (x.expr for x in (*self.conditions, *self.dropout))
        yield from (bias.expr for bias in self.biases)
        fills = (term for term in self.masked_logits if isinstance(term, Fill))
        yield from (x.expr for fill in fills for x in fill.conditions)


def _as_band(mask: np.ndarray, scores: Layout) -> Config | None:
    t, s = map(axes.size_of, scores[-2:])
    rows, keys = (jax.ShapeDtypeStruct((*mask.shape[:-3], n, 1, 1), bool) for n in (t, s))
    shapes: Any = rows, keys, keys, None, mask
    config, operands = simplify_mask(mask, Config(1.0), Operands(*shapes))
    if operands.mask is None and operands.q_segments is None:
        return simplest_band(config, operands)
    return None


def _known(
    reader: Reader, conditions: Sequence[Condition], scores: Layout
) -> tuple[Config | None, np.ndarray | None, bool]:
    """A band or an array, and whether it leaves a row without keys."""

    def compute() -> Any:
        masks = (reader.array(x.expr, scores) == x.keeps for x in conditions)
        mask = functools.reduce(np.logical_and, masks, np.ones([1] * len(scores), bool))
        for axis in range(mask.ndim - 2):
            first = mask.take([0], axis)
            mask = first if (mask == first).all() else mask
        band = _as_band(mask, scores)
        return band, None if band else mask, not mask.any(axis=-1).all()

    keys = tuple((reader.key(x.expr, scores), x.keeps) for x in conditions)
    return reader.constants.once((keys, tuple(map(axes.size_of, scores))), compute)


def _constant_fill(reader: Reader, term: Bias | Fill, scores: Layout) -> tuple[Any, ...] | None:
    """For a constant bias of zeros and one huge negative number: its band, if any, and its mask."""
    if not (isinstance(term, Bias) and is_constant(term.expr)):
        return None

    def compute() -> Any:
        bias = reader.array(term.expr, scores)
        levels = [float(x) * term.factor for x in np.unique(bias[bias != 0].astype(np.float64))]
        keep = bias == 0
        is_mask = len(levels) == 1 and levels[0] <= HIDING and keep.any(axis=-1).all()
        return (_as_band(keep, scores), keep) if is_mask else None

    key = "fill", reader.key(term.expr, scores), term.factor, tuple(map(axes.size_of, scores))
    return reader.constants.once(key, compute)


def _empty_rows(terms: Sequence[Bias | Fill], has_cap_or_dropout: bool) -> EmptyRows | None:
    """None if fused attention cannot give such a row what the site gives it."""
    fills = [term for term in terms if isinstance(term, Fill)]
    if all(fill.value == -math.inf for fill in fills):
        return "nan"
    if all(fill.bias is None for fill in fills):
        last = terms[-len(fills) :]
        alike = all(isinstance(x, Fill) and x.value == fills[0].value for x in last)
        return "mean" if alike else None
    is_plain = len(terms) == 1 and not has_cap_or_dropout
    return "mean with score gradients" if is_plain and fills[0].value <= -ABSORBING_BIAS else None


def _largest(reader: Reader, bias: Bias, scores: Layout) -> float:
    """A bound on its magnitude."""
    if decided := reader.two_values(bias.expr):
        return max(map(abs, decided[1:])) * abs(bias.factor)
    if not is_constant(bias.expr):
        return math.inf
    return float(np.abs(reader.array(bias.expr, scores)).max()) * abs(bias.factor)


def _may_reach_a_fill(reader: Reader, terms: Sequence[Bias | Fill], scores: Layout) -> bool:
    """Whether the biases can take a kept logit near a masked one."""
    depth = min((-x.value for x in terms if isinstance(x, Fill)), default=math.inf)
    biases = (x for x in terms if isinstance(x, Bias))
    return depth < math.inf and not sum(_largest(reader, x, scores) for x in biases) < depth / 2


def _masked_logits(terms: Sequence[Bias | Fill]) -> list[Bias | Fill]:
    """The first fill, and the later terms that can change what it leaves."""
    first, *rest = itertools.dropwhile(lambda x: isinstance(x, Bias), terms)
    assert isinstance(first, Fill)
    later = itertools.dropwhile(lambda x: isinstance(x, Fill) and x.value == first.value, rest)
    return [first._replace(conditions=[]), *later]


def plan_masking(reader: Reader, logits: Logits, weights: Weights, scores: Layout) -> Masking:
    def keys(conditions: Sequence[Condition]) -> set[Any]:
        return {(reader.key(x.expr, scores), x.keeps) for x in conditions}

    terms = logits.terms
    if mild := [x.value for x in terms if isinstance(x, Fill) and not x.value <= HIDING]:
        raise NearMiss(f"a `where` fills scores with {mild[0]:g}, which does not hide them")
    if may_be_reached := _may_reach_a_fill(reader, terms, scores):
        # Added fills are exact as biases. Those of a `where` need `attend_with_fill`.
        terms = [
            x.bias if isinstance(x, Fill) and x.bias and x.value > -math.inf else x for x in terms
        ]
    fills = [term for term in terms if isinstance(term, Fill)]
    biases = [term for term in terms if isinstance(term, Bias)]
    conditions = [condition for fill in fills for condition in fill.conditions]
    constant = [x for x in conditions if is_constant(x.expr)]
    run_time = [x for x in conditions if not is_constant(x.expr)]
    band, known, has_empty_rows = _known(reader, constant, scores)
    is_reached = may_be_reached and any(x.conditions and x.value > -math.inf for x in fills)
    masked = _masked_logits(terms) if is_reached else []

    if len(terms) == 1 and (found := _constant_fill(reader, terms[0], scores)):
        return Masking([], found[0], None if found[0] else found[1], [], weights.conditions, "zero")
    if conditions and keys(conditions) <= keys(weights.conditions):
        # The mask is applied again after the softmax, as in Keras.
        dropout = [x for x in weights.conditions if not keys([x]) <= keys(conditions)]
        return Masking(biases, band, known, run_time, dropout, "zero", masked, masks_weights=True)
    if len(masked) > 1 or not (has_empty_rows or run_time):
        return Masking(biases, band, known, run_time, weights.conditions, "zero", masked)
    if empty_rows := _empty_rows(terms, logits.cap is not None or bool(weights.conditions)):
        return Masking(biases, band, known, run_time, weights.conditions, empty_rows, masked)
    if all(fill.bias for fill in fills):
        # As a bias they are slower, but the same in every row.
        biases += [fill.bias for fill in fills if fill.bias]
        return Masking(biases, None, None, [], weights.conditions, "zero")
    raise NearMiss("a row may lose all its keys, and what it then gets depends on several terms")
