"""A drop-in `attention_fn` for Flax's linen and nnx attention modules. It does not import Flax."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_fmha._api.arrays import clamped_side
from jax_cudnn_fmha._api.attention import DEFAULTS, dot_product_attention
from jax_cudnn_fmha._api.block_masks import BlockMask
from jax_cudnn_fmha._api.finite_fill import FiniteFill, attend_with_fill, real_tokens
from jax_cudnn_fmha._api.operands import make_operands
from jax_cudnn_fmha._api.options import flag, window_sides
from jax_cudnn_fmha._core.problem import Operands, stats_dtype

__all__ = ["attention_fn", "make_attention_fn"]

# These come from the module at each call.
_OF_THE_MODULE = "mask", "dropout_rate", "dropout_rng", "dropout_mask"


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
    `flax.nnx.MultiHeadAttention`. `make_attention_fn` gives one with options of
    `fmha.dot_product_attention`, such as `segment_ids` or `local_window_size`.

    As in Flax, a nonzero `mask` entry keeps, and a row that `mask` hides entirely averages the
    values. With `broadcast_dropout` the dropout mask is the one that Flax would draw. Without it,
    the kernel draws its own, which is much faster. The softmax always runs in float32, which
    meets any `force_fp32_for_softmax`. A float32 module's products follow its `precision`.
    """
    call = dict(locals())
    is_bound_causal, decoding = _inspect_calling_module()
    return _attend(call, is_bound_causal, decoding and mask is not None and query.shape[-3] == 1)


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """Returns an `attention_fn` that holds these options of `fmha.dot_product_attention`.

    It means the same inside any wrapper. Options given to a call replace those given here, except
    that either `is_causal=True` holds: nnx always passes its own.

    With `decode=True`, queries that are fewer than the keys stand at the end of Flax's mask, as in
    a step with a KV cache. `is_causal`, `local_window_size`, `score_mod` and `mask_mod` count from
    there. A whole sequence is not affected, so one function serves training and decoding. With
    `decode=False` they stand at the start. If neither is given, a masked call with one query
    raises where the choice matters.
    """
    _check_names(options)
    _refuse(None, None, None, options)
    is_told = "decode" in options
    options = {"decode": False, "is_causal": False} | options
    decode, is_causal = flag(options, "decode"), flag(options, "is_causal")
    held = {name: x for name, x in options.items() if name not in ("decode", "is_causal", "bias")}
    signature = inspect.signature(attention_fn)

    def with_options(*args: Any, **kwargs: Any) -> Array:
        call = signature.bind(*args, **held | kwargs)
        call.apply_defaults()
        # A module passes None for what it leaves open.
        for name in ("bias", "precision"):
            if call.arguments[name] is None:
                call.arguments[name] = options.get(name)
        if not is_told:
            _refuse_to_guess_the_position(call.arguments, options)
        return _attend(call.arguments, is_causal, decode)

    # linen passes only the keywords that the signature names.
    with_options.__signature__ = signature  # type: ignore[attr-defined]
    return with_options


def _check_names(options: Mapping[str, Any]) -> None:
    known = sorted({*DEFAULTS, "decode"} - {*_OF_THE_MODULE})
    for name in options:
        if name in _OF_THE_MODULE:
            raise TypeError(
                f"make_attention_fn does not take {name}: masks and dropout come from the Flax "
                "module, so set them there."
            )
        if name not in known:
            raise TypeError(f"make_attention_fn has no option {name!r}. It has {', '.join(known)}.")


