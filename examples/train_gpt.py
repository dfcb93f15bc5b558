"""Trains a small GPT on packed documents, and prints a sample of what it has learnt.

python examples/train_gpt.py                      # on Python's standard library
python examples/train_gpt.py --data a.txt b.txt   # on your own files
python examples/train_gpt.py --attention jax      # the same run on stock JAX attention
python examples/train_gpt.py --mesh 2,2,2         # on eight devices: data, tensor, context
"""

import argparse
import dataclasses
import functools
import json
import re
import sysconfig
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sampling
from gpt import NEW_DOCUMENT, Gpt, Size
from jax import Array
from parallel import Parallel, parse_mesh
from tqdm import tqdm

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha.flax import attention_fn


def fused_attention(query: Array, key: Array, value: Array, documents: Array) -> Array:
    return attention_fn(query, key, value, is_causal=True, segment_ids=documents)


def stock_attention(
    query: Array, key: Array, value: Array, documents: Array, **options: Any
) -> Array:
    mask = documents[:, None, :, None] == documents[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, **options)


ATTENTION = {
    "fmha": fused_attention,
    "jax": stock_attention,
    "jax-cudnn": functools.partial(stock_attention, implementation="cudnn"),
}


@dataclasses.dataclass(frozen=True)
class Preset:
    size: Size
    batch: int
    length: int
    steps: int
    learning_rate: float


PRESETS = {
    "small": Preset(Size(2, 4, 32, jnp.float32), 16, 128, steps=400, learning_rate=5e-3),
    "large": Preset(Size(6, 8, 64, jnp.bfloat16), 8, 4096, steps=500, learning_rate=1e-3),
}


def read_text(paths: list[Path]) -> np.ndarray:
    """Each file is a document. In the standard library, each top-level definition is one."""
    separator = bytes([NEW_DOCUMENT])
    if paths:
        text = b"".join(separator + path.read_bytes() for path in paths)
    else:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = b"".join(separator + path.read_bytes() for path in modules)
        text = re.sub(rb"(?<=\n)(?=def |class )", separator, text)
    return np.frombuffer(text, np.uint8)


def batches(text: np.ndarray, preset: Preset, seed: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(seed)
    while True:
        starts = generator.integers(text.size - preset.length, size=(preset.batch, 1))
        yield text[starts + np.arange(preset.length + 1)].astype(np.int32)


def make_optimizer(preset: Preset) -> optax.GradientTransformation:
    peak, warmup = preset.learning_rate, preset.steps // 10
    schedule = optax.warmup_cosine_decay_schedule(0, peak, warmup, preset.steps, peak / 10)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def make_step(model: Gpt, optimizer: optax.GradientTransformation, layout: Any = None) -> Any:
    def loss_of(params: Any, tokens: Array) -> Array:
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(layout, None))
    def step(state: Any, tokens: Array) -> tuple[Any, Array]:
        params, optimizer_state = state
        loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    return step


def describe_attention(name: str, preset: Preset, hlo: str) -> str:
    size = preset.size
    query = jax.ShapeDtypeStruct(
        (preset.batch, preset.length, size.heads, size.head_size), size.dtype
    )
    if name != "fmha":
        return f"{name} (jax.nn.dot_product_attention)"
    documents = jax.ShapeDtypeStruct(query.shape[:2], jnp.int32)
    route = fmha.explain(query, query, query, is_causal=True, segment_ids=documents).backward
    calls = Counter(re.findall(r'custom_call_target="(jax_cudnn_fmha_\w+)"', hlo))
    found = "".join(f", {count} x {target}" for target, count in calls.items())
    return f"jax_cudnn_fmha on {route.implementation} ({route.reason}){found}"


def train(
    step: Callable[..., Any], state: Any, data: Iterator[np.ndarray], preset: Preset
) -> tuple[Any, list[float], float]:
    """Returns the final state, each step's loss and the tokens per second."""
    # The first step also loads the kernels, so the clock starts after it.
    state, loss = step(state, next(data))
    losses, start, speed = [float(loss)], time.perf_counter(), 0.0
    with tqdm(range(1, preset.steps), initial=1, total=preset.steps, unit="step") as progress:
        for index in progress:
            state, loss = step(state, next(data))
            losses.append(loss)
            if index % 10 == 0 or index == preset.steps - 1:
                latest = float(loss)
                speed = index * preset.batch * preset.length / (time.perf_counter() - start)
                progress.set_postfix_str(f"loss {latest:.3f}, {speed:,.0f} tokens/s", refresh=False)
    return state, [float(loss) for loss in losses], speed


