"""Checks the static arguments and reduces them to a Config."""

import functools
import math
import numbers
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_fmha._api.layouts import layout_of
from jax_cudnn_fmha._core.problem import Config, Implementation, Operands
from jax_cudnn_fmha._core.symbolic import require_static


class HeadScales(NamedTuple):
    """The rewriter passes this as `scale` for a temperature. It broadcasts to [..., N]."""

    values: jax.Array


def flag(arguments: Mapping[str, Any], name: str) -> bool:
    value = arguments[name]
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(
            f"{name} must be True or False, known at trace time (under jax.jit, make it a static "
            f"argument); got {value!r}."
        )
    return bool(value)


def choice(arguments: Mapping[str, Any], name: str, *choices: str | None) -> Any:
    value = arguments[name]
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def static_integers(
    name: str, value: Any, form: str, *, least: int, counts: Container[int]
) -> tuple[int, ...]:
    """Checks one integer or several that are known at trace time, and returns them as a tuple."""
    is_known = isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)
    listed = jax.device_get(value).tolist() if is_known else value
    items: Any = listed if isinstance(listed, tuple | list) else [listed]
    require_static(name, items)
    if not all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in items):
        raise TypeError(f"{name} must be {form}, known at trace time; got {value!r}.")
    if len(items) not in counts or any(x < least for x in items):
        raise ValueError(f"{name} must be {form}, with no number below {least}; got {value!r}.")
    return tuple(map(int, items))


def implementation_of(arguments: Mapping[str, Any]) -> Implementation:
    return choice(arguments, "implementation", None, "flash", "cudnn", "xla")


def _scale(scale: Any, head_size: int) -> float:
    """The static scale. A traced scale counts as 1 here, since it travels with the operands."""
    if isinstance(scale, HeadScales):
        return 1.0
    if scale is None:
        return 1 / math.sqrt(head_size)
    is_array = hasattr(scale, "shape") and hasattr(scale, "dtype")
    if not (isinstance(scale, numbers.Real) or is_array) or np.iscomplexobj(scale):
        raise TypeError(f"scale must be a real number or None; got {scale!r}.")
    if is_array and scale.shape != ():
        raise ValueError(f"scale must be a scalar; got shape {scale.shape}.")
    if isinstance(scale, jax.core.Tracer):
        return 1.0
    limits, value = np.finfo(np.float32), float(jax.device_get(scale))
    if not abs(value) <= float(limits.max):
        raise ValueError(f"scale must be finite in float32; got {scale!r}.")
    return 0.0 if abs(value) < float(limits.tiny) else value


def _is_side(side: Any) -> bool:
    if isinstance(side, jax.Array | np.ndarray):
        return side.shape == () and jnp.issubdtype(side.dtype, jnp.integer)
    return isinstance(side, numbers.Integral | None) and not isinstance(side, bool)


def window_sides(window: Any) -> tuple[int | jax.Array | None, int | jax.Array | None]:
    """Checks `local_window_size`, and gives its two sides. A JAX array stays run-time data."""
    is_pair = isinstance(window, tuple | list) or getattr(window, "shape", None) == (2,)
    sides = tuple(window) if is_pair else (window, window)
    require_static("local_window_size", sides)
    if len(sides) != 2 or not all(map(_is_side, sides)):
        raise TypeError(
            "local_window_size must be an int or a pair (left, right) of ints or None, where an "
            f"int may be a traced scalar; got {window!r}."
        )
    left, right = (x if isinstance(x, jax.Array | None) else int(x) for x in sides)
    if any(isinstance(side, int) and side < 0 for side in (left, right)):
        raise ValueError(f"local_window_size must not be negative; got {window!r}.")
    return left, right


def dropout_rate(arguments: Mapping[str, Any]) -> float:
    rate = arguments["dropout_rate"]
    if not isinstance(rate, numbers.Real):
        raise TypeError(f"dropout_rate must be a number known at trace time; got {rate!r}.")
    if not 0 <= np.float32(rate) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1; got {rate!r}.")
    sources = [name for name in ("dropout_rng", "dropout_mask") if arguments[name] is not None]
    if len(sources) == 2 or (rate and not sources):
        raise ValueError(
            f"dropout_rate={rate} needs either dropout_rng or dropout_mask; "
            f"got {'both' if sources else 'neither'}."
        )
    return float(rate)


