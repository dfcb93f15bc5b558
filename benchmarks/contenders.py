"""How each library is best asked to run a workload.

A contender returns its attention function and the arrays that this takes at run time besides the
differentiated ones. It raises if the library is missing or lacks an option.
"""

import dataclasses
import functools
import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cudnn_fmha as fmha
from benchmarks import choices
from benchmarks.patterns import PATTERNS
from benchmarks.results import Result
from benchmarks.serving import Entry, cache_lengths, over_own_cache, paged, two_einsums
from benchmarks.stock import einsums, in_layers
from benchmarks.workloads import (
    BF16,
    COPY,
    DENSE,
    DROPOUT_RATE,
    EINSUMS,
    JAX_XLA,
    MASK_ARRAY,
    MASK_MOD,
    OURS,
    OURS_ON_CUDNN,
    PLAIN,
    TWO_CALLS,
    Workload,
    attention_shapes,
    draw_inputs,
    key_mask,
    mask,
    random_mask,
    segment_ids,
)
from jax_cudnn_fmha import score_mods


def _like_jax_nn(attention: Callable[..., Array], workload: Workload) -> Entry:
    if workload.sinks:
        raise NotImplementedError("no sinks")
    if workload.choice:
        raise NotImplementedError("no selection")
    if workload.model:
        return in_layers(attention, workload)
    static = {"logits_soft_cap": workload.soft_cap} if workload.soft_cap else {}
    if workload.score_mod or workload.dropout:
        raise NotImplementedError("no score modifier or dropout")
    if workload.lengths:
        return attention, cache_lengths(workload)
    if workload.triangle or workload.left_padded:
        return attention, {"mask": key_mask(workload)}
    if workload.dense_mask or workload.pattern or workload.queries != workload.kv_length:
        return functools.partial(attention, **static), {"mask": mask(workload)}
    static |= {"is_causal": workload.causal, "local_window_size": workload.window}
    arrays = {"mask": mask(workload, band=False)} if workload.documents else {}
    return functools.partial(attention, **static), arrays


def _own_call(name: str, workload: Workload) -> functools.partial[Any]:
    """The public function, and the options that no peer gets."""
    function: Callable[..., Any] = fmha.dot_product_attention
    if workload.chunk and name != TWO_CALLS:
        function = fmha.ragged_paged_attention
    elif workload.page_size and name != DENSE:
        function = fmha.paged_attention
    elif workload.fp8 and name != BF16:
        function = fmha.fp8_attention
    options: dict[str, Any] = {workload.flag: True} if workload.flag and name != PLAIN else {}
    options |= {"precision": workload.precision} if workload.precision else {}
    implementation = "cudnn" if name in (OURS_ON_CUDNN, TWO_CALLS) else None
    return functools.partial(function, implementation=implementation, **options)


def _with_mask_mod(attention: Callable[..., Any], workload: Workload) -> Entry:
    _, ids, _, mask_mod = PATTERNS[workload.pattern or ""]
    assert mask_mod is not None
    arrays = {"ids": ids(workload.batch, workload.queries)}
    return lambda *primals, ids: attention(*primals, mask_mod=mask_mod(ids)), arrays


def _with_score_options(attention: Callable[..., Any], w: Workload) -> Entry:
    attention = functools.partial(attention, is_causal=w.causal)
    if w.score_mod == "t5":
        return lambda *xs: attention(*xs[:3], score_mod=score_mods.t5_relative_bias(xs[3])), {}
    if w.score_mod == "alibi":
        arrays = {"slopes": jnp.asarray(score_mods.alibi_slopes(w.heads))}
        return lambda *xs, slopes: attention(*xs, score_mod=score_mods.alibi(slopes)), arrays
    attention = functools.partial(attention, dropout_rate=DROPOUT_RATE)
    if w.dropout == "dropout_rng":
        return attention, {"dropout_rng": jax.random.key(0)}
    return attention, {"dropout_mask": random_mask((w.queries, w.kv_length), DROPOUT_RATE)}


def _in_two_dimensions(attention: Callable[..., Any], workload: Workload) -> Entry:
    def triangle(*primals: Array, mask: Array) -> Any:
        result = attention(*(x[None] for x in primals), mask=mask[None])
        return result if isinstance(result, fmha.Explanation) else result[0]

    return triangle, {"mask": key_mask(workload)}


def _with_choice(name: str, attention: Callable[..., Any], w: Workload) -> Entry:
    assert w.choice
    indices = choices.draw(w.choice, (w.batch, w.queries, w.kv_heads), w.kv_length)
    size, blocks = w.choice.block_size, math.ceil(w.kv_length / w.choice.block_size)
    if name == MASK_ARRAY:
        function, arrays = attention, {"mask": choices.as_a_table(indices, blocks).swapaxes(1, 2)}
    elif name == MASK_MOD:
        function = choices.under_a_mask_mod(attention, size)
        arrays = {"table": choices.as_a_table(indices, blocks)}
    else:
        function, arrays = choices.under_a_selection(attention, size), {"indices": indices}
    if w.page_size:
        function, of_pages = paged(name, function, w)
        return function, arrays | of_pages
    function = functools.partial(function, is_causal=True)
    if not w.latent:
        return function, arrays
    return lambda q, k, _, **x: function(q, k, None, value_size=w.value_size, **x), arrays


