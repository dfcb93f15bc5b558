"""A small serving engine for the example GPT: continuous batching over a paged KV cache.

It trains the model briefly, serves requests that come and go, and checks each answer against greedy
generation without a cache.
"""

import argparse
import collections
import dataclasses
import functools
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import train_gpt
from gpt import NEW_DOCUMENT, Gpt
from jax import Array

import jax_cudnn_fmha as fmha

PAGE_SIZE = 16
# By dtype, the stored entry that stands for the largest one that was seen. The rest is headroom.
EIGHT_BITS = {"float8_e4m3fn": 128, "float8_e5m2": 128, "int8": 100}


class Pool(NamedTuple):
    pages: Array
    # For each head, if the pages have 8 bits.
    scale: Array | None


# For each layer, its keys and its values.
Cache = list[tuple[Pool, Pool]]


@dataclasses.dataclass
class Request:
    # The prompt, and then the answer as it grows.
    tokens: list[int]
    final_length: int
    # The tokens that the cache holds, and where.
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)


class Batch(NamedTuple):
    """One step's input. Its shapes never change, so one compiled program serves every mix."""

    tokens: Any
    positions: Any
    page_table: Any
    lengths: Any
    offsets: Any


def greedy(logits: Array) -> Array:
    """The text stays one document."""
    return logits.at[..., NEW_DOCUMENT].set(-jnp.inf).argmax(axis=-1)


def forward(model: Gpt, params: Any, cache: Cache, batch: Batch) -> tuple[Cache, Array]:
    """Appends the batch to the cache, and gives each sequence's next token."""
    updated, places = Cache(), (batch.page_table, batch.lengths)

    def append(pool: Pool, new: Array) -> Pool:
        options = {"query_offsets": batch.offsets, "scale": pool.scale}
        return pool._replace(pages=fmha.append_to_pages(pool.pages, new[0], *places, **options))

    def attend(query: Array, key: Array, value: Array, _: Array) -> Array:
        keys, values = map(append, cache[len(updated)], (key, value))
        updated.append((keys, values))
        arrays = query[0], keys.pages, values.pages, *places, batch.offsets
        out = fmha.ragged_paged_attention(*arrays, key_scale=keys.scale, value_scale=values.scale)
        return out[None]

    # The model adds its `start` to each token's row.
    start = batch.positions - jnp.arange(len(batch.tokens))
    logits = model.clone(attention=attend).apply(params, batch.tokens[None], start)
    return updated, greedy(logits[0, batch.offsets[1:] - 1])


def largest_entries(model: Gpt, params: Any, tokens: Array) -> list[list[Array]]:
    """In each head of each layer's keys and values, on a sample of the text."""
    found = []

    def attend(query: Array, key: Array, value: Array, documents: Array) -> Array:
        found.append([jnp.abs(x).max(axis=(0, 1, 3)).astype(jnp.float32) for x in (key, value)])
        return model.attention(query, key, value, documents)

    model.clone(attention=attend).apply(params, tokens[None])
    return found


