"""Leading batch dimensions: vmap adds one, and the lowering flattens them all."""

import math
from collections.abc import Callable, Container
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_cudnn_fmha._core import problem
from jax_cudnn_fmha._core.problem import (
    Arrays,
    Config,
    Gradients,
    ModifierInputs,
    Operands,
    map_arrays,
)
from jax_cudnn_fmha._core.sharing import Sharing
from jax_cudnn_fmha._core.symbolic import require_static


def with_mapped_axis(config: Config, groups: Any, mapped_axes: Any) -> list[Any]:
    """Puts the axis that vmap maps in front of every array of a pass."""
    model, model_axis = jax.tree.leaves(
        jax.tree.map(lambda x, axis: None if axis is None else (x, axis), groups, mapped_axes)
    )[:2]
    require_static("the axis that vmap maps", (model.shape[model_axis],))
    sharding = jax.typeof(model).sharding

    def repeated(array: Array) -> Array:
        # Under explicit mesh axes, the copies must be split as the mapped axis is.
        spec = PartitionSpec(sharding.spec[model_axis], *jax.typeof(array).sharding.spec)
        split = sharding.update(spec=spec) if spec[0] else None
        return jnp.broadcast_to(array, (model.shape[model_axis], *array.shape), out_sharding=split)

    def lead(array: Array, axes: str, mapped_axis: int | None) -> Array:
        if mapped_axis is not None:
            return jnp.moveaxis(array, mapped_axis, 0)
        return array[None] if axes[0] == "B" else repeated(array)

    def own(array: Array, mapped_axis: int | None) -> Array:
        return lead(array, "b", mapped_axis)

    def with_axis(group: Any, axes: Any) -> Any:
        is_tangent = isinstance(group, Gradients)
        return jax.tree.map(own, group, axes) if is_tangent else map_arrays(lead, group, axes)

    operands, *rest = map(with_axis, groups, mapped_axes)
    names = _needing_copies(config, groups, mapped_axes[0])
    operands = operands._replace(**{name: repeated(getattr(groups[0], name)) for name in names})
    for name, learned in ("score_mod", config.capture_grads), ("mask_mod", ()):
        if inputs := getattr(operands, name, None):
            inputs = _with_more_copies(inputs, getattr(mapped_axes[0], name), learned, repeated)
            operands = operands._replace(**{name: inputs})
    return [operands, *(_with_copies_of(operands, x) for x in rest)]


