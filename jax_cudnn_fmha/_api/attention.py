"""The main public call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_cudnn_fmha._api.block_masks import BlockMask
from jax_cudnn_fmha._api.constant_masks import simplify_mask
from jax_cudnn_fmha._api.layouts import arranged
from jax_cudnn_fmha._api.masks import with_block_mask, with_examined_array, with_mask_mod
from jax_cudnn_fmha._api.operands import make_operands, make_sinks, with_traced_scale
from jax_cudnn_fmha._api.options import flag, make_config, simplest_band
from jax_cudnn_fmha._api.selections import KeySelection, weight_count, with_token_lists
from jax_cudnn_fmha._core.kv_cache import dequantised, no_derivatives
from jax_cudnn_fmha._core.modifiers.grid import modifier_inputs
from jax_cudnn_fmha._core.modifiers.tracing import trace_score_mod
from jax_cudnn_fmha._core.problem import Config, Implementation, Operands, stats_dtype
from jax_cudnn_fmha._ops.attend import attend
from jax_cudnn_fmha._ops.defining import partial_jvp, without_zeros
from jax_cudnn_fmha._ops.weights import weigh


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | BlockMask | KeySelection | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    causal_alignment: Literal["top_left", "bottom_right"] = "top_left",
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_mask: ArrayLike | None = None,
    deterministic_grad: bool = False,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    precision: PrecisionLike = None,
    accurate_grad: bool = False,
    return_max_logits: bool = False,
    checkpoint_name: str = "fmha_residuals",
    kv_layout: str = "BSKD",
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_size: int | None = None,
    return_weights: bool = False,
) -> Any:
    """Computes `softmax(scale * query @ key.T + bias) @ value` without storing the scores.

    It takes the arguments of `jax.nn.dot_product_attention`, and more. All masks combine by AND. A
    row that sees no key gives zeros and zero gradients. Its logsumexp is -inf, or its sink.

    Args:
      query: `[..., T, N, D]`, with any number of batch dimensions.
      key: `[..., S, K, D]`, where K divides N. It has the query's dtype, or `float8_e4m3fn`,
        `float8_e5m2` or `int8`. Those need scales, and have no derivatives.
      value: `[..., S, K, Dv]`, of the same dtype, or None with `value_size`.
      bias: floats that broadcast to `[..., N, T, S]`, added to the scaled scores. May hold -inf.
      mask: booleans that broadcast to `[..., N, T, S]`, a `BlockMask` or a `KeySelection`. True
        keeps. A key that it hides from every query is padding, and may hold NaN.
      scale: a scalar, by default `1 / sqrt(D)`. It may be traced, and learned.
      is_causal: the row at position p sees only keys up to p.
      query_seq_lengths: `[...]`, the real queries of each example. The rest is padding, which
        gives zeros and may hold NaN. Lengths are clamped to the array's size.
      key_value_seq_lengths: likewise for keys and values.
      local_window_size: `(left, right)`: the row at position p sees keys p - left to p + right.
        None leaves a side open, and an int stands for both sides. A side may be a traced scalar, so
        that scanned layers can alternate; a negative one then counts as 0.
      implementation: None takes our own kernels where they serve, then cuDNN, and warns on an
        NVIDIA GPU if neither does. "flash" and "cudnn" take those two, or raise
        `UnsupportedError`. "xla" takes the blockwise backend.
      return_residual: also return the logsumexp, float32 `[..., T, N]`. It is differentiable.
      causal_alignment: row i stands at position i for "top_left", and at i + key length - query
        length for "bottom_right". This places the window too.
      segment_ids: integers `[..., T]`, or a pair of query ids and key ids `[..., S]`. A query sees
        the keys of its own id. A negative id is padding. Positions stay those of the whole row.
      logits_soft_cap: turns each scaled score s into `cap * tanh(s / cap)`.
      sinks: floats `[N]`, one more logit for each head, which has no value. They get a gradient.
      score_mod: `(score, batch, head, q_index, kv_index) -> score`, elementwise `jax.numpy` code
        that runs after the cap and before the bias. It may index arrays that it closes over, and
        those get gradients. -inf masks. `jax_cudnn_fmha.score_mods` has ready-made ones.
      dropout_rate: the share of the weights to drop after the softmax. The rest is divided by
        `1 - dropout_rate`. It needs one of the next two.
      dropout_rng: a JAX random key. The same key and inputs give the same result. Flash and
        blockwise draw the same mask from it, and cuDNN another.
      dropout_mask: booleans that broadcast like `mask`, true for the weights to keep.
      deterministic_grad: give the same bits in the gradients run after run, at some cost in time.
      mask_mod: `(batch, head, q_index, kv_index) -> bool`, `jax.numpy` code on scalars. True keeps.
        It may index arrays that it closes over. `jax_cudnn_fmha.mask_mods` has ready-made ones.
      precision: for float32 inputs, as `jnp.einsum` takes it. None follows
        `jax_default_matmul_precision`, and keeps float32's accuracy where that is unset.
        "tensorfloat32" is faster.
      accurate_grad: keep 16-bit gradients within about 1% of float32's also where the keys share a
        large mean, which unfused attention does not.
      return_max_logits: also return each head's largest kept logit, float32 `[..., N]`, without the
        sinks. It is -inf if there is none, and has no gradient.
      checkpoint_name: the `jax.ad_checkpoint.checkpoint_name` of what the backward pass needs from
        the forward pass. A policy that saves it keeps `jax.checkpoint` from running that again.
      kv_layout: the axes of key and value in any order with D last, such as "BKSD". B stands for
        all batch dimensions. They are read in place, and their gradients come in the same order.
      key_scale: a scalar, `[K]`, or the keys' shape without D, where an axis may have size 1. The
        true entry of the keys is the stored one times this. It is run-time data.
      value_scale: likewise for the values.
      value_size: for latent attention, with `value=None`: the values are so many of the first
        entries of the keys, whose gradient is the sum of both.
      return_weights: with a `KeySelection` as `mask`, also return float32 `[..., T, G, count]`: the
        softmax weights of each entry's keys, before dropout, summed over those keys and the group's
        heads. A repeated entry has them at its first place. They have no gradient.

    Returns:
      The output `[..., T, N, Dv]`. If asked for, the logsumexp, the largest logits and the
      weights follow it in a tuple, in that order.
    """
    reduced = reduce_arguments(locals())
    return (over_a_cache if reduced.operands.kv_scales else run)(*reduced)


# The defaults of the options, for the public functions that take only some of them. A function
# without the options of a KV cache takes no such cache.
DEFAULTS = {"bias": None, "mask": None} | {
    name: value
    for name, value in (dot_product_attention.__kwdefaults__ or {}).items()
    if name not in ("kv_layout", "key_scale", "value_scale", "value_size")
}


class Reduced(NamedTuple):
    """The arguments of `run`."""

    config: Config
    operands: Operands
    sinks: Array | None
    with_lse: bool


def _is_constant(mask: Any, query: Array) -> bool:
    """Whether to read the mask now. In an eager call, reading the device stalls and recompiles."""
    if isinstance(mask, jax.core.Tracer):
        return False
    if isinstance(mask, jax.Array):
        return isinstance(query, jax.core.Tracer) and mask.is_fully_addressable
    return isinstance(mask, np.ndarray)


def with_score_mod(config: Config, operands: Operands, function: Any) -> tuple[Config, Operands]:
    if function is None:
        return config, operands
    score_mod, captures = trace_score_mod(function, stats_dtype(operands))
    operands = operands._replace(score_mod=modifier_inputs(operands.scores_shape, captures))
    return config.replace(score_mod=score_mod), operands


def reduce_arguments(arguments: Mapping[str, Any]) -> Reduced:
    """Checks `dot_product_attention`'s arguments, given by name, and reduces them for `run`."""
    is_examined = isinstance(arguments["mask"], BlockMask)
    operands = make_operands({**arguments, "mask": None} if is_examined else arguments)
    config = make_config(arguments, operands)
    if flag(arguments, "return_weights"):
        config = config.replace(weight_count=weight_count(arguments["mask"]))
    if operands.mask is not None and _is_constant(arguments["mask"], operands.query):
        mask = np.asarray(jax.device_get(arguments["mask"])).reshape(operands.mask.shape)
        config, operands = simplify_mask(mask, config, operands)
    if is_examined:
        config, operands = with_block_mask(config, operands, arguments["mask"])
    if arguments["mask_mod"] is not None:
        config, operands = with_mask_mod(config, operands, arguments["mask_mod"])
    return with_logit_options(arguments, simplest_band(config, operands), operands)


