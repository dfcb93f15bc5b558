"""Reads `jax.nn.dot_product_attention(implementation="cudnn")` as a site.

JAX traces that to a `custom_vjp` around one primitive, with any mask added to the bias.
"""

import contextlib
import math
from typing import Any

import numpy as np

from jax_cudnn_fmha._api.layouts import DENSE
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Axis, Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import Condition, Operation, View
from jax_cudnn_fmha._rewriter.ir.graph import Node
from jax_cudnn_fmha._rewriter.ir.operations import Operator
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match import caches, terms
from jax_cudnn_fmha._rewriter.match.logits import Logits
from jax_cudnn_fmha._rewriter.match.masking import Use, plan_masking
from jax_cudnn_fmha._rewriter.match.matches import Dtypes, Match, Settings
from jax_cudnn_fmha._rewriter.match.options import plan_options
from jax_cudnn_fmha._rewriter.match.probabilities import Probabilities
from jax_cudnn_fmha._rewriter.match.products import Product, source
from jax_cudnn_fmha._rewriter.match.roles import assign_roles
from jax_cudnn_fmha._rewriter.match.terms import Bias, Fill, Term

KERNEL = "dot_product_attention_fwd_wrapper"
_MASK_TYPES = "NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL"
_HEADS_FIRST = 1


def _body(node: Node) -> Any:
    body = node.params["call_jaxpr"]
    return getattr(body, "jaxpr", body)


def is_cudnn_call(node: Node) -> bool:
    is_custom = node.name == "custom_vjp_call"
    return is_custom and any(x.primitive.name == KERNEL for x in _body(node).eqns)


def _parameters(node: Node) -> dict[str, Any]:
    """The primitive's parameters, if the fused call can do what they ask."""
    kernel, *others = _body(node).eqns
    if others or len(node.inputs[0].shape) != 4 or [*kernel.invars] != [*_body(node).invars]:
        raise NearMiss("it calls cuDNN under vmap")
    params, mask_type = kernel.params, kernel.params["mask_type"].name
    if params["dropout_rate"]:
        raise NearMiss("it calls cuDNN with dropout, whose mask only that call can draw")
    if mask_type not in _MASK_TYPES or any(x.size for x in node.inputs[6:]):
        raise NearMiss("it calls cuDNN with offsets, pages or ALiBi")
    if params["sliding_window_length"] and "CAUSAL" not in mask_type:
        raise NearMiss("it calls cuDNN with a window but without is_causal")
    return params


def _band(reader: Reader, queries: Group, keys: Group, window: int | None) -> Fill:
    """cuDNN's causal mask counts from the top left. Its window includes the query's own key."""

    def positions(group: Group, first: int = 0) -> View:
        size = axes.size_of(group)
        key = "count", first, size, np.dtype(np.int32)
        value = reader.constants.new_value(key, lambda: np.arange(size, dtype=np.int32) + first)
        return View(value, (group,))

    def holds(name: str, first: int) -> Condition:
        comparison = Operator(name, np.dtype(bool))
        return Condition(Operation(comparison, positions(keys), positions(queries, first)))

    return Fill([holds("le", 0), *([holds("gt", -window)] if window else [])], -math.inf, True)


def match_cudnn_call(reader: Reader, settings: Settings, node: Node) -> Match:
    params, (query, key, value, bias, *lengths) = _parameters(node), node.inputs[:6]
    mask_type, tokens = params["mask_type"].name, 2 if params["layout"] == _HEADS_FIRST else 1
    b, t, s = Axis(query.shape[0]), Axis(query.shape[tokens]), Axis(key.shape[tokens])
    k, g = Axis(key.shape[3 - tokens]), Axis(query.shape[3 - tokens] // key.shape[3 - tokens])
    d, e = Axis(query.shape[3]), Axis(value.shape[3])

    def layout(sequence: Axis, heads: Group, features: Axis) -> Layout:
        middle = ((sequence,), heads) if tokens == 1 else (heads, (sequence,))
        return (b,), *middle, (features,)

    arrays = (query, (t, (k, g), d)), (key, (s, (k,), d)), (value, (s, (k,), e))
    queries, keys, values = (source(View(x, layout(*own))) for x, own in arrays)
    scores, has_lengths = ((b,), (k, g), (t,), (s,)), "PADDING" in mask_type
    added: list[Term] = []
    if params["variadic_args"][0]:
        whole = Bias(reader.expression(View(bias, axes.of_operand(bias.shape, scores))), 1)
        # What a fill gives a row without keys would depend on the lengths, and a bias is exact.
        added = [whole] if has_lengths else terms.added(reader, whole, scores[2:])
    if "CAUSAL" in mask_type:
        added.append(_band(reader, (t,), (s,), params["sliding_window_length"]))
    elif has_lengths:
        # A second term keeps a constant bias from being read as a fill.
        added.append(Fill([], -math.inf, True))
    logits = Logits((Product(node, queries, keys, (d,), float(params["scale"])),), terms=(*added,))

    roles, kv_layout = assign_roles((b, t, k, g), (t, g), (t,), (s,), [keys, values], ()), DENSE
    is_cache = caches.has_few_queries(queries, keys, (d,), (t,), (s,))
    if is_cache:
        # JAX's call copies a cache that lies in no layout too. Lengths need the batch as it is.
        with contextlib.suppress(NearMiss):
            found = caches.as_it_lies(roles, [(keys, (d,)), (values, (e,))], False)
            if not has_lengths or found[0] == roles:
                roles, kv_layout = found
    out, *residual = node.outputs
    skips_tiles = settings.implementation != "cudnn"
    is_step = caches.is_step(roles.scores, is_cache)
    use = Use(has_statistics=bool(residual), is_step=is_step, skips_tiles=skips_tiles)
    masking = plan_masking(reader, logits, Probabilities(), roles.scores, use)
    if masking.empty_rows == "nan":
        masking.empty_rows = "zero"
    return Match(
        roles,
        logits,
        Probabilities(),
        masking,
        plan_options(reader, None, masking, roles.scores, settings.implementation),
        value=values,
        value_features=(e,),
        result=View(out, layout(t, (k, g), e)),
        dtypes=Dtypes(query.aval.dtype, query.aval.dtype),
        settings=settings,
        kv_layout=kv_layout,
        lengths=tuple(View(x, ((b,),)) for x in lengths if has_lengths),
        residual=View(residual[0], scores[:3]) if residual else None,
    )
