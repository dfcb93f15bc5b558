"""A drop-in `attention_fn` for Flax's linen and nnx attention modules. It does not import Flax."""

import inspect
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_fmha._api.arrays import clamped_side
from jax_cudnn_fmha._api.attention import DEFAULTS, dot_product_attention
from jax_cudnn_fmha._api.block_masks import BlockMask
from jax_cudnn_fmha._api.even_rows import can_even_rows, with_even_rows
from jax_cudnn_fmha._api.finite_fill import FiniteFill, attend_with_fill, share_of_keys
from jax_cudnn_fmha._api.operands import make_operands, make_sinks
from jax_cudnn_fmha._api.options import flag, window_sides
from jax_cudnn_fmha._api.selections import KeySelection
from jax_cudnn_fmha._core.bitmaps import by_head
from jax_cudnn_fmha._core.modifiers.grid import inputs_read
from jax_cudnn_fmha._core.modifiers.tracing import trace_mask_mod, trace_score_mod
from jax_cudnn_fmha._core.problem import ROW, Operands, stats_dtype, wide_dtype
from jax_cudnn_fmha._core.token_lists import selection_of
from jax_cudnn_fmha._core.visibility import real_queries, unpadded_keys

__all__ = ["attention_fn", "make_attention_fn"]

# The options that a Flax module passes at each call, and that so cannot be bound.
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

    In a module's decoding step, options that count positions start from the end of Flax's mask.
    Where the query's position is in doubt, the call raises and asks for `make_attention_fn`.
    """
    call = dict(locals())
    caller = _find_caller(attention_fn, inspect.currentframe())
    call["is_causal"] = is_causal or caller.binds_is_causal
    return _attend(call, _is_decoding_step(call, caller))


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """Returns an `attention_fn` that holds these options of `fmha.dot_product_attention`.

    It means the same inside any wrapper. Options given to a call replace those given here, except
    that either `is_causal=True` holds: nnx always passes its own.

    With `decode=True`, queries that are fewer than the keys stand at the end of Flax's mask, as in
    a step with a KV cache. `is_causal`, `local_window_size`, `score_mod` and `mask_mod` count from
    there. A whole sequence is not affected, so one function serves training and decoding. With
    `decode=False` they stand at the start. If neither is given, a masked call with one query
    raises if an option held here counts positions.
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
        caller = _find_caller(with_options, inspect.currentframe())
        call.arguments["is_causal"] = (
            call.arguments["is_causal"] or is_causal or caller.binds_is_causal
        )
        if is_told:
            return _attend(call.arguments, decode)
        if _has_one_query(call.arguments) and call.arguments["mask"] is not None:
            _refuse_to_guess_the_position(_band_options(options) + _modifiers_by_position(options))
        return _attend(call.arguments, _is_decoding_step(call.arguments, caller))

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


def _attend(call: Mapping[str, Any], decode: bool) -> Array:
    """Runs a call of `attention_fn`, whose arguments `call` holds by name."""
    einsum = call["qk_attn_weights_einsum"] or call["attn_weights_value_einsum"]
    _refuse(call["module"], einsum, call["input_positions"], call["options"])
    # Outside jit, each scalar below is a transfer, which the user's guard should not forbid.
    with jax.transfer_guard_host_to_device("allow"):
        arguments = {
            **call["options"],
            **_arrays(call),
            "is_causal": call["is_causal"],
            "precision": call["precision"],
        }
        if decode:
            arguments = _at_the_end_of_the_mask(arguments)
        return _with_flax_mask(arguments | _dropout(call))


def _arrays(call: Mapping[str, Any]) -> dict[str, Any]:
    tokens = {name: call[name] for name in ("query", "key", "value")}
    with jax.numpy_dtype_promotion("standard"):
        dtype = call["dtype"] or jnp.result_type(*tokens.values(), float)
    if not isinstance(mask := call["mask"], BlockMask | KeySelection | None):
        # A constant mask stays a constant, so that its structure is found at trace time.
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
    for name in ("return_residual", "return_max_logits", "return_weights"):
        if options.get(name):
            raise ValueError(f"{name} cannot be bound: a Flax module expects one array.")