def trained(preset: Preset, text: np.ndarray) -> tuple[Gpt, Any]:
    """The model and its parameters, for the other examples."""
    model, optimizer = Gpt(preset.size, fused_attention), make_optimizer(preset)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 16), np.int32))
    state = params, jax.jit(optimizer.init)(params)
    return model, train(make_step(model, optimizer), state, batches(text, preset, 0), preset)[0][0]


def generate(model: Gpt, params: Any, prompt: bytes, length: int, seed: int) -> str:
    sample = sampling.with_cache if model.attention is fused_attention else sampling.without_cache
    text = sample(model, params, prompt[max(prompt.rfind(NEW_DOCUMENT), 0) :], length, seed)
    return text.lstrip(bytes([NEW_DOCUMENT])).decode(errors="replace")


def parse_arguments() -> tuple[argparse.Namespace, Preset, np.ndarray]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, nargs="+", default=[], help="text files")
    parser.add_argument("--attention", choices=ATTENTION, default="fmha")
    parser.add_argument("--preset", choices=PRESETS, help="default: large on a GPU, else small")
    parser.add_argument("--steps", type=int, help="default: the preset's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--losses", type=Path, help="write each step's loss to this JSON file")
    parser.add_argument(
        "--mesh",
        type=parse_mesh,
        metavar="DATA,TENSOR,CONTEXT",
        help="split the batch, the heads and the sequence among that many devices each",
    )
    arguments = parser.parse_args()

    preset = PRESETS[arguments.preset or ("small" if jax.default_backend() == "cpu" else "large")]
    if arguments.steps is not None:
        if arguments.steps < 2:
            parser.error(f"--steps must be at least 2; got {arguments.steps}")
        preset = dataclasses.replace(preset, steps=arguments.steps)
    if arguments.mesh:
        wholes = preset.batch, preset.size.heads, preset.length
        if any(whole % parts for whole, parts in zip(wholes, arguments.mesh, strict=True)):
            parser.error(f"--mesh must divide the batch, heads and length {wholes}")
        if (needed := np.prod(arguments.mesh)) > jax.device_count():
            parser.error(
                f"--mesh needs {needed} devices, and JAX has {jax.device_count()}. "
                f"To try it on the CPU, set JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES={needed}"
            )
    try:
        text = read_text(arguments.data)
    except OSError as error:
        parser.error(f"--data: {error}")
    if text.size <= preset.length:
        parser.error(f"--data must hold more than {preset.length} bytes; got {text.size}")
    return arguments, preset, text


def main() -> None:
    arguments, preset, text = parse_arguments()
    model, optimizer = Gpt(preset.size, ATTENTION[arguments.attention]), make_optimizer(preset)
    tokens = np.zeros((preset.batch, preset.length + 1), np.int32)
    params = jax.jit(model.init)(jax.random.key(arguments.seed), tokens[:, 1:])
    state = params, jax.jit(optimizer.init)(params)
    if arguments.mesh:
        parallel = Parallel.over(arguments.mesh)
        attention = parallel.attention(model.attention, is_ours=arguments.attention == "fmha")
        state = jax.device_put(state, layout := parallel.layout(state))
        step = make_step(Gpt(preset.size, attention, parallel.place), optimizer, layout)
    else:
        step = make_step(model, optimizer)
    step = step.lower(state, tokens).compile()

    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    mesh = (
        ", mesh of {} data x {} tensor x {} context".format(*arguments.mesh)
        if arguments.mesh
        else ""
    )
    print(f"device:    {jax.devices()[0].device_kind}{mesh}")
    print(
        f"model:     {count / 1e6:.1f}M parameters, {preset.batch} x {preset.length} tokens a step"
    )
    print(f"text:      {text.size / 1e6:.1f} MB")
    print(
        f"attention: {describe_attention(arguments.attention, preset, step.as_text())}", flush=True
    )

    state, losses, speed = train(step, state, batches(text, preset, arguments.seed), preset)
    print(f"loss:      {losses[0]:.3f} -> {np.mean(losses[-10:]):.3f}")
    print(f"speed:     {speed:,.0f} tokens/s")
    if arguments.losses:
        arguments.losses.write_text(json.dumps(losses))
    prompt = text[:9].tobytes() if arguments.data else bytes([NEW_DOCUMENT]) + b"def "
    params = jax.device_put(jax.device_get(state[0]))
    print(f"sample:\n{generate(model, params, prompt, min(preset.length, 512), arguments.seed)}")


if __name__ == "__main__":
    main()
