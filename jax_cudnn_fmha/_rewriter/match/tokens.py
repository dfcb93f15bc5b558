"""Chooses the form in which a site's Q, K and V reach the fused call: dtypes and scales."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_cudnn_fmha._backends.flash.heuristics.sm80 import WIDEST
from jax_cudnn_fmha._core.problem import LARGEST_HEAD, Implementation
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Group, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import View, varies
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value
from jax_cudnn_fmha._rewriter.ir.operations import is_float_cast
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.caches import (
    Quantised,
    has_few_queries,
    is_stored,
    quantised,
    token_axes,
)
from jax_cudnn_fmha._rewriter.match.matches import Dtypes, Settings
from jax_cudnn_fmha._rewriter.match.probabilities import Probabilities
from jax_cudnn_fmha._rewriter.match.products import FLOATS, Product, Room
from jax_cudnn_fmha._rewriter.match.terms import Factor


class Found(NamedTuple):
    """A site's first product and its values, as the model has them."""

    product: Product
    value: View
    value_features: Group
    # The nodes from QK to PV.
    path: Sequence[Node]


class Tokens(NamedTuple):
    product: Product
    value: View
    value_scales: tuple[Factor, ...]
    dtypes: Dtypes
    room: Room
    is_cache: bool
    # Whether the model widens Q and K for accuracy, and the call can take `accurate_grad` for it.
    is_widened: bool


def _has_16_bits(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def _later_casts(value: Value) -> Iterator[Node]:
    """The casts that all uses of the value pass through first."""
    while len(value.users) == 1 and not value.is_output:
        (node,) = value.users
        if not (is_float_cast(node) or axes.only_moves(node)):
            return
        yield node
        (value,) = node.outputs


def _dtypes(
    settings: Settings,
    qkv: Sequence[View],
    in_8_bits: Sequence[Quantised | None],
    path: Sequence[Node],
    result: Value,
    reads_a_cache: bool,
) -> Dtypes:
    """A site has 16 bits only if it rounds its scores, P or result to those, on the `path`."""
    query, key, value = qkv
    stored = {x and x.stored.dtype for x in in_8_bits}
    keeps_8_bits = reads_a_cache and all(in_8_bits) and len(stored) == 1
    keeps_8_bits &= settings.implementation != "cudnn"
    # Any float of 16 bits holds an 8-bit number exactly.
    exact = (x and (keeps_8_bits or not x.scales) for x in in_8_bits)
    dtypes = {query.dtype, *(x.dtype for x, y in zip((key, value), exact, strict=True) if not y)}
    if any(dtype not in FLOATS for dtype in dtypes):
        raise NearMiss("query, key and value are not all floats of 16 bits or more")
    path = [*path, *(_later_casts(result) if reads_a_cache else ())]
    rounds = any(_has_16_bits(node.outputs[0].aval.dtype) for node in path)
    if len(dtypes) == 1 and rounds and _has_16_bits(query.dtype):
        return Dtypes(query.dtype, query.dtype, keeps_8_bits)
    own = jnp.dtype(jnp.float64 if jnp.dtype(jnp.float64) in dtypes else jnp.float32)
    if settings.compute_dtype:
        return Dtypes(own, jnp.dtype(settings.compute_dtype), keeps_8_bits)
    if keeps_8_bits or not (reads_a_cache and _has_16_bits(key.dtype) and is_stored(key)):
        return Dtypes(own, own, keeps_8_bits)
    if rounds and key.dtype == value.dtype and own == jnp.float32:
        return Dtypes(own, key.dtype, pairs_heads=True)
    raise NearMiss(
        f"it attends in {own}, for which the 16-bit cache would be copied in each step. "
        "Pass compute_dtype to narrow it"
    )


def _widest(head_size: int, dtype: Any, implementation: Implementation) -> int:
    """The next head size past which some GPU loses a kernel."""
    has_low_limit = dtype.itemsize > 2 or implementation == "cudnn"
    limits = WIDEST // 2 if has_low_limit else WIDEST, WIDEST, LARGEST_HEAD
    return next((limit for limit in limits if head_size <= limit), head_size)


def _value_scales(probs: Probabilities, keys: Group, of_scales: Group | None) -> list[Factor]:
    """Takes the scales of 8-bit values out of the factors of the probabilities."""
    scales = [x for x in probs.factors if varies(x.expr, keys)]
    if not all(x.varies_only_along(of_scales) for x in scales):
        raise NearMiss("a factor of the probabilities differs from key to key")
    probs.factors = [x for x in probs.factors if x not in scales]
    return scales


def _is_widened(product: Product) -> bool:
    """Whether the model casts 16-bit queries and keys up, as it does for accuracy."""
    are_narrow = all(x.dtype.itemsize == 2 for x in (product.query, product.key))
    return are_narrow and all(x.aval.dtype.itemsize > 2 for x in product.node.inputs)


def read_tokens(
    reader: Reader,
    settings: Settings,
    found: Found,
    sequences: tuple[Group, Group],
    probs: Probabilities,
    result: Value,
) -> Tokens:
    """`sequences` has the axes of the queries and of the keys."""
    (product, value, value_features, path), implementation = found, settings.implementation
    key_8 = quantised(reader, product.key, product.features)
    value_8 = quantised(reader, value, value_features)
    scales = _value_scales(
        probs, sequences[1], value_8 and token_axes(value_8.stored, value_features)
    )
    is_cache = has_few_queries(product.query, product.key, product.features, *sequences)
    qkv = product.query, product.key, value
    dtypes = _dtypes(settings, qkv, (key_8, value_8), path, result, is_cache)
    head_size = max(map(axes.size_of, (product.features, value_features)))
    takes_accurate_grad = head_size <= WIDEST and implementation != "cudnn"
    is_widened = _is_widened(product) and _has_16_bits(dtypes.fused) and takes_accurate_grad
    if dtypes.keeps_8_bits and key_8 and value_8:
        product = product._replace(key=key_8.stored, key_scales=key_8.scales)
        value, scales = value_8.stored, [*scales, *value_8.scales]
    # Joining products would copy a cache, so there the further ones stay a bias.
    stays_alone = dtypes.keeps_8_bits or (is_cache and is_stored(product.key))
    widest = 0 if stays_alone else _widest(head_size, dtypes.fused, implementation)
    of_keys = key_8 and token_axes(key_8.stored, product.features)
    room = Room(*sequences, dtypes.own, widest, of_keys)
    return Tokens(product, value, (*scales,), dtypes, room, is_cache, is_widened)
