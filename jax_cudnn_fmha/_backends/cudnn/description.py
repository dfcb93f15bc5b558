"""Writes the graph description that the extension reads. docs/description.md is its reference."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_cudnn_fmha._backends.cudnn.pointwise.programs import programs
from jax_cudnn_fmha._backends.cudnn.problem import Config

VERSION = 1

Shaped = jax.Array | jax.ShapeDtypeStruct

# The arrays that are [B, tokens, heads, size], and the input that holds their ragged offsets.
_TOKEN_MAJOR = {
    **dict.fromkeys(("q", "dq"), "q_offsets"),
    **dict.fromkeys(("k", "dk"), "k_offsets"),
    **dict.fromkeys(("v", "dv"), "v_offsets"),
    **dict.fromkeys(("o", "do"), "o_offsets"),
}


def _needs_rows(name: str, dims: Sequence[int]) -> bool:
    """Whether to describe a broadcast row axis at full size, with a stride of 0.

    Hopper's backward pass misreads a row axis of size 1, except in an input with one number a head.
    """
    is_score_input = name.startswith("input") or name.endswith("_index")
    return name == "bias" or (is_score_input and max(dims[0], dims[3]) > 1)


def _tensor(name: str, array: Shaped, inputs: Mapping[str, Shaped]) -> dict[str, Any]:
    if name in ("dropout_seed", "dropout_offset"):
        # JAX may have no 64-bit integers, so each comes as two 32-bit words.
        return {"name": name, "dtype": "int64", "dims": [1] * 4, "strides": [1] * 4}
    dims = [*array.shape, *[1] * (4 - array.ndim)]
    strides = [math.prod(dims[axis + 1 :]) for axis in range(4)]
    tensor = {"name": name, "dtype": array.dtype.name, "dims": dims, "strides": strides}
    ragged = "q_offsets" in inputs
    if name in _TOKEN_MAJOR or (ragged and name == "stats"):
        # cuDNN lists heads before tokens. Strides say so without a transpose.
        dims[1:3], strides[1:3] = (dims[2], dims[1]), (strides[2], strides[1])
        if ragged:
            dims[0] = inputs["q_lengths"].shape[0]
            tensor["ragged_offsets"] = _TOKEN_MAJOR.get(name, "stats_offsets")
    elif dims[2] < inputs["q"].shape[1] and _needs_rows(name, dims):
        dims[2], strides[2] = inputs["q"].shape[1], 0
    return tensor


def describe(
    pass_name: str, config: Config, inputs: Mapping[str, Shaped], outputs: Mapping[str, Shaped]
) -> str:
    ragged, seeded = "q_offsets" in inputs, "dropout_seed" in inputs
    is_plain_graph = not (config.split_kv or config.bias_parts)
    program, gradient_program = programs(config, inputs.keys()) if is_plain_graph else (None, [])
    takes_rate = seeded or (config.bias_parts and "dropout_mask" in inputs)
    options = {
        # cuDNN's left bound is exclusive.
        "left_bound": None if config.left is None else config.left + 1,
        "right_bound": config.right,
        "bottom_right": config.bottom_right or None,
        "deterministic": (pass_name == "backward" and config.deterministic) or None,
        "dropout_rate": config.dropout_rate if takes_rate else None,
        "total_queries": math.prod(inputs["q"].shape[:2]) if ragged else None,
        "total_keys": math.prod(inputs["k"].shape[:2]) if ragged else None,
        "fill_gaps": ragged or None,
        "only_dbias": bool(config.bias_parts) or None,
        "pieces": config.split_kv.splits if config.split_kv else None,
        "page_size": config.split_kv.page_size if config.split_kv else None,
        "soft_cap": config.soft_cap if config.split_kv else None,
        "score_program": program,
        "gradient_program": (pass_name == "backward" and gradient_program) or None,
        # The newer, unified forward pass refuses lengths inside a score program, and on Blackwell
        # has drawn another dropout mask than the backward pass.
        "composite": (pass_name == "forward" and (program is not None or seeded)) or None,
    }
    description = {
        "version": VERSION,
        "pass": pass_name,
        "scale": config.scale,
        "inputs": [_tensor(name, array, inputs) for name, array in inputs.items()],
        "outputs": [_tensor(name, array, inputs) for name, array in outputs.items()],
        **{name: value for name, value in options.items() if value is not None},
    }
    return json.dumps(description, separators=(",", ":"))
