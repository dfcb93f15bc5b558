"""For Auto mesh axes: gives Shardy its rule, and reads the shardings that it chose."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Mesh

from jax_cudnn_fmha._core.block_mask import MASK_BLOCK
from jax_cudnn_fmha._core.problem import MaskSource, map_arrays
from jax_cudnn_fmha._ops.sharding.layout import MeshAxes


def _primes(number: int) -> list[int]:
    factor = next((f for f in range(2, number + 1) if number % f == 0), None)
    return [] if factor is None else [factor, *_primes(number // factor)]


def finest_mesh(devices: Sequence[jax.Device], known: Any) -> Mesh:
    """A mesh of prime axes, which can also express a split over part of a user's axis."""
    sizes = known.axis_sizes if known.size == len(devices) else (len(devices),)
    primes = [prime for size in sizes for prime in _primes(size)]
    return Mesh(np.reshape(np.array(devices), primes), tuple(map(str, range(len(primes)))))


def splits_on(mesh: Mesh, array: jax.ShapeDtypeStruct) -> list[MeshAxes]:
    """Reads XLA's sharding off the slice that each device holds."""
    # Ask about a shape that the mesh divides, since XLA's shardings need not divide the real one.
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    neighbours = mesh.devices[tuple(np.eye(len(mesh.shape), dtype=int))]

    def split(dimension: int) -> MeshAxes:
        starts = (slices[device][dimension].start for device in neighbours)
        moving = [(start, name) for start, name in zip(starts, mesh.shape, strict=True) if start]
        return tuple(name for _, name in sorted(moving, reverse=True))

    return [split(dimension) for dimension in range(array.ndim)]


def _factors(first: Any) -> dict[str, str]:
    """Shardy's factor for each letter of an axis that may be split."""
    if not isinstance(first, MaskSource):
        # With fewer key/value heads than devices, the two kinds of head are split differently.
        by_size = {first.sizes.k: "k", first.sizes.n: "n"}
        groups = by_size.get(first.selection and first.selection.groups, "j")
        return {x: x for x in "ntsrc"} | {"k": by_size[first.sizes.k], "j": groups}
    factors = {"n": "n"}
    if first.mask is not None:
        for tokens, blocks, size in zip("ts", "rc", first.mask.shape[-2:], strict=True):
            if size > MASK_BLOCK and size % MASK_BLOCK == 0:
                factors |= {tokens: f"({blocks} in_{blocks})", blocks: blocks}
    return factors


def sharding_rule(groups: Sequence[Any], result: Any) -> dict[str, Any]:
    """Tells Shardy which dimensions go together, and which it should not try to split."""
    by_letter, counter = _factors(groups[0]), itertools.count()

    def factors(array: ShapedArray, axes: str) -> str:
        batch = [f"b{i}" for i in range(array.ndim - len(axes) + 1)]
        names = zip([*batch, *map(by_letter.get, axes[1:].lower())], array.shape, strict=True)
        return " ".join(x if x and size != 1 else f"x{next(counter)}" for x, size in names)

    def whole(array: Any) -> str:
        """Gives an array without axes factors of its own. `factors` has named the others."""
        if isinstance(array, str):
            return array
        return " ".join(f"w{next(counter)}" for _ in array.shape)

    sides = (
        ", ".join(map(whole, jax.tree.leaves([map_arrays(factors, group) for group in side])))
        for side in (groups, [result])
    )
    rule = ", fingerprint -> ".join(sides)
    # Shardy needs the unsplit factors in the order in which the rule has them.
    unsplit, within_blocks = tuple(re.findall(r"x\d+", rule)), re.findall(r"in_\w", rule)
    sizes = dict.fromkeys(within_blocks, MASK_BLOCK)
    return {"sharding_rule": rule, "need_replication_factors": unsplit, **sizes}
