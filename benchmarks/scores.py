"""Biases, modifiers and dropout beyond the workloads, on flash and on cuDNN."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks.timing import race

ROUNDS = 20


class Case(NamedTuple):
    # B, T, N and D.
    sizes: tuple[int, int, int, int]
    # Of an array that gets a gradient.
    shape: tuple[int, ...] = ()
    # From that array.
    options: Callable[[Array], dict[str, Any]] = lambda bias: {"bias": bias}
    dtype: Any = jnp.bfloat16


def _image_table(table: Array) -> dict[str, Any]:
    def score_mod(score: Array, batch: Array, head: Array, q: Array, kv: Array) -> Array:
        return score + table[head, q // 32 - kv // 32 + 31, q % 32 - kv % 32 + 31]

    return {"score_mod": score_mod}


def _forget_gate(sums: Array) -> dict[str, Any]:
    return {
        "score_mod": lambda score, b, h, q, kv: score + (sums[b, h, q] - sums[b, h, kv]),
        "is_causal": True,
    }


def _cap(_: Array) -> dict[str, Any]:
    return {"score_mod": lambda score, *_: 50 * jnp.tanh(score / 50), "is_causal": True}


def _dropout(_: Array) -> dict[str, Any]:
    return {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0), "is_causal": True}


CASES = {
    "bias [1, N, T, S], wide heads": Case((8, 2048, 16, 128), (16, 2048, 2048)),
    "bias [1, N, T, S] in float32": Case((8, 2048, 16, 64), (16, 2048, 2048), dtype=jnp.float32),
    "bias [1, N, T, S], as in BEiT": Case((256, 197, 12, 64), (12, 197, 197)),
    "bias [1, N, T, S], as in Swin": Case((2048, 49, 6, 32), (6, 49, 49)),
    "bias [B, N, T, S]": Case((4, 2048, 16, 64), (4, 16, 2048, 2048)),
    "bias [B, 1, 1, S]": Case((32, 512, 12, 64), (32, 1, 1, 512)),
    "a table by two distances": Case((32, 1024, 12, 64), (12, 63, 63), _image_table),
    "a forget gate": Case((4, 2048, 16, 128), (4, 16, 2048), _forget_gate, jnp.float32),
    "tanh of the score": Case((8, 2048, 16, 128), options=_cap),
    "dropout_rng": Case((32, 1024, 12, 64), options=_dropout),
}


def compiled(case: Case, implementation: str) -> Callable[[], Any]:
    def attention(query: Array, key: Array, value: Array, learned: Array) -> Array:
        options = case.options(learned) | {"implementation": implementation}
        return fmha.dot_product_attention(query, key, value, **options)

    def step(primals: list[Array]) -> Any:
        out, pull_back = jax.vjp(attention, *primals)
        return out, pull_back(primals[0])

    def normal(shape: tuple[int, ...], dtype: Any) -> Array:
        return jnp.resize(np.random.default_rng(0).standard_normal(2**20 + 7).astype(dtype), shape)

    primals = [
        *(normal(case.sizes, jnp.bfloat16) for _ in range(3)),
        normal(case.shape, case.dtype),
    ]
    return functools.partial(jax.jit(step).lower(primals).compile(), primals)


def report() -> bool:
    with ThreadPoolExecutor() as pool:
        steps = {
            name: {x: pool.submit(compiled, case, x) for x in ("flash", "cudnn")}
            for name, case in CASES.items()
        }
    for name, both in steps.items():
        times = race({x: step.result() for x, step in both.items()}, ROUNDS)
        print(f"{name}, {CASES[name].sizes}: {times['flash']:.2f} ms, cuDNN {times['cudnn']:.2f}")
    return True
