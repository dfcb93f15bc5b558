"""Describes a site's fill to `attend_with_fill`, with a bound on each row's masked logits.

For an added fill, the bound reads the norms of queries and keys. Nothing of T x S is built.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.finite_fill import FiniteFill, adding
from jax_cudnn_fmha._api.keys_and_values import with_dense_keys
from jax_cudnn_fmha._core.problem import Operands, stats_dtype, wide_dtype
from jax_cudnn_fmha._core.visibility import indices, visible
from jax_cudnn_fmha._rewriter.emit.arrays import all_hold, wide
from jax_cudnn_fmha._rewriter.emit.empty_rows import for_each_head, true_tokens, with_constant_scale
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Read, applied, computed, views
from jax_cudnn_fmha._rewriter.match.bounds import ORDINARY_SCORE
from jax_cudnn_fmha._rewriter.match.matches import Match
from jax_cudnn_fmha._rewriter.match.mild_fills import MaskedFill, MildFills
from jax_cudnn_fmha._rewriter.match.terms import Bias, Term


def _score_bound(operands: Operands, scale: float, cap: float | None) -> Array:
    """[..., T, N]: no score of the row is larger, masked or not, by Cauchy-Schwarz."""
    qk = lax.stop_gradient((operands.query, operands.key))
    queries, keys = (jnp.square(x.astype(stats_dtype(operands))).sum(axis=-1) for x in qk)
    longest = for_each_head(keys.max(axis=-2, keepdims=True), operands.sizes.n, axis=-1)
    # The 1% allows for the rounding of the products.
    bound = jnp.sqrt(queries) * jnp.sqrt(longest) * (1.01 * abs(scale))
    return bound if cap is None else jnp.minimum(bound, cap)


def _added_to(fills: MildFills, arguments: Mapping[str, Any]) -> Array:
    """[..., T, N]: a bound on the modified scores that a fill is added to."""
    operands = true_tokens(arguments)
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


def bias_array(bias: Bias, read: Read, layout: Layout) -> Array:
    array = computed(bias.expr, read, layout)
    return (array if abs(bias.factor) == 1 else wide(array)) * bias.factor


def _masked_logits(terms: Sequence[Term], read: Read, layout: Layout, dtype: Any) -> Array:
    logits = jnp.zeros((1,) * len(layout), dtype)
    for term in terms:
        if isinstance(term, Bias):
            logits += bias_array(term, read, layout).astype(dtype)
            continue
        # The fill is rounded as a bias is, since a tie between the two can decide a row.
        fill = jnp.full_like(logits, term.value / term.factor) * term.factor
        if term.conditions:
            logits = jnp.where(all_hold(term.conditions, read, layout), logits, fill)
        elif term is terms[0]:
            logits = fill
    return logits


def _fill_beside_biases(match: Match, read: Read) -> FiniteFill:
    """The `FiniteFill` of a site whose biases may be as low as its fill."""
    masking, terms = match.masking, match.masking.masked_logits
    first_bias = len(terms) - len(masking.biases)
    # A second path to a learned bias would add zeros to its gradient in every call.
    precedes_bias = first_bias > 0 and all(isinstance(x, Bias) for x in terms[first_bias:])
    own = terms[:first_bias] if precedes_bias else terms
    return FiniteFill(
        _masked_logits(own, read, match.roles.scores, wide_dtype(match.dtypes.fused)),
        masking.masks_weights,
        precedes_bias=precedes_bias,
        empty_rows=len(terms) > 1 or None,
    )


def distant_fill(match: Match) -> FiniteFill:
    """The fill of a site whose kept logits never reach it."""
    masking = match.masking
    logits = jnp.asarray(masking.fill, wide_dtype(match.dtypes.fused))
    fill = FiniteFill(logits, masking.masks_weights, empty_rows=False)
    return fill._replace(rule=adding) if masking.empty_rows == "mean with score gradients" else fill


def reachable_fill(match: Match, arguments: Mapping[str, Any], read: Read) -> FiniteFill | None:
    """The site's fill, if some rows may have to be computed again.

    Rows without keys are mostly left to `empty_rows.py`.
    """
    masking = match.masking
    if masking.masked_logits:
        return _fill_beside_biases(match, read)
    if (fills := masking.mild_fills) is None:
        # `empty_rows.py` does not follow how a sink as low as the fill changes score gradients.
        has_low_sinks = match.sinks and masking.empty_rows == "mean with score gradients"
        # A huge bias rounds a row's sum out of its logsumexp.
        has_sums = match.statistics and match.statistics.total
        may_lose_sums = has_sums and (masking.biases or match.logits.modifier)
        return distant_fill(match) if has_low_sinks or may_lose_sums else None
    bound = lax.stop_gradient(_added_to(fills, arguments)) if fills.is_added else 0.0
    operands = with_dense_keys(arguments, arguments["query"])
    return _fill(fills, operands, read, match.roles.scores)._replace(
        masks_weights=masking.masks_weights,
        highest=fills.value + fills.biases + bound,
        empty_rows=False,
    )
