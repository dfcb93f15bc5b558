"""Chooses a pass's layout from the shardings with which its operands arrive.

Examples and heads stay where they are. A mesh axis that splits a sequence is used in one of three
ways, and only if none is possible does every device along it compute everything:

- Few queries stay whole, and each device reads its own part of the keys.
- The axis splits the heads instead, so that XLA trades tokens for heads by an all-to-all. That
  makes the work even under any mask, and the kernels run as on one device.
- The axis splits the queries, and the keys are gathered.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_cudnn_fmha._core.block_mask import MASK_BLOCK
from jax_cudnn_fmha._core.dropout import DRAWN_TOGETHER
from jax_cudnn_fmha._core.problem import Config, MaskSource, Operands, PassName
from jax_cudnn_fmha._ops.sharding.layout import Layout, MeshAxes, devices_along, without

SplitsOf = Callable[[Any], Sequence[MeshAxes]]
# Gathering a query and summing its float32 output moves about so many times a key's bytes.
_MERGING_COST = 3


@dataclasses.dataclass
class _Mesh:
    """Hands out each mesh axis once."""

    shape: Mapping[str, int]
    taken: MeshAxes = ()

    def size(self, axes: MeshAxes) -> int:
        return devices_along(self.shape, axes)

    def free(self, axes: MeshAxes) -> MeshAxes:
        return without(axes, self.taken)

    def dividing(self, axes: MeshAxes, size: int) -> MeshAxes:
        """The longest prefix of the axes that divides the size."""
        while axes and (size == 0 or size % self.size(axes)):
            axes = axes[:-1]
        return axes

    def take(self, size: int, *choices: MeshAxes) -> MeshAxes:
        """Takes the first choice that has free axes to divide the size."""
        axes = next(filter(None, (self.dividing(self.free(x), size) for x in choices)), ())
        self.taken += axes
        return axes


def _in_units(size: int, unit: int) -> int:
    return 0 if size % unit else size // unit


def _of_mask(source: MaskSource, splits_of: SplitsOf, mesh: _Mesh) -> Layout:
    shape, arrived = source.along_heads(lambda x: x.shape), source.along_heads(splits_of)
    *batch, heads = map(mesh.take, shape, arrived)
    if source.mask is None:
        return Layout(tuple(batch), heads, heads)
    blocks = (_in_units(size, MASK_BLOCK) for size in source.mask.shape[-2:])
    queries, keys = map(mesh.take, blocks, splits_of(source.mask)[-2:])
    return Layout(tuple(batch), heads, heads, queries, keys)


def has_band(config: Config, operands: Operands) -> bool:
    return any(x is not None for x in (config.left, config.right, operands.window))


def is_uneven(config: Config, operands: Operands) -> bool:
    """Whether some queries may see far more keys than others."""
    has_mask = config.mask_mod is not None or is_matrix(operands.mask)
    return has_mask or has_band(config, operands) or operands.segment_ids is not None


def is_matrix(array: Any) -> bool:
    """Whether a mask or a bias varies with both the query and the key."""
    return array is not None and min(array.shape[-2:]) > 1


def _can_merge(pass_name: PassName, config: Config, operands: Operands) -> bool:
    """Tangents and `accurate_grad` need sums over whole rows, and dropout and a selection the
    keys' positions."""
    needs_rows = pass_name == "tangent" or (pass_name == "backward" and config.accurate)
    return not (needs_rows or operands.dropout_seed is not None or operands.selection)


def _traded(
    config: Config, operands: Operands, mesh: _Mesh, heads: MeshAxes, axes: MeshAxes, saves: bool
) -> MeshAxes:
    """The last of a sequence's mesh axes, as many as should split the heads instead.

    `saves` says whether the keys are split along them too, and would otherwise be gathered.
    """
    _, t, s, n, k, *_ = operands.sizes
    if any(map(is_matrix, (operands.bias, operands.mask, operands.dropout_mask))):
        return ()  # Each device would need all rows of that array.
    for minor in (axes[first:] for first in range(len(axes))):
        devices = mesh.size(heads + minor)
        moves_less = saves and k % devices == 0 and t * n < (mesh.size(minor) - 1) * s * k
        if n % devices == 0 and (moves_less or is_uneven(config, operands)):
            return minor
    return ()


def _of_pass(
    pass_name: PassName, config: Config, operands: Operands, splits_of: SplitsOf, mesh: _Mesh
) -> Layout:
    _, t, s, n, k, *_ = operands.sizes
    tokens = [splits_of(x) for x in (operands.query, operands.key, operands.value) if x is not None]
    by_query, by_key = ((), ()) if operands.paging else (tokens[0][-3], tokens[1][-3])
    # cuDNN takes a band that is off its place only as a dense mask.
    can_shift = config.implementation != "cudnn" or not has_band(config, operands)
    mergeable = by_key * (_can_merge(pass_name, config, operands) and s > mesh.size(by_key))

    keys = mesh.take(s, mergeable) if _MERGING_COST * t * n < s * k else ()
    batch = [mesh.take(x, *(y[i] for y in tokens)) for i, x in enumerate(operands.query.shape[:-3])]
    heads = kv_heads = mesh.take(n, *(x[-2] for x in tokens))
    if mesh.dividing(heads, k) != heads:
        given = tokens[1][-2]
        kv_heads = given if given == mesh.dividing(heads[: len(given)], k) else ()
    if can_shift and not (keys or mesh.free(by_query)):
        keys = mesh.take(s, mergeable)

    sequence = mesh.free(by_query) or mesh.free(by_key)
    saves = set(sequence) <= set(by_key)
    traded = mesh.take(n, _traded(config, operands, mesh, heads, sequence, saves))
    kv_heads = mesh.dividing(heads + traded, k) if kv_heads == heads else kv_heads
    heads += traded

    rows = t if operands.dropout_seed is None else _in_units(t, DRAWN_TOGETHER)
    queries = mesh.take(rows, by_query * can_shift)
    sharing = *queries, *heads[len(kv_heads) :]
    gathered = mesh.dividing(tuple(x for x in by_key if x in sharing and not keys), s)
    sides = (t, queries), (s, keys)
    is_whole = all(size // mesh.size(axes) % MASK_BLOCK == 0 for size, axes in sides if axes)
    groups = mesh.dividing(heads, operands.selection.groups) if operands.selection else ()
    return Layout(tuple(batch), heads, kv_heads, queries, keys, gathered, is_whole, groups)


def choose_layout(
    pass_name: PassName,
    config: Config,
    group: Operands | MaskSource,
    splits_of: SplitsOf,
    mesh_shape: Mapping[str, int],
) -> Layout:
    """The layout that keeps most of the shardings of query, key and value, in that preference."""
    if isinstance(group, MaskSource):
        return _of_mask(group, splits_of, _Mesh(mesh_shape))
    return _of_pass(pass_name, config, group, splits_of, _Mesh(mesh_shape))
