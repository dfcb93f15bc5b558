"""Attention whose mask replaces logits by a finite number, as Flax's and many models' masks do.

Such a fill equals a true mask until all of a row's kept logits are as low as the fill, from a bias
such as left padding or from very large products. The masked keys then get weight too. The logsumexp
shows these "low" rows, and they are computed again in plain JAX, in a branch that runs only if
there are any.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jax_cudnn_fmha._api.attention import DEFAULTS, Reduced, reduce_arguments, with_score_mod
from jax_cudnn_fmha._api.operands import make_operands
from jax_cudnn_fmha._api.options import make_config
from jax_cudnn_fmha._api.plain_rows import Inputs, Rule, Settings, kept, plain_rows
from jax_cudnn_fmha._api.rows import Rows, run_rows
from jax_cudnn_fmha._core.problem import Config
from jax_cudnn_fmha._core.visibility import indices
from jax_cudnn_fmha._ops.defining import partial_jvp, without_zeros
from jax_cudnn_fmha._ops.manual_axes import vary_together
from jax_cudnn_fmha._ops.rare_branch import Noted, with_rare_branch

# A logit this far below the logsumexp has no weight that float32 could show.
NEGLIGIBLE = 30.0
# A larger logsumexp has too few digits left for `Rows.log_sum`, so its row counts as low too.
_COARSE_LSE = 2.0**10


def replacing(logits: Array, keep: Array, _: Array, fill: Array) -> Array:
    return jnp.where(keep, logits, fill)


def adding(logits: Array, keep: Array, _: Array, fill: Array) -> Array:
    return jnp.where(keep, logits, logits + fill)


class FiniteFill(NamedTuple):
    # The logits of masked keys, or a pytree that another rule makes them from. Each array
    # broadcasts to [..., N, T, S].
    logits: Any
    # Whether masked keys are cleared again after the softmax.
    masks_weights: bool = False
    rule: Rule = replacing
    # Whether the call's bias is added to the fill too.
    precedes_bias: bool = False
    # A bound on each row's masked logits, [..., T, N]. The default suits `replacing`.
    highest: Array | float | None = None
    # Whether rows with a logsumexp of -inf are computed again. By default only those that keep a
    # key, which the bias hides, are. The others stay 0: callers fill them faster.
    empty_rows: bool | None = None


class Filled(NamedTuple):
    rows: Rows
    # [..., T, N]: the rows that were computed again, and the logsumexp without masked keys.
    is_low: Array
    lse: Array


def _in_auto_axes(function: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """Runs a function under Auto mesh axes, since it loops over rows that may be sharded.

    The results are sharded as the arrays in `like` are.
    """
    sharding = jax.tree.map(lambda x: jax.typeof(x).sharding, like)
    axes = jax.tree.leaves(sharding)[0].mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding) if axes else function


def _with_keys(config: Config, inputs: Inputs, low: Array) -> Array:
    """The rows among `low` that keep any key."""
    operands = inputs.operands
    keep = kept(config, inputs.mask_mod, operands, indices(operands.sizes.t))
    keep = keep if operands.mask is None else keep & operands.mask
    return low & keep.any(axis=-1).swapaxes(-1, -2)


def may_get_weight(logit: Array | float, lse: Array) -> Array:
    """Whether a key with at most this logit would show in a row with this logsumexp."""
    # The factor allows for the rounding of a huge logsumexp.
    return lse.astype(jnp.result_type(logit)) <= logit * (1 - 1e-6) + NEGLIGIBLE


def share_of_keys(fill: Array | float, sinks: Array, log_count: Array | float) -> Array:
    """The weight that a sink leaves to a row's keys, if each has the fill as its logit."""
    # Without the clip, XLA would add the two constants first, and the fill would absorb the other.
    return jax.nn.sigmoid(log_count + jnp.clip(fill - sinks, -1e4, 1e4))


def _row_max(logits: Array) -> Array:
    """Each row's largest logit, [..., T, N], from [..., N, T, S]."""
    return lax.stop_gradient(logits).max(axis=-1, initial=-jnp.inf).swapaxes(-1, -2)


