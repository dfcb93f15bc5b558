"""How a pass is divided among devices: by examples and heads, never along a sequence."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_cudnn_fmha._core.problem import (
    Arrays,
    Gradients,
    MaskSource,
    Operands,
    map_arrays,
    wide_dtype,
)
from jax_cudnn_fmha._core.seeds import with_derived_seed

# The mesh axes that split one dimension, major first.
MeshAxes = tuple[str, ...]


class Layout(NamedTuple):
    batch: tuple[MeshAxes, ...]
    heads: MeshAxes
    # A prefix of `heads`. Along the rest of those axes, devices hold copies of the keys and values.
    kv_heads: MeshAxes

    @property
    def mesh_axes(self) -> MeshAxes:
        return (*itertools.chain(*self.batch), *self.heads)

    def _splits(self, axes: str) -> list[MeshAxes]:
        """For each dimension, the mesh axes that split it unless it broadcasts."""
        by_letter = {"n": self.heads, "k": self.kv_heads}
        return [*self.batch, *(by_letter.get(letter, ()) for letter in axes[1:].lower())]

    def specs(self, arrays: Arrays) -> Arrays:
        def spec(array: Any, axes: str) -> PartitionSpec:
            splits = zip(self._splits(axes), array.shape, strict=True)
            return PartitionSpec(*(split if split and size > 1 else None for split, size in splits))

        # An array without axes, such as a modifier's capture, is replicated.
        specs = map_arrays(spec, arrays)
        return jax.tree.map(lambda x: x if isinstance(x, PartitionSpec) else PartitionSpec(), specs)

    def broadcast_axes(self, array: Any, axes: str) -> MeshAxes:
        """The mesh axes whose devices share the array, because it has size 1 along them."""
        splits = zip(self._splits(axes), array.shape, strict=True)
        return tuple(name for split, size in splits if size == 1 for name in split)


def choose_layout(
    group: Operands | MaskSource,
    splits_of: Callable[[Any], Sequence[MeshAxes]],
    mesh_shape: Mapping[str, int],
) -> Layout:
    """The layout that keeps most of the shardings of query, key and value, in that preference."""
    # `shape` and each entry of `arrived` cover the batch dimensions and the heads, [..., N].
    if isinstance(group, MaskSource):
        shape, arrived = group.along_heads(lambda x: x.shape), [group.along_heads(splits_of)]
        key_heads = shape[-1]
    else:
        shape, key_heads = (*group.query.shape[:-3], group.sizes.n), group.sizes.k
        tokens = (x for x in (group.query, group.key, group.value) if x is not None)
        arrived = [(*splits[:-3], splits[-2]) for splits in map(splits_of, tokens)]
    taken: set[str] = set()

    def divides(axes: MeshAxes, size: int) -> bool:
        return size > 0 and size % math.prod(mesh_shape[name] for name in axes) == 0

    def split(dimension: int, size: int) -> MeshAxes:
        for splits in arrived:
            axes = tuple(a for a in splits[dimension] if a not in taken and mesh_shape[a] > 1)
            while axes and not divides(axes, size):
                axes = axes[:-1]
            if axes:
                taken.update(axes)
                return axes
        return ()

    *batch, heads = (split(*dimension) for dimension in enumerate(shape))
    kv_heads = heads
    if heads and not divides(heads, key_heads):
        given = arrived[1][-1]
        kv_heads = given if given == heads[: len(given)] and divides(given, key_heads) else ()
    return Layout(tuple(batch), heads, kv_heads)


def _own_kv_heads(layout: Layout, whole: Operands, shard: Operands) -> Array | None:
    """Which of the key/value heads at hand this device's query heads read, if not all."""
    sharing = layout.heads[len(layout.kv_heads) :]
    if not sharing or shard.sizes.k == 1:
        return None
    heads, group = shard.sizes.n, whole.sizes.n // whole.sizes.k
    # Where a group straddles two devices, a head is repeated to keep the groups equal.
    firsts = jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)
    return (lax.axis_index(sharing) * heads + firsts) // group


def _summed(partial: Array, axes: MeshAxes, dtype: Any) -> Array:
    wide = partial.astype(wide_dtype(partial.dtype))
    return lax.psum(wide, axes).astype(dtype) if axes else partial


def on_shard(
    layout: Layout, whole: Operands | MaskSource, run: Callable[..., Any], shard: Any, *rest: Any
) -> Any:
    """Runs one device's part of a pass. Of `whole`, only the shapes are read."""
    if isinstance(whole, MaskSource):
        return run(shard)
    own, part = _own_kv_heads(layout, whole, shard), shard

    def with_own_heads(array: Array, axes: str) -> Array:
        if own is None or "k" not in axes.lower():
            return array
        return jnp.take(array, own, axis=axes.lower().index("k") - len(axes), mode="clip")

    if shard.dropout_seed is not None:
        sharing = (*layout.broadcast_axes(whole.dropout_seed, "g."), *layout.heads)
        part = with_derived_seed(shard, lax.axis_index(sharing)) if sharing else shard

    result = run(*(map_arrays(with_own_heads, group) for group in (part, *rest)))
    if not isinstance(result, Gradients):
        return result

    def over_copies(gradient: Array, primal: Array) -> Array:
        if own is not None:
            wide = jnp.zeros(primal.shape, wide_dtype(primal.dtype))
            gradient = wide.at[..., own, :].add(gradient.astype(wide.dtype))
        sharing = *layout.broadcast_axes(whole.key, "Bskd"), *layout.heads[len(layout.kv_heads) :]
        return _summed(gradient, sharing, primal.dtype)

    result = result._replace(
        key=over_copies(result.key, shard.key),
        value=over_copies(result.value, shard.value),
        captures=jax.tree.map(lambda x: _summed(x, layout.mesh_axes, x.dtype), result.captures),
    )
    if result.bias is None:
        return result
    sharing = layout.broadcast_axes(whole.bias, "BNTS")
    return result._replace(bias=_summed(result.bias, sharing, result.bias.dtype))