def _soft_cap(cap: Any) -> float | None:
    if cap is None:
        return None
    if not isinstance(cap, numbers.Real) or isinstance(cap, bool):
        raise TypeError(
            "logits_soft_cap must be a number known at trace time, or None (for a traced cap, "
            f"write a score_mod); got {cap!r}."
        )
    if not 1e-30 <= float(cap) <= 1e30:
        raise ValueError(f"logits_soft_cap must be positive and finite; got {cap!r}.")
    return float(cap)


def is_coarse_precision(resolved: Any) -> bool:
    """Whether this `precision` parameter lets a `dot_general` round to 11 bits or fewer."""
    if isinstance(resolved, tuple):
        return lax.Precision.HIGHEST not in resolved
    if isinstance(resolved, lax.DotAlgorithmPreset):
        return not resolved.name.startswith(("F32", "F64")) and "_X" not in resolved.name
    # An algorithm that is spelled out counts by its operands.
    return resolved is not None and (
        resolved.num_primitive_operations == 1
        and jnp.finfo(resolved.lhs_precision_type).nmant < jnp.finfo(jnp.float32).nmant
    )


@functools.lru_cache(64)
def _resolved(precision: Any, _default: Any) -> Any:
    x = jax.ShapeDtypeStruct((1,), jnp.float32)
    traced = jax.make_jaxpr(lambda x: lax.dot_general(x, x, (((0,), (0,)), ((), ())), precision))(x)
    return traced.eqns[-1].params["precision"]


def _allows_tf32(precision: Any) -> bool:
    """Whether GEMMs may use TF32. None follows `jax_default_matmul_precision`, if that is set."""
    try:
        precision = tuple(precision) if isinstance(precision, list) else precision
        return is_coarse_precision(_resolved(precision, jax.default_matmul_precision.value))
    except (TypeError, ValueError):
        raise ValueError(
            'precision must be what jnp.einsum takes, such as None, "highest", "tensorfloat32" or '
            f"a jax.lax.Precision, and known at trace time; got {precision!r}."
        ) from None


def checked_checkpoint_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"checkpoint_name must be a string; got {name!r}.")
    return name


def simplest_band(config: Config, operands: Operands) -> Config:
    """Drops the bounds that hide nothing, and an alignment that changes nothing."""
    _, t, s, *_ = operands.sizes
    bottom_right = config.bottom_right and (operands.lengths is not None or t != s)
    # A bottom-right band reaches as far as a top-left one with queries and keys swapped.
    config = config.with_band_within(s, t) if bottom_right else config.with_band_within(t, s)
    has_band = (config.left, config.right) != (None, None) or operands.window is not None
    return config.replace(bottom_right=bottom_right and has_band)


def make_config(arguments: Mapping[str, Any], operands: Operands) -> Config:
    sides = window_sides(arguments["local_window_size"])
    left, right = (side if isinstance(side, int) else None for side in sides)
    alignment = choice(arguments, "causal_alignment", "top_left", "bottom_right")
    accurate, dtype = flag(arguments, "accurate_grad"), operands.query.dtype
    return Config(
        scale=_scale(arguments["scale"], operands.sizes.d),
        left=left,
        right=0 if flag(arguments, "is_causal") else right,
        bottom_right=alignment == "bottom_right",
        soft_cap=_soft_cap(arguments["logits_soft_cap"]),
        dropout_rate=dropout_rate(arguments),
        deterministic=flag(arguments, "deterministic_grad"),
        tf32=_allows_tf32(arguments["precision"]) and dtype == jnp.float32 and not accurate,
        accurate=accurate and dtype.itemsize == 2,
        max_logits=flag(arguments, "return_max_logits"),
        checkpoint_name=checked_checkpoint_name(arguments["checkpoint_name"]),
        kv_order=layout_of(arguments).order,
        implementation=implementation_of(arguments),
    )