def _fused(settings: Settings, inputs: Inputs, highest: Any, empty_rows: Any) -> Noted:
    """The `Rows` under a true mask. The notes are the low rows and the logsumexp."""
    config, operands = with_score_mod(settings.fused, inputs.fused, inputs.score_mod)
    rows, lse = run_rows(Reduced(config, operands, inputs.sinks, settings.with_lse))
    if highest is None:
        highest = _row_max(inputs.fill_logits)
        if settings.precedes_bias and operands.bias is not None:
            highest += _row_max(operands.bias).astype(highest.dtype)
    low = may_get_weight(highest, lse)
    if config.max_logits and rows.largest is not None:
        # Beside a sink, a fill can be a row's largest logit and still have no weight.
        low |= jnp.isfinite(rows.largest[..., 0]) & may_get_weight(highest, rows.largest[..., 0])
    if empty_rows is None:
        low = _in_auto_axes(functools.partial(_with_keys, settings.config), low)(inputs, low)
    else:
        low &= (lse != -jnp.inf) | empty_rows
    if settings.with_lse:
        low |= jnp.isfinite(lse) & (abs(lse) > _COARSE_LSE)
    return jax.tree.leaves(rows), [low, lse]


def _with_low_rows(
    settings: Settings, inputs: Inputs, low: Array, results: list[Array]
) -> list[Array]:
    if 0 in (*results[0].shape, inputs.fused.sizes.s):
        return results

    def wanted(rows: Rows) -> list[Array]:
        stopped = rows._replace(largest=lax.stop_gradient(rows.largest))
        return jax.tree.leaves(stopped)[: len(results)]

    # The rows that are not low may be padding that holds NaN.
    own = inputs.fused._replace(query=jnp.where(low[..., None], inputs.fused.query, 0))
    exact = plain_rows(settings, inputs._replace(fused=own), wanted)
    return [jnp.where(low[..., None], x, y) for x, y in zip(exact, results, strict=True)]


def _vary_together(inputs: Inputs) -> Inputs:
    """Keeps a shard_map's sums of gradients out of the branch, so each device decides alone."""
    if inputs.fused.dropout_seed is None:
        return Inputs(*vary_together(*inputs))
    # The fused call derives each device's dropout seed itself.
    fused, *others = vary_together(inputs.fused._replace(dropout=None), *inputs[1:])
    return Inputs(fused._replace(dropout=inputs.fused.dropout), *others)


def _attend(settings: Settings, inputs: Inputs, highest: Any, empty_rows: Any) -> Filled:
    inputs = _vary_together(inputs)
    correct = functools.partial(_with_low_rows, settings)
    results, notes = with_rare_branch(
        lambda: _fused(settings, inputs, highest, empty_rows),
        lambda low, plain: _in_auto_axes(correct, plain)(inputs, low, plain),
    )
    return Filled(Rows(*results), *notes)


_attend_once = jax.jit(_attend, static_argnums=0)


def _as_pytree(function: Any) -> Any:
    is_plain = callable(function) and not isinstance(function, Partial)
    return Partial(function) if is_plain else function


def _prepared(arguments: Mapping[str, Any], fill: FiniteFill) -> tuple[Settings, Inputs]:
    arguments = DEFAULTS | dict(arguments)
    fused, given = reduce_arguments(arguments | {"score_mod": None}), make_operands(arguments)
    inputs = Inputs(
        fused.operands,
        {name: getattr(given, name) for name in ("mask", "segment_ids")},
        jax.tree.map(lambda x: lax.broadcast_to_rank(x, given.query.ndim), fill.logits),
        fused.sinks,
        *(_as_pytree(arguments[name]) for name in ("score_mod", "mask_mod")),
    )
    of_fill = fill.rule, fill.masks_weights, fill.precedes_bias
    return Settings(fused.config, make_config(arguments, given), *of_fill, fused.with_lse), inputs


def attend_with_fill(arguments: Mapping[str, Any], fill: FiniteFill) -> Filled:
    """`dot_product_attention`, whose arguments are given by name, under a finite fill."""
    settings, inputs = _prepared(arguments, fill)
    # A modifier or another rule may close over tracers, so it cannot be a key of jit's cache.
    is_static = not (inputs.score_mod or inputs.mask_mod) and fill.rule in (replacing, adding)
    return (_attend_once if is_static else _attend)(settings, inputs, fill.highest, fill.empty_rows)


def with_derivative(largest: Array, arguments: Mapping[str, Any], fill: FiniteFill) -> Array:
    """Gives `Rows.largest` the derivative that the kernels lack.

    That takes a pass in plain JAX, which is dead code unless a gradient flows through the maxima.
    """
    settings, inputs = _prepared(arguments, fill)
    same = jax.custom_jvp(lambda largest, _: largest)

    def plain(inputs: Inputs) -> Array:
        return plain_rows(settings, inputs, lambda rows: rows.largest)

    def jvp(primals: tuple[Array, Inputs], tangents: Any) -> tuple[Array, Array]:
        function, changes = _in_auto_axes(plain, primals[0]), without_zeros(tangents[1])
        return same(*primals), partial_jvp(function, primals[1], changes)[1]

    same.defjvp(jvp, symbolic_zeros=True)
    return same(largest, _vary_together(inputs))
