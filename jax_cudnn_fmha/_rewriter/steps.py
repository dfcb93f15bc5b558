"""Reads what the nodes before and after the softmax do to the scores."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._rewriter import axes
from jax_cudnn_fmha._rewriter.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.chains import Link
from jax_cudnn_fmha._rewriter.expressions import (
    Condition,
    Expression,
    Reader,
    View,
    dtype_of,
    expression,
)

# A score this low gets no weight beside an ordinary one.
HIDING = -1e4


class Factor(NamedTuple):
    expr: Expression
    divides: bool


class Bias(NamedTuple):
    expr: Expression
    factor: float


class Fill(NamedTuple):
    """Where the conditions fail, the scores are replaced by the value, or it is added to them."""

    conditions: list[Condition]
    value: float
    # If it is added: the same as a bias.
    bias: Bias | None = None
    # The part of the value that comes from later multiplications.
    factor: float = 1.0


@dataclasses.dataclass
class Logits:
    """The product times the factors and the scale, then capped, then the terms in order."""

    factors: list[Factor] = dataclasses.field(default_factory=list)
    scale: float = 1.0
    # What multiplies the result of tanh.
    cap: float | None = None
    terms: list[Bias | Fill] = dataclasses.field(default_factory=list)

    def multiply(self, factor: float) -> None:
        if not (math.isfinite(factor) and (factor > 0 or not (self.terms or self.cap))):
            raise NearMiss(f"the scores are multiplied by {factor}")
        if self.cap is None:
            self.scale *= factor
        else:
            self.cap *= factor

        def scaled(bias: Bias) -> Bias:
            return bias._replace(factor=bias.factor * factor)

        self.terms = [
            scaled(x)
            if isinstance(x, Bias)
            else Fill(x.conditions, x.value * factor, x.bias and scaled(x.bias), x.factor * factor)
            for x in self.terms
        ]


@dataclasses.dataclass
class Weights:
    """The probabilities times a number and the factors, and 0 where a condition fails."""

    scale: float = 1.0
    factors: list[Factor] = dataclasses.field(default_factory=list)
    conditions: list[Condition] = dataclasses.field(default_factory=list)


def _operand(link: Link, position: int, layout: Layout) -> Expression:
    value = link.node.inputs[position]
    return expression(View(value, axes.of_operand(value.shape, layout)))


def _is_neutral(link: Link) -> bool:
    node = link.node
    is_cast = node.name == "convert_element_type" and node.params["new_dtype"].itemsize >= 2
    return node.name == "name" or (is_cast and is_float(node.params["new_dtype"]))


def _multiplier(link: Link, layout: Layout) -> Factor | None:
    if link.node.name == "mul" or (link.node.name == "div" and link.position == 0):
        return Factor(_operand(link, 1 - link.position, layout), link.node.name == "div")
    return None


def _number(factor: Factor, value: float) -> float:
    return (1 / value if value else math.inf) if factor.divides else value


def _selection(reader: Reader, link: Link, layout: Layout) -> tuple[list[Condition], float] | None:
    """The conditions that keep a score, and the constant that replaces it otherwise."""
    if link.node.name != "select_n" or len(link.node.inputs) != 3:
        return None
    condition, other = _operand(link, 0, layout), _operand(link, 3 - link.position, layout)
    if (fill := reader.scalar(other)) is None or dtype_of(condition) != np.bool_:
        raise NearMiss("a `where` replaces scores by something other than a constant")
    return reader.conditions(condition, keeps=link.position == 2), fill


def _added(reader: Reader, bias: Bias) -> Bias | Fill:
    if decided := reader.two_values(bias.expr):
        condition, *values = decided
        low, high = sorted(value * bias.factor for value in values)
        if high == 0 and low <= HIDING:
            return Fill(reader.conditions(condition, keeps=values[1] == 0), low, bias)
    return bias


def read_logits(reader: Reader, links: Sequence[Link], layout: Layout) -> tuple[Logits, Layout]:
    logits = Logits()
    for link in links:
        name = link.node.name
        if axes.only_moves(link.node):
            layout = axes.after(link.node, layout)
        elif _is_neutral(link):
            continue
        elif factor := _multiplier(link, layout):
            if (value := reader.scalar(factor.expr)) is not None:
                logits.multiply(_number(factor, value))
            elif logits.terms or logits.cap:
                raise NearMiss("a run-time factor follows a cap, bias or mask")
            else:
                logits.factors.append(factor)
        elif name == "tanh" and not (logits.terms or logits.cap):
            logits.cap = 1.0
        elif name == "add" or (name == "sub" and link.position == 0):
            bias = Bias(_operand(link, 1 - link.position, layout), 1 if name == "add" else -1)
            logits.terms.append(_added(reader, bias))
        elif selection := _selection(reader, link, layout):
            logits.terms.append(Fill(*selection))
        else:
            raise NearMiss(f"{name} is applied to the scores{' after a mask' * bool(logits.terms)}")
    return logits, layout


def read_weights(reader: Reader, links: Sequence[Link], layout: Layout) -> tuple[Weights, Layout]:
    weights = Weights()
    for link in links:
        if axes.only_moves(link.node):
            layout = axes.after(link.node, layout)
        elif _is_neutral(link):
            continue
        elif factor := _multiplier(link, layout):
            decided = None if factor.divides else reader.two_values(factor.expr)
            if (value := reader.scalar(factor.expr)) is not None:
                weights.scale *= _number(factor, value)
            elif decided and 0 in decided[1:]:
                weights.scale *= sum(decided[1:])
                weights.conditions += reader.conditions(decided[0], keeps=decided[1] == 0)
            else:
                weights.factors.append(factor)
        elif link.node.name == "dot_general" and not axes.free_dimensions(
            link.node, 1 - link.position
        ):
            other, layout = axes.through_product(link.node, link.position, layout)
            weights.factors.append(Factor(View(link.node.inputs[1 - link.position], other), False))
        elif (selection := _selection(reader, link, layout)) and selection[1] == 0:
            weights.conditions += selection[0]
        else:
            raise NearMiss(f"{link.node.name} is applied to the probabilities")
    return weights, layout
