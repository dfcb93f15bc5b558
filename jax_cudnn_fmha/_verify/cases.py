"""The calls to verify. Between them they reach every kernel, and cuDNN's main adapters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods, score_mods

# Sequence lengths that no tile divides.
_T, _S = 300, 700
_CAUSAL: dict[str, Any] = {"is_causal": True}
_NEWEST: dict[str, Any] = {"is_causal": True, "causal_alignment": "bottom_right"}


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    # The function's first arguments, floats that the reference gets in float32.
    primals: Sequence[np.ndarray | None]
    options: Mapping[str, Any]
    # "backward", "forward" for a call without derivatives, or "tangent" for forward mode.
    last_pass: str = "backward"


def normal(shape: Sequence[int], dtype: Any = jnp.bfloat16, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def tokens(
    t: int = _T, s: int = _T, d: int = 64, dv: int = 0, dtype: Any = jnp.bfloat16, b: int = 2
) -> list[np.ndarray]:
    shapes = (b, t, 4, d), (b, s, 2, d), (b, s, 2, dv or d)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def _kept(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape) < 0.7


def _with_nan(primals: list[np.ndarray], is_real: np.ndarray) -> list[np.ndarray]:
    """Fills the padding of the keys and values with NaN, which must reach no result."""
    query, *cache = primals
    return [query, *(np.where(is_real[..., None, None], x, np.nan).astype(x.dtype) for x in cache)]


def _dense(name: str, primals: Any, last_pass: str = "backward", **options: Any) -> Case:
    return Case(name, fmha.dot_product_attention, primals, options, last_pass)


def _training() -> list[Case]:
    lengths, ids = np.array([_S, 133]), np.array([0, 1, -1, 2, 3])[np.arange(1024) // 205]
    padded = _with_nan(tokens(s=_S), np.arange(_S) < lengths[:, None])
    bias = normal((4, _T, _T))
    dropout: dict[str, Any] = {"dropout_rate": 0.5, **_CAUSAL}
    return [
        _dense("plain", tokens(s=_S)),
        _dense("causal, 2048 tokens, D 128", tokens(2048, 2048, 128, b=1), **_CAUSAL),
        _dense("float16, D 80", tokens(d=80, dtype=jnp.float16), **_CAUSAL),
        _dense("D 192, Dv 128", tokens(d=192, dv=128), **_CAUSAL),
        _dense("D 256", tokens(d=256), **_CAUSAL),
        _dense("D 512", tokens(d=512), **_CAUSAL),
        _dense("window", tokens(1024, 1024), local_window_size=(100, 30)),
        _dense("lengths, bottom right", padded, key_value_seq_lengths=lengths, **_NEWEST),
        _dense("segment ids", _with_nan(tokens(1024, 1024), ids >= 0), segment_ids=ids, **_CAUSAL),
        _dense("mask", tokens(), mask=_kept(2, 1, _T, _T)),
        _dense("causal mask as an array", tokens(2048, 2048, b=1), mask=np.tri(2048, dtype=bool)),
        _dense("mask_mod", tokens(), mask_mod=mask_mods.prefix_lm(np.array([40, 200]))),
        _dense("bias", [*tokens(), bias]),
        _dense("float32 bias by key", [*tokens(), normal((2, 1, 1, _T), np.float32)], **_CAUSAL),
        _dense(
            "ALiBi", tokens(), score_mod=score_mods.alibi(score_mods.alibi_slopes(4)), **_CAUSAL
        ),
        _dense("soft cap", tokens(d=128), logits_soft_cap=2.0, **_CAUSAL),
        _dense("sinks, logsumexp", tokens(), sinks=[0.0, 1.0, 2.0, 5.0], return_residual=True),
        _dense("dropout_mask", tokens(), dropout_mask=_kept(_T, _T), **dropout),
        _dense("dropout_rng", tokens(), dropout_rng=np.array([0, 1], np.uint32), **dropout),
        _dense("deterministic_grad", tokens(2048, 2048, b=1), deterministic_grad=True, **_CAUSAL),
        _dense("accurate_grad", tokens(), accurate_grad=True),
        _dense("float32", tokens(dtype=np.float32), **_CAUSAL),
        _dense("forward mode", tokens(), "tangent", **_CAUSAL),
    ]


def _paged(name: str, t: int, d: int = 128, stored: Any = jnp.bfloat16, **options: Any) -> Case:
    pages = 2 * 2048 // 16
    pools: list[Any] = [normal((pages, 16, 2, d), np.float32, i).astype(stored) for i in (1, 2)]
    pools[1] = None if "value_size" in options else pools[1]
    options["page_table"] = np.random.default_rng(0).permutation(pages).reshape(2, -1)
    options["key_value_seq_lengths"] = [2000, 333]
    query = normal((2, t, 8, d))
    if "query_offsets" in options:
        return Case(name, fmha.ragged_paged_attention, [query[0], *pools], options, "forward")
    return Case(name, fmha.paged_attention, [query, *pools], options, "forward")


def _serving() -> list[Case]:
    lengths = np.array([4096, 1000])
    cache = _with_nan(tokens(4, 4096, 128), np.arange(4096) < lengths[:, None])
    is_real = np.arange(4096) >= lengths[::-1, None, None, None] // 2
    scales: dict[str, Any] = {"key_scale": [0.5, 1.0], "value_scale": 2.0}
    return [
        _dense("one query", tokens(1, 4096, 128), "forward"),
        _dense("dense cache", cache, "forward", key_value_seq_lengths=lengths, **_NEWEST),
        _dense("left padding", tokens(1, 4096), "forward", mask=is_real),
        _paged("pages", 1),
        _paged("pages, prefill, window", 200, local_window_size=300),
        _paged("pages, ragged", 150, query_offsets=[0, 1, 140]),
        _paged("pages, draft tree", 8, draft_mask=np.eye(8, dtype=bool) | (np.arange(8) == 0)),
        _paged("pages in e4m3", 2, stored=jnp.float8_e4m3fn, **scales),
        _paged("pages in int8", 2, stored=np.int8, **scales),
        _paged("latent", 1, 576, value_size=512),
        Case("fp8", fmha.fp8_attention, tokens(d=128), _CAUSAL, "forward"),
    ]


def all_cases() -> list[Case]:
    return _training() + _serving()
