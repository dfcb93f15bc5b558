"""Reads what happens to the probabilities between the softmax and the PV matmul."""

import dataclasses
from collections.abc import Sequence

from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, View
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.chains import Link
from jax_cudnn_fmha._rewriter.match.terms import Factor, is_neutral, multiplier, selection


@dataclasses.dataclass
class Probabilities:
    """The probabilities times a number and the factors, and 0 where a condition fails."""

    scale: float = 1.0
    factors: list[Factor] = dataclasses.field(default_factory=list)
    conditions: list[Condition] = dataclasses.field(default_factory=list)


def read_probabilities(
    reader: Reader, links: Sequence[Link], layout: Layout
) -> tuple[Probabilities, Layout]:
    probs = Probabilities()
    for link in links:
        node, other = link.node, 1 - link.position
        if is_neutral(link):
            layout = axes.after(node, layout)
        elif factor := multiplier(reader, link, layout):
            decided = None if factor.divides else reader.two_values(factor.expr)
            if (number := factor.number(reader)) is not None:
                probs.scale *= number
            elif decided and 0 in decided[1:]:
                probs.scale *= sum(decided[1:])
                probs.conditions += reader.conditions(decided[0], keeps=decided[1] == 0)
            else:
                probs.factors.append(factor)
        elif node.name == "dot_general" and not axes.free_dimensions(node, other):
            own, layout = axes.through_product(node, link.position, layout)
            probs.factors.append(Factor(View(node.inputs[other], own), False))
        elif (fill := selection(reader, link, layout)) and fill.value == 0:
            probs.conditions += fill.conditions
        else:
            raise NearMiss(f"{node.name} is applied to the probabilities")
    return probs, layout
