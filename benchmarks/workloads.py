"""What is timed, and how fast it must be."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.choices import Choice
from benchmarks.patterns import PATTERNS
from benchmarks.public import CALLS, MASKS

OURS, OURS_ON_CUDNN, JAX_XLA = "fmha", "fmha-cudnn", "jax-xla"
# The best peer is known only once each of the rivals has a time or lacks the option. Plain XLA has
# no fused kernel, so it need not run, but it counts if it does.
BEST_PEER, RIVALS = "best peer", ("jax-cudnn", "tokamax-mosaic", "tokamax-triton", "fa3")
# What JAX gives without any library: the faster of einsums and, where it runs, its cuDNN call.
STOCK = "stock JAX"
# Yardsticks: a copy that moves as many bytes as the KV cache holds, our own 16-bit attention, our
# own call without the option that the row is about, and with a `mask_mod` for an array.
COPY, BF16, PLAIN, MASK_MOD = "copy", "fmha-bf16", "fmha-plain", "fmha-mask-mod"
# Our own call with a selection of single tokens as a boolean array.
MASK_ARRAY = "fmha-mask-array"
# For paged calls: ours over a dense cache, and two of cuDNN's for a chunk and the single tokens.
DENSE, TWO_CALLS = "fmha-dense", "fmha-two-calls"
# Plain JAX, which reads a cache as it lies.
EINSUMS = "two-einsums"
# A floor under this name is a rate.
RATE = "TFLOP/s"
DROPOUT_RATE, T5_BUCKETS = 0.1, 32


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    queries: int
    heads: int
    kv_heads: int
    head_size: int
    # The least speed-up over each peer.
    floors: Mapping[str, float] = dataclasses.field(hash=False)
    keys: int | None = None
    value_size: int | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    bias: bool = False
    # As in a protein model: each example hides a tenth of its keys, and ours gets the batch as the
    # second of two dimensions.
    triangle: bool = False
    # T5's table gets a gradient.
    score_mod: Literal["alibi", "t5"] | None = None
    dropout: Literal["dropout_rng", "dropout_mask"] | None = None
    # The lengths of the documents packed into each row.
    documents: tuple[tuple[int, ...], ...] | None = None
    # A key of PATTERNS. Ours gets it as a `mask_mod`, and the peers as an array.
    pattern: str | None = None
    # Causality, documents and a pattern arrive only as a boolean array, at run time.
    dense_mask: bool = False
    # Ours gets it as a `KeySelection`, and building its lists counts.
    choice: Choice | None = None
    soft_cap: float | None = None
    # An option that only our own call gets.
    flag: Literal["deterministic_grad", "accurate_grad", "return_max_logits"] | None = None
    dtype: str = "bfloat16"
    # For our own call. XLA's products take TF32 by default.
    precision: str | None = None
    # One `jax.jvp` in query, key and value, instead of forward and backward.
    forward_mode: bool = False
    # So many calls in a row, each under a `jax.checkpoint` that saves our residuals.
    checkpointed: int = 0
    # One forward call with bottom-right alignment, instead of forward and backward.
    inference: bool = False
    # The length of each example's cache arrives at run time.
    lengths: bool = False
    # Ours reads the cache in pages. The peers read the same one whole.
    page_size: int | None = None
    # The queries are a binary tree of draft tokens.
    tree: bool = False
    # The first example has so many queries instead, and ours gets them all as one ragged array.
    chunk: int = 0
    # Example b hides the first b / batch of its keys.
    left_padded: bool = False
    fp8: bool = False
    # Our pages hold the keys and values in 8 bits.
    fp8_cache: bool = False
    # Our cache holds them in int8, with a scale for each token and head.
    token_scales: bool = False
    # The order of our cache's axes, and whether one pool has the keys and the values.
    kv_layout: str | None = None
    interleaved: bool = False
    # The values are the first entries of the keys.
    latent: bool = False
    # Ours runs an A100's kernels.
    portable: bool = False
    # So many residual layers of projections around the attention, stacked under `lax.scan`.
    layers: int = 0
    width: int = 1024
    # The call comes from such a model, and benchmarks/stock.py makes it for every contender.
    model: str | None = None
    # For such a call: a key of MASKS, whether each layer has a mask of its own, and sinks.
    hides: str | None = None
    mask_each: bool = False
    sinks: bool = False
    # So many layers with keys and values of their own, so many times over.
    caches: int = 1
    repeats: int = 1
    # Another workload at other sizes. That one's floors only say who runs here.
    is_neighbour: bool = False

    @property
    def kv_length(self) -> int:
        return self.keys or self.queries

    @property
    def has_own_cache(self) -> bool:
        """Whether ours gets the keys and values in another form, which follows the usual one."""
        return bool(self.fp8_cache or self.token_scales or self.kv_layout or self.interleaved)

    @property
    def chained(self) -> int:
        """A model makes such short calls one after another, inside one program."""
        return 4 if self.inference and not (self.fp8 or self.model or self.choice) else 1

    @property
    def summary(self) -> str:
        """The options, for the manual."""
        options = {
            f"{self.model}": self.model,
            f"{self.caches} layers": self.caches > 1,
            f"{self.repeats} calls": self.repeats > 1,
            f"{self.layers} layers of width {self.width} under `lax.scan`": self.layers,
            f"{self.kv_length:,} keys": self.keys,
            f"values of {self.value_size}": self.value_size,
            "bottom-right causal" if self.inference else "causal": self.causal,
            f"window {self.window}": self.window,
            "bias `[1, N, T, S]`" + " and its gradient" * (not self.inference): self.bias,
            MASKS[self.hides].summary if self.hides else "": self.hides,
            "one for each layer": self.mask_each,
            "sinks": self.sinks,
            "a mask `[B, 1, 1, S]`": self.triangle,
            "ALiBi": self.score_mod == "alibi",
            "a T5 table and its gradient": self.score_mod == "t5",
            "`dropout_rng`": self.dropout == "dropout_rng",
            "`dropout_mask` `[T, S]`": self.dropout == "dropout_mask",
            "packed": self.documents,
            PATTERNS[self.pattern].summary if self.pattern else "no pattern": self.pattern,
            "as a run-time mask": self.dense_mask,
            self.choice.summary if self.choice else "no choice": self.choice,
            f"soft cap {self.soft_cap or 0:g}": self.soft_cap,
            f"`{self.flag}`": self.flag,
            self.dtype: self.dtype != "bfloat16",
            f'`precision="{self.precision}"`': self.precision,
            "`jax.jvp`": self.forward_mode,
            f"{self.checkpointed} calls under `jax.checkpoint`": self.checkpointed,
            f"pages of {self.page_size}": self.page_size,
            "in `float8_e4m3fn`": self.fp8_cache,
            "in int8 with a scale for each token": self.token_scales,
            f'`kv_layout="{self.kv_layout}"`': self.kv_layout,
            "`interleaved`": self.interleaved,
            "latent": self.latent,
            "a tree of drafts": self.tree,
            f"one sequence with {self.chunk} queries": self.chunk,
            "left padding as a mask": self.left_padded,
            "forward": self.inference,
            "on the portable kernels": self.portable,
        }
        return ", ".join(text for text, applies in options.items() if applies) or "none"

    def shrunk(self, factor: int) -> "Workload":
        """A smaller stand-in, for trying the benchmark itself on a CPU."""
        queries = max(self.queries // factor, min(self.queries, 4))
        documents = self.documents and ((queries // 4, queries - queries // 4),)
        keys = self.keys and max(self.keys // factor, min(self.keys, 16))
        chunk = self.chunk // factor
        sizes = {
            "batch": 1 + bool(chunk),
            "chunk": chunk,
            "queries": queries,
            "keys": keys,
            "width": self.width // factor,
            "caches": min(self.caches, 2),
            "repeats": min(self.repeats, 2),
        }
        return dataclasses.replace(self, documents=documents, **sizes)


_DOCUMENTS = ((3000, 200, 1500, 492, 1000, 2000), (700, 4096, 96, 1300, 1000, 1000))
_LLAMA, _WIDE, _GPT2 = (2, 8192, 32, 8, 128), (2, 8192, 16, 8, 256), (32, 1024, 12, 12, 64)
_VIT = 256, 197, 12, 12, 64
_HEADS = 32, 8, 128
_PAGED: dict[str, Any] = {"causal": True, "inference": True, "page_size": 16}
_DECODING = (
    Workload(
        f"{f'paged{page_size}' if page_size else 'decode'}-{name}",
        *(batch, 1, 32, 8, 128),
        {COPY: 0.95},
        keys=keys,
        inference=True,
        lengths=True,
        page_size=page_size,
    )
    for name, batch, keys in (("batch", 32, 8192), ("long", 1, 131072))
    for page_size in (None, 16, 128)
)
_STEP: dict[str, Any] = {"keys": 8192, "inference": True, "lengths": True}
_LAYOUTS = (
    Workload(
        name, 16, 1, *_HEADS, {EINSUMS: 1.0, PLAIN: 1 / 1.05}, kv_layout=x, page_size=size, **_STEP
    )
    for name, x, size in (
        ("head-major", "BKSD", None),
        ("token-major", "SKBD", None),
        ("head-major-paged", "KPSD", 16),
    )
)
_TOKEN_SCALES = (
    Workload(name, 32, 1, *_HEADS, {BF16: 1.5}, token_scales=True, page_size=size, **_STEP)
    for name, size in (("token-scales", 16), ("token-scales-dense", None))
)
_MASK_MODS = (
    Workload("shared-prefix", *_LLAMA, {"jax-cudnn": 7.5}, pattern="shared-prefix"),
    Workload("image-spans", *_LLAMA, {"jax-cudnn": 3.5}, pattern="image-spans"),
    Workload("video", 1, 16384, 24, 24, 128, {"jax-cudnn": 8}, pattern="video"),
)
_AS_ARRAYS = (
    dataclasses.replace(w, name=f"{w.name}-array", floors={MASK_MOD: 1 / 1.05}, dense_mask=True)
    for w in _MASK_MODS
)


def _short_documents(rows: int, tokens: int) -> tuple[tuple[int, ...], ...]:
    """Lengths that are drawn geometrically around 100."""
    ends = np.random.default_rng(0).geometric(1 / 100, (rows, tokens)).cumsum(axis=1)
    return tuple(tuple(np.diff([0, *x[x < tokens], tokens]).tolist()) for x in ends)


_ONE_USER: dict[str, Any] = {"keys": 2048, "inference": True, "model": "one user's chat"}
_SMALL = (
    Workload("one-user", 1, 1, 16, 8, 128, {STOCK: 1.1}, caches=14, hides="span", **_ONE_USER),
    Workload(
        "one-user-masks",
        1,
        1,
        16,
        8,
        128,
        {STOCK: 1.1},
        caches=14,
        hides="span",
        mask_each=True,
        **_ONE_USER,
    ),
    Workload("single-stream", 1, 1, *_HEADS, {EINSUMS: 1.1}, repeats=64, lengths=True, **_ONE_USER),
    Workload(
        "robot-step",
        *(1, 51, 8, 1, 256),
        {EINSUMS: 1.2},
        keys=867,
        inference=True,
        model="a robot's control loop",
        caches=18,
        hides="prefix",
    ),
    Workload(
        "ring",
        *(64, 1, 64, 8, 64),
        {EINSUMS: 1.8},
        keys=128,
        inference=True,
        model="a ring cache",
        caches=12,
        hides="keys",
        sinks=True,
    ),
    Workload("pooling", 8, 1, 16, 16, 64, {EINSUMS: 1.0}, keys=8192, model="a pooling head"),
    Workload("tiny-rows", 16384, 16, 8, 8, 64, {EINSUMS: 1.7}, model="attention over time"),
    Workload(
        "short-documents",
        4,
        8192,
        16,
        16,
        64,
        {PLAIN: 1 / 1.3},
        documents=_short_documents(4, 8192),
    ),
)
PUBLIC = tuple(
    Workload(
        name, b, t, n, k, d, {STOCK: 1 / 1.05}, keys=s if s != t else None, model=model, **options
    )
    for name, (model, (b, t, s, n, k, d), options) in CALLS.items()
)
_MINIMAX = 1, 32768, 64, 4, 128
_CHOSEN_BLOCKS = tuple(
    Workload(f"chosen-blocks{kind}", *sizes, {PLAIN: floor}, causal=True, choice=choice)
    for kind, sizes, choice, floor in (
        ("", _MINIMAX, Choice(16, 128), 4.5),
        ("-skewed", _MINIMAX, Choice(16, 128, is_skewed=True), 4.2),
        ("-by-head", (1, 65536, 16, 16, 128), Choice(8, 512), 3.5),
    )
)
_LATENTS: dict[str, Any] = {"causal": True, "latent": True, "value_size": 512}
_TOKENS: dict[str, Any] = _LATENTS | {"choice": Choice(2048, 1)}
# 520 TFLOP/s in the forward pass and 330 in the backward pass.
_BOTH_PASSES = {RATE: 368}
_CHOSEN_TOKENS = (
    Workload(
        "chosen-tokens", 1, 16384, 64, 1, 512, {MASK_ARRAY: 7}, choice=Choice(640, 1), **_LATENTS
    ),
    Workload("chosen-latents", 1, 8192, 64, 1, 576, _BOTH_PASSES, **_TOKENS),
    Workload("chosen-latents-long", 1, 32768, 64, 1, 576, _BOTH_PASSES, **_TOKENS),
    Workload("chosen-latents-prefill", 1, 8192, 64, 1, 576, {RATE: 520}, inference=True, **_TOKENS),
    Workload(
        "chosen-decode",
        64,
        1,
        64,
        1,
        576,
        {PLAIN: 15},
        keys=65536,
        page_size=64,
        inference=True,
        **_TOKENS,
    ),
)

WORKLOADS = (
    Workload("llama", *_LLAMA, {"jax-cudnn": 1.03, "fa3": 1.07}, causal=True),
    Workload("scanned", *_LLAMA, {"jax-cudnn": 1.0}, causal=True, layers=4),
    Workload("llama-2k", 8, 2048, 16, 16, 128, {"fa3": 1.04}, causal=True),
    Workload("dit", 2, 8192, 24, 24, 128, {"fa3": 1.0}),
    Workload("mqa", 1, 8192, 16, 1, 128, {"fa3": 1.0}, causal=True),
    Workload("gpt2", *_GPT2, {BEST_PEER: 1.12}, causal=True),
    Workload("head256", *_WIDE, {"jax-cudnn": 0.98, OURS_ON_CUDNN: 1.0}, causal=True),
    Workload("mla-train", 1, 8192, 32, 32, 192, {OURS_ON_CUDNN: 1.05}, causal=True, value_size=128),
    Workload("vit", *_VIT, {BEST_PEER: 1.15, OURS_ON_CUDNN: 1.15}),
    Workload("vit-147", 256, 147, 12, 12, 64, {OURS_ON_CUDNN: 1.15}),
    Workload("window", *_LLAMA, {"jax-cudnn": 1.0, "fa3": 1.12}, causal=True, window=(1023, 0)),
    Workload("band", 4, 8192, 12, 12, 64, {"fa3": 1.15}, window=(64, 64)),
    Workload("bias", 8, 2048, 16, 16, 64, {BEST_PEER: 1.15}, bias=True),
    Workload("triangle", 384, 384, 4, 4, 32, {JAX_XLA: 4}, bias=True, triangle=True),
    Workload("alibi", *_LLAMA, {PLAIN: 1 / 1.08}, causal=True, score_mod="alibi"),
    Workload("t5", 8, 2048, 16, 16, 64, {OURS_ON_CUDNN: 1.8}, score_mod="t5"),
    Workload("dropout", *_LLAMA, {PLAIN: 1 / 1.35}, causal=True, dropout="dropout_rng"),
    Workload("flax-dropout", *_GPT2, {PLAIN: 1 / 1.2}, causal=True, dropout="dropout_mask"),
    Workload("packed", *_LLAMA, {"jax-cudnn": 5, "fa3": 1.01}, causal=True, documents=_DOCUMENTS),
    Workload("mask-causal", 2, 4096, 32, 8, 128, {BEST_PEER: 2.2}, causal=True, dense_mask=True),
    Workload(
        "mask-packed", *_LLAMA, {BEST_PEER: 6}, causal=True, documents=_DOCUMENTS, dense_mask=True
    ),
    *_MASK_MODS,
    *_AS_ARRAYS,
    Workload(
        "random-mask", 4, 4096, 16, 16, 128, {"jax-cudnn": 1.6}, pattern="random", dense_mask=True
    ),
    *_CHOSEN_BLOCKS,
    *_CHOSEN_TOKENS,
    Workload("softcap", *_LLAMA, {BEST_PEER: 1.1, OURS_ON_CUDNN: 1.15}, causal=True, soft_cap=50.0),
    Workload("deterministic", *_LLAMA, {PLAIN: 1 / 1.1}, causal=True, flag="deterministic_grad"),
    Workload("accurate", *_LLAMA, {PLAIN: 1 / 1.08}, causal=True, flag="accurate_grad"),
    Workload("max-logits", *_LLAMA, {PLAIN: 1 / 1.02}, causal=True, flag="return_max_logits"),
    Workload("remat", *_LLAMA, {PLAIN: 1 / 1.03}, causal=True, checkpointed=4),
    Workload("jvp", 16, 2048, 16, 16, 64, {JAX_XLA: 6}, forward_mode=True),
    Workload("vit-f32", *_VIT, {JAX_XLA: 1.4}, dtype="float32"),
    Workload("vit-tf32", *_VIT, {JAX_XLA: 2.3}, dtype="float32", precision="tensorfloat32"),
    Workload("head512", 1, 4096, 16, 4, 512, {JAX_XLA: 1.8}, causal=True),
    Workload("portable", *_LLAMA, {RATE: 270}, causal=True, portable=True),
    Workload("draft4", 1, 4, 32, 8, 128, {"fa3": 1.0}, keys=131072, causal=True, inference=True),
    Workload("prefill-paged", 4, 512, *_HEADS, {DENSE: 1 / 1.1}, keys=8192, **_PAGED),
    Workload(
        "left-padded",
        32,
        1,
        *_HEADS,
        {"jax-cudnn": 1.6},
        keys=8192,
        inference=True,
        left_padded=True,
    ),
    Workload("tree", 32, 16, *_HEADS, {PLAIN: 1 / 1.1}, keys=8192, tree=True, **_PAGED),
    Workload("mixed", 64, 1, *_HEADS, {TWO_CALLS: 1.2}, keys=4096, chunk=1024, **_PAGED),
    *_DECODING,
    Workload("fp8-cache", 32, 1, *_HEADS, {BF16: 1.6}, keys=8192, fp8_cache=True, **_PAGED),
    *_TOKEN_SCALES,
    *_LAYOUTS,
    Workload(
        "interleaved", 32, 1, *_HEADS, {PLAIN: 1 / 1.03}, interleaved=True, page_size=16, **_STEP
    ),
    Workload(
        "mla",
        *(64, 1, 128, 1, 576),
        {EINSUMS: 2.35},
        keys=4096,
        value_size=512,
        latent=True,
        **_PAGED | {"page_size": 64},
    ),
    Workload("fp8", *_LLAMA, {BF16: 0.98}, causal=True, inference=True, fp8=True),
    *_SMALL,
    *PUBLIC,
)


def computes_the_same(name: str, workload: Workload) -> bool:
    """As ours, so that their results must agree. cuDNN draws a dropout mask of its own."""
    if name == PLAIN:
        w = workload
        return not (w.score_mod or w.dropout or w.tree or w.documents or w.choice)
    return name != COPY and (name, workload.dropout) != (OURS_ON_CUDNN, "dropout_rng")


def segment_ids(workload: Workload) -> np.ndarray:
    rows = workload.documents or [(workload.queries,)] * workload.batch
    return np.stack([np.repeat(np.arange(len(row), dtype=np.int32), row) for row in rows])


@functools.cache
def mask(workload: Workload, *, band: bool = True) -> Array:
    """[B, 1, T, S]: a pattern, or the documents and, if asked, causality and the window."""
    if workload.pattern:
        pattern = PATTERNS[workload.pattern]
        return jax.jit(pattern.array)(pattern.ids(workload.batch, workload.queries))[:, None]

    @jax.jit
    def build(ids: Array) -> Array:
        offset = workload.kv_length - workload.queries
        positions = jnp.arange(workload.queries) + offset
        distance = (positions[:, None] - jnp.arange(workload.kv_length)[None])[None, None]
        keep = jnp.ones((workload.batch, *distance.shape[1:]), bool)
        if workload.documents:
            keep &= ids[:, None, :, None] == ids[:, None, None, :]
        if band and workload.causal:
            keep &= distance >= 0
        if band and workload.window:
            keep &= (distance <= workload.window[0]) & (-distance <= workload.window[1])
        return keep

    return build(segment_ids(workload))


def random_mask(shape: tuple[int, ...], hidden: float) -> Array:
    return jnp.asarray(np.random.default_rng(0).random(shape) >= hidden)


def key_mask(workload: Workload) -> Array:
    if workload.left_padded:
        padding = np.arange(workload.batch) * workload.kv_length // workload.batch
        return jnp.asarray(np.arange(workload.kv_length) >= padding[:, None, None, None])
    return random_mask((workload.batch, 1, 1, workload.kv_length), 0.1)


def kept_scores(workload: Workload) -> int:
    """For one head: how many entries of `mask` are true, counted by rows."""
    w, total = workload, 0
    if w.choice:
        return w.batch * w.choice.kept_scores(w.queries, w.kv_length)
    if w.pattern:
        return int(np.count_nonzero(mask(w)))
    if w.hides:
        kept = MASKS[w.hides].mask(w.batch, w.queries, w.kv_length)
        return int(np.broadcast_to(kept, (w.batch, 1, w.queries, w.kv_length)).sum())
    if w.chunk:
        return w.chunk * (2 * w.kv_length - w.chunk + 1) // 2 + (w.batch - 1) * w.kv_length
    if w.triangle or w.left_padded:
        return int(np.count_nonzero(key_mask(w))) * w.queries
    position = np.arange(w.queries) + w.kv_length - w.queries
    left, right = w.window or (w.kv_length, w.kv_length)
    for lengths in w.documents or [(w.kv_length,)] * w.batch:
        ends = np.cumsum(lengths)
        document = np.searchsorted(ends, position, side="right")
        first = np.maximum((ends - lengths)[document], position - left)
        end = np.minimum(ends[document], position + 1 + (0 if w.causal else right))
        total += int((end - first).sum())
    return total


def flops(workload: Workload) -> float:
    """Counts only the kept scores. The forward pass has two products, the backward five, and
    the tangent four.
    """
    w = workload
    d, e = w.head_size, w.value_size or w.head_size
    products = d + e if w.inference else 3 * (d + e) if w.forward_mode else 4 * d + 3 * e
    attention = 2 * kept_scores(w) * w.heads * products * (w.checkpointed or w.caches * w.repeats)
    if not w.layers:
        return attention
    weights = 2 * w.width * (w.heads + w.kv_heads) * w.head_size
    return w.layers * (attention + 6 * w.batch * w.queries * weights)


def attention_shapes(workload: Workload) -> list[tuple[int, ...]]:
    """Of the query, key, value and any bias or table."""
    b, t, s, d = workload.batch, workload.queries, workload.kv_length, workload.head_size
    query: tuple[int, ...] = b, t, workload.heads, d
    key = b, s, workload.kv_heads, d
    query = (workload.chunk + b - 1, *query[2:]) if workload.chunk else query
    value = *key[:-1], workload.value_size or d
    table = [(T5_BUCKETS, workload.heads)] * (workload.score_mod == "t5")
    return [
        query,
        *[key, value] * workload.caches,
        *[(1, workload.heads, t, s)] * workload.bias,
        *table,
    ]


def _in_both_forms(w: Workload, key: Array, value: Array) -> list[Array]:
    """The usual keys and values, and then the arrays of our own cache, with the same entries."""
    usual = own = [key, value]
    if w.fp8_cache:
        own = jax.lax.optimization_barrier([x.astype(jnp.float8_e4m3fn) for x in usual])
        usual = [x.astype(w.dtype) for x in own]
    if w.token_scales:
        scales = [jnp.abs(x).max(axis=-1, keepdims=True).astype(jnp.float32) / 127 for x in usual]
        entries = [jnp.round(x.astype(y.dtype) / y) for x, y in zip(usual, scales, strict=True)]
        usual = [(x * y).astype(w.dtype) for x, y in zip(entries, scales, strict=True)]
        own = [*(x.astype(jnp.int8) for x in entries), *(x[..., 0] for x in scales)]
    if w.interleaved:
        own = [jax.lax.collapse(jnp.stack(own, axis=3), 2, 4)]
    if w.page_size:
        own = [x.reshape(-1, w.page_size, *x.shape[2:]) for x in own]
    if w.kv_layout:
        own = [jnp.einsum(f"BSKD->{w.kv_layout.replace('P', 'B')}", x) for x in own]
    return [*usual, *own]


@functools.partial(jax.jit, static_argnums=0)
def draw_inputs(workload: Workload, seed: int) -> tuple[list[Array], Array]:
    w = workload

    def normal(index: int, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(jax.random.key(seed + index), shape, w.dtype)

    if not w.layers:
        shapes = attention_shapes(w)
        d_out = normal(0, (*shapes[0][:-1], shapes[2][-1]))
        arrays = [normal(i, shape) for i, shape in enumerate(shapes * (1 + w.forward_mode), 1)]
        if w.has_own_cache:
            arrays[1:] = _in_both_forms(w, *arrays[1:])
        return arrays, d_out
    d_out, x = (normal(i, (w.batch, w.queries, w.width)) for i in (0, 1))
    # Scaled as in a fresh GPT: by the fan-in, and on the way back by the depth too.
    to_heads = (
        normal(i, (w.layers, w.width, heads, w.head_size)) / math.sqrt(w.width)
        for i, heads in enumerate((w.heads, w.kv_heads, w.kv_heads), 2)
    )
    back = normal(5, (w.layers, w.heads, w.head_size, w.width))
    return [x, *to_heads, back / math.sqrt(2 * w.layers * w.heads * w.head_size)], d_out


def inputs(workload: Workload) -> tuple[list[Array], Array]:
    """The differentiated arrays, with any tangents after them, and the output's cotangent."""
    return draw_inputs(workload, 0)


def in_a_row(
    attention: Callable[..., Array], calls: int, checkpointed: bool, *primals: Array, **arrays: Any
) -> Array:
    """Each call's output is the query of the next."""
    call, (query, *rest) = functools.partial(attention, **arrays), primals
    policy = jax.checkpoint_policies.save_only_these_names("fmha_residuals")
    for _ in range(calls):
        query = (jax.checkpoint(call, policy=policy) if checkpointed else call)(query, *rest)
    return query


def scan_layers(attention: Callable[..., Array], x: Array, *weights: Array, **arrays: Any) -> Array:
    """The model of a workload with `layers`."""

    def layer(x: Array, weights: tuple[Array, ...]) -> tuple[Array, None]:
        query, key, value = (jnp.einsum("btw,wnd->btnd", x, w) for w in weights[:3])
        out = attention(query, key, value, **arrays)
        return x + jnp.einsum("btnd,ndw->btw", out, weights[3]), None

    return jax.lax.scan(layer, x, weights)[0]
