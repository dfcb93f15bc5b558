"""Makes the fused call of a matched site."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._api.finite_fill import attend_with_fill, with_derivative
from jax_cudnn_fmha._api.rows import Rows, attend_rows
from jax_cudnn_fmha._core.problem import Config
from jax_cudnn_fmha._rewriter.emit import empty_rows, finite_fills, modifiers
from jax_cudnn_fmha._rewriter.emit.arrays import all_hold, total, wide
from jax_cudnn_fmha._rewriter.emit.tokens import interpolated, token_arguments
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.expressions import Read, computed
from jax_cudnn_fmha._rewriter.match.formulas import Formula
from jax_cudnn_fmha._rewriter.match.matches import Match


def _band_options(band: Config | None) -> dict[str, Any]:
    if band is None:
        return {}
    alignment = "bottom_right" if band.bottom_right else "top_left"
    return {"local_window_size": (band.left, band.right), "causal_alignment": alignment}


def _sinks(match: Match, read: Read) -> Array | None:
    if match.sinks is None:
        return None
    layout = match.roles.heads, match.sinks.columns
    sinks = wide(computed(match.sinks.expr, read, layout))
    sinks = jnp.broadcast_to(sinks, [*map(axes.size_of, layout)])
    return sinks[:, 0] if sinks.shape[1] == 1 else jax.nn.logsumexp(sinks, axis=1)


def _mask(match: Match, read: Read) -> Any:
    mask = match.options.mask
    if mask is None or isinstance(mask, Formula):
        return None
    return mask if isinstance(mask, np.ndarray) else computed(mask, read, match.roles.scores)


def _with_levels(match: Match, read: Read) -> Read:
    """Lets `read` give each row's least count of added fills."""
    if (levels := match.masking.levels) is None:
        return read
    layout = *levels.least.layout, match.roles.keys
    count = computed(levels.depth, read, layout)
    if levels.visible:
        count = jnp.where(computed(levels.visible, read, layout), count, jnp.iinfo(count.dtype).max)
    least = count.min(axis=-1)
    return lambda value: least if value is levels.least.value else read(value)


def _arguments(match: Match, read: Read) -> dict[str, Any]:
    """The keyword arguments of `dot_product_attention` for this site."""
    scores, statistics, settings = match.roles.scores, match.statistics, match.settings
    biases = [finite_fills.bias_array(x, read, scores) for x in match.options.biases]
    lengths = (computed(x, read, match.roles.batch) for x in match.lengths)
    return {
        **token_arguments(match, read),
        **_band_options(match.masking.band),
        **dict(zip(("query_seq_lengths", "key_value_seq_lengths"), lengths, strict=False)),
        "bias": total(biases) if biases else None,
        "mask": _mask(match, read),
        "mask_mod": modifiers.mask_mod(match.options, read, scores),
        "score_mod": modifiers.score_mod(match.options, read, scores),
        "sinks": _sinks(match, read),
        "logits_soft_cap": match.logits.cap,
        "dropout_mask": all_hold(match.masking.dropout, read, scores),
        "dropout_rate": match.dropout_rate,
        "return_residual": bool(match.residual or (statistics and statistics.total)),
        "return_max_logits": bool(statistics and statistics.maxima),
        "precision": match.precision,
        "implementation": settings.implementation,
        "accurate_grad": settings.accurate_grad,
        "deterministic_grad": settings.deterministic_grad,
        "checkpoint_name": settings.checkpoint_name,
    }


def _attend(match: Match, read: Read, arguments: dict[str, Any]) -> Rows:
    masking, sinks, empty = match.masking, arguments["sinks"], None
    # Only the logsumexp shows which rows a modifier hides entirely.
    needs_lse = (arguments["mask_mod"] or arguments["score_mod"]) and masking.empty_rows != "zero"
    if fill := finite_fills.reachable_fill(match, arguments, read):
        rows, is_low, lse = attend_with_fill(arguments, fill)
        if not masking.masked_logits:
            empty = empty_rows.without_keys(masking, sinks, lse) & ~is_low
    elif masking.empty_rows == "evened":
        rows = empty_rows.attend_evened(match, arguments)
    elif needs_lse or match.statistics or match.residual or match.dtypes.keeps_8_bits:
        rows, lse = attend_rows(arguments)
        empty = empty_rows.without_keys(masking, sinks, lse)
    else:
        rows = Rows(dot_product_attention(**arguments))
    rows = empty_rows.filled(match, arguments, rows, empty)
    if match.statistics and match.statistics.has_derivative:
        assert rows.largest is not None
        fill = fill or finite_fills.distant_fill(match)
        return rows._replace(largest=with_derivative(rows.largest, arguments, fill))
    return rows


def fused(match: Match, read: Read) -> tuple[Rows, dict[str, Any]]:
    """The site's rows, with the model's heads, and the arguments of the call that gave them."""
    read = _with_levels(match, read)
    arguments = _arguments(match, read)
    rows = _attend(match, read, arguments)
    return jax.tree.map(interpolated, rows) if match.dtypes.pairs_heads else rows, arguments
