"""The public calls of the rewriter."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._api.options import checked_checkpoint_name, flag, implementation_of
from jax_cudnn_fmha._core.errors import FusionError, FusionWarning
from jax_cudnn_fmha._core.problem import Implementation
from jax_cudnn_fmha._rewriter.arguments import Arguments
from jax_cudnn_fmha._rewriter.emit.interpreter import run_plan
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.matches import Settings
from jax_cudnn_fmha._rewriter.match.search import AFTER_GRAD, Outcomes, Plan, make_plan
from jax_cudnn_fmha._rewriter.report import FusionReport, report_of

# What nnx raises when a function that is being traced changes a module from outside that trace.
_OUTER_STATE = "TraceContextError"


class _Traced(NamedTuple):
    plan: Plan
    # The arrays among the arguments, and what makes `fn`'s result and changes from the plan's.
    arrays: list[Any]
    finish: Callable[[Any], Any]

    def results(self, outcomes: Outcomes, arrays: Sequence[Any]) -> list[Any]:
        # Outside jit, the constants of inlined jit calls have to be sent to the device.
        with jax.transfer_guard_host_to_device("allow"):
            results = run_plan(self.plan, outcomes, arrays)
            return [*map(_as_array, results, self.plan.graph.outputs)]

    def report(self) -> FusionReport:
        """Traces the rewritten function too, which shows what each fused call really gets."""
        outcomes = Outcomes()
        if self.plan.fuses:
            jax.make_jaxpr(lambda *arrays: self.results(outcomes, arrays))(*self.arrays)
        return report_of(self.plan, outcomes)


def _trace(fn: Callable[..., Any], settings: Settings, args: Any, kwargs: Any) -> _Traced:
    # `fn` may be a module or a module's method, and may change that module's state.
    method = fn.__func__ if isinstance(fn, types.MethodType) else None
    arguments = Arguments((args, kwargs), fn.__self__ if method else fn)  # type: ignore[attr-defined]
    finishers = []

    def flat(*arrays: Any) -> list[Any]:
        (args, kwargs), owner, loan = arguments.lend(arrays)
        function = types.MethodType(method, owner) if method else owner
        results, finish = loan.settle(function(*args, **kwargs))
        finishers.append(finish)
        return results

    plan = make_plan(jax.make_jaxpr(flat)(*arguments.arrays), settings, Reader())
    return _Traced(plan, arguments.arrays, finishers[0])


def _as_array(result: Any, value: Any) -> Any:
    return result if isinstance(result, jax.Array) else jnp.asarray(result, value.aval.dtype)


def _compute_dtype(given: Any) -> Any:
    if given is not None and given not in (jnp.bfloat16, jnp.float16, "bfloat16", "float16"):
        raise ValueError(f"compute_dtype must be bfloat16, float16 or None; got {given!r}.")
    return None if given is None else jnp.dtype(given).type


def _settings(options: dict[str, Any]) -> Settings:
    return Settings(
        _compute_dtype(options["compute_dtype"]),
        implementation_of(options),
        flag(options, "accurate_grad"),
        flag(options, "deterministic_grad"),
        checked_checkpoint_name(options["checkpoint_name"]),
    )


def _strictness(options: dict[str, Any]) -> bool | str:
    if not isinstance(strict := options["strict"], str):
        return flag(options, "strict")
    if strict != "all":
        raise ValueError(f'strict must be False, True or "all"; got {strict!r}.')
    return strict


def _falls_short(plan: Plan, strict: bool | str) -> bool:
    reasons = [x.reason for x in plan.findings if x.reason]
    return not plan.fuses or AFTER_GRAD in reasons or (strict == "all" and bool(reasons))


def fuse_attention(
    fn: Callable[..., Any] | None = None,
    *,
    compute_dtype: Any = None,
    strict: bool | Literal["all"] = False,
    implementation: Implementation = None,
    accurate_grad: bool = False,
    deterministic_grad: bool = False,
    checkpoint_name: str = "fmha_residuals",
) -> Any:
    """Returns `fn` with each attention in it replaced by the fused call. Also a decorator.

    The result is the same up to rounding. A site where that is in doubt is left alone, and
    `fusion_report` says why. Apply it inside `jax.grad`, and under `jax.jit`. The returned
    function's `report(*args, **kwargs)` is `fusion_report` under these options.

    Args:
      fn: a function that JAX can trace. Arguments and results that are not arrays stay as they are.
        What it changes in its arguments, such as the state of an nnx module, is changed as before.
      compute_dtype: bfloat16 or float16, to narrow float32 sites for the fused kernels.
      strict: True raises `FusionError` if nothing is fused, instead of a `FusionWarning`. "all"
        also raises it if any site is skipped.
      implementation: as in `dot_product_attention`, like the next three.
      accurate_grad: a 16-bit site whose queries and keys the model widens gets it in any case.
      deterministic_grad: give the same bits in the gradients run after run.
      checkpoint_name: the name to save in a `jax.checkpoint` policy.
    """
    options = {name: x for name, x in dict(locals()).items() if name != "fn"}
    settings, strictness = _settings(options), _strictness(options)
    if fn is None:
        return functools.partial(fuse_attention, **options)
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {fn!r}.")
    return _fused(fn, settings, strictness)


def _fused(fn: Callable[..., Any], settings: Settings, strict: bool | str) -> Any:
    name = getattr(fn, "__name__", type(fn).__name__)

    def complain(problem: str, details: Any) -> None:
        message = f"fuse_attention {problem} in {name}: {details}"
        if strict:
            raise FusionError(message)
        warnings.warn(message, FusionWarning, stacklevel=3)

    @functools.wraps(fn, updated=())
    def fused_fn(*args: Any, **kwargs: Any) -> Any:
        try:
            traced = _trace(fn, settings, args, kwargs)
        except Exception as error:
            if type(error).__name__ != _OUTER_STATE:
                raise
            complain(
                "left attention unfused",
                "it changes the state of a module that it closes over. Pass an nnx module as an "
                "argument.",
            )
            return fn(*args, **kwargs)
        plan, outcomes = traced.plan, Outcomes()
        if _falls_short(plan, strict):
            problem = "left attention unfused" if plan.findings else "found no attention"
            complain(problem, report_of(plan, outcomes))
        results = traced.results(outcomes, traced.arrays)
        if outcomes.failures:
            complain("left attention unfused", report_of(plan, outcomes))
        return traced.finish(results)

    fused_fn.report = lambda *args, **kwargs: _trace(fn, settings, args, kwargs).report()  # type: ignore[attr-defined]
    return fused_fn


def fusion_report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """What `fuse_attention(fn)` would fuse and skip for these arguments, without running it.

    Arrays may be given as `jax.ShapeDtypeStruct`.
    """
    return _trace(fn, Settings(), args, kwargs).report()
