"""Makes the two passes of a schedule one differentiable function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jax_cudnn_fmha._context.blocks import Blocks, Results, Returning, Shared
from jax_cudnn_fmha._context.layout import Layout
from jax_cudnn_fmha._context.modifiers import Captures
from jax_cudnn_fmha._context.tokens import TOKENS, Run, Runs, add
from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._core.partials import by_head, by_token
from jax_cudnn_fmha._core.precision import for_derivatives
from jax_cudnn_fmha._core.problem import Config, Cotangents, Operands, Outputs
from jax_cudnn_fmha._core.remainder import rounded
from jax_cudnn_fmha._core.sinks import shrunk_output
from jax_cudnn_fmha._core.visibility import real_tokens
from jax_cudnn_fmha._ops.autodiff import row_max
from jax_cudnn_fmha._ops.defining import partial_jvp, without_zeros
from jax_cudnn_fmha._ops.forward_mode import with_forward_mode
from jax_cudnn_fmha._ops.sinks import by_row, lse_with_sinks, sinks_gradient, through_sinks

Arguments = tuple[Runs, Runs, Shared, Array | None]


class Plan(NamedTuple):
    config: Config
    layout: Layout  # of the keys
    schedule: Callable[[Blocks, Layout, Runs, Runs], Results]
    has_filler: bool
    with_lse: bool
    value_size: int | None

    def run(self, is_backward: bool, rows: Runs, keys: Runs, shared: Shared) -> Results:
        blocks = Blocks(self.config, shared, is_backward, self.has_filler, self.value_size)
        return self.schedule(blocks, self.layout, rows, keys)


def _for_derivatives(plan: Plan, arguments: Arguments, **learned: Any) -> Plan:
    rows, keys, _, sinks = arguments
    operands = Operands(rows[0].arrays, *keys[0].arrays)
    config = plan.config.replace(rounds_lse=not plan.with_lse and sinks is None, **learned)
    config = for_derivatives(config, operands)
    # A block cannot correct an error in delta, so with `accurate_grad` there must be none.
    is_fine = config.fine_delta or (config.accurate and config.keeps_remainder)
    return plan._replace(config=config.replace(fine_delta=is_fine))


def _merged(plan: Plan, arguments: Arguments) -> list[Outputs]:
    """The outputs of each run of queries over all keys: not yet rounded, and without sinks."""
    return [result.outputs for result in plan.run(False, *arguments[:3])[0]]


def _sinks_of(run: Run, outputs: Outputs, shared: Shared, sinks: Array) -> Array:
    shape = run.arrays.shape[: TOKENS + 1]
    stop = jnp.minimum(run.stop, shared.lengths.query) if shared.lengths else run.stop
    ids = None if run.ids is None else run.ids[..., 0, 0]
    is_real = real_tokens(jnp.broadcast_to(stop - run.start, shape[:-1]), ids, shape)
    return by_row(sinks, is_real, outputs)


def _returned(plan: Plan, arguments: Arguments, results: Sequence[Outputs]) -> Any:
    rows, _, shared, sinks = arguments

    def finished(run: Run, outputs: Outputs) -> tuple[Array, Array | None, Array | None]:
        out, lse = outputs.out, outputs.whole_lse
        if sinks is not None:
            rows = _sinks_of(run, outputs, shared, sinks)
            out, lse = shrunk_output(outputs, rows), lse_with_sinks(outputs, rows)
        largest = row_max(outputs) if plan.config.max_logits else None
        return out.astype(run.arrays.dtype), by_token(lse) if plan.with_lse else None, largest

    return tuple(map(finished, rows, results))


def _plain(plan: Plan, arguments: Arguments) -> Any:
    return _returned(plan, arguments, _merged(plan, arguments))


def _attend_forward(plan: Plan, primals: Any) -> tuple[Any, Any]:
    arguments, shared = custom_vjp_primal_tree_values(primals), primals[2]
    captures = enumerate(shared.captures.of_scores)
    plan = _for_derivatives(
        plan,
        arguments,
        capture_grads=tuple(i for i, x in captures if x.perturbed and is_float(x.value.dtype)),
        scale_grad=shared.scale is not None and shared.scale.perturbed,
    )

    def saved(outputs: Outputs) -> Outputs:
        dtype = arguments[0][0].arrays.dtype
        if plan.config.keeps_remainder:
            return rounded(plan.config, outputs, dtype)
        return outputs._replace(out=outputs.out.astype(dtype))

    results = checkpoint_name([*map(saved, _merged(plan, arguments))], plan.config.checkpoint_name)
    return _returned(plan, arguments, results), (plan.config, arguments, results)


def _attend_backward(plan: Plan, residuals: Any, given: Any) -> tuple[Any]:
    config, (rows, keys, shared, sinks), results = residuals

    def returning(run: Run, outputs: Outputs, given: Any) -> tuple[Run, Array | None]:
        """The run as the backward pass takes it, and its part of the sinks' gradient."""
        d_out, d_lse = without_zeros(given[:2])
        d_out = jnp.zeros_like(outputs.out) if d_out is None else d_out
        cotangents, d_sinks = Cotangents(d_out, None if d_lse is None else by_head(d_lse)), None
        if sinks is not None:
            own = _sinks_of(run, outputs, shared, sinks)
            outputs, cotangents, of_rows = through_sinks(outputs, cotangents, own)
            d_sinks = sinks_gradient(sinks, of_rows)
        return run._replace(arrays=Returning.of(run.arrays, outputs, cotangents)), d_sinks

    def as_runs(gradients: Any) -> Any:
        narrow = jax.tree.map(lambda x: x.astype(rows[0].arrays.dtype), gradients)
        return tuple(Run(arrays, None, None, None) for arrays in narrow)  # type: ignore[arg-type]

    rows_back, d_sinks = zip(*map(returning, rows, results, given), strict=True)
    d_rows, d_keys = plan._replace(config=config).run(True, rows_back, keys, shared)
    d_queries, d_learned = zip(*d_rows, strict=True)
    d_captures, d_scale = functools.reduce(add, d_learned)
    of_scores = tuple(
        d_captures[i][0].astype(x.dtype) if i in config.capture_grads else None
        for i, x in enumerate(shared.captures.of_scores)
    )
    d_shared = Shared(None, None, d_scale, Captures(of_scores, None))  # type: ignore[arg-type]
    return ((as_runs(d_queries), as_runs(d_keys), d_shared, functools.reduce(add, d_sinks)),)


_attend = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


def _tangent(plan: Plan, arguments: Arguments, changes: Any) -> Any:
    """The forward schedule runs again, with each block's tangent beside its result."""
    plan = _for_derivatives(plan, arguments)
    return partial_jvp(functools.partial(_plain, plan), arguments, changes)[1]


def differentiable(plan: Plan, arguments: Arguments) -> Any:
    """For each run of queries: the output, the logsumexp, and the largest logits [..., N, T]."""
    return with_forward_mode(
        functools.partial(_plain, plan),
        lambda arguments: (_attend(plan, arguments), arguments),
        functools.partial(_tangent, plan),
    )(arguments)
