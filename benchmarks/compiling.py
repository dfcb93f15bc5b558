"""What attention adds to the time that a deep model takes to compile."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._runtime import extension

_LAYERS = 32


def _seconds(attention: Callable[..., Array], layers: int, scale: float) -> float:
    """Full and windowed layers alternate. A new scale keeps a run from using earlier plans."""

    def loss(x: Array) -> Array:
        for layer in range(layers):
            window = (255, 0) if layer % 2 else None
            x += attention(x, x, x, is_causal=True, local_window_size=window, scale=scale)
        return x.astype(jnp.float32).sum()

    start = time.perf_counter()
    jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((2, 2048, 8, 128), jnp.bfloat16)).compile()
    return time.perf_counter() - start


def report() -> bool:
    ours, stock = (
        functools.partial(library.dot_product_attention, implementation="cudnn")
        for library in (fmha, jax.nn)
    )
    builds = []
    for layers, scale in (2, 0.11), (_LAYERS, 0.12):
        before = extension.native.plan_cache_info()[2]
        seconds = _seconds(ours, layers, scale)
        builds.append(extension.native.plan_cache_info()[2] - before)
        print(
            f"{layers} layers compile in {seconds:.1f} s and build {builds[-1]} plans; "
            f"on jax.nn, {_seconds(stock, layers, scale):.1f} s"
        )
    print("two kinds of layer may build four plans")
    return builds == [4, 4]
