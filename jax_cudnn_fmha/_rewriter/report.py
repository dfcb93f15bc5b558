"""What the rewriter tells its user."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax.extend import source_info_util

from jax_cudnn_fmha._api.explain import Explanation, explain
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Axis
from jax_cudnn_fmha._rewriter.match.caches import in_order
from jax_cudnn_fmha._rewriter.match.cudnn_calls import KERNEL, is_cudnn_call
from jax_cudnn_fmha._rewriter.match.masking import Masking
from jax_cudnn_fmha._rewriter.match.matches import Match
from jax_cudnn_fmha._rewriter.match.search import Finding, Outcomes, Plan


@dataclasses.dataclass(frozen=True)
class Site:
    """One softmax beside a matrix product, or one call of JAX's cuDNN attention.

    Attributes:
      source: the file, line and function of the softmax.
      shapes: those of query, key and value as the fused call gets them, or of the scores.
      recognised: what was found besides the two products and the softmax.
      reason: why it was left alone, or None if it was fused.
      passed: how that reaches the fused call, such as a mask as a band, a rule or an array.
    """

    source: str
    shapes: str
    recognised: tuple[str, ...] = ()
    reason: str | None = None
    passed: tuple[str, ...] = ()
    _call: Mapping[str, Any] | None = dataclasses.field(
        default=None, init=False, repr=False, compare=False
    )

    def explain(self, gpu: str | None = None) -> Explanation:
        """How the site's fused call would run here, or with `gpu="sm80"` or the like, there."""
        if self._call is None:
            cause = self.reason or "the function's results do not depend on it"
            raise ValueError(f"the site at {self.source} has no fused call to explain: {cause}.")
        return explain(**self._call, gpu=gpu)


@dataclasses.dataclass(frozen=True)
class FusionReport:
    """The sites of a function. One in a loop counts once. `print` it for a table."""

    fused: tuple[Site, ...]
    skipped: tuple[Site, ...]

    def __str__(self) -> str:
        sites = *self.fused, *self.skipped
        rows = [("", "count", "source", "shapes", "passed", "recognised, or the reason")]
        for site in dict.fromkeys(sites):
            details = site.reason or ", ".join(site.recognised) or "plain"
            outcome = "skipped" if site.reason else "fused"
            count, passed = str(sites.count(site)), ", ".join(site.passed)
            rows.append((outcome, count, site.source, site.shapes, passed, details))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows if sites)
        return "\n".join([f"{len(self.fused)} fused, {len(self.skipped)} skipped", *lines])


def _masks(masking: Masking) -> list[str]:
    found = []
    if (band := masking.band) and (sides := (band.left, band.right)) != (None, None):
        name = "causal" if sides == (None, 0) else f"window {sides}"
        found.append(name + " from the bottom right" * band.bottom_right)
    kinds = {x.expr.is_constant for x in masking.conditions}
    return found + ["constant mask"] * (True in kinds) + ["mask"] * (False in kinds)


def _shapes(match: Match) -> str:
    roles, logits = match.roles, match.logits
    features = (Axis(sum(axes.size_of(x.features) for x in logits.products)),)
    order = in_order(roles, match.kv_layout)
    layouts = roles.of_queries(features), (*order, features), (*order, match.value_features)
    shapes = (
        f"{name}{[*map(axes.size_of, x)]}".replace(" ", "")
        for name, x in zip("qkv", layouts, strict=True)
    )
    return f"{match.dtypes.fused} {' '.join(shapes)}"


def _recognised(match: Match) -> tuple[str, ...]:
    logits, statistics, dtypes = match.logits, match.statistics, match.dtypes
    present = {
        f"sum of {len(logits.products)} products": len(logits.products) > 1,
        "scale": logits.scale != 1 and logits.cap is None,
        "run-time scale": any(x.factors for x in logits.products),
        f"soft cap {logits.cap or 0:g}": logits.cap,
        "score_mod": logits.modifier,
        "grouped heads": match.model_roles.group,
        "bias": len(match.masking.biases) > bool(match.masking.levels),
        **dict.fromkeys(_masks(match.masking), True),
        "lengths": match.lengths,
        "sinks": match.sinks or (statistics and statistics.sinks),
        "dropout": match.masking.dropout,
        "cleared rows": match.masking.kept_rows,
        "late division": match.divides_late,
        "row maxima": statistics and statistics.maxima,
        "row sums": match.residual or (statistics and statistics.total),
        "cache scales": match.value_scales or logits.products[0].key_scales,
        f"narrowed from {dtypes.own}": dtypes.fused != dtypes.own and not dtypes.pairs_heads,
    }
    return tuple(name for name, found in present.items() if found)


def _passed(match: Match, call: Mapping[str, Any]) -> tuple[str, ...]:
    def array(name: str) -> str:
        return f"{name} as an array " + str([*getattr(call[name], "shape", ())]).replace(" ", "")

    dtypes, given = match.dtypes, (match.logits.products[0].key.dtype, match.value.dtype)
    narrowest = min(given, key=lambda x: x.itemsize)
    present = {
        "mask as a band": any(x is not None for x in call.get("local_window_size", ())),
        "mask as a rule": call["mask_mod"],
        array("mask"): call["mask"] is not None,
        "bias as a rule": match.options.added,
        array("bias"): call["bias"] is not None,
        f"kv_layout {match.kv_layout}": "kv_layout" in call,
        f"cache in {narrowest}": dtypes.keeps_8_bits,
        f"widened from {narrowest}": narrowest.itemsize < call["key"].dtype.itemsize,
        f"{dtypes.own} query as two heads": dtypes.pairs_heads,
        "accurate_grad": call["accurate_grad"],
    }
    return tuple(name for name, found in present.items() if found)


def _site(finding: Finding, outcomes: Outcomes) -> Site:
    node, logits, match, reason = finding
    source = source_info_util.summarize(node.equation.source_info) or "unknown"
    if match is None:
        name = "query" if is_cudnn_call(node) or node.name == KERNEL else "scores"
        return Site(source, f"{name} {logits.aval.str_short()}", reason=reason)
    if reason := reason or outcomes.failures.get(match):
        return Site(source, _shapes(match), reason=reason)
    call = outcomes.calls.get(match)
    site = Site(
        source, _shapes(match), _recognised(match), None, _passed(match, call) if call else ()
    )
    object.__setattr__(site, "_call", call)
    return site


def report_of(plan: Plan, outcomes: Outcomes) -> FusionReport:
    sites = [_site(x, outcomes) for x in plan.findings]
    fused = tuple(x for x in sites if not x.reason)
    return FusionReport(fused, tuple(x for x in sites if x.reason))
