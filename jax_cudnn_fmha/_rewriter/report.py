"""What the rewriter tells its user."""

import dataclasses

import jax.numpy as jnp
from jax.extend import source_info_util

from jax_cudnn_fmha._rewriter import axes
from jax_cudnn_fmha._rewriter.matching import Match
from jax_cudnn_fmha._rewriter.softmax import Softmax


@dataclasses.dataclass(frozen=True)
class Site:
    """One softmax beside a matrix product.

    Attributes:
      source: the file, line and function of the softmax.
      shapes: those of query, key and value as the fused call gets them, or of the scores.
      recognised: what was found besides the two products and the softmax.
      reason: why it was left alone, or None if it was fused.
    """

    source: str
    shapes: str
    recognised: tuple[str, ...] = ()
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class FusionReport:
    """The sites of a function. One in a loop counts once. `print` it for a table."""

    fused: tuple[Site, ...]
    skipped: tuple[Site, ...]

    def __str__(self) -> str:
        sites = *self.fused, *self.skipped
        rows = [("", "count", "source", "shapes", "recognised, or the reason")]
        for site in dict.fromkeys(sites):
            details = site.reason or ", ".join(site.recognised) or "plain"
            outcome = "skipped" if site.reason else "fused"
            rows.append((outcome, str(sites.count(site)), site.source, site.shapes, details))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows if sites)
        return "\n".join([f"{len(self.fused)} fused, {len(self.skipped)} skipped", *lines])


def _source(softmax: Softmax) -> str:
    return source_info_util.summarize(softmax.nodes[0].equation.source_info) or "unknown"


def skipped_site(softmax: Softmax, reason: str) -> Site:
    return Site(_source(softmax), f"scores {softmax.logits.aval.str_short()}", reason=reason)


def _masks(match: Match) -> list[str]:
    masking, found = match.masking, []
    if (band := masking.band) and (band.left, band.right) != (None, None):
        name = (
            "causal" if (band.left, band.right) == (None, 0) else f"window {band.left, band.right}"
        )
        found.append(name + " from the bottom right" * band.bottom_right)
    return (
        found
        + ["constant mask"] * (masking.known is not None)
        + ["mask"] * bool(masking.conditions)
    )


def fused_site(softmax: Softmax, match: Match, dtype: object) -> Site:
    roles, logits = match.roles, match.logits
    layouts = (
        roles.of_queries(roles.features),
        *map(roles.of_keys, (roles.features, roles.value_features)),
    )
    shapes = (
        f"{name}{[*map(axes.size_of, x)]}".replace(" ", "")
        for name, x in zip("qkv", layouts, strict=True)
    )
    present = {
        "scale": logits.scale != 1 and logits.cap is None,
        "run-time scale": logits.factors,
        f"soft cap {logits.cap:g}" if logits.cap else "": logits.cap,
        "grouped heads": roles.group,
        "bias": match.masking.biases,
        **dict.fromkeys(_masks(match), True),
        "dropout": match.masking.dropout,
        f"narrowed from {match.dtype}": dtype != match.dtype,
    }
    recognised = tuple(name for name, found in present.items() if found)
    return Site(_source(softmax), f"{jnp.dtype(dtype).name} {' '.join(shapes)}", recognised)  # type: ignore[call-overload]
