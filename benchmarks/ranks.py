"""Context parallelism on one device, with `vmap` standing in for the mesh axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

import jax_cudnn_fmha as fmha


def on_emulated_ranks(ranks: int) -> Callable[..., Any]:
    """A function with `dot_product_attention`'s arguments, for arrays with one batch dimension."""
    on_each_rank = functools.partial(jax.vmap, axis_name="rank")

    def split(array: Array) -> Array:
        return array.reshape(array.shape[0], ranks, -1, *array.shape[2:]).swapaxes(0, 1)

    def join(array: Array) -> Array:
        return jax.lax.collapse(array.swapaxes(0, 1), 1, 3)

    def attention(*primals: Array, segment_ids: Any = None, **options: Any) -> Any:
        def rank(primals: tuple[Array, ...], ids: Any) -> Any:
            function = functools.partial(fmha.context_parallel_attention, axis_name="rank")
            return jax.vjp(functools.partial(function, segment_ids=ids, **options), *primals)

        def forward(*primals: Array) -> Any:
            return on_each_rank(rank)(primals, jax.tree.map(split, segment_ids))

        # JAX forgets a vmap's axis name when it differentiates from outside.
        mapped = jax.custom_vjp(lambda *primals: forward(*primals)[0])
        mapped.defvjp(forward, on_each_rank(lambda pull_back, cotangents: pull_back(cotangents)))
        return jax.tree.map(join, mapped(*map(split, primals)))

    return attention