def _refuse_to_guess_the_position(call: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """A decoding step would otherwise run as position 0, with no sign of it."""
    names = ["is_causal"] * bool(options["is_causal"])
    by_position = "local_window_size", "score_mod", "mask_mod"
    names += [name for name in by_position if options.get(name) is not None]
    if not names or call["mask"] is None:
        return
    if call["query"].shape[-3:-2] == (1,) and call["key"].shape[-3:-2] > (1,):
        raise ValueError(
            "One query beside several keys looks like a decoding step. Give make_attention_fn "
            f"decode=True to count {' and '.join(names)} from the end of Flax's mask, or "
            "decode=False to count from the first key."
        )


def _attend(call: Mapping[str, Any], is_causal: bool, decode: bool) -> Array:
    """`call` holds the arguments of `attention_fn`."""
    einsum = call["qk_attn_weights_einsum"] or call["attn_weights_value_einsum"]
    _refuse(call["module"], einsum, call["input_positions"], call["options"])
    # Outside jit, each of our own scalars is a transfer.
    with jax.transfer_guard_host_to_device("allow"):
        arguments = {
            **call["options"],
            **_arrays(call),
            "is_causal": call["is_causal"] or is_causal,
            "precision": call["precision"],
        }
        if decode:
            arguments = _at_the_end_of_the_mask(arguments)
        return _with_flax_mask(arguments | _dropout(call))


def _arrays(call: Mapping[str, Any]) -> dict[str, Any]:
    tokens = {name: call[name] for name in ("query", "key", "value")}
    with jax.numpy_dtype_promotion("standard"):
        dtype = call["dtype"] or jnp.result_type(*tokens.values(), float)
    if not isinstance(mask := call["mask"], BlockMask | None):
        # A constant stays one, so that its structure is found at trace time.
        is_traced = isinstance(mask, jax.core.Tracer)
        mask = (mask if is_traced else np.asarray(jax.device_get(mask))).astype(bool)
    tokens = {name: jnp.asarray(x, dtype) for name, x in tokens.items()}
    return tokens | {"bias": call["bias"], "mask": mask}


def _dropout(call: Mapping[str, Any]) -> dict[str, Any]:
    rate, rng = call["dropout_rate"], call["dropout_rng"]
    if call["deterministic"] or not rate > 0:
        return {}
    if rng is None:
        raise ValueError("dropout_rng is needed unless deterministic=True or dropout_rate=0.")
    if not call["broadcast_dropout"]:
        return {"dropout_rate": rate, "dropout_rng": rng}
    shape = call["query"].shape[-3], call["key"].shape[-3]
    return {"dropout_rate": rate, "dropout_mask": jax.random.bernoulli(rng, 1 - rate, shape)}


def _refuse(module: Any, einsum: Any, input_positions: Any, options: Mapping[str, Any]) -> None:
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
    for name in ("return_residual", "return_max_logits"):
        if options.get(name):
            raise ValueError(f"{name} cannot be bound: a Flax module expects one array.")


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


def _at_the_end_of_the_mask(arguments: dict[str, Any]) -> dict[str, Any]:
    """Moves the band into the mask, since only that knows the queries' place in the KV cache."""
    (*batch, t, _, _), s = arguments["query"].shape, arguments["key"].shape[-3]
    if t >= s:
        return arguments
    if isinstance(arguments["mask"], BlockMask):
        raise ValueError("decoding needs Flax's own mask to place the queries, not a BlockMask.")
    rank = len(batch) + 3
    mask = np.ones((), bool) if arguments["mask"] is None else arguments["mask"]
    mask = jnp.asarray(mask).reshape((1,) * (rank - mask.ndim) + mask.shape)
    keys = jnp.arange(s, dtype=jnp.int32).reshape(*[1] * (rank - 1), s)
    last = jnp.where(mask, keys, 0).max(axis=(-3, -2, -1), keepdims=True)
    first = jnp.maximum(last - (t - 1), 0)
    distance = first + jnp.arange(t, dtype=jnp.int32).reshape(*[1] * (rank - 2), t, 1) - keys

    left, right = window_sides(arguments.get("local_window_size"))
    right = 0 if flag(arguments, "is_causal") else right
    if left is not None:
        mask &= distance <= clamped_side(left, s)
    if right is not None and t > 1:
        mask &= distance >= -clamped_side(right, s)
    moved = {"mask": mask, "is_causal": False, "local_window_size": None}
    places = jnp.broadcast_to(first[..., 0, 0, 0], batch).ravel()
    if (score_mod := arguments.get("score_mod")) is not None:
        moved["score_mod"] = lambda score, b, h, q, kv: score_mod(score, b, h, q + places[b], kv)
    if (mask_mod := arguments.get("mask_mod")) is not None:
        moved["mask_mod"] = lambda b, h, q, kv: mask_mod(b, h, q + places[b], kv)
    return arguments | moved


def _with_flax_mask(arguments: dict[str, Any]) -> Array:
    """Flax masks with a finite number, which shows in rows that have nothing higher."""
    if isinstance(arguments["mask"], BlockMask):
        return dot_product_attention(**arguments)
    top_left = arguments.get("causal_alignment", "top_left") == "top_left"
    mask, is_causal = arguments["mask"], flag(arguments, "is_causal") and top_left
    if arguments["bias"] is not None and (mask is not None or is_causal):
        lowest = float(jnp.finfo(arguments["query"].dtype).min)
        out = attend_with_fill(arguments, FiniteFill(lowest))
    else:
        out = dot_product_attention(**arguments)
    if mask is None:
        return out

    mask = mask.reshape((1,) * (out.ndim - mask.ndim) + mask.shape[-out.ndim :])
    hidden = ~mask.any(axis=-1)
    if is_causal:
        rows = np.arange(out.shape[-3], dtype=np.int32).reshape(*[1] * (out.ndim - 2), -1)
        hidden = hidden | (mask.argmax(axis=-1).astype(np.int32) > rows)
    if isinstance(hidden, np.ndarray) and not hidden.any():
        return out
    operands = make_operands(DEFAULTS | arguments | {"bias": None, "mask": None})
    return _average_hidden_rows(out, hidden, operands, arguments.get("dropout_rate", 0.0))


def _average_hidden_rows(out: Array, hidden: Any, operands: Operands, dropout_rate: float) -> Array:
    """A row without keys weighs all of them equally, but for padding, which may hold NaN."""
    wide, sizes = stats_dtype(operands), operands.sizes
    keys = real_tokens(operands.kv_lengths, operands.kv_segments, operands.key.shape[:-2])
    value = jnp.where(keys[..., None, None], operands.value, 0)
    count = jnp.maximum(keys.sum(axis=-1, dtype=wide), 1)[..., None, None, None]
    keep = operands.dropout_mask
    if keep is None or not dropout_rate:
        total = value.sum(axis=-3, keepdims=True, dtype=wide)
    else:
        keep = keep.reshape(sizes.t, sizes.s).astype(value.dtype)
        total = jnp.einsum(
            "ts,...skd->...tkd", keep, value, precision="highest", preferred_element_type=wide
        ) / (1 - dropout_rate)
    mean = jnp.repeat((total / count).astype(out.dtype), sizes.n // sizes.k, axis=-2)
    queries = real_tokens(operands.q_lengths, operands.q_segments, out.shape[:-2])
    return jnp.where((hidden.swapaxes(-1, -2) & queries[..., None])[..., None], mean, out)
