"""The user's options, and all that `emit` needs to know of a matched site."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_cudnn_fmha._api.attention import DEFAULTS
from jax_cudnn_fmha._api.layouts import DENSE
from jax_cudnn_fmha._core.problem import Implementation
from jax_cudnn_fmha._rewriter.ir.axes import Group
from jax_cudnn_fmha._rewriter.ir.expressions import Expression, View, views
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value
from jax_cudnn_fmha._rewriter.match.logits import Logits
from jax_cudnn_fmha._rewriter.match.masking import Masking
from jax_cudnn_fmha._rewriter.match.options import Options
from jax_cudnn_fmha._rewriter.match.probabilities import Probabilities
from jax_cudnn_fmha._rewriter.match.roles import Roles
from jax_cudnn_fmha._rewriter.match.statistics import Sinks, Statistics
from jax_cudnn_fmha._rewriter.match.terms import Factor


class Settings(NamedTuple):
    compute_dtype: Any = None
    implementation: Implementation = None
    accurate_grad: bool = False
    deterministic_grad: bool = False
    checkpoint_name: str = str(DEFAULTS["checkpoint_name"])


class Dtypes(NamedTuple):
    # The dtype in which the model attends, and that of the fused call's query.
    own: Any
    fused: Any
    # Whether K and V are passed in 8 bits, with their scales.
    keeps_8_bits: bool = False
    # Whether a float32 query meets a 16-bit cache as two query heads of 16 bits.
    pairs_heads: bool = False


@dataclasses.dataclass(eq=False)
class Match:
    # The axes of the fused call.
    roles: Roles
    logits: Logits
    probs: Probabilities
    masking: Masking
    options: Options
    value: View
    value_features: Group
    # The result of PV, or that of a late division.
    result: View
    dtypes: Dtypes
    settings: Settings
    # The highest precision that any of the site's matmuls asks for.
    precision: str = "highest"
    sinks: Sinks | None = None
    statistics: Statistics | None = None
    divides_late: bool = False
    value_scales: tuple[Factor, ...] = ()
    kv_layout: str = DENSE
    # For a call of cuDNN: the lengths of queries and keys, and the logsumexp that it returns.
    lengths: tuple[View, ...] = ()
    residual: View | None = None

    @property
    def model_roles(self) -> Roles:
        """The roles without the axis that pairs heads."""
        roles = self.roles
        return roles._replace(group=roles.group[:-1]) if self.dtypes.pairs_heads else roles

    @property
    def dropout_rate(self) -> float:
        """If it is not 0, the fused call multiplies by `probs.scale`."""
        scale = self.probs.scale
        return 1 - 1 / scale if self.masking.dropout and 1 <= scale < 1e6 else 0.0

    @property
    def nodes(self) -> list[Node]:
        """The nodes whose results come from the fused call."""
        assert self.result.value.producer is not None
        return [*(self.statistics.nodes if self.statistics else ()), self.result.value.producer]

    def _of_the_call(self) -> Iterator[Expression]:
        for product in self.logits.products:
            yield from (product.query, product.key)
            yield from (x.expr for x in (*product.factors, *product.key_scales))
        yield from (self.value, *self.lengths, *(x.expr for x in self.value_scales))
        yield from self.masking.expressions()
        if self.options.modifier:
            yield from self.options.modifier[0].tables
        if self.sinks:
            yield self.sinks.expr

    def _after_the_call(self, node: Node) -> Iterator[Expression]:
        if found := self.statistics:
            maximum = found.maxima.get(node)
            if found.sinks and (maximum is None or maximum.has_sinks):
                yield found.sinks.expr
            if found.shift and maximum is None:
                yield found.shift
        if node is self.result.value.producer:
            yield from (x.expr for x in self.probs.factors)
            yield from (x.expr for x in self.masking.kept_rows)

    def inputs(self, node: Node | None = None) -> list[Value]:
        """What the fused call reads, and what else it takes to replace one of the `nodes`."""
        exprs = *self._of_the_call(), *(self._after_the_call(node) if node else ())
        made_up = self.masking.levels and self.masking.levels.least.value
        return [x.value for expr in exprs for x in views(expr) if x.value is not made_up]
