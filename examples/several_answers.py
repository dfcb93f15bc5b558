"""Trains on several answers to each prompt, as in RL, with and without repeating the prompt.

Each prompt is a passage of Python, and each answer quotes from it. Both layouts give the same
losses. With `mask_mods.shared_prefix`, each layer sees the prompt only once.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpt import NEW_DOCUMENT, Gpt, Size
from jax import Array
from train_gpt import read_text

from jax_cudnn_fmha import mask_mods
from jax_cudnn_fmha.flax import attention_fn


class Preset(NamedTuple):
    size: Size
    prompts: int
    prompt_length: int
    answers: int
    answer_length: int


ON_A_GPU = Preset(Size(6, 8, 128, jnp.bfloat16), 4, 2048, 8, 256)
ON_A_CPU = Preset(Size(2, 2, 32, jnp.float32), 2, 64, 4, 16)

# From parameters, prompts [B, P] and answers [B, A, L], the logits of the answers' tokens.
Layout = Callable[[Size, Any, Array, Array], Array]


def shared(size: Size, params: Any, prompts: Array, answers: Array) -> Array:
    """One row holds a prompt and all its answers."""
    (b, p), (_, a, length) = prompts.shape, answers.shape
    ids = np.repeat(np.arange(1 + a), [p, *[length] * a])
    # Each answer's positions go on from the prompt's.
    shift = -np.maximum(ids - 1, 0) * length

    def attention(query: Array, key: Array, value: Array, _: Array) -> Array:
        return attention_fn(query, key, value, mask_mod=mask_mods.shared_prefix(ids))

    tokens = jnp.concatenate([prompts, answers.reshape(b, -1)], axis=1)
    return Gpt(size, attention).apply(params, tokens, shift)[:, p:].reshape(b, a, length, -1)


def causal(query: Array, key: Array, value: Array, _: Array) -> Array:
    return attention_fn(query, key, value, is_causal=True)


def repeated(size: Size, params: Any, prompts: Array, answers: Array) -> Array:
    """Each answer has a row, with a copy of its prompt."""
    (b, p), (_, a, length) = prompts.shape, answers.shape
    tokens = jnp.concatenate([jnp.repeat(prompts, a, axis=0), answers.reshape(-1, length)], axis=1)
    return Gpt(size, causal).apply(params, tokens)[:, p:].reshape(b, a, length, -1)


def draw(text: np.ndarray, preset: Preset, step: int) -> tuple[np.ndarray, np.ndarray]:
    generator, (_, b, p, a, length) = np.random.default_rng(step), preset
    starts = generator.integers(text.size - p, size=(b, 1))
    quotes = starts[..., None] + generator.integers(p - length, size=(b, a, 1))
    answers = text[quotes + np.arange(length)].astype(np.int32)
    answers[..., 0] = NEW_DOCUMENT
    return text[starts + np.arange(p)].astype(np.int32), answers


def train(layout: Layout, preset: Preset, data: list[Any]) -> tuple[list[float], float]:
    """Returns each step's loss, and the seconds that a step takes."""
    optimizer = optax.adamw(optax.linear_schedule(0, 1e-3, 10), b2=0.95)

    def loss_of(params: Any, prompts: Array, answers: Array) -> Array:
        logits = layout(preset.size, params, prompts, answers)[..., :-1, :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, answers[..., 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, moments: Any, batch: Any) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    params = jax.jit(Gpt(preset.size, causal).init)(jax.random.key(0), data[0][0])
    params, moments, loss = step(params, jax.jit(optimizer.init)(params), data[0])
    # The first step compiles.
    losses, start = [float(loss)], time.perf_counter()
    for batch in data[1:]:
        params, moments, loss = step(params, moments, batch)
        losses.append(loss)
    return [*map(float, losses)], (time.perf_counter() - start) / len(data[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    if (steps := parser.parse_args().steps) < 2:
        parser.error(f"--steps must be at least 2; got {steps}")
    preset, text = ON_A_CPU if jax.default_backend() == "cpu" else ON_A_GPU, read_text([])
    data = [draw(text, preset, step) for step in range(steps)]
    print(f"device:   {jax.devices()[0].device_kind}")
    print("batch:    {} prompts of {} tokens, each with {} answers of {}".format(*preset[1:]))
    results = {layout.__name__: train(layout, preset, data) for layout in (repeated, shared)}
    for name, (losses, seconds) in results.items():
        progress = f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"
        print(f"{name + ':':<9} {progress}, {1e3 * seconds:.1f} ms a step")
    (first, slow), (second, fast) = results.values()
    gap = np.abs(np.subtract(first, second)).max()
    print(
        f"sharing the prompt is {slow / fast:.2f}x as fast, and losses differ by at most {gap:.4f}"
    )


if __name__ == "__main__":
    main()
