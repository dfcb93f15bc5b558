"""Decoding: few queries over a KV cache, where one more pass over the cache would cost the gain."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax_cudnn_fmha._api.keys_and_values import EIGHT_BITS
from jax_cudnn_fmha._api.layouts import DENSE
from jax_cudnn_fmha._core.block_mask import MASK_BLOCK
from jax_cudnn_fmha._core.jaxprs import LAYOUT_ONLY
from jax_cudnn_fmha._rewriter.ir import axes
from jax_cudnn_fmha._rewriter.ir.axes import Group, Layout, NearMiss
from jax_cudnn_fmha._rewriter.ir.expressions import View, operand, unmoved, varies
from jax_cudnn_fmha._rewriter.ir.graph import Node, Value
from jax_cudnn_fmha._rewriter.ir.operations import CAST, is_float_cast
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.products import FLOATS
from jax_cudnn_fmha._rewriter.match.roles import Roles
from jax_cudnn_fmha._rewriter.match.terms import Factor

# Up to this many query rows for each KV head, or up to the head size, reading the cache costs the
# unfused model more than its scores do.
_FEW_ROWS = 32
_UPDATES = "dynamic_update_slice", "scatter"
# The primitives whose result lies in memory already, so that XLA can fuse no transpose into them.
_IN_PLACE = {"", "get", *_UPDATES, "slice", "dynamic_slice"}
# Copying fewer entries than these costs less than the launches that fusing saves.
_LARGE_CACHE = 2**22


def has_few_queries(query: View, key: View, features: Group, queries: Group, keys: Group) -> bool:
    rows = axes.size_of(tuple(x for x in query.axes if x not in key.axes))
    is_long = axes.size_of(keys) >= 8 * axes.size_of(queries)
    return is_long and rows <= max(_FEW_ROWS, axes.size_of(features))


def is_step(scores: Layout, is_cache: bool) -> bool:
    """Whether the site is a decoding step, also one with several tokens and many heads."""
    queries, keys = map(axes.size_of, scores[-2:])
    return is_cache or queries == 1 or (queries <= MASK_BLOCK and keys >= 8 * queries)


def _in_memory(view: View) -> View:
    """The view's source before the nodes that compile to nothing."""
    return unmoved(view, lambda x: x.name == "name" or x.name in LAYOUT_ONLY)


def is_stored(view: View) -> bool:
    """Whether the array is in memory as it is, so that another dtype or order takes a copy."""
    value = _in_memory(view).value
    return value.made_by in _IN_PLACE or value.is_output or len(value.users) > 1


def _is_cut_out(value: Value) -> bool:
    """Whether the array, before any update in place, is a part of another with gaps in it."""
    while (node := value.producer) and node.name in (*_UPDATES, "squeeze", "reshape"):
        value = node.inputs[0]
    if node is None or node.name not in ("slice", "dynamic_slice"):
        return False
    sizes = zip(value.shape, node.inputs[0].shape, strict=True)
    inner = [*itertools.dropwhile(lambda pair: pair[0] == 1, sizes)][1:]
    return any(own != whole for own, whole in inner)


def check_whole(stored: View, as_multiplied: Value) -> None:
    """XLA folds the cutting into the model's own work. A model that repeats heads copies more."""
    value = _in_memory(stored).value
    if _LARGE_CACHE <= value.size == as_multiplied.size and _is_cut_out(value):
        raise NearMiss("the cache would be copied in each step: it is cut out of a larger array")


class Quantised(NamedTuple):
    """An 8-bit array, and the scales that the model multiplies it by before the matmul."""

    stored: View
    scales: tuple[Factor, ...] = ()


def _is_cast(node: Node) -> bool:
    is_from_8_bits = node.name == CAST and node.inputs[0].aval.dtype.name in EIGHT_BITS
    return is_float_cast(node) or (is_from_8_bits and node.outputs[0].aval.dtype in FLOATS)


def quantised(reader: Reader, view: View, features: Group, depth: int = 3) -> Quantised | None:
    """The 8-bit source of K or V, if it has one."""
    view = unmoved(view, _is_cast)
    if view.dtype.name in EIGHT_BITS:
        return Quantised(view)
    node = view.value.producer
    if not (depth and node and node.name in ("mul", "div") and view.dtype in FLOATS):
        return None
    for position in (0, 1) if node.name == "mul" else (0,):
        found = quantised(reader, operand(node, position, view.layout), features, depth - 1)
        if found and varies(found.stored, features):
            other = reader.expression(operand(node, 1 - position, view.layout))
            scale = Factor(other, node.name == "div")
            if scale.varies_only_along(token_axes(found.stored, features)):
                return found._replace(scales=(*found.scales, scale))
    return None


def token_axes(view: View, features: Group) -> Group:
    return tuple(x for x in view.axes if x not in axes.finest(features))


def in_order(roles: Roles, kv_layout: str) -> Layout:
    """The layout of K and V under a `kv_layout`, without their features."""
    groups = {"B": roles.batch, "S": (roles.keys,), "K": (roles.kv_heads,)}
    return tuple(group for letter in kv_layout[:-1] for group in groups[letter])


def as_it_lies(
    roles: Roles, arrays: Sequence[tuple[View, Group]], is_plain: bool
) -> tuple[Roles, str]:
    """Roles and a `kv_layout` under which K and V, each with its features, need no copy.

    `is_plain` says that the site has no mask or bias, which more examples would repeat.
    """
    batch, heads, choices = roles.batch, roles.kv_heads, [roles]
    if batch:
        choices.append(roles._replace(batch=batch[:-1], kv_heads=batch[-1] + heads))
    kv_layouts = ("".join(x) + "D" for x in itertools.permutations(DENSE[:-1]))
    candidates = [*itertools.product(choices, kv_layouts)]
    if is_plain:
        # Most GPUs read a plain cache with cuDNN, but only in the default layout.
        as_examples = roles._replace(batch=(*batch, *((x,) for x in heads)), kv_heads=())
        candidates.insert(1, (as_examples, DENSE))
    arrays = [(_in_memory(view), features) for view, features in arrays]
    stored = [x for x in arrays if is_stored(x[0])]
    for fixed, (choice, kv_layout) in itertools.product((arrays, stored), candidates):
        order = in_order(choice, kv_layout)
        if all(x.axes == axes.all_axes((*order, features)) for x, features in fixed):
            return choice, kv_layout
    raise NearMiss(
        "the cache would be copied in each step: no kv_layout describes both keys and values, "
        "with the head size last"
    )