class Engine:
    """Runs up to `slots` requests at once, and up to `budget` tokens in a step."""

    def __init__(
        self,
        model: Gpt,
        params: Any,
        slots: int,
        budget: int,
        longest: int,
        dtype: Any,
        scales: Any,
    ) -> None:
        self.slots, self.budget, self.table_size = slots, budget, -(-longest // PAGE_SIZE)
        self.waiting = collections.deque[Request]()
        self.running: list[Request] = []
        # Too few for every slot to be full, as on a real server.
        self.free_pages = list(range(max(slots * 3 // 4, 1) * self.table_size))
        shape = len(self.free_pages), PAGE_SIZE, model.size.heads, model.size.head_size
        self.params = params
        self.cache = [tuple(Pool(jnp.zeros(shape, dtype), x) for x in layer) for layer in scales]
        step = jax.jit(functools.partial(forward, model), donate_argnums=1)
        self.forward = step.lower(params, self.cache, self._batch([])).compile()

    def _admit(self) -> None:
        """A request gets all its pages at once, so none has to be stopped for lack of them."""
        while self.waiting and len(self.running) < self.slots:
            needed = -(-self.waiting[0].final_length // PAGE_SIZE)
            if needed > len(self.free_pages):
                return
            self.running.append(request := self.waiting.popleft())
            request.pages = [self.free_pages.pop() for _ in range(needed)]

    def _chunks(self) -> list[int]:
        """Older requests come first, so those that decode never wait for a new prompt."""
        ends = np.cumsum([len(x.tokens) - x.cached for x in self.running], dtype=int)
        return np.diff(np.minimum(ends, self.budget), prepend=0).tolist()

    def _batch(self, chunks: list[int]) -> Batch:
        shapes = self.budget, self.budget, (self.slots, self.table_size), self.slots, self.slots + 1
        batch = Batch(*(np.zeros(shape, np.int32) for shape in shapes))
        for slot, (request, size) in enumerate(zip(self.running, chunks, strict=True)):
            first, end = batch.offsets[slot], request.cached + size
            batch.tokens[first : first + size] = request.tokens[request.cached : end]
            batch.positions[first : first + size] = range(request.cached, end)
            batch.page_table[slot, : len(request.pages)] = request.pages
            batch.lengths[slot], batch.offsets[slot + 1 :] = end, first + size
        return batch

    def step(self) -> None:
        self._admit()
        chunks = self._chunks()
        self.cache, next_tokens = self.forward(self.params, self.cache, self._batch(chunks))
        for request, size, token in zip(self.running, chunks, next_tokens.tolist(), strict=False):
            request.cached += size
            if request.cached == len(request.tokens):
                request.tokens.append(token)
            if len(request.tokens) == request.final_length:
                self.free_pages += request.pages
        self.running = [x for x in self.running if len(x.tokens) < x.final_length]

    def serve(self, requests: list[Request], arrivals_per_step: int) -> None:
        arriving = collections.deque(requests)
        while arriving or self.waiting or self.running:
            self.waiting += (
                arriving.popleft() for _ in range(min(arrivals_per_step, len(arriving)))
            )
            self.step()


def shortfalls(model: Gpt, params: Any, requests: list[Request], prompts: list[int]) -> np.ndarray:
    """For each answered token, how far its logit is below the greedy one's, without a cache.

    If all are zero, then greedy generation without a cache gives the same answers.
    """

    @jax.jit
    def of_row(params: Any, tokens: Array) -> Array:
        logits = model.apply(params, tokens[None])[0, :-1]
        rows = jnp.arange(len(logits))
        return logits[rows, greedy(logits)] - logits[rows, tokens[1:]]

    longest, found = max(x.final_length for x in requests), []
    for request, prompt in zip(requests, prompts, strict=True):
        row = np.pad(np.int32(request.tokens), (0, longest - request.final_length))
        found.append(np.asarray(of_row(params, row))[prompt - 1 : request.final_length - 1])
    return np.concatenate(found)


def drawn_requests(text: np.ndarray, count: int, longest: int) -> list[Request]:
    """Prompts are pieces of the training text."""
    generator, text = np.random.default_rng(0), text[text != NEW_DOCUMENT]
    starts = generator.integers(len(text) - longest, size=count)
    prompts, answers = generator.integers(1, longest // 2 + 1, (2, count)).tolist()
    return [
        Request(text[start : start + prompt].tolist(), prompt + answer)
        for start, prompt, answer in zip(starts, prompts, answers, strict=True)
    ]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


def main() -> int:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=100, help="of training")
    parser.add_argument("--requests", type=positive, default=12 if on_cpu else 512)
    parser.add_argument("--slots", type=positive, default=4 if on_cpu else 128)
    parser.add_argument(
        "--budget", type=positive, default=32 if on_cpu else 512, help="tokens a step"
    )
    parser.add_argument("--cache", choices=EIGHT_BITS, help="default: the model's dtype")
    arguments = parser.parse_args()

    preset = train_gpt.PRESETS["small" if on_cpu else "large"]
    preset = dataclasses.replace(preset, steps=max(arguments.steps, 2))
    text, longest = train_gpt.read_text([]), min(preset.length, 1024)
    model, params = train_gpt.trained(preset, text)

    requests = drawn_requests(text, arguments.requests, longest)
    prompts = [len(request.tokens) for request in requests]
    dtype, scales = jnp.dtype(arguments.cache or model.size.dtype), [[None] * 2] * model.size.layers
    if arguments.cache:
        largest = jax.jit(functools.partial(largest_entries, model))(params, text[:longest])
        scales = jax.tree.map(lambda x: x / EIGHT_BITS[arguments.cache], largest)
    engine = Engine(model, params, arguments.slots, arguments.budget, longest, dtype, scales)
    start = time.perf_counter()
    engine.serve(requests, arrivals_per_step=2)
    seconds = time.perf_counter() - start

    gaps = shortfalls(model, params, requests, prompts)
    print(f"device:   {jax.devices()[0].device_kind}")
    print(f"cache:    {dtype}")
    print(f"served:   {len(requests)} requests, with {sum(prompts):,} tokens of prompts")
    print(f"speed:    {gaps.size / seconds:,.0f} generated tokens/s")
    print(f"uncached: {np.sum(gaps == 0):,} of {gaps.size:,} tokens are the same")
    if gaps.any():
        print(f"          the others' logits are within {gaps.max():.3f} of the greatest")
    # Rounding decides between logits that are this close.
    step = 1 / EIGHT_BITS["int8"] if dtype == jnp.int8 else float(jnp.finfo(dtype).eps) / 4
    return int(gaps.max() > 32 * max(float(jnp.finfo(preset.size.dtype).eps), step) + 1e-4)


if __name__ == "__main__":
    sys.exit(main())
