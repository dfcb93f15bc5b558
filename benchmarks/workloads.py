"""What is timed, and how fast it must be."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

BEST_PEER = "best peer"
# Yardsticks, which run wherever a floor names them: a copy that moves as many bytes as the cache
# holds, and our own 16-bit attention.
COPY, BF16 = "copy", "fmha-bf16"


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    queries: int
    heads: int
    kv_heads: int
    head_size: int
    # The least speed-up over each peer.
    floors: Mapping[str, float]
    keys: int | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    bias: bool = False
    # The lengths of the documents packed into each row.
    documents: tuple[tuple[int, ...], ...] | None = None
    # Causality and documents arrive only as a boolean array, at run time.
    dense_mask: bool = False
    soft_cap: float | None = None
    # One forward call with bottom-right alignment, instead of forward and backward.
    inference: bool = False
    # The length of each example's cache arrives at run time.
    lengths: bool = False
    # Ours reads the cache in pages. The peers read the same one whole.
    page_size: int | None = None
    fp8: bool = False

    @property
    def kv_length(self) -> int:
        return self.keys or self.queries

    def shrunk(self, factor: int) -> "Workload":
        """A smaller stand-in, for trying the benchmark itself on a CPU."""
        queries = max(self.queries // factor, min(self.queries, 4))
        documents = self.documents and ((queries // 4, queries - queries // 4),)
        keys = self.keys and self.keys // factor
        return dataclasses.replace(self, batch=1, queries=queries, keys=keys, documents=documents)


_DOCUMENTS = ((3000, 200, 1500, 492, 1000, 2000), (700, 4096, 96, 1300, 1000, 1000))
_LLAMA = 2, 8192, 32, 8, 128
_DECODING = (
    Workload(
        f"{f'paged{page_size}' if page_size else 'decode'}-{name}",
        *(batch, 1, 32, 8, 128),
        {COPY: 0.85},
        keys=keys,
        inference=True,
        lengths=True,
        page_size=page_size,
    )
    for name, batch, keys in (("batch", 32, 8192), ("long", 1, 131072))
    for page_size in (None, 16, 128)
)

WORKLOADS = (
    Workload("llama", *_LLAMA, {"jax-cudnn": 1.03}, causal=True),
    Workload("gpt2", 32, 1024, 12, 12, 64, {"jax-cudnn": 1.05}, causal=True),
    Workload("head256", 2, 8192, 16, 8, 256, {"jax-cudnn": 0.98}, causal=True),
    Workload("vit", 256, 197, 12, 12, 64, {BEST_PEER: 1.15}),
    Workload("window", *_LLAMA, {"jax-cudnn": 1.0}, causal=True, window=(1023, 0)),
    Workload("band", 4, 8192, 12, 12, 64, {"fa3": 0.9}, window=(64, 64)),
    Workload("bias", 8, 2048, 16, 16, 64, {"jax-cudnn": 1.0}, bias=True),
    Workload("packed", *_LLAMA, {"jax-cudnn": 5, "fa3": 0.85}, causal=True, documents=_DOCUMENTS),
    Workload("mask-causal", 2, 4096, 32, 8, 128, {BEST_PEER: 1.7}, causal=True, dense_mask=True),
    Workload(
        "mask-packed", *_LLAMA, {BEST_PEER: 4.5}, causal=True, documents=_DOCUMENTS, dense_mask=True
    ),
    Workload("softcap", *_LLAMA, {BEST_PEER: 1.1}, causal=True, soft_cap=50.0),
    Workload("head512", 1, 4096, 16, 4, 512, {"jax-xla": 1.2}, causal=True),
    Workload("draft4", 1, 4, 32, 8, 128, {"fa3": 0.95}, keys=131072, causal=True, inference=True),
    *_DECODING,
    Workload("fp8", *_LLAMA, {BF16: 1.15}, causal=True, inference=True, fp8=True),
)


def segment_ids(workload: Workload) -> np.ndarray:
    rows = workload.documents or [(workload.queries,)] * workload.batch
    return np.stack([np.repeat(np.arange(len(row), dtype=np.int32), row) for row in rows])


def mask(workload: Workload, *, band: bool = True) -> Array:
    """[B, 1, T, S]: the documents and, if asked, causality and the window."""

    @jax.jit
    def build(ids: Array) -> Array:
        offset = workload.kv_length - workload.queries
        distance = jnp.arange(workload.queries)[:, None] + offset - jnp.arange(workload.kv_length)
        keep = jnp.ones((workload.batch, 1, *distance.shape), bool)
        if workload.documents:
            keep &= ids[:, None, :, None] == ids[:, None, None, :]
        if band and workload.causal:
            keep &= distance >= 0
        if band and workload.window:
            keep &= (distance <= workload.window[0]) & (-distance <= workload.window[1])
        return keep

    return build(segment_ids(workload))


def flops(workload: Workload) -> float:
    """Counts only the scores that are kept. The backward pass counts as 2.5 forward passes."""
    kept = float(mask(workload).sum(dtype=jnp.float32))
    return 4 * kept * workload.heads * workload.head_size * (1 if workload.inference else 3.5)


def inputs(workload: Workload) -> tuple[list[Array], Array]:
    """The differentiated arrays and the output's cotangent."""
    b, t, s, d = workload.batch, workload.queries, workload.kv_length, workload.head_size
    query, key = (b, t, workload.heads, d), (b, s, workload.kv_heads, d)
    shapes: list[Any] = [query, query, key, key, *[(1, workload.heads, t, s)] * workload.bias]
    d_out, *primals = (
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
        for seed, shape in enumerate(shapes)
    )
    return primals, d_out
