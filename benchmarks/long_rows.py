"""How the time grows with the length, under masks that keep a fixed number of keys a query."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from benchmarks.timing import race
from jax_cudnn_fmha import mask_mods

# So few heads that the tables of tiles would show.
_HEADS, _HEAD_SIZE, _ROUNDS = 2, 64, 12
_MOST_GROWTH = 12


def _documents(tokens: int) -> np.ndarray:
    """Of about 1000 tokens."""
    return np.cumsum(np.random.default_rng(0).random(tokens) < 1e-3, dtype=np.int32)


def _shuffled(tokens: int) -> np.ndarray:
    return np.random.default_rng(1).integers(2**31, size=tokens, dtype=np.int32)[_documents(tokens)]


# By name: the longer row's tokens, and the options for so many.
ROWS: dict[str, tuple[int, Callable[[int], dict[str, Any]]]] = {
    "packed": (5_242_880, lambda t: {"is_causal": True, "segment_ids": _documents(t)}),
    "packed, random ids": (5_242_880, lambda t: {"is_causal": True, "segment_ids": _shuffled(t)}),
    "chunked": (1_310_720, lambda t: {"is_causal": True, "mask_mod": mask_mods.chunked(1024)}),
    "neighbourhood": (
        1_310_720,
        lambda t: {"mask_mod": mask_mods.neighbourhood((t // 256, 256), 7)},
    ),
}


def _step(tokens: int, segment_ids: Any = None, **options: Any) -> Callable[[], Any]:
    def step(x: jax.Array, ids: Any) -> Any:
        attention = functools.partial(fmha.dot_product_attention, segment_ids=ids, **options)
        out, pull_back = jax.vjp(attention, x, x, x)
        return out, pull_back(x)

    x = jax.random.normal(jax.random.key(0), (1, tokens, _HEADS, _HEAD_SIZE), jnp.bfloat16)
    return functools.partial(jax.jit(step), x, jax.device_put(segment_ids))


def report() -> bool:
    growths = []
    for name, (tokens, options) in ROWS.items():
        sizes = {"short": tokens // 10, "long": tokens}
        times = race({x: _step(t, **options(t)) for x, t in sizes.items()}, _ROUNDS)
        growths.append(times["long"] / times["short"])
        print(
            f"{name}: {times['long']:.2f} ms at {tokens:,} tokens, {growths[-1]:.1f} times the "
            f"time at a tenth (under {_MOST_GROWTH})"
        )
    return max(growths) < _MOST_GROWTH
