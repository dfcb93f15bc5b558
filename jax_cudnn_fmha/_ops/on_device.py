"""Runs a pass on one device: picks its backend, and tells the user if that is the slow one."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging

from jax_cudnn_fmha import _dispatch
from jax_cudnn_fmha._core.block_mask import Pair
from jax_cudnn_fmha._core.errors import FallbackWarning, UnsupportedError
from jax_cudnn_fmha._core.modifiers.grid import inputs_read
from jax_cudnn_fmha._core.offers import Call, Route
from jax_cudnn_fmha._core.problem import (
    HEAD,
    Config,
    MaskBlocks,
    MaskSource,
    Normaliser,
    Operands,
    Outputs,
    PassName,
    Weights,
)
from jax_cudnn_fmha._core.sinks import after_sinks
from jax_cudnn_fmha._dispatch import choose, choose_differentiable
from jax_cudnn_fmha._ops.batching import flatten, flatten_groups, unflatten

_warned_causes: set[str] = set()


def announce(platform: str, pass_name: PassName, config: Config, route: Route) -> None:
    logging.vlog(1, "jax_cudnn_fmha %s pass: %s", pass_name, route)
    if route.implementation != "xla" or config.implementation == "xla":
        return
    if config.implementation is not None and pass_name != "tangent":
        raise UnsupportedError(
            f'implementation="{config.implementation}" cannot run the {pass_name} pass: '
            f"{route.reason}."
        )
    others = "".join(f"Not {name} either: {reason}. " for name, reason in route.passed_over)
    if platform == "cuda" and (causes := f"{route.reason}. {others}") not in _warned_causes:
        _warned_causes.add(causes)
        warnings.warn(
            f"jax_cudnn_fmha uses its slower blockwise backend: {causes}"
            'Pass implementation="xla" to choose that backend without this warning.',
            FallbackWarning,
            stacklevel=1,
        )


def _draw_size(route: Route, operands: Operands) -> int:
    """A hash of how many examples, queries and heads share a seed. cuDNN's mask depends on it."""
    assert operands.dropout_seed is not None
    b, t, _, n, *_ = operands.sizes
    examples = b // max(len(operands.dropout_seed), 1)
    return hash((examples, t, n)) % 2**31 if route.implementation == "cudnn" else -1


def _checked(outputs: Outputs, route: Route, operands: Operands) -> Outputs:
    """Makes the logsumexp NaN if the forward pass drew its dropout mask on shards of other sizes.

    Another program may have run that pass. Its mask cannot be drawn again here, and NaN is better
    than wrong derivatives.
    """
    if outputs.draw_size is None:
        return outputs
    same = (outputs.draw_size == _draw_size(route, operands))[..., None]
    return outputs._replace(lse=jnp.where(same, outputs.lse, jnp.nan), draw_size=None)


def run(
    pass_name: PassName, platform: str, config: Config, *groups: Any, differentiable: bool = False
) -> Any:
    """Runs a pass. With `differentiable` it runs in plain JAX, which can be differentiated."""
    operands, *rest = flatten_groups(config, *groups)
    call = Call(platform, config, operands, *rest)
    route, backend, _, takes_sinks = choose_differentiable(call) if differentiable else choose(call)
    if not differentiable:
        announce(platform, pass_name, config, route)
    if rest:
        rest[0] = _checked(rest[0], route, operands)
    left = None if takes_sinks else operands.sinks
    operands = operands if takes_sinks else operands._replace(sinks=None)
    result = after_sinks(getattr(backend, pass_name)(config, operands, *rest), left)
    if operands.dropout_seed is not None and pass_name == "forward":
        draw_size = jnp.full(result.lse.shape[:2], _draw_size(route, operands), jnp.int32)
        result = result._replace(draw_size=draw_size)
    return unflatten(result, groups[0])


def weigh(platform: str, config: Config, operands: Operands, normaliser: Normaliser) -> Weights:
    flat = flatten_groups(config, operands, normaliser)
    return unflatten(Weights(_dispatch.weigh(platform, config, *flat)), operands)


def examine(platform: str, config: Config, source: MaskSource, size: Pair | None) -> MaskBlocks:
    """Examines one device's shard of a mask. Only a `mask_mod` comes with a `size`."""
    *batch, heads = source.along_heads(lambda x: x.shape)
    size = source.size(size)
    block_mask = _dispatch.examine(platform, config, flatten(source, tuple(batch)), size)

    def restored(array: jax.Array) -> jax.Array:
        array = jnp.broadcast_to(array, (math.prod(batch), heads, *array.shape[2:]))
        return array.reshape(*batch, *array.shape[1:])

    return jax.tree.map(restored, block_mask)


def examined_again(platform: str, config: Config, operands: Operands) -> Operands:
    """For a shard that cuts through the blocks of the whole sequence's block mask."""
    (_, t, s, *_), blocks = operands.sizes, None
    if operands.has_mask_bits:
        blocks = examine(platform, config, MaskSource(operands.mask), None)
    if config.mask_mod and (inputs := operands.mask_mod):
        if HEAD not in inputs_read(config.mask_mod):
            inputs = inputs._replace(head_index=inputs.head_index[..., :1])
        own = examine(platform, config, MaskSource(mask_mod=inputs), (t, s))
        blocks = own.within(blocks)
    return operands._replace(block_mask=blocks)
