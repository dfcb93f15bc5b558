"""How each library is best asked to run a workload.

A contender returns its attention function and the arrays that this takes at run time besides the
differentiated ones. It raises if the library is missing or lacks an option.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks.workloads import BF16, COPY, Workload, mask, segment_ids

Entry = tuple[Callable[..., Array], dict[str, Any]]
OURS = "fmha"


def _lengths(workload: Workload) -> dict[str, Array]:
    return {"key_value_seq_lengths": jnp.full(workload.batch, workload.kv_length, jnp.int32)}


def _like_jax_nn(attention: Callable[..., Array], workload: Workload) -> Entry:
    static = {"logits_soft_cap": workload.soft_cap} if workload.soft_cap else {}
    if workload.lengths:
        return attention, _lengths(workload)
    if workload.dense_mask or workload.queries != workload.kv_length:
        return functools.partial(attention, **static), {"mask": mask(workload)}
    static |= {"is_causal": workload.causal, "local_window_size": workload.window}
    arrays = {"mask": mask(workload, band=False)} if workload.documents else {}
    return functools.partial(attention, **static), arrays


def _paged(workload: Workload, implementation: Any) -> Entry:
    """Each sequence's pages are shuffled, which leaves the result of one query as it is."""
    assert workload.page_size and workload.queries == 1
    pages = np.arange(workload.batch * workload.kv_length // workload.page_size, dtype=np.int32)
    table = np.random.default_rng(0).permuted(pages.reshape(workload.batch, -1), axis=1)

    def attention(query: Array, *cache: Array, **arrays: Any) -> Array:
        keys, values = (x.reshape(pages.size, -1, *x.shape[2:]) for x in cache)
        return fmha.paged_attention(query, keys, values, **arrays, implementation=implementation)

    return attention, _lengths(workload) | {"page_table": jnp.asarray(table)}


def ours(workload: Workload) -> Entry:
    # Naming cuDNN makes a fallback an error. The blockwise backend is the one for large heads.
    on_cudnn = jax.default_backend() != "cpu" and workload.head_size <= 256
    implementation: Any = "cudnn" if on_cudnn else "xla"
    if workload.page_size:
        return _paged(workload, implementation)
    function = fmha.fp8_attention if workload.fp8 else fmha.dot_product_attention
    attention = functools.partial(function, implementation=implementation)
    if workload.inference:
        arrays = _lengths(workload) if workload.lengths else {}
        return functools.partial(attention, is_causal=True, causal_alignment="bottom_right"), arrays
    if workload.documents and not workload.dense_mask:
        ids = jnp.asarray(segment_ids(workload))
        return functools.partial(attention, is_causal=workload.causal), {"segment_ids": ids}
    return _like_jax_nn(attention, workload)


def stock_jax(implementation: Any, workload: Workload) -> Entry:
    attention = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    return _like_jax_nn(attention, workload)


def tokamax_kernel(implementation: str, workload: Workload) -> Entry:
    import tokamax

    attention = functools.partial(tokamax.dot_product_attention, implementation=implementation)
    return _like_jax_nn(attention, workload)


def flash_attention_3(workload: Workload) -> Entry:
    import flash_attn3_jax as fa3

    if workload.bias or workload.dense_mask or workload.soft_cap:
        raise NotImplementedError("no bias, dense mask or soft cap")
    options = {"is_causal": workload.causal, "window_size": workload.window or (-1, -1)}
    if workload.queries != workload.kv_length:
        # Left alone it does not split the keys. This many splits give each of 132 SMs one.
        splits = max(132 // (workload.batch * workload.kv_heads), 1)
        return functools.partial(fa3.flash_mha_with_kvcache, num_splits=splits, **options), {}
    if not workload.documents:
        return functools.partial(fa3.flash_mha, **options), {}
    lengths = list(itertools.chain(*workload.documents))

    def packed(query: Array, key: Array, value: Array, offsets: Array) -> Array:
        flat = (x.reshape(-1, *x.shape[2:]) for x in (query, key, value))
        longest = {"max_seqlen_q": max(lengths), "max_seqlen_k": max(lengths)}
        return fa3.flash_mha_varlen(*flat, offsets, **longest, **options).reshape(query.shape)

    return packed, {"offsets": jnp.asarray(np.cumsum([0, *lengths]), jnp.int32)}


CONTENDERS: dict[str, Callable[[Workload], Entry]] = {
    OURS: ours,
    "jax-cudnn": functools.partial(stock_jax, "cudnn"),
    "jax-xla": functools.partial(stock_jax, "xla"),
    "tokamax-mosaic": functools.partial(tokamax_kernel, "mosaic"),
    "tokamax-triton": functools.partial(tokamax_kernel, "triton"),
    "fa3": flash_attention_3,
}
YARDSTICKS: dict[str, Callable[[Workload], Entry]] = {
    # It reads the keys and writes as much again.
    COPY: lambda _: (lambda query, key, value: -key, {}),
    BF16: lambda workload: ours(dataclasses.replace(workload, fp8=False)),
}
