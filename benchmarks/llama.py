"""A scanned stack of Llama blocks: its time, and what XLA launches around the attention."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks.profile import kernels
from benchmarks.timing import race

LAYERS, TOKENS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 4, 8192, 4096, 14336, 32, 8, 128
_ROUNDS = 10


def _rms_norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rotary(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[None, :, None, None] * 1e4 ** (-jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x.astype(jnp.float32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _block(attention: Callable[..., Array], x: Array, weights: list[Array]) -> tuple[Array, None]:
    to_heads, from_heads, up, down = weights
    heads = (_rms_norm(x) @ to_heads).reshape(*x.shape[:2], -1, HEAD_SIZE)
    query, key, value = jnp.split(heads, [HEADS, HEADS + KV_HEADS], 2)
    out = attention(_rotary(query), _rotary(key), value, is_causal=True)
    x += out.reshape(*x.shape[:2], -1) @ from_heads
    gate, hidden = jnp.split(_rms_norm(x) @ up, 2, -1)
    return x + (jax.nn.silu(gate) * hidden) @ down, None


def _inputs() -> tuple[Array, list[Array]]:
    def normal(seed: int, *shape: int) -> Array:
        return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)

    sizes = [
        (WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE),
        (HEADS * HEAD_SIZE, WIDTH),
        (WIDTH, 2 * HIDDEN),
        (HIDDEN, WIDTH),
    ]
    weights = [normal(i, LAYERS, *size) * size[0] ** -0.5 for i, size in enumerate(sizes, 1)]
    return normal(0, 1, TOKENS, WIDTH), weights


def gradient(attention: Callable[..., Array]) -> Any:
    def loss(x: Array, weights: list[Array]) -> Array:
        out, _ = jax.lax.scan(functools.partial(_block, attention), x, weights)
        return (out.astype(jnp.float32) ** 2).mean()

    return jax.jit(jax.grad(loss, (0, 1)))


def report() -> bool:
    attentions = {
        "fmha": fmha.dot_product_attention,
        "jax-cudnn": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    }
    inputs = jax.jit(_inputs)()
    steps = {name: functools.partial(gradient(x), *inputs) for name, x in attentions.items()}
    times = race(steps, _ROUNDS)
    for name, step in steps.items():
        profile = kernels(step)
        total = sum(x.launches for x in profile.values())
        print(f"{name}: {times[name]:.1f} ms, {total:.0f} launches")
        for kernel, (launches, time) in profile.items():
            print(f"  {launches:>4.0f} x {kernel[:60]:<60}{time:>8.3f} ms")
    return times["fmha"] <= times["jax-cudnn"]