def _like_ours(name: str, attention: Callable[..., Any], workload: Workload) -> Entry:
    if workload.model:
        return in_layers(attention, workload)
    if name == PLAIN and workload.documents:
        # A band with about as many scores as the documents have.
        return functools.partial(attention, local_window_size=100), {}
    if name == PLAIN:
        workload = dataclasses.replace(
            workload, score_mod=None, dropout=None, tree=False, choice=None
        )
    if workload.choice:
        return _with_choice(name, attention, workload)
    if workload.score_mod or workload.dropout:
        return _with_score_options(attention, workload)
    if workload.triangle:
        return _in_two_dimensions(attention, workload)
    if workload.pattern and (name == MASK_MOD or not workload.dense_mask):
        return _with_mask_mod(attention, workload)
    if workload.page_size and name != DENSE:
        return paged(name, attention, workload)
    if workload.has_own_cache and name in (BF16, PLAIN):
        return lambda *xs, **arrays: attention(*xs[:3], **arrays), cache_lengths(workload)
    if workload.has_own_cache:
        return over_own_cache(attention, workload), cache_lengths(workload)
    if workload.inference and not workload.left_padded:
        arrays = cache_lengths(workload) if workload.lengths else {}
        return functools.partial(attention, is_causal=True, causal_alignment="bottom_right"), arrays
    if workload.documents and not workload.dense_mask:
        ids = jnp.asarray(segment_ids(workload))
        return functools.partial(attention, is_causal=workload.causal), {"segment_ids": ids}
    return _like_jax_nn(attention, workload)


def ours(name: str, workload: Workload) -> Entry:
    return _like_ours(name, _own_call(name, workload), workload)


def _explain(name: str, call: functools.partial[Any], workload: Workload) -> fmha.Explanation:
    explain = functools.partial(fmha.explain, of=call.func, **call.keywords)
    attention, arrays = _like_ours(name, explain, workload)
    primals, _ = draw_inputs.eval_shape(workload, 0)
    if workload.layers or workload.forward_mode:
        primals = [jax.ShapeDtypeStruct(x, workload.dtype) for x in attention_shapes(workload)]
    found: list[Any] = []
    jax.eval_shape(lambda x, arrays: found.append(attention(*x, **arrays)), primals, arrays)
    # Only the passes that are timed count.
    second = "forward" if workload.inference else "tangent" if workload.forward_mode else "backward"
    return dataclasses.replace(found[0], backward=getattr(found[0], second))


def what_runs(name: str, workload: Workload) -> Result:
    """The route of one of our own calls. Raises if that is a fallback."""
    if name not in OWN:
        return Result()
    call = _own_call(name, workload)
    explanation = _explain(name, call, workload)
    routes = explanation.forward, explanation.backward
    if jax.default_backend() != "cpu":
        # The package warns only once for each cause, which a second workload would slip past.
        for route in routes:
            if route.implementation == "xla":
                raise fmha.FallbackWarning(route.reason)
    return Result(
        implementation=explanation.implementation,
        adapters=list(dict.fromkeys(adapter for route in routes for adapter, _ in route.adapters)),
    )


def stock_jax(implementation: Any, workload: Workload) -> Entry:
    if workload.soft_cap:
        raise NotImplementedError("no soft cap")
    attention = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    return _like_jax_nn(attention, workload)


def tokamax_kernel(implementation: str, workload: Workload) -> Entry:
    import tokamax

    # tokamax hides a kernel's failed import, and then seems to decline every call.
    module = {"mosaic": "pallas_mosaic_gpu", "triton": "pallas_triton"}[implementation]
    importlib.import_module(f"tokamax._src.ops.attention.{module}")
    attention = functools.partial(tokamax.dot_product_attention, implementation=implementation)
    return _like_jax_nn(attention, workload)


def flash_attention_3(workload: Workload) -> Entry:
    import flash_attn3_jax as fa3

    if (
        workload.bias
        or workload.dense_mask
        or workload.pattern
        or workload.choice
        or workload.soft_cap
        or workload.left_padded
    ):
        raise NotImplementedError("no bias, dense mask or soft cap")
    if workload.score_mod or workload.dropout:
        raise NotImplementedError("no score modifier or dropout")
    if workload.forward_mode or workload.dtype == "float32":
        raise NotImplementedError("no forward mode or float32")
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


OWN = OURS, OURS_ON_CUDNN, BF16, PLAIN, MASK_MOD, MASK_ARRAY, DENSE, TWO_CALLS
CONTENDERS: dict[str, Callable[[Workload], Entry]] = {
    OURS: functools.partial(ours, OURS),
    OURS_ON_CUDNN: functools.partial(ours, OURS_ON_CUDNN),
    "jax-cudnn": functools.partial(stock_jax, "cudnn"),
    JAX_XLA: functools.partial(stock_jax, "xla"),
    "tokamax-mosaic": functools.partial(tokamax_kernel, "mosaic"),
    "tokamax-triton": functools.partial(tokamax_kernel, "triton"),
    "fa3": flash_attention_3,
}
YARDSTICKS: dict[str, Callable[[Workload], Entry]] = {
    # It reads the keys and writes as much again.
    COPY: lambda _: (lambda query, key, value: -key, {}),
    EINSUMS: lambda w: in_layers(einsums, w) if w.model else two_einsums(w),
    **{name: functools.partial(ours, name) for name in OWN[2:]},
}