class _Caller(NamedTuple):
    """What the call stack shows of the calling module, and the arguments do not."""

    # Whether the nearest attention module is decoding, or None if there is no such module.
    decodes: bool | None
    # Whether `jax.jit` or the like lies between the module and the call. JAX may then reuse the
    # trace for another module, which does not decode alike.
    is_staged: bool
    # Whether the module called a `functools.partial` of our function, with no wrapper between.
    is_partial: bool
    # Whether that partial binds `is_causal=True`, which nnx overrides with its own.
    binds_is_causal: bool


def _module_state(frame: FrameType) -> tuple[Any, bool | None]:
    """The `attention_fn` of the module whose method runs in this frame, and whether it decodes."""
    if "attention_fn" not in frame.f_code.co_names:
        return None, None
    module = frame.f_locals.get("self")
    if (function := getattr(module, "attention_fn", None)) is None:
        return None, None
    # nnx takes `decode` at each call too, and linen only as an attribute.
    flags = frame.f_locals.get("decode"), getattr(module, "decode", None)
    return function, next((bool(x) for x in flags if isinstance(x, int | np.bool_)), None)


def _find_caller(function: Callable[..., Array], own_frame: FrameType | None) -> _Caller:
    """Looks up the call stack from `own_frame`, in which `function` runs, for a Flax module."""
    frame = own_frame and own_frame.f_back
    bound, decodes = _module_state(frame) if frame else (None, None)
    is_partial = getattr(bound, "func", None) is function
    binds_is_causal = is_partial and bool(getattr(bound, "keywords", {}).get("is_causal"))
    if decodes is not None:
        return _Caller(decodes, False, is_partial, binds_is_causal)
    is_staged = False
    while frame and (decodes := _module_state(frame)[1]) is None:
        # Every transformation that makes a jaxpr goes through this module of JAX.
        is_staged |= frame.f_globals.get("__name__", "").endswith(".partial_eval")
        frame = frame.f_back
    return _Caller(decodes, is_staged, False, binds_is_causal)


def _has_one_query(call: Mapping[str, Any]) -> bool:
    """Whether one query meets several keys, as in each decoding step of Flax's modules."""
    return np.shape(call["query"])[-3:-2] == (1,) and np.shape(call["key"])[-3:-2] > (1,)


def _band_options(options: Mapping[str, Any]) -> list[str]:
    has_window = any(side is not None for side in window_sides(options.get("local_window_size")))
    return ["is_causal"] * flag(options, "is_causal") + ["local_window_size"] * has_window


def _modifiers_by_position(options: Mapping[str, Any]) -> list[str]:
    """The names of the modifiers whose result depends on the query's index."""
    tracers = {"score_mod": lambda x: trace_score_mod(x, jnp.float32), "mask_mod": trace_mask_mod}
    given = {name: options[name] for name in tracers if options.get(name) is not None}
    with jax.transfer_guard_host_to_device("allow"):
        return [name for name, x in given.items() if ROW in inputs_read(tracers[name](x)[0])]


def _refuse_to_guess_the_position(names: list[str]) -> None:
    """Raises if any options count positions, or a decoding step would silently run at 0."""
    if names:
        raise ValueError(
            "One query beside several keys looks like a decoding step, and its position is in "
            "doubt. Use make_attention_fn and pass it Flax's mask. Give it decode=True to count "
            f"{' and '.join(names)} from the end of that mask, or decode=False to count from the "
            "first key."
        )


def _is_decoding_step(call: Mapping[str, Any], caller: _Caller) -> bool:
    """Whether to count positions from the end of the mask. Raises where that is in doubt."""
    has_mask = call["mask"] is not None
    is_known = caller.decodes is not None and not caller.is_staged
    if not _has_one_query(call) or not (caller.decodes or (has_mask and not is_known)):
        return False
    can_place = is_known and has_mask
    if can_place and caller.is_partial:
        return True
    options = {**call["options"], "is_causal": call["is_causal"]}
    band, from_the_end = _band_options(options), options.get("causal_alignment") == "bottom_right"
    # A wrapper may have added the position inside its modifier, where it would then count twice.
    in_doubt = _modifiers_by_position(options)
    _refuse_to_guess_the_position(in_doubt if can_place or from_the_end else band + in_doubt)
    is_placed = from_the_end and options.get("key_value_seq_lengths") is not None
    return can_place and bool(band) and not is_placed


