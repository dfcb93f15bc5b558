"""Spreads the example's model over a mesh with data, tensor and context axes."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha

# The parameters that the tensor axis splits: by heads, or by the hidden units of a block.
_KERNELS = {
    "['query']['kernel']": P(None, "tensor"),
    "['key']['kernel']": P(None, "tensor"),
    "['value']['kernel']": P(None, "tensor"),
    "['out']['kernel']": P("tensor"),
    "['Dense_0']['kernel']": P(None, "tensor"),
    "['Dense_1']['kernel']": P("tensor"),
}


def parse_mesh(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) if size.strip().isdecimal() else 0 for size in text.split(","))
    if len(sizes) != 3 or 0 in sizes:
        raise argparse.ArgumentTypeError(f"needs three positive integers, as in 2,2,2; got {text}")
    return sizes


@dataclasses.dataclass(frozen=True)
class Parallel:
    mesh: Mesh

    @classmethod
    def over(cls, sizes: tuple[int, ...]) -> "Parallel":
        names, devices = ("data", "tensor", "context"), jax.devices()[: math.prod(sizes)]
        return cls(jax.make_mesh(sizes, names, (AxisType.Auto,) * 3, devices=devices))

    def layout(self, state: Any) -> Any:
        """For the parameters and the optimizer's copies of them."""

        def sharding(path: Any, _: Array) -> NamedSharding:
            return NamedSharding(self.mesh, _KERNELS.get(jax.tree_util.keystr(path[-2:]), P()))

        return jax.tree.map_with_path(sharding, state)

    def place(self, x: Array) -> Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, P("data", "context")))

    def attention(self, plain: Callable[..., Array], is_ours: bool) -> Callable[..., Array]:
        """Examples and heads are split without a change. Only a split sequence needs one."""
        if not is_ours or self.mesh.shape["context"] == 1:
            return plain

        def ring(query: Array, key: Array, value: Array, documents: Array) -> Array:
            return fmha.context_parallel_attention(
                query, key, value, axis_name="context", is_causal=True, segment_ids=documents
            )

        heads = P("data", "context", "tensor")
        specs = heads, heads, heads, P("data", "context")
        return jax.shard_map(ring, mesh=self.mesh, in_specs=specs, out_specs=heads)