def _with_copies_of(operands: Any, group: Any) -> Any:
    """A captured array's tangent has as many copies as the array."""
    if not isinstance(group, Gradients) or group.captures is None:
        return group
    captures = {
        i: _as_copies(x, len(operands.captures[i]) // max(len(x), 1))
        for i, x in group.captures.items()
    }
    return group._replace(captures=captures)


def _as_copies(array: Array, copies: int) -> Array:
    """Turns [mapped, 1 or copies, ...] into [mapped * copies, ...]."""
    return lax.collapse(jnp.repeat(array, copies // array.shape[1], axis=1), 0, 2)


def _needing_copies(config: Config, groups: Any, mapped_axes: Any) -> list[str]:
    """The unmapped operands to repeat, since vmap of grad gives each example its own gradient."""
    if not isinstance(groups[0], Operands) or groups[0].paging:
        return []
    of_keys = ["key"] if groups[0].value is None else ["key", "value"]
    names = [name for name in of_keys if getattr(mapped_axes, name) is None]
    # Keys and values are shared alike. In 8 bits, their scales depend on each example's padding.
    is_derivative = any(isinstance(x, problem.Outputs) for x in groups)
    may_share = not is_derivative and names == of_keys and not config.fp8
    return names * (not may_share) + ["bias"] * (config.bias_grad and mapped_axes.bias is None)


def _with_more_copies(
    inputs: ModifierInputs,
    mapped_axes: Any,
    learned: Container[int],
    repeated: Callable[[Array], Array],
) -> ModifierInputs:
    """A capture has one copy for all examples, or one for each example that some vmap maps."""
    own = {}
    for i, (x, axis) in enumerate(zip(inputs.captures, mapped_axes.captures, strict=True)):
        if axis is not None:
            own[i] = jnp.moveaxis(x, axis, 0)
        elif len(x) > 1 or i in learned:
            own[i] = repeated(x)
    if not (copies := max((x.shape[1] for x in own.values()), default=0)):
        return inputs
    own = {i: _as_copies(x, copies) for i, x in own.items()}
    captures, index = tuple(own.get(*x) for x in enumerate(inputs.captures)), inputs.capture_index
    example = jnp.arange(len(index), dtype=index.dtype).reshape(-1, *[1] * (index.ndim - 1))
    return inputs._replace(captures=captures, capture_index=example * copies + index)


def with_mapped_captures(results: Any, operands: Any, mapped_axes: Any) -> Any:
    """Takes the mapped axis back out of the copies of the captured arrays' gradients."""
    if not isinstance(results, Gradients) or results.captures is None:
        return results
    size = len(results.query)

    def split(i: int, gradient: Array) -> Array:
        gradient = gradient.reshape(size, len(gradient) // max(size, 1), *gradient.shape[1:])
        was_shared = operands.captures[i].shape[mapped_axes.captures[i] == 0] == 1
        return gradient.sum(axis=1, keepdims=True) if was_shared else gradient

    return results._replace(captures={i: split(i, x) for i, x in results.captures.items()})


def _with_one_pool(operands: Operands) -> Operands:
    """Joins the pools that vmap maps, so that none is repeated for its examples."""
    assert operands.paging
    table, pools = operands.paging.table, (operands.key, operands.value)
    scales = operands.kv_scales
    by_token = scales if scales and scales.go_by_token else None
    own = jnp.broadcast_shapes(*(x.shape[:-4] for x in jax.tree.leaves((pools, by_token))))
    pages = operands.key.shape[-4]
    pool = jnp.arange(math.prod(own), dtype=jnp.int32)
    pool = pool.reshape(own + (1,) * (table.ndim - len(own)))

    def joined(array: Array) -> Array:
        if math.prod(array.shape[:-3]) == 1 < pages:
            return array  # One scale for all pages.
        shape = *[1] * len(own), pool.size * pages, *array.shape[-3:]
        return jnp.broadcast_to(array, (*own, pages, *array.shape[-3:])).reshape(shape)

    (key, value), by_token = jax.tree.map(joined, (pools, by_token))
    paging = operands.paging._replace(table=table + pool * pages)
    return operands._replace(key=key, value=value, paging=paging, kv_scales=by_token or scales)


def _with_sharing(flat: Operands, operands: Operands, batch: tuple[int, ...]) -> Operands:
    """Leaves shared keys, values and biases unrepeated, with a `Sharing` that says how."""

    def kept(array: Array) -> Array:
        return lax.collapse(array, 0, len(batch))

    own = operands.key.shape[: len(batch)]
    if operands.paging is None and own != batch:
        key, value = jax.tree.map(kept, (operands.key, operands.value))
        flat = flat._replace(key=key, value=value, key_sharing=Sharing(batch, own))
    if operands.bias is not None and flat.bias is not None and operands.bias.size != flat.bias.size:
        sharing = Sharing(batch, operands.bias.shape[: len(batch)])
        flat = flat._replace(bias=kept(operands.bias), bias_sharing=sharing)
    return flat


def flatten(arrays: Arrays, batch: tuple[int, ...]) -> Arrays:
    if isinstance(arrays, Operands) and arrays.paging:
        arrays = cast(Arrays, _with_one_pool(arrays))

    def merge(array: Array, axes: str) -> Array:
        own, trailing = array.shape[: len(batch)], array.shape[len(batch) :]
        if axes[0] == "g" or (axes[0] == "B" and math.prod(own) == 1):
            return array.reshape(math.prod(own), *trailing)
        return jnp.broadcast_to(array, batch + trailing).reshape(math.prod(batch), *trailing)

    flat = map_arrays(merge, arrays)
    if isinstance(arrays, Operands) and isinstance(flat, Operands):
        return cast(Arrays, _with_sharing(flat, arrays, batch))
    return flat


def flatten_groups(config: Config, operands: Operands, *rest: Any) -> list[Any]:
    """Flattens the batch dimensions of a pass's arguments. Tangents follow their primals."""
    batch = operands.query.shape[:-3]

    def flat(group: Any) -> Any:
        if isinstance(group, Gradients):
            return problem.differentiated(
                config, flatten(problem.with_primals(operands, group), batch)
            )
        return flatten(group, batch)

    return [*map(flat, (operands, *rest))]


def unflatten(arrays: Arrays, operands: Operands) -> Arrays:
    """Restores the batch dimensions."""
    if isinstance(arrays, Gradients):
        return map_arrays(lambda x, _, primal: x.reshape(primal.shape), arrays, operands)
    return map_arrays(lambda x, _: x.reshape(operands.query.shape[:-3] + x.shape[1:]), arrays)
