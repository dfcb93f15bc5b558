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

    def attention(
        *primals: Array, segment_ids: Any = None, sinks: Any = None, **options: Any
    ) -> Any:
        def rank(primals: tuple[Array, ...], sinks: Any, ids: Any) -> Any:
            def function(primals: tuple[Array, ...], sinks: Any) -> Any:
                return fmha.context_parallel_attention(
                    *primals, axis_name="rank", segment_ids=ids, sinks=sinks, **options
                )

            return jax.vjp(function, primals, sinks)

        def forward(*differentiated: Any) -> Any:
            return on_each_rank(rank)(*differentiated, jax.tree.map(split, segment_ids))

        # JAX forgets a vmap's axis name when it differentiates from outside.
        mapped = jax.custom_vjp(lambda *differentiated: forward(*differentiated)[0])
        mapped.defvjp(forward, on_each_rank(lambda pull_back, cotangents: pull_back(cotangents)))
        copies = None if sinks is None else jax.numpy.stack([sinks] * ranks)
        return jax.tree.map(join, mapped(tuple(map(split, primals)), copies))

    return attention
