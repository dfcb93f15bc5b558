"""The public call for a sequence that is split among devices."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import jax
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_cudnn_fmha._api.attention import DEFAULTS
from jax_cudnn_fmha._api.operands import make_operands, make_sinks, with_traced_scale
from jax_cudnn_fmha._api.options import choice, flag, make_config
from jax_cudnn_fmha._api.selections import KeySelection, check_context_mask
from jax_cudnn_fmha._context.attend import Split, attend_across
from jax_cudnn_fmha._context.modifiers import Captures
from jax_cudnn_fmha._core.modifiers.tracing import trace_for, trace_score_mod
from jax_cudnn_fmha._core.problem import Config, Implementation, Operands, stats_dtype
from jax_cudnn_fmha._core.symbolic import symbolic_size


def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    *,
    axis_name: Hashable,
    strategy: Literal["ring", "all_gather", "all_to_all"] = "ring",
    token_order: Literal["natural", "balanced"] = "natural",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    deterministic_grad: bool = False,
    score_mod: Callable[[Array, Array, Array, Array, Array], ArrayLike] | None = None,
    mask_mod: Callable[[Array, Array, Array, Array], ArrayLike] | None = None,
    precision: PrecisionLike = None,
    accurate_grad: bool = False,
    return_max_logits: bool = False,
    checkpoint_name: str = "fmha_residuals",
    mask: KeySelection | None = None,
    value_size: int | None = None,
) -> Any:
    """`dot_product_attention` over a sequence that is split along a mesh axis.

    Call it inside `jax.shard_map`. Each device passes its shard of the tokens, and gets the output
    for that shard. `segment_ids` are sharded like the tokens. Lengths, causality, windows and the
    indices that `score_mod` and `mask_mod` get are those of the whole sequence in natural order.

    Args:
      axis_name: the mesh axis that splits the sequence.
      strategy: "ring" passes the keys and values from device to device, so that memory falls with
        their number. "all_gather" gives each device all of them, in fewer and larger steps. With a
        window, both fetch only the keys in reach. "all_to_all" trades the shards of the sequence
        for shares of the heads, whose numbers the devices must divide. Its work is even under any
        mask.
      token_order: "natural" if each device holds a contiguous shard. "balanced" if device r of n
        holds chunks r and 2n - 1 - r of 2n equal ones, as MaxText and TransformerEngine arrange
        them. Results then come in that order, and no tokens are exchanged to balance a causal mask.
      accurate_grad: as in `dot_product_attention`. Where a device meets a row's keys in several
        blocks, the backward pass then runs at float32's speed.
      return_max_logits: each head's largest logit in the whole sequence, the same on every device.
      mask: a `KeySelection`, whose rows are sharded like the queries and whose entries name keys of
        the whole sequence in natural order. "ring" then gathers all keys, as "all_gather" does.

    The other arguments, and the result, are as in `dot_product_attention`.
    """
    return attend_across(*reduce_arguments(locals()))


class Reduced(NamedTuple):
    """The arguments of `attend_across`."""

    # The whole sequence's band and modifiers.
    config: Config
    # One device's tokens, without the modifiers' inputs, which each block gets for its own indices.
    operands: Operands
    captures: Captures
    sinks: Array | None
    with_lse: bool
    split: Split


def reduce_arguments(arguments: Mapping[str, Any]) -> Reduced:
    """Checks `context_parallel_attention`'s arguments, given by name. Its axis must be bound."""
    arguments = {**DEFAULTS, **arguments}
    score_mod, mask_mod = arguments["score_mod"], arguments["mask_mod"]
    devices = _axis_size(arguments["axis_name"])
    check_context_mask(arguments["mask"])
    operands = make_operands(arguments, shards=devices)
    config = _whole_band(make_config(arguments, operands), operands, devices)
    captures = Captures()
    if score_mod is not None:
        modifier, arrays = trace_score_mod(score_mod, stats_dtype(operands))
        config, captures = config.replace(score_mod=modifier), captures._replace(of_scores=arrays)
    if mask_mod is not None:
        *heads, t, s = operands.scores_shape
        modifier, arrays = trace_for(mask_mod, (*heads, devices * t, devices * s))
        config, captures = config.replace(mask_mod=modifier), captures._replace(of_mask=arrays)
    return Reduced(
        config,
        with_traced_scale(operands, arguments["scale"]),
        captures,
        make_sinks(arguments, operands),
        flag(arguments, "return_residual"),
        _split(arguments, operands),
    )


def _split(arguments: Mapping[str, Any], operands: Operands) -> Split:
    strategy = choice(arguments, "strategy", "ring", "all_gather", "all_to_all")
    is_balanced = choice(arguments, "token_order", "natural", "balanced") == "balanced"
    _, t, s, *_ = operands.sizes
    if is_balanced and (t % 2 or s % 2):
        raise ValueError(
            'with token_order="balanced", each device holds two chunks of equal size, so its '
            f"queries and its keys must be even in number; got {t} queries and {s} keys."
        )
    return Split(arguments["axis_name"], strategy, is_balanced)


def _axis_size(axis_name: Any) -> int:
    try:
        return lax.axis_size(axis_name)
    except jax.errors.InconclusiveDimensionOperation:
        raise symbolic_size(f"of the axis {axis_name!r}") from None
    except (NameError, TypeError):
        raise ValueError(
            "axis_name must name a mesh axis of an enclosing jax.shard_map, along which the "
            f"sequence is split; got {axis_name!r}."
        ) from None


def _whole_band(config: Config, operands: Operands, devices: int) -> Config:
    """Drops the bounds that hide nothing in the whole sequence."""
    _, t, s, *_ = operands.sizes
    if operands.window is not None:
        raise TypeError(
            "context_parallel_attention needs the sides of local_window_size as Python ints, since "
            "they decide which shards it fetches; got a JAX array."
        )
    if t != s and (config.left, config.right) != (None, None):
        raise ValueError(
            "with is_causal or local_window_size, each device needs as many queries as keys; "
            f"got {t} queries and {s} keys."
        )
    return config.with_band_within(devices * t, devices * s)
