"""What `fuse_attention` gains on a stock Flax decoder, and how long it takes to rewrite one."""

import functools
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks.models import VOCABULARY, StockDecoder
from benchmarks.timing import race

BATCH, LENGTH, LONG = 4, 4096, 16000


def _loss(model: StockDecoder, params: Any, tokens: Array) -> Array:
    logits = model.apply(params, tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1)).mean()


def training_steps(layers: int) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A function that gives the first state, and the stock and the fused step."""
    model, optimizer = StockDecoder(layers), optax.adamw(1e-4)

    def start(tokens: Array) -> Any:
        params = model.init(jax.random.key(0), tokens[:, :8])
        return params, optimizer.init(params)

    def step(loss: Callable[..., Array], state: Any, tokens: Array) -> tuple[Any, Array]:
        value, gradients = jax.value_and_grad(loss)(state[0], tokens)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    stock = functools.partial(_loss, model)
    losses = {
        "stock": stock,
        "fused": fmha.fuse_attention(stock, strict=True, implementation="cudnn"),
    }
    return start, {name: jax.jit(functools.partial(step, loss)) for name, loss in losses.items()}


def report_training() -> bool:
    start, steps = training_steps(layers=4)
    tokens = jax.random.randint(jax.random.key(1), (BATCH, LENGTH), 0, VOCABULARY)
    state = jax.jit(start)(tokens)
    compiled = {name: step.lower(state, tokens).compile() for name, step in steps.items()}
    times = race({name: functools.partial(f, state, tokens) for name, f in compiled.items()}, 30)
    memory, losses = {}, {}
    for name, step in compiled.items():
        used = step.memory_analysis()
        memory[name] = (
            used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
        )
        losses[name] = float(step(state, tokens)[1])
        print(f"{name}: {times[name]:.1f} ms, {memory[name] / 1e9:.2f} GB, loss {losses[name]:.4f}")
    print("the fused step may take at most half the time and half the memory")
    halved = all(2 * cost["fused"] <= cost["stock"] for cost in (times, memory))
    return halved and abs(losses["fused"] - losses["stock"]) < 0.01


def rewriting_seconds(layers: int) -> float:
    """From the model's jaxpr to the fused one. Tracing the model itself is left out."""
    model, tokens = StockDecoder(layers), jax.ShapeDtypeStruct((BATCH, LENGTH), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    loss = jax.jit(functools.partial(_loss, model))
    jax.make_jaxpr(loss)(params, tokens)
    start = time.perf_counter()
    jax.make_jaxpr(fmha.fuse_attention(loss, strict=True))(params, tokens)
    return time.perf_counter() - start


MASKS: dict[str, Callable[[Array, Array], Array]] = {
    "causal": lambda rows, keys: keys <= rows,
    "window": lambda rows, keys: (keys <= rows) & (rows - keys < 1024),
    "chunks": lambda rows, keys: (keys <= rows) & (rows // 1024 == keys // 1024),
}


def long_mask_cost(rule: Callable[[Array, Array], Array]) -> tuple[float, int]:
    """The seconds to rewrite one site, and the peak of what Python and NumPy allocate for it."""

    def attention(query: Array, key: Array, value: Array) -> Array:
        keep = rule(jnp.arange(LONG)[:, None], jnp.arange(LONG)[None])
        scores = jnp.where(keep, jnp.einsum("btnd,bsnd->bnts", query, key), -1e9)
        return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores), value)

    tokens = [jax.ShapeDtypeStruct((1, LONG, 2, 64), jnp.bfloat16)] * 3
    start = time.perf_counter()
    jax.make_jaxpr(fmha.fuse_attention(attention, strict=True))(*tokens)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    fmha.fusion_report(attention, *tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def report_rewriting() -> bool:
    seconds = {layers: rewriting_seconds(layers) for layers in (48, 12, 24, 96)}
    for layers, taken in seconds.items():
        print(f"rewriting {layers} layers: {taken:.2f} s")
    print("48 layers, which come first and so pay for what is cached, may take at most 2 s")
    costs = {name: long_mask_cost(rule) for name, rule in MASKS.items()}
    for name, (taken, peak) in costs.items():
        print(f"{name} mask over {LONG} tokens: {taken:.2f} s, {peak / 1e6:.1f} MB on the host")
    print("each mask may take at most 100 MB")
    return seconds[48] <= 2 and all(peak <= 100e6 for _, peak in costs.values())
