"""Our own calls on the workloads that read a paged KV cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.workloads import BF16, TWO_CALLS, Workload

Entry = tuple[Callable[..., Any], dict[str, Any]]


def cache_lengths(workload: Workload) -> dict[str, Array]:
    return {"key_value_seq_lengths": jnp.full(workload.batch, workload.kv_length, jnp.int32)}


def _shuffled_table(w: Workload) -> Array:
    """Only pages that every query sees whole move, which leaves the result as it is."""
    assert w.page_size
    table = np.arange(w.batch * w.kv_length // w.page_size, dtype=np.int32).reshape(w.batch, -1)
    older = (w.kv_length - max(w.queries, w.chunk) + 1) // w.page_size
    table[:, :older] = np.random.default_rng(0).permuted(table[:, :older], axis=1)
    return jnp.asarray(table)


def _binary_tree(tokens: int) -> Array:
    """Each token sees itself and its ancestors."""
    kept = np.eye(tokens, dtype=bool)
    for token in range(1, tokens):
        kept[token] |= kept[(token - 1) // 2]
    return jnp.asarray(kept)


def _two_calls(paged_attention: Callable[..., Any], chunk: int) -> Callable[..., Any]:
    """What a caller without ragged queries does: one call for the chunk, and one for the rest."""

    def attention(query: Array, *pools: Array, **arrays: Array) -> Any:
        first = paged_attention(
            query[None, :chunk], *pools, **{n: x[:1] for n, x in arrays.items()}
        )
        rest = paged_attention(query[chunk:, None], *pools, **{n: x[1:] for n, x in arrays.items()})
        return jnp.concatenate([first[0], rest[:, 0]]) if isinstance(first, Array) else first

    return attention


def paged(name: str, function: Callable[..., Any], w: Workload) -> Entry:
    arrays = cache_lengths(w) | {"page_table": _shuffled_table(w)}
    if w.tree:
        arrays["draft_mask"] = _binary_tree(w.queries)
    if name == TWO_CALLS:
        function = _two_calls(function, w.chunk)
    elif w.chunk:
        arrays["query_offsets"] = jnp.asarray([0, *range(w.chunk, w.chunk + w.batch)], jnp.int32)
    if w.fp8_cache and name != BF16:
        arrays |= dict.fromkeys(("key_scale", "value_scale"), jnp.ones(w.kv_heads))
    pools = slice(2, 4) if "key_scale" in arrays else slice(2)

    def attention(query: Array, *cache: Array, **arrays: Any) -> Any:
        key, value = (x.reshape(-1, w.page_size, *x.shape[2:]) for x in cache[pools])
        if w.latent:
            return function(query, key, None, **arrays, value_size=w.value_size)
        return function(query, key, value, **arrays)

    return attention, arrays


def two_einsums(w: Workload) -> Entry:
    """Latent attention over a dense cache, as models write it."""

    def attention(query: Array, key: Array, _: Array) -> Array:
        scores = jnp.einsum("btnd,bsd->btns", query, key[:, :, 0], preferred_element_type="float32")
        weights = jax.nn.softmax(scores * w.head_size**-0.5).astype(key.dtype)
        return jnp.einsum("btns,bsd->btnd", weights, key[:, :, 0, : w.value_size])

    return attention, {}
