"""A drop-in `attention_fn` for Flax's linen and nnx attention modules. It does not import Flax."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_fmha._api.attention import dot_product_attention
from jax_cudnn_fmha._api.options import window_sides

__all__ = ["attention_fn"]


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Any = None,
    *,
    # linen passes only the keywords that are named here.
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    input_positions: Any = None,
    is_causal: bool = False,
    **options: Any,
) -> Array:
    """Computes what Flax's `dot_product_attention` does, with `fmha.dot_product_attention`.

    Pass it as `attention_fn` to `flax.linen.MultiHeadDotProductAttention` or
    `flax.nnx.MultiHeadAttention`. Bind options of `fmha.dot_product_attention`, such as
    `segment_ids` or `local_window_size`, with `functools.partial`.

    As in Flax, a nonzero `mask` entry keeps, and a row that `mask` hides entirely averages the
    values. With `broadcast_dropout` the dropout mask is the one that Flax would draw. Without it,
    the kernel draws its own, which is much faster. The softmax always runs in float32 and the
    products at full precision, which meets any `force_fp32_for_softmax` and `precision`.
    """
    _refuse(module, qk_attn_weights_einsum or attn_weights_value_einsum, input_positions, options)
    dtype = dtype or jnp.result_type(query, key, value, float)
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    bound_is_causal, decoding = _inspect_calling_module()
    is_causal = is_causal or bound_is_causal
    if decoding and mask is not None and query.shape[-3] == 1:
        # Flax's mask already ends at the query's place in the cache, which our options cannot know.
        mask, is_causal = _last_keys(mask, options.pop("local_window_size", None)), False
        if options.get("score_mod") is not None:
            options["score_mod"] = _at_last_key(options["score_mod"], mask, query.shape[:-3])

    factors = None
    if not deterministic and dropout_rate > 0:
        if dropout_rng is None:
            raise ValueError("dropout_rng is needed unless deterministic=True or dropout_rate=0.")
        options["dropout_rate"] = dropout_rate
        if broadcast_dropout:
            shape = query.shape[-3], key.shape[-3]
            keep = jax.random.bernoulli(dropout_rng, 1 - dropout_rate, shape)
            options["dropout_mask"], factors = keep, keep / (1 - dropout_rate)
        else:
            options["dropout_rng"] = dropout_rng
    if mask is None:
        return dot_product_attention(query, key, value, bias, is_causal=is_causal, **options)

    # A constant stays one, so that its structure is found at trace time.
    mask = (mask if isinstance(mask, jax.core.Tracer) else np.asarray(mask)) != 0
    out = dot_product_attention(query, key, value, bias, mask, is_causal=is_causal, **options)
    top_left = options.get("causal_alignment", "top_left") == "top_left"
    return _average_hidden_rows(out, value, mask, is_causal and top_left, factors)


def _refuse(module: Any, einsum: Any, input_positions: Any, options: dict[str, Any]) -> None:
    if module is not None:
        raise ValueError(
            "sow_weights=True needs the attention weights, which fused attention never stores. "
            "Use Flax's own attention_fn for that call."
        )
    if einsum is not None:
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum cannot run inside a fused "
            "kernel. Leave them unset, or use Flax's own attention_fn."
        )
    if input_positions is not None:
        raise ValueError(
            "input_positions has no meaning to attention itself. Apply the position encoding to "
            "query and key in a function of your own, and call attention_fn from there."
        )
    if options.get("return_residual"):
        raise ValueError("return_residual cannot be bound: a Flax module expects one array.")


def _inspect_calling_module() -> tuple[bool, bool]:
    """Whether its `attention_fn` is a partial with `is_causal=True`, and whether it is decoding.

    Neither shows in the arguments, and either would silently change what a bound option means: nnx
    always passes its own `is_causal`, and a decoding step's query does not stand at position 0.
    """
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    if caller is None or "attention_fn" not in caller.f_code.co_names:
        return False, False
    module = caller.f_locals.get("self")
    bound = getattr(module, "attention_fn", None)
    if getattr(bound, "func", None) is not attention_fn:
        return False, False
    decoding = caller.f_locals.get("decode", getattr(module, "decode", False))
    return bool(getattr(bound, "keywords", {}).get("is_causal")), bool(decoding)


def _last_key(mask: Any) -> Array:
    return jnp.where(jnp.asarray(mask) != 0, jnp.arange(mask.shape[-1]), 0).max(-1, keepdims=True)


def _last_keys(mask: Any, window: Any) -> Any:
    """Limits a decoding step's mask to the window that ends at its last key."""
    left, _ = window_sides(window)
    if left is None:
        return mask
    keys = jnp.arange(mask.shape[-1])
    return (jnp.asarray(mask) != 0) & (_last_key(mask) - keys <= min(left, keys.size))


def _at_last_key(score_mod: Any, mask: Any, batch: tuple[int, ...]) -> Any:
    """Gives a decoding step's query the index that it would have in the whole sequence."""
    last = _last_key(mask)
    last = last.reshape((1,) * (3 - last.ndim) + last.shape).max(axis=(-3, -2, -1))
    places = jnp.broadcast_to(last, batch).ravel().astype(jnp.int32)
    return lambda score, b, h, q, kv: score_mod(score, b, h, q + places[b], kv)


def _average_hidden_rows(
    out: Array, value: Array, mask: Any, is_causal: bool, dropout_factors: Array | None
) -> Array:
    """Flax masks with a finite number, so a row without keys weighs all of them equally."""
    *_, queries, heads, _ = out.shape
    keys, kv_heads, _ = value.shape[-3:]
    mask = mask.reshape((1,) * (3 - mask.ndim) + mask.shape)
    hidden = ~mask.any(axis=-1)
    if is_causal:
        hidden = hidden | (mask.argmax(axis=-1) > np.arange(queries))
    if isinstance(hidden, np.ndarray) and not hidden.any():
        return out

    if dropout_factors is None:
        mean = value.mean(axis=-3, keepdims=True)
    else:
        weights = (dropout_factors / keys).astype(value.dtype)
        mean = jnp.einsum("ts,...skd->...tkd", weights, value, precision="highest")
    mean = jnp.repeat(mean.astype(out.dtype), heads // kv_heads, axis=-2)
    return jnp.where(hidden.swapaxes(-1, -2)[..., None], mean, out)
