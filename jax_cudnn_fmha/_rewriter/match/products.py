"""A site's QK products. A sum of several is one product over all their features."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Group, Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, Operation, View, unmoved, varies
from jax_cudnn_fmha._rewriter.ir.graph import Node
from jax_cudnn_fmha._rewriter.ir.operations import CAST
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.terms import Bias, Factor

FLOATS = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64
# The most operations that are searched between a further product and its addition to the scores.
_DEEPEST = 6


class Product(NamedTuple):
    """One QK matmul, times the number `scale` and times each of the factors."""

    node: Node
    query: View
    key: View
    features: Group
    scale: float
    factors: tuple[Factor, ...] = ()
    # The scales of 8-bit keys, which may differ from key to key.
    key_scales: tuple[Factor, ...] = ()

    @property
    def may_learn_a_factor(self) -> bool:
        """A run-time factor's gradient mostly cancels, so a rounded dQ or dS is too coarse."""
        return not all(x.expr.is_constant for x in self.factors)

    def is_finer_than(self, dtype: Any) -> bool:
        """Whether the scores have digits that scaling a query of this dtype would round away."""
        return dtype.itemsize == 2 and self.node.outputs[0].aval.dtype.itemsize > 2

    def ratio_to(self, first: "Product") -> float:
        return 1 if self.scale == first.scale else self.scale / first.scale

    def needs_remainder(self, first: "Product", dtype: Any) -> bool:
        """Whether the query needs two 16-bit terms, to hold its factors and its scale's ratio."""
        is_power_of_two = abs(math.frexp(self.ratio_to(first))[0]) == 0.5
        return self.is_finer_than(dtype) and (bool(self.factors) or not is_power_of_two)


def _widens(node: Node) -> bool:
    if node.name != CAST:
        return False
    narrow, wide = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return narrow in (jnp.bfloat16, jnp.float16) and wide == jnp.float32


def source(view: View) -> View:
    """Q, K or V as it was before any repetition of heads, and any cast up from 16 bits."""
    return unmoved(view, _widens)


def _scaled_source(reader: Reader, view: View) -> tuple[View, float]:
    """As `source`, but also through a constant scale after the cast, which it returns too."""
    view = source(view)
    node = view.value.producer
    if node and node.name in ("mul", "div") and node.inputs[0].shape == view.value.shape:
        inner, other = source(View(node.inputs[0], view.layout)), node.inputs[1]
        factor = None if other.shape else reader.scalar(View(other, ()))
        if factor and inner.dtype != view.dtype:
            return inner, factor if node.name == "mul" else 1 / factor
    return view, 1.0


def product_of(reader: Reader, node: Node, sides: tuple[Layout, Layout], key_side: int) -> Product:
    (query, q_scale), (key, k_scale) = (
        _scaled_source(reader, View(node.inputs[s], sides[s])) for s in (1 - key_side, key_side)
    )
    features = axes.at(sides[0], node.params["dimension_numbers"][0][0])
    return Product(node, query, key, features, q_scale * k_scale)


class Room(NamedTuple):
    """The axes, dtype and head size that a further product must fit to join a site's first."""

    queries: Group
    keys: Group
    dtype: Any
    # The largest joined head size at which the site loses none of the kernels that serve it now.
    widest: int
    # Set if the first product's keys have 8 bits: the axes along which their scales may vary.
    of_scales: Group | None = None

    def holds(self, operand: View) -> bool:
        is_narrower = operand.dtype in FLOATS and operand.dtype.itemsize < self.dtype.itemsize
        return is_narrower or operand.dtype == self.dtype

    def joins(self, products: Sequence[Product]) -> bool:
        """Whether the products can become one, with their features concatenated."""
        split = [x for x in products if x.needs_remainder(products[0], self.dtype)]
        head_size = sum(axes.size_of(x.features) for x in (*products, *split))
        return head_size <= self.widest and not any(x.may_learn_a_factor for x in split)


def _further_product(reader: Reader, view: View, room: Room) -> Product | None:
    node = view.value.producer
    if not (node and node.name == "dot_general" and varies(view, room.queries, room.keys)):
        return None
    if view.dtype not in FLOATS or any(0 in x.shape for x in node.inputs):
        return None
    sides = axes.before_product(node, view.layout)
    for key_side in 1, 0:
        query, key = (View(node.inputs[s], sides[s]) for s in (1 - key_side, key_side))
        if not (varies(query, room.keys) or varies(key, room.queries)):
            found = product_of(reader, node, sides, key_side)
            return found if room.holds(found.query) and room.holds(found.key) else None
    return None


def _scaled(reader: Reader, expr: Operation, room: Room, depth: int) -> list[Product | Bias] | None:
    for position in (0, 1) if expr.name == "mul" else (0,):
        factor = Factor(expr.arguments[1 - position], expr.name == "div")
        if varies(factor.expr, room.keys):
            continue
        number = factor.number(reader)
        if number is not None and math.isfinite(number):
            return summands(reader, Bias(expr.arguments[position], number), room, depth)
        inner = summands(reader, Bias(expr.arguments[position], 1), room, depth)
        products = [x for x in inner if isinstance(x, Product)]
        if len(products) == len(inner):
            return [x._replace(factors=(*x.factors, factor)) for x in products]
    return None


def summands(reader: Reader, bias: Bias, room: Room, depth: int = _DEEPEST) -> list[Product | Bias]:
    """Splits a bias into further QK products and other biases. Without products, it stays whole."""
    expr, found = bias.expr, list[Product | Bias]()

    def inner(part: Expression, sign: int = 1) -> list[Product | Bias]:
        return summands(reader, Bias(part, sign), room, depth - 1)

    if isinstance(expr, View):
        found += filter(None, [_further_product(reader, expr, room)])
    elif depth and expr.dtype in FLOATS:
        if expr.name in ("add", "sub"):
            left, right = expr.arguments
            found = inner(left) + inner(right, 1 if expr.name == "add" else -1)
        elif expr.name in ("neg", CAST):
            found = inner(expr.arguments[0], -1 if expr.name == "neg" else 1)
        elif expr.name in ("mul", "div"):
            found = _scaled(reader, expr, room, depth - 1) or []
    if not any(isinstance(x, Product) for x in found):
        return [bias]
    return [
        x.times(bias.factor) if isinstance(x, Bias) else x._replace(scale=x.scale * bias.factor)
        for x in found
    ]
