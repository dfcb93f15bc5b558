"""Makes the two passes of a schedule one differentiable function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_cudnn_fmha._context.blocks import Blocks, Returning, Shared
from jax_cudnn_fmha._context.modifiers import Captures
from jax_cudnn_fmha._context.schedules import Results, Runs
from jax_cudnn_fmha._context.tokens import Run, add
from jax_cudnn_fmha._core.jaxprs import is_float
from jax_cudnn_fmha._core.partials import Partial
from jax_cudnn_fmha._core.problem import Config
from jax_cudnn_fmha._ops.defining import partial_jvp
from jax_cudnn_fmha._ops.forward_mode import with_forward_mode
from jax_cudnn_fmha._ops.sinks import sinks_gradient, with_sinks

Arguments = tuple[Runs, Runs, Shared, Array | None]


class Plan(NamedTuple):
    config: Config
    axis_name: Any
    schedule: Callable[[Blocks, Any, Runs, Runs], Results]
    has_filler: bool
    with_lse: bool

    def run(self, is_backward: bool, rows: Runs, keys: Runs, shared: Shared) -> Results:
        blocks = Blocks(self.config, shared, is_backward, self.has_filler)
        return self.schedule(blocks, self.axis_name, rows, keys)


def _results(
    plan: Plan, rows: Runs, keys: Runs, shared: Shared, sinks: Array | None
) -> list[Partial]:
    def finished(result: Partial) -> Partial:
        if sinks is not None:
            result = Partial.of(with_sinks(result.outputs, sinks))
        return result._replace(out=result.out.astype(rows[0].arrays.dtype))

    return [finished(result) for result in plan.run(False, rows, keys, shared)[0]]


def _returned(plan: Plan, results: Sequence[Partial]) -> Any:
    return tuple((x.out, x.lse + x.offset if plan.with_lse else None) for x in results)


def _plain(plan: Plan, arguments: Arguments) -> Any:
    return _returned(plan, _results(plan, *arguments))


def _attend_forward(plan: Plan, primals: Any) -> tuple[Any, Any]:
    arguments = custom_vjp_primal_tree_values(primals)
    captures = enumerate(primals[2].captures.of_scores)
    learned = tuple(i for i, x in captures if x.perturbed and is_float(x.value.dtype))
    results = checkpoint_name(_results(plan, *arguments), plan.config.checkpoint_name)
    return _returned(plan, results), (
        plan.config.replace(capture_grads=learned),
        arguments,
        results,
    )


def _attend_backward(plan: Plan, residuals: Any, cotangents: Any) -> tuple[Any]:
    config, (rows, keys, shared, sinks), results = residuals

    def returning(run: Run, result: Partial, given: Any) -> Run:
        d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in given)
        d_out = jnp.zeros_like(result.out) if d_out is None else d_out
        return run._replace(arrays=Returning(run.arrays, result, d_out, d_lse))

    def as_runs(gradients: Any) -> Any:
        narrow = jax.tree.map(lambda x: x.astype(rows[0].arrays.dtype), gradients)
        return tuple(Run(arrays, None, None, None) for arrays in narrow)  # type: ignore[arg-type]

    rows_back = tuple(map(returning, rows, results, cotangents))
    d_rows, d_keys = plan._replace(config=config).run(True, rows_back, keys, shared)
    d_queries, d_captures = zip(*d_rows, strict=True)
    summed = functools.reduce(add, d_captures)
    of_scores = tuple(
        summed[i][0].astype(x.dtype) if i in config.capture_grads else None
        for i, x in enumerate(shared.captures.of_scores)
    )
    d_shared = Shared(None, None, None, Captures(of_scores, None))  # type: ignore[arg-type]
    d_sinks = None
    if sinks is not None:
        sides = [run.arrays for run in rows_back]
        d_sinks = sum(sinks_gradient(x.result.outputs, x.cotangents, sinks) for x in sides)
    return ((as_runs(d_queries), as_runs(d_keys), d_shared, d_sinks),)


_attend = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


def _tangent(plan: Plan, arguments: Arguments, changes: Any) -> Any:
    """The forward schedule runs again, with each block's tangent beside its result."""
    return partial_jvp(functools.partial(_plain, plan), arguments, changes)[1]


def differentiable(plan: Plan, arguments: Arguments) -> Any:
    """The output and the logsumexp for each run of queries."""
    return with_forward_mode(
        functools.partial(_plain, plan),
        lambda arguments: (_attend(plan, arguments), arguments),
        functools.partial(_tangent, plan),
    )(arguments)
