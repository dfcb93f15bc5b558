"""How the time of decoding follows the lengths, and the error of fp8."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks.timing import race

_ROUNDS = 40
_NEWEST: dict[str, Any] = {"is_causal": True, "causal_alignment": "bottom_right"}


def _normal(seed: int, *shape: int) -> Array:
    # Drawn in bfloat16 they would take few values, whose rounding errors do not average out.
    return jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16)


def report_caches() -> bool:
    key, value = (_normal(seed, 32, 8192, 8, 128) for seed in (0, 1))
    attention = functools.partial(fmha.dot_product_attention, **_NEWEST)
    step = functools.partial(jax.jit(attention), _normal(2, 32, 1, 32, 128), key, value)
    cases = {
        "all 8192": [8192] * 32,
        "all 2048": [2048] * 32,
        "two of 8192, the rest 512": [8192] * 2 + [512] * 30,
    }
    steps = {
        name: functools.partial(step, key_value_seq_lengths=jnp.array(lengths))
        for name, lengths in cases.items()
    }
    times = race(steps, _ROUNDS)
    for name, milliseconds in times.items():
        print(f"one query, lengths {name}: {milliseconds:.3f} ms")
    print("a quarter of the lengths may take at most half the time")
    return times["all 2048"] <= times["all 8192"] / 2


def _step(attention: Callable[..., Array], *arrays: Array) -> list[Array]:
    out, pull_back = jax.vjp(functools.partial(attention, is_causal=True), *arrays[:3])
    return [out, *pull_back(arrays[3])]


def report_fp8() -> bool:
    arrays = [_normal(seed, 2, 8192, n, 128) for seed, n in enumerate((32, 8, 8, 32))]
    blockwise = functools.partial(fmha.dot_product_attention, implementation="xla")
    exact = jax.jit(functools.partial(_step, blockwise))(*(x.astype(jnp.float32) for x in arrays))
    functions = {"bfloat16": fmha.dot_product_attention, "fp8": fmha.fp8_attention}
    steps = {
        name: functools.partial(jax.jit(functools.partial(_step, f)), *arrays)
        for name, f in functions.items()
    }
    for name, milliseconds in race(steps, _ROUNDS).items():
        pairs = zip(steps[name](), exact, strict=True)
        errors = [np.linalg.norm(np.float32(x) - y) / np.linalg.norm(y) for x, y in pairs]
        listed = ", ".join(f"{error:.2%}" for error in errors)
        print(f"llama, {name}: {milliseconds:.2f} ms; error in output, dQ, dK, dV: {listed}")
    return True
