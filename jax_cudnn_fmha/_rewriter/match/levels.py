"""Turns added fills into a mask that skips tiles, and is exact in rows without keys too.

Each score sinks by the fill once for every mask that hides it. Only a row's least sunk keys get
weight. So the mask keeps those, and their fills are a bias for the row, which is 0 in most rows.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, Expression, Operation, View, all_of
from jax_cudnn_fmha._rewriter.ir.graph import Value
from jax_cudnn_fmha._rewriter.ir.operations import CAST, Operator
from jax_cudnn_fmha._rewriter.match.terms import Bias, Fill

_BOOL, _INT, _FLOAT = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)


class Levels(NamedTuple):
    # How many fills hide each score.
    depth: Expression
    # The true mask, outside which a score does not count.
    visible: Expression | None
    # Each row's least depth. No jaxpr holds this value, so `emit` computes it.
    least: View
    fill: float

    @property
    def condition(self) -> Condition:
        return Condition(Operation(Operator("eq", _BOOL), self.depth, self.least))

    @property
    def bias(self) -> Bias:
        return Bias(Operation(Operator(CAST, _FLOAT), self.least), self.fill)


def levels_of(fills: Sequence[Fill], visible: Sequence[Condition], scores: Layout) -> Levels | None:
    """The levels of finite fills, if all of them add the same number that float32 holds."""
    if len({x.value for x in fills}) != 1 or not all(x.bias for x in fills):
        return None
    if fills[0].value < float(np.finfo(np.float32).min):
        return None
    masks = filter(None, (all_of(x.conditions) for x in fills))
    hidden = [Operation(Operator(CAST, _INT), Operation(Operator("not", _BOOL), x)) for x in masks]
    count = functools.reduce(functools.partial(Operation, Operator("add", _INT)), hidden)
    true_mask = all_of(visible)
    own = {*count.axes, *(true_mask.axes if true_mask else ())}
    layout = tuple((x,) for x in axes.all_axes(scores[:-1]) if x in own)
    least = Value(jax.core.ShapedArray(tuple(map(axes.size_of, layout)), _INT))
    return Levels(count, true_mask, View(least, layout), fills[0].value)