def with_logit_options(arguments: Mapping[str, Any], config: Config, operands: Operands) -> Reduced:
    """Ends the reduction of a dense or a paged call: its traced scale, score_mod and sinks."""
    operands = with_traced_scale(operands, arguments["scale"])
    config, operands = with_score_mod(config, operands, arguments["score_mod"])
    sinks = make_sinks(arguments, operands)
    return Reduced(config, operands, sinks, flag(arguments, "return_residual"))


def prepared(config: Config, operands: Operands) -> Operands:
    """Arranges the operands, and adds what all passes and layers share. Call it under jit."""
    return with_token_lists(config, with_examined_array(config, arranged(operands)))


@functools.partial(jax.jit, static_argnums=(0, 3))
def run(
    config: Config, operands: Operands, sinks: Array | None, with_lse: bool
) -> Array | tuple[Array, ...]:
    operands = prepared(config, operands)
    out, lse, row_max, normaliser = attend(config, operands, sinks, with_lse)
    more = [] if lse is None else [lse.swapaxes(-1, -2)]
    more += [] if row_max is None else [row_max.max(axis=-1, initial=-jnp.inf)]
    if normaliser is not None:
        more.append(weigh(config, operands, sinks, normaliser)[..., : config.weight_count])
    return (out, *(x.astype(jnp.float32) for x in more)) if more else out


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def over_a_cache(config: Config, operands: Operands, sinks: Array | None, with_lse: bool) -> Any:
    """`run` for pages or scales, which only the forward pass reads."""
    return run(config, operands, sinks, with_lse)


def _jvp_over_a_cache(config: Config, with_lse: bool, primals: Any, tangents: Any) -> Any:
    if cause := no_derivatives(primals[0]):
        raise TypeError(
            f"{cause}. To train, pass dense keys and values of the query's dtype to "
            "dot_product_attention; to leave the call out of a gradient, pass its arguments "
            "through jax.lax.stop_gradient."
        )

    def of_true_keys(given: tuple[Operands, Array | None]) -> Any:
        return run(config, dequantised(arranged(given[0])), given[1], with_lse)

    return partial_jvp(of_true_keys, primals, without_zeros(tangents))


over_a_cache.defjvp(_jvp_over_a_cache, symbolic_zeros=True)
