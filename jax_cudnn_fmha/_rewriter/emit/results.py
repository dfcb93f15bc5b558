"""Computes the values that the model reads of a site from the fused call's rows."""

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._api.rows import Rows
from jax_cudnn_fmha._rewriter.emit.arrays import all_hold, multiplied, rounded, typed_like
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Layout
from jax_cudnn_fmha._rewriter.ir.expressions import Read, View, computed
from jax_cudnn_fmha._rewriter.ir.graph import Node
from jax_cudnn_fmha._rewriter.match.matches import Match
from jax_cudnn_fmha._rewriter.match.roles import Roles
from jax_cudnn_fmha._rewriter.match.statistics import Maximum, Sinks, Statistics


def _as_in_the_model(array: Array, layout: Layout, view: View) -> Array:
    return typed_like(axes.arranged(array, layout, view.layout, expand=True), view.value.aval)


def _largest(statistics: Statistics, rows: Rows) -> Array:
    """Rounded as in the model, whose largest logit minus its maximum is exactly 0."""
    assert rows.largest is not None
    return rounded(rows.largest, statistics.dtype) if statistics.maxima else rows.largest


def _sinks(sinks: Sinks, roles: Roles, read: Read, like: Array) -> Array:
    """[..., T or 1, N or 1, columns]."""
    array = computed(sinks.expr, read, roles.of_queries(sinks.columns)).astype(like.dtype)
    return jnp.broadcast_to(array, (*array.shape[:-1], axes.size_of(sinks.columns)))


def _maximum(found: Maximum, statistics: Statistics, roles: Roles, rows: Rows, read: Read) -> Array:
    largest = _largest(statistics, rows)
    if found.has_sinks and statistics.sinks:
        sinks = _sinks(statistics.sinks, roles, read, largest)
        largest = jnp.maximum(largest, sinks.max(axis=-1, keepdims=True))
    largest = lax.stop_gradient(largest) if found.is_stopped else largest
    layout = *found.layout, *((axis,) for axis in found.further)
    largest = axes.arranged(largest, roles.of_queries(), layout, expand=True)
    further = range(len(found.layout), len(layout))
    return typed_like(largest.max(axis=(*further,)), found.path[-1].outputs[0].aval)


def _exponential(logits: Array, statistics: Statistics, roles: Roles, read: Read) -> Array:
    if statistics.shift is None:
        return jnp.exp(logits)
    return jnp.exp(
        logits - computed(statistics.shift, read, roles.of_queries()).astype(logits.dtype)
    )


def _sum_over_keys(statistics: Statistics, roles: Roles, rows: Rows, read: Read) -> Array:
    assert rows.log_sum is not None
    largest = lax.stop_gradient(_largest(statistics, rows))
    return _exponential(largest, statistics, roles, read) * jnp.exp(rows.log_sum)


def _total(statistics: Statistics, roles: Roles, rows: Rows, read: Read) -> Array:
    total = _sum_over_keys(statistics, roles, rows, read)
    if statistics.sinks:
        sinks = _sinks(statistics.sinks, roles, read, total)
        total += _exponential(sinks, statistics, roles, read).sum(axis=-1, keepdims=True)
    return total


def _output(match: Match, rows: Rows, read: Read) -> Array:
    roles, statistics, out = match.model_roles, match.statistics, rows.out
    if statistics and statistics.total:
        total = _sum_over_keys(statistics, roles, rows, read)
        out = out.astype(total.dtype) * total
    number = 1 if match.dropout_rate else match.probs.scale
    out = multiplied(out, number, match.probs.factors, read, roles.of_queries())
    if (is_kept := all_hold(match.masking.kept_rows, read, roles.of_queries())) is not None:
        out = jnp.where(is_kept, out, 0)
    return _as_in_the_model(out, roles.of_queries(match.value_features), match.result)


def results_of(node: Node, match: Match, rows: Rows, read: Read) -> list[Array]:
    """The results of one of the match's `nodes`."""
    roles, statistics = match.model_roles, match.statistics
    if statistics and node in statistics.maxima:
        return [_maximum(statistics.maxima[node], statistics, roles, rows, read)]
    if statistics and statistics.total and node is statistics.total.value.producer:
        total = _total(statistics, roles, rows, read)
        return [_as_in_the_model(total, roles.of_queries(), statistics.total)]
    if match.residual is None:
        return [_output(match, rows, read)]
    assert rows.largest is not None and rows.log_sum is not None
    # JAX gives cuDNN's logsumexp no gradient.
    lse = lax.stop_gradient(rows.largest + rows.log_sum)
    return [_output(match, rows, read), _as_in_the_model(lse, roles.of_queries(), match.residual)]
