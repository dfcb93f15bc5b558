"""Describes a mild fill to `attend_with_fill`, with a bound on each row's masked logits.

For an added fill, the bound reads the norms of queries and keys. Nothing of T x S is built.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.finite_fill import FiniteFill, adding
from jax_cudnn_fmha._core.problem import Operands, stats_dtype
from jax_cudnn_fmha._core.visibility import indices, visible
from jax_cudnn_fmha._rewriter.emit.empty_rows import for_each_head, with_constant_scale
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Read, applied, computed, views
from jax_cudnn_fmha._rewriter.match.bounds import ORDINARY_SCORE
from jax_cudnn_fmha._rewriter.match.masking import Masking
from jax_cudnn_fmha._rewriter.match.mild_fills import MaskedFill, MildFills
from jax_cudnn_fmha._rewriter.match.terms import Bias


def _score_bound(operands: Operands, scale: float, cap: float | None) -> Array:
    """[..., T, N]: no score of the row is larger, masked or not, by Cauchy-Schwarz."""
    qk = lax.stop_gradient((operands.query, operands.key))
    queries, keys = (jnp.square(x.astype(stats_dtype(operands))).sum(axis=-1) for x in qk)
    longest = for_each_head(keys.max(axis=-2, keepdims=True), operands.sizes.n, axis=-1)
    # The 1% allows for the rounding of the products.
    bound = jnp.sqrt(queries) * jnp.sqrt(longest) * (1.01 * abs(scale))
    return bound if cap is None else jnp.minimum(bound, cap)


def _added_to(fills: MildFills, operands: Operands, arguments: Mapping[str, Any]) -> Array:
    """[..., T, N]: a bound on the modified scores that a fill is added to."""
    query, scale = with_constant_scale(operands.query, arguments["scale"])
    bound = _score_bound(operands._replace(query=query), scale, arguments["logits_soft_cap"])
    if fills.modified is None:
        return bound
    return jnp.where(bound <= ORDINARY_SCORE, fills.modified, jnp.inf)


def _step_by_step(
    steps: Sequence[MaskedFill | Bias],
    operands: Operands,
    logits: Array,
    _: Array,
    row: Array,
    leaves: Sequence[Sequence[Array]],
) -> Array:
    """A `FiniteFill.rule` that applies the steps. `leaves` has this row of each step's `views`."""
    is_replaced = jnp.zeros_like(logits, bool)
    for step, arrays in zip(steps, leaves, strict=True):
        entries: Any = True if step.expr is None else applied(step.expr, arrays)
        if isinstance(step, Bias):
            # Logits that no fill has replaced hold all biases already.
            logits += jnp.where(is_replaced, entries.astype(logits.dtype) * step.factor, 0)
            continue
        keep = jnp.broadcast_to(entries, logits.shape)
        if step.band:
            in_band = visible(step.band, operands, row[None], indices(operands.sizes.s))
            keep &= jnp.broadcast_to(in_band.ravel(), logits.shape)
        logits = jnp.where(keep, logits, logits + step.value if step.is_added else step.value)
        is_replaced = is_replaced if step.is_added else is_replaced | ~keep
    return logits


def _fill(fills: MildFills, operands: Operands, read: Read, scores: Layout) -> FiniteFill:
    if not fills.steps:
        fill = FiniteFill(jnp.asarray(fills.value, stats_dtype(operands)))
        return fill._replace(rule=adding) if fills.is_added else fill
    of_steps = ([] if step.expr is None else views(step.expr) for step in fills.steps)
    leaves = [[computed(view, read, scores) for view in own] for own in of_steps]
    return FiniteFill(leaves, rule=functools.partial(_step_by_step, fills.steps, operands))


def reachable_fill(
    masking: Masking, arguments: Mapping[str, Any], read: Read, scores: Layout
) -> FiniteFill | None:
    """The fill that scores may reach, if any. Rows without keys are left to `empty_rows.py`."""
    operands = Operands(arguments["query"], arguments["key"], arguments["value"])
    if (fills := masking.mild_fills) is None:
        if arguments["sinks"] is None or masking.empty_rows != "mean with score gradients":
            return None
        # `empty_rows.py` does not follow how a sink as low as the fill changes score gradients.
        logits = jnp.asarray(masking.fill, stats_dtype(operands))
        return FiniteFill(logits, rule=adding, empty_rows=False)
    bound = lax.stop_gradient(_added_to(fills, operands, arguments)) if fills.is_added else 0.0
    return _fill(fills, operands, read, scores)._replace(
        masks_weights=masking.masks_weights,
        highest=fills.value + fills.biases + bound,
        empty_rows=False,
    )
