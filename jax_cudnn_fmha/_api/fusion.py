"""The public calls of the rewriter."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_fmha._api.options import choice, flag
from jax_cudnn_fmha._errors import FusionError, FusionWarning
from jax_cudnn_fmha._problem import Implementation
from jax_cudnn_fmha._rewriter.chains import AFTER_GRAD
from jax_cudnn_fmha._rewriter.expressions import Reader
from jax_cudnn_fmha._rewriter.plan import Plan, Settings, make_plan
from jax_cudnn_fmha._rewriter.report import FusionReport

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


def _split(tree: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The arrays in a pytree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    is_array = [isinstance(x, _ARRAYS) and not isinstance(x, str) for x in leaves]
    places = [i for i, array in enumerate(is_array) if array]
    others = [None if array else leaf for leaf, array in zip(leaves, is_array, strict=True)]

    def rebuild(arrays: Any) -> Any:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [given.get(*pair) for pair in enumerate(others)])

    return [leaves[i] for i in places], rebuild


def _plan(
    fn: Callable[..., Any], settings: Settings, args: Any, kwargs: Any
) -> tuple[Plan, Callable[[], Any]]:
    """Also returns a function that runs the plan on these arguments."""
    arrays, with_arrays = _split((args, kwargs))
    rebuilders = []

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = with_arrays(arrays)
        results, rebuild = _split(fn(*args, **kwargs))
        rebuilders.append(rebuild)
        return results

    plan = make_plan(jax.make_jaxpr(flat)(*arrays), settings, Reader())
    return plan, lambda: rebuilders[0](map(_as_array, plan.run(*arrays), plan.graph.outputs))


def _as_array(result: Any, value: Any) -> Any:
    return result if isinstance(result, jax.Array) else jnp.asarray(result, value.aval.dtype)


def _report(plan: Plan) -> FusionReport:
    fused = tuple(site for site in plan.sites if site.reason is None)
    return FusionReport(fused, tuple(site for site in plan.sites if site.reason))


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
      compute_dtype: bfloat16 or float16, to narrow float32 sites so that cuDNN can run them.
      strict: raise `FusionError` if nothing is fused, instead of a `FusionWarning`.
      implementation: as in `dot_product_attention`.
    """
    options = {"compute_dtype": compute_dtype, "strict": strict, "implementation": implementation}
    strict = flag(options, "strict")
    settings = Settings(
        _compute_dtype(compute_dtype), choice(options, "implementation", None, "cudnn", "xla")
    )
    if fn is None:
        return functools.partial(fuse_attention, **options)
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {fn!r}.")

    @functools.wraps(fn, updated=())
    def fused_fn(*args: Any, **kwargs: Any) -> Any:
        plan, run = _plan(fn, settings, args, kwargs)
        if not plan.fuses or any(site.reason == AFTER_GRAD for site in plan.sites):
            problem = "left attention unfused" if plan.sites else "found no attention"
            message = f"fuse_attention {problem} in {getattr(fn, '__name__', fn)}: {_report(plan)}"
            if strict:
                raise FusionError(message)
            warnings.warn(message, FusionWarning, stacklevel=2)
        return run()

    return fused_fn


def fusion_report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """What `fuse_attention(fn)` would fuse and skip for these arguments, without running it.

    Arrays may be given as `jax.ShapeDtypeStruct`.
    """
    return _report(_plan(fn, Settings(None, None), args, kwargs)[0])
