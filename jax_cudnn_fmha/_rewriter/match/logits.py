"""Reads what happens to the scores between the QK matmul and the softmax."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, View, varies, views
from jax_cudnn_fmha._rewriter.ir.graph import Value
from jax_cudnn_fmha._rewriter.ir.operations import jax_function
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match import terms
from jax_cudnn_fmha._rewriter.match.chains import Chain, Link
from jax_cudnn_fmha._rewriter.match.products import FLOATS, Product, Room, summands
from jax_cudnn_fmha._rewriter.match.terms import HIDING, Bias, Fill, Term


class Step(NamedTuple):
    """A link, and the scores before and after it."""

    link: Link
    before: View
    after: View


def steps_of(links: Sequence[Link], layout: Layout) -> Iterator[Step]:
    for link in links:
        before = View(link.node.inputs[link.position], layout)
        layout = axes.after(link.node, layout)
        yield Step(link, before, View(link.node.outputs[0], layout))


class Modifier(NamedTuple):
    """Elementwise work on the scores that only a `score_mod` can do, times a number."""

    expr: Expression
    # The leaf that stands for the scores.
    scores: Value
    factor: float


@dataclasses.dataclass(frozen=True)
class Logits:
    """The sum of the products, then capped, then modified, then the terms in order."""

    products: tuple[Product, ...]
    # The soft cap, which multiplies the result of tanh.
    cap: float | None = None
    modifier: Modifier | None = None
    terms: tuple[Term, ...] = ()

    @property
    def is_linear(self) -> bool:
        return self.cap is None and self.modifier is None

    @property
    def scale(self) -> float:
        """The fused call's `scale`. The call divides by the cap again before its tanh."""
        return self.products[0].scale * (self.cap or 1)

    def times(self, factor: float) -> "Logits | None":
        has_sign = self.terms or (self.cap and not self.modifier)
        if not math.isfinite(factor) or (has_sign and factor <= 0):
            return None
        result = dataclasses.replace(self, terms=tuple(x.times(factor) for x in self.terms))
        if modifier := self.modifier:
            modifier = modifier._replace(factor=modifier.factor * factor)
            return dataclasses.replace(result, modifier=modifier)
        if self.cap:
            return dataclasses.replace(result, cap=self.cap * factor)
        products = tuple(x._replace(scale=x.scale * factor) for x in self.products)
        return dataclasses.replace(result, products=products)


def _plus(reader: Reader, logits: Logits, bias: Bias, room: Room) -> Logits:
    found = summands(reader, bias, room)
    further = [x for x in found if isinstance(x, Product)]
    if any(x.may_learn_a_factor and x.is_finer_than(room.dtype) for x in further):
        raise NearMiss("a further product has float32 scores and a run-time factor of its own")
    products = *logits.products, *further
    is_open = logits.is_linear and logits.scale and all(isinstance(x, Bias) for x in logits.terms)
    if not (is_open and room.joins(products)):
        products, found = logits.products, [bias]
    biases = (x for x in found if isinstance(x, Bias))
    added = (x for bias in biases for x in terms.added(reader, bias, (room.queries, room.keys)))
    return dataclasses.replace(logits, products=products, terms=(*logits.terms, *added))


def _with_step(reader: Reader, logits: Logits, step: Step, room: Room) -> Logits | None:
    """The logits after one more step, or None if only a modifier can describe that step."""
    link, layout, name = step.link, step.before.layout, step.link.node.name
    is_bare = logits.is_linear and not logits.terms
    if step.before.dtype not in FLOATS:
        return None
    if terms.is_neutral(link):
        return logits
    if name == "neg":
        return logits.times(-1)
    if factor := terms.multiplier(reader, link, layout):
        if (number := factor.number(reader)) is not None:
            return logits.times(number)
        if not is_bare:
            return None
        if varies(factor.expr, room.keys):
            first, *others = logits.products
            if others or not factor.varies_only_along(room.of_scales):
                return None
            return Logits((first._replace(key_scales=(*first.key_scales, factor)),))
        # The kernels take a scale for each head, but not for each query.
        if varies(factor.expr, room.queries) and logits.products[0].is_finer_than(room.dtype):
            return None
        return Logits(tuple(x._replace(factors=(*x.factors, factor)) for x in logits.products))
    if name == "tanh" and is_bare:
        return dataclasses.replace(logits, cap=1.0)
    if name == "add" or (name == "sub" and link.position == 0):
        bias = Bias(terms.other_operand(reader, link, layout), 1 if name == "add" else -1)
        return _plus(reader, logits, bias, room)
    fill = terms.selection(reader, link, layout)
    return fill and dataclasses.replace(logits, terms=(*logits.terms, fill))


def _taken_apart(reader: Reader, modifier: Modifier, chain: Chain, start: View) -> Modifier:
    assert isinstance(modifier.expr, View)
    expr = reader.expression(modifier.expr, start.value)
    for view in views(expr):
        if view.value is start.value and view.axes != start.axes:
            raise NearMiss("the scores are combined with their own transpose")
        node = view.value.producer
        if node and view.value is not start.value and view.value in chain.values:
            name = jax_function(node) or node.name
            raise NearMiss(f"{name} is applied to the scores, and no score_mod can repeat it")
    return modifier._replace(expr=expr)


def _is_mild(term: Term, hides: bool) -> bool:
    return isinstance(term, Fill) and not term.value <= (HIDING if hides else -math.inf)


def _read(
    reader: Reader, first: Product, steps: Sequence[Step], chain: Chain, room: Room, forced: int
) -> tuple[Logits, list[int]]:
    """The logits, and the index of each term's step. Step `forced` must go into the modifier."""
    logits, origins = Logits((first,)), list[int]()
    for index, step in enumerate(steps):
        if not (logits.terms or logits.modifier):
            # A modifier runs before all terms, so it takes in those that come before its end.
            unmodified, start = logits, step.before
        is_plain = index != forced and chain.is_single_path(step.link)
        if changed := is_plain and _with_step(reader, logits, step, room):
            logits = changed
            origins += [index] * (len(logits.terms) - len(origins))
        else:
            # The modifier's expression is built below, once its last step is known.
            modifier, origins = Modifier(step.after, start.value, 1.0), []
            logits = dataclasses.replace(unmodified, modifier=modifier)
    if logits.modifier:
        modifier = _taken_apart(reader, logits.modifier, chain, start)
        logits = dataclasses.replace(logits, modifier=modifier)
    return logits, origins


def read_logits(
    reader: Reader,
    first: Product,
    steps: Sequence[Step],
    chain: Chain,
    room: Room,
    hides: bool = True,
) -> Logits:
    """Without `hides`, the modifier applies all finite fills, as it always does mild ones."""
    logits, origins = _read(reader, first, steps, chain, room, forced=-1)
    # Whether a fill hides a score shows only after the last multiplication.
    if mild := [i for i, term in zip(origins, logits.terms, strict=True) if _is_mild(term, hides)]:
        logits, _ = _read(reader, first, steps, chain, room, forced=mild[-1])
    return logits