def _at_the_end_of_the_mask(arguments: dict[str, Any]) -> dict[str, Any]:
    """Moves the band into the mask, since only that knows the queries' place in the KV cache."""
    (*batch, t, _, _), s = arguments["query"].shape, arguments["key"].shape[-3]
    if t >= s:
        return arguments
    if isinstance(arguments["mask"], BlockMask | KeySelection):
        kind = type(arguments["mask"]).__name__
        raise ValueError(f"decoding needs Flax's own mask to place the queries, not a {kind}.")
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


def _fill(dtype: Any) -> Array:
    return jnp.asarray(float(jnp.finfo(dtype).min), wide_dtype(dtype))


def _first_keys(arguments: dict[str, Any], rank: int) -> tuple[Any, Any]:
    """Whether the mask keeps any key of a row, and the first. Both broadcast to [..., N, T]."""
    if not isinstance(mask := arguments["mask"], KeySelection):
        mask = mask.reshape((1,) * (rank - mask.ndim) + mask.shape[-rank:])
        return mask.any(axis=-1), mask.argmax(axis=-1).astype(np.int32)
    operands = make_operands(DEFAULTS | arguments)
    selection, keys = selection_of(operands), operands.sizes.s
    starts = jnp.where(selection.indices < 0, keys, selection.indices * selection.block_size)
    first = by_head(starts.min(axis=-1).swapaxes(-1, -2), operands.sizes.n, -2)
    return first < keys, first


def _with_flax_mask(arguments: dict[str, Any]) -> Array:
    """Attention under Flax's mask, a finite fill that gets weight in rows with nothing higher."""
    if isinstance(arguments["mask"], BlockMask):
        return dot_product_attention(**arguments)
    if can_even_rows(arguments):
        make_operands(DEFAULTS | arguments)  # Its errors name what is wrong with the mask.
        return dot_product_attention(**with_even_rows(arguments)[0])
    top_left = arguments.get("causal_alignment", "top_left") == "top_left"
    mask, is_causal = arguments["mask"], flag(arguments, "is_causal") and top_left
    if arguments["bias"] is not None and (mask is not None or is_causal):
        out = attend_with_fill(arguments, FiniteFill(_fill(arguments["query"].dtype))).rows.out
    else:
        out = dot_product_attention(**arguments)
    if mask is None:
        return out

    has_keys, first_key = _first_keys(arguments, out.ndim)
    hidden = ~has_keys
    if is_causal:
        rows = np.arange(out.shape[-3], dtype=np.int32).reshape(*[1] * (out.ndim - 2), -1)
        hidden = hidden | (first_key > rows)
    if isinstance(hidden, np.ndarray) and not hidden.any():
        return out
    operands = make_operands(DEFAULTS | arguments | {"bias": None, "mask": None})
    sinks = make_sinks(DEFAULTS | arguments, operands)
    mean = _of_a_hidden_row(operands, arguments.get("dropout_rate", 0.0), sinks)
    queries = real_queries(operands)
    return jnp.where((hidden.swapaxes(-1, -2) & queries[..., None])[..., None], mean, out)


def _of_a_hidden_row(operands: Operands, dropout_rate: float, sinks: Array | None) -> Array:
    """Flax's output for a fully masked row: the mean of all values but the padding."""
    wide, sizes = stats_dtype(operands), operands.sizes
    keys = unpadded_keys(operands)
    value = jnp.where(keys[..., None, None], operands.qkv[2], 0)
    count = jnp.maximum(keys.sum(axis=-1, dtype=wide), 1)[..., None, None, None]
    keep = operands.dropout_mask
    if keep is None or not dropout_rate:
        total = value.sum(axis=-3, keepdims=True, dtype=wide)
    else:
        keep = keep.reshape(sizes.t, sizes.s).astype(value.dtype)
        total = jnp.einsum(
            "ts,...skd->...tkd", keep, value, precision="highest", preferred_element_type=wide
        ) / (1 - dropout_rate)
    mean = by_head(total / count, sizes.n, -2)
    if sinks is not None:
        # A sink takes all the weight, unless it is as low as the fill.
        of_heads = lax.broadcast_to_rank(sinks.astype(wide)[:, None], mean.ndim)
        mean = mean * share_of_keys(_fill(value.dtype), of_heads, jnp.log(count))
    return mean.astype(value.dtype)
