"""What a call costs the host: compiling it, and starting it."""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks.timing import race

_ROUNDS = 20
_ATTENTIONS = {
    "flash": functools.partial(fmha.dot_product_attention, implementation="flash"),
    "cudnn": functools.partial(fmha.dot_product_attention, implementation="cudnn"),
    "jax-cudnn": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
}


def _gradient(attention: Callable[..., Array]) -> Any:
    def loss(*tokens: Array) -> Array:
        return attention(*tokens, is_causal=True).astype(jnp.float32).sum()

    return jax.jit(jax.grad(loss, (0, 1, 2)))


def _compile_seconds(attention: Callable[..., Array], batch: int, head_size: int) -> float:
    x, start = jax.ShapeDtypeStruct((batch, 4096, 16, head_size), jnp.bfloat16), time.perf_counter()
    _gradient(attention).lower(x, x, x).compile()
    return time.perf_counter() - start


def _print_compile_times(name: str) -> None:
    # Starting XLA's compiler is no cost of attention.
    _compile_seconds(lambda q, k, v, is_causal: q * k + v, 1, 8)
    for head_size in 64, 128:
        first, later = (_compile_seconds(_ATTENTIONS[name], b, head_size) for b in (4, 8))
        print(f"{name}, D = {head_size}: {first:.2f} s, and {later:.2f} s for a new batch")


def report_compiling() -> None:
    """Each in a new process, without our cache on disk or the driver's, which cuDNN uses."""
    cold = {"CUDA_CACHE_DISABLE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, cold, JAX_CUDNN_FMHA_CACHE=empty),
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
    ):
        list(pool.map(_print_compile_times, _ATTENTIONS))


def report_starting() -> None:
    """The call is so small that the GPU waits for the host."""
    x = jax.random.normal(jax.random.key(0), (1, 64, 2, 64), jnp.bfloat16)
    calls = {"a jitted sum": jax.jit(lambda q, k, v: q + k + v)}
    for name, attention in _ATTENTIONS.items():
        causal = functools.partial(attention, is_causal=True)
        calls |= {
            f"{name}, jitted": jax.jit(causal),
            f"{name}, eager": causal,
            f"{name}, jitted gradient": _gradient(attention),
        }
    times = race({name: functools.partial(f, x, x, x) for name, f in calls.items()}, _ROUNDS)
    for name, milliseconds in times.items():
        print(f"{name}: {1e3 * milliseconds:.0f} microseconds a call")


def report() -> bool:
    report_compiling()
    report_starting()
    return True
