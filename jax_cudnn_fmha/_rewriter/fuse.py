"""The public calls of the rewriter."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_fmha._api.options import flag, implementation_of
from jax_cudnn_fmha._core.errors import FusionError, FusionWarning
from jax_cudnn_fmha._core.problem import Implementation
from jax_cudnn_fmha._rewriter.arguments import Arguments
from jax_cudnn_fmha._rewriter.emit.interpreter import run_plan
from jax_cudnn_fmha._rewriter.ir.reader import Reader
from jax_cudnn_fmha._rewriter.match.search import AFTER_GRAD, Plan, make_plan
from jax_cudnn_fmha._rewriter.match.site import Settings
from jax_cudnn_fmha._rewriter.report import FusionReport, report_of

# What nnx raises when a function that is being traced changes a module from outside that trace.
_OUTER_STATE = "TraceContextError"


def _plan(
    fn: Callable[..., Any], settings: Settings, args: Any, kwargs: Any
) -> tuple[Plan, Callable[[], Any]]:
    """Traces `fn`. Returns its plan, and a function that runs the plan on these arguments."""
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

    def run() -> Any:
        # Outside jit, the constants of inlined jit calls have to be sent to the device.
        with jax.transfer_guard_host_to_device("allow"):
            results = run_plan(plan, *arguments.arrays)
            return finishers[0](map(_as_array, results, plan.graph.outputs))

    return plan, run


def _as_array(result: Any, value: Any) -> Any:
    return result if isinstance(result, jax.Array) else jnp.asarray(result, value.aval.dtype)


def _compute_dtype(given: Any) -> Any:
    if given is not None and given not in (jnp.bfloat16, jnp.float16, "bfloat16", "float16"):
        raise ValueError(f"compute_dtype must be bfloat16, float16 or None; got {given!r}.")
    return None if given is None else jnp.dtype(given).type


def fuse_attention(
    fn: Callable[..., Any] | None = None,
    *,
    compute_dtype: Any = None,
    strict: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Returns `fn` with each attention in it replaced by the fused call. Also a decorator.

    The result is the same up to rounding. A site where that is in doubt is left alone, and
    `fusion_report` says why. Apply it inside `jax.grad`, and under `jax.jit`.

    Args:
      fn: a function that JAX can trace. Arguments and results that are not arrays stay as they are.
        What it changes in its arguments, such as the state of an nnx module, is changed as before.
      compute_dtype: bfloat16 or float16, to narrow float32 sites for the fused kernels.
      strict: raise `FusionError` if nothing is fused, instead of a `FusionWarning`.
      implementation: as in `dot_product_attention`.
    """
    options = {"compute_dtype": compute_dtype, "strict": strict, "implementation": implementation}
    strict = flag(options, "strict")
    settings = Settings(_compute_dtype(compute_dtype), implementation_of(options))
    if fn is None:
        return functools.partial(fuse_attention, **options)
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {fn!r}.")

    name = getattr(fn, "__name__", type(fn).__name__)

    def complain(message: str) -> None:
        if strict:
            raise FusionError(message)
        warnings.warn(message, FusionWarning, stacklevel=3)

    @functools.wraps(fn, updated=())
    def fused_fn(*args: Any, **kwargs: Any) -> Any:
        try:
            plan, run = _plan(fn, settings, args, kwargs)
        except Exception as error:
            if type(error).__name__ != _OUTER_STATE:
                raise
            complain(
                f"fuse_attention left attention unfused in {name}: it changes the state of a "
                "module that it closes over. Pass an nnx module as an argument."
            )
            return fn(*args, **kwargs)
        if not plan.fuses or any(x.reason == AFTER_GRAD for x in plan.findings):
            problem = "left attention unfused" if plan.findings else "found no attention"
            complain(f"fuse_attention {problem} in {name}: {report_of(plan)}")
        return run()

    return fused_fn


def fusion_report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """What `fuse_attention(fn)` would fuse and skip for these arguments, without running it.

    Arrays may be given as `jax.ShapeDtypeStruct`.
    """
    return report_of(_plan(fn, Settings(), args, kwargs)[0])
