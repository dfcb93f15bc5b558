"""What single features cost: `python -m benchmarks.features`. Exits with 1 on a missed target."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks import compiling, host, inference, llama, long_rows, rewriter, scores, sharded
from benchmarks.models import StockBlock
from benchmarks.ranks import on_emulated_ranks
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS, Workload, inputs, segment_ids
from jax_cudnn_fmha import score_mods
from jax_cudnn_fmha.flax import attention_fn

ROUNDS = 60
NAMED = {workload.name: workload for workload in WORKLOADS}


def _step(
    workload: Workload,
    arrays: Any = None,
    function: Callable[..., Array] = fmha.dot_product_attention,
    **static: Any,
) -> Callable[[], Any]:
    def step(primals: list[Array], d_out: Array, arrays: Any) -> Any:
        attention = functools.partial(function, implementation="cudnn", **static)
        out, pull_back = jax.vjp(functools.partial(attention, **arrays), *primals)
        return out, pull_back(d_out)

    arguments = *inputs(workload), jax.device_put(arrays or {})
    return functools.partial(jax.jit(step).lower(*arguments).compile(), *arguments)


def flax_block_times() -> dict[str, float]:
    """The gradient of a block of width 1024 on 4 x 4096 tokens, with Flax's float causal mask."""
    x = jax.random.normal(jax.random.key(0), (4, 4096, 1024), jnp.bfloat16)
    mask = nn.make_causal_mask(x[..., 0])
    params = jax.jit(StockBlock(nn.dot_product_attention).init)(jax.random.key(1), x[:, :8], None)

    def step(attention: Callable[..., Array]) -> Callable[[], Any]:
        def loss(params: Any, x: Array, mask: Array) -> Array:
            return (StockBlock(attention).apply(params, x, mask).astype(jnp.float32) ** 2).mean()

        return functools.partial(jax.jit(jax.value_and_grad(loss, (0, 1))), params, x, mask)

    return race({"stock": step(nn.dot_product_attention), "ours": step(attention_fn)}, ROUNDS)


def option_times() -> dict[str, float]:
    w, key = NAMED["llama"], jax.random.key(0)
    causal = functools.partial(_step, w, is_causal=True)
    ids = segment_ids(NAMED["packed"])
    keep = jax.random.bernoulli(key, 0.9, (w.queries, w.queries))
    steps = {
        "plain": causal(),
        "deterministic_grad": causal(deterministic_grad=True),
        "dropout_rng": causal({"dropout_rng": key}, dropout_rate=0.1),
        "dropout_mask": causal({"dropout_mask": keep}, dropout_rate=0.1),
        "full lengths": causal({"key_value_seq_lengths": jnp.full(w.batch, w.queries)}),
        "packed": causal({"segment_ids": ids}),
        "packed, with padding": causal({"segment_ids": jnp.asarray(ids).at[:, -9:].set(-1)}),
        "packed, an id comes back": causal({"segment_ids": ids % 5}),
    }
    return race(steps, ROUNDS)


def context_times() -> dict[str, float]:
    """All the steps of four ranks, one after the other on one GPU, beside one plain call."""
    w = dataclasses.replace(NAMED["llama"], batch=1, queries=32768)
    steps = {
        strategy: _step(w, function=on_emulated_ranks(4), is_causal=True, strategy=strategy)
        for strategy in ("ring", "all_gather")
    }
    return race(steps | {"plain": _step(w, is_causal=True)}, ROUNDS)


def modifier_times() -> dict[str, float]:
    w = NAMED["llama"]
    causal = functools.partial(_step, w, is_causal=True)
    steps = {
        "plain": causal(),
        "ALiBi": causal(score_mod=score_mods.alibi(score_mods.alibi_slopes(w.heads))),
        "logits_soft_cap": causal(logits_soft_cap=50),
        "the cap as a score_mod": causal(score_mod=lambda s, *_: 50 * jnp.tanh(s / 50)),
        "sinks": causal({"sinks": jnp.zeros(w.heads)}),
    }
    return race(steps, ROUNDS)


def report_modifiers() -> bool:
    times = modifier_times()
    for name, milliseconds in times.items():
        print(f"llama, {name}: {milliseconds:.2f} ms, {milliseconds / times['plain']:.3f}x")
    print("ALiBi may take at most 1.15x")
    return times["ALiBi"] <= 1.15 * times["plain"]


def report_options() -> bool:
    for name, milliseconds in option_times().items():
        print(f"llama, {name}: {milliseconds:.2f} ms")
    return True


def report_flax() -> bool:
    times = flax_block_times()
    speed_up = times["stock"] / times["ours"]
    print(
        f"Flax block: {times['stock']:.2f} ms, and {times['ours']:.2f} ms with attention_fn: "
        f"{speed_up:.2f}x (at least 2)"
    )
    return speed_up >= 2


def report_context() -> bool:
    times = context_times()
    for name, milliseconds in times.items():
        print(f"32768 tokens, {name}: {milliseconds:.1f} ms, {milliseconds / times['plain']:.3f}x")
    print("the ring may take at most 1.25x")
    return times["ring"] <= 1.25 * times["plain"]


REPORTS = {
    "options": report_options,
    "flax": report_flax,
    "context": report_context,
    "sharded": sharded.report,
    "long": long_rows.report,
    "modifiers": report_modifiers,
    "scores": scores.report,
    "caches": inference.report_caches,
    "fp8": inference.report_fp8,
    "llama": llama.report,
    "host": host.report,
    "compiling": compiling.report,
    "rewriter": rewriter.report_training,
    "rewriting": rewriter.report_rewriting,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=REPORTS, default=list(REPORTS))
    names = parser.parse_args().only
    if jax.default_backend() == "cpu" and names != ["rewriting"]:
        sys.exit("These measurements need an NVIDIA GPU, except for --only rewriting.")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    passed = [REPORTS[name]() for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
