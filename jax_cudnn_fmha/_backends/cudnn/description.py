"""Writes the graph description that the extension reads. docs/description.md is its reference."""

import json
import math
from collections.abc import Mapping
from typing import Any

import jax

from jax_cudnn_fmha._problem import Config

VERSION = 1

Shaped = jax.Array | jax.ShapeDtypeStruct

_TOKEN_MAJOR = frozenset({"q", "k", "v", "o", "dq", "dk", "dv", "do"})


def _tensor(name: str, array: Shaped, queries: int) -> dict[str, Any]:
    dims = [*array.shape, *[1] * (4 - array.ndim)]
    strides = [math.prod(dims[axis + 1 :]) for axis in range(4)]
    if name in _TOKEN_MAJOR:
        # cuDNN lists heads before tokens. Strides say so without a transpose.
        dims[1:3], strides[1:3] = (dims[2], dims[1]), (strides[2], strides[1])
    elif name == "bias" and dims[2] < queries:
        # Hopper's backward pass misreads a row axis of size 1, but follows a stride of 0.
        dims[2], strides[2] = queries, 0
    return {"name": name, "dtype": array.dtype.name, "dims": dims, "strides": strides}


def _score_program(config: Config, inputs: Mapping[str, Shaped]) -> list[dict[str, Any]]:
    """cuDNN's own bias option takes no row offset, and no bottom-right band beside it."""
    add_bias = {"op": "add", "args": ["score", "bias"], "result": "biased"}
    if "row_offset" in inputs:
        return [add_bias, {"op": "sub", "args": ["biased", "row_offset"], "result": "shifted"}]
    return [add_bias] if "bias" in inputs and config.bottom_right else []


def describe(
    pass_name: str, config: Config, inputs: Mapping[str, Shaped], outputs: Mapping[str, Shaped]
) -> str:
    queries = inputs["q"].shape[1]
    program = _score_program(config, inputs)
    options = {
        # cuDNN's left bound is exclusive.
        "left_bound": None if config.left is None else config.left + 1,
        "right_bound": config.right,
        "bottom_right": config.bottom_right or None,
        "deterministic": (pass_name == "backward" and config.deterministic) or None,
        "score_program": program or None,
        # The newer, unified forward pass refuses lengths inside a score program.
        "composite": (pass_name == "forward" and bool(program)) or None,
    }
    description = {
        "version": VERSION,
        "pass": pass_name,
        "scale": config.scale,
        "inputs": [_tensor(name, array, queries) for name, array in inputs.items()],
        "outputs": [_tensor(name, array, queries) for name, array in outputs.items()],
        **{name: value for name, value in options.items() if value is not None},
    }
    return json.dumps(description, separators=(",", ":"))
