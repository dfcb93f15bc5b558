"""Joins all that happens to the scores into the description's two pointwise programs."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax_cudnn_fmha._backends.cudnn.problem import Config, Step

Json = list[dict[str, Any]]


def _constant(name: str, value: float) -> Step:
    return Step("constant", (), name, value=value)


def _soft_cap(cap: float) -> tuple[list[Step], list[Step]]:
    """The cap's steps and its gradient's. The result is named "score", which a modifier reads."""
    steps = [
        _constant("inverse_cap", 1 / cap),
        Step("mul", ("score", "inverse_cap"), "ratio"),
        Step("tanh", ("ratio",), "squashed"),
        _constant("cap", cap),
        Step("mul", ("squashed", "cap"), "score"),
    ]
    return steps, [Step("tanh_gradient", ("d_score", "ratio"), "d_ratio")]


def _bias_that_hides_anything(score: str) -> list[Step]:
    """Adds the bias such that -inf, from a mask, also hides a score that a modifier made NaN."""
    return [
        Step("row", ("score",), "bias_row", "int32"),
        Step("sub", ("bias_row", "bias_row"), "bias_zero", "int32"),
        Step("identity", ("bias_zero",), "bias_base", compute="int32"),
        Step("add", ("bias_base", "bias"), "bias_value"),
        Step("add", (score, "bias_value"), "with_bias"),
        _constant("hidden", -math.inf),
        Step("ne", ("bias_value", "hidden"), "is_visible", "bool", compute="float32"),
        Step("select", ("with_bias", "bias_value", "is_visible"), "biased"),
    ]


def _with_indices(steps: Sequence[Step], inputs: Collection[str]) -> Iterator[Step]:
    """Writes out the index steps. Under varlen, an input so named adds the segment's start."""
    for step in steps:
        op = {"q_index": "row", "kv_index": "column"}.get(step.op)
        if op and step.op in inputs:
            yield step._replace(op=op, result=f"{op}_in_span")
            yield step._replace(op="add", args=(f"{op}_in_span", step.op))
        else:
            yield step._replace(op=op or step.op)


def _as_json(step: Step) -> dict[str, Any]:
    fields: dict[str, Any] = {"op": step.op, "args": step.args, "result": step.result}
    if step.dtype != "float32":
        fields["dtype"] = step.dtype
    if step.compute not in (None, step.dtype):
        fields["compute"] = step.compute
    if step.value is not None:
        fields["value"] = step.value if math.isfinite(step.value) else str(step.value)
    return fields


def programs(config: Config, inputs: Collection[str]) -> tuple[Json | None, Json]:
    """The score program, or None if cuDNN's own options will do, and the gradient program."""
    steps, gradient = ([], []) if config.soft_cap is None else _soft_cap(config.soft_cap)
    if config.score_factor != 1:
        scaling = Step("mul", ("score", "factor"), "score")
        steps = [_constant("factor", config.score_factor), scaling, *steps]
    if config.program is not None:
        steps += _with_indices(config.program.steps, inputs)
        if own := [*_with_indices(config.program.gradient_steps, inputs)]:
            gradient = [*own[:-1], own[-1]._replace(result="d_score"), *gradient]
    # cuDNN's options take no row offset, and no bottom-right band beside a bias or dropout.
    beside = any(name in inputs for name in ("bias", "dropout_mask", "dropout_seed"))
    if not (steps or "row_offset" in inputs or (beside and config.bottom_right)):
        return None, [*map(_as_json, gradient)]
    score = steps[-1].result if steps else "score"
    if "bias" in inputs:
        plain = [Step("add", (score, "bias"), "biased")]
        steps += plain if config.program is None else _bias_that_hides_anything(score)
        score = "biased"
    if "row_offset" in inputs:
        steps.append(Step("sub", (score, "row_offset"), "shifted"))
    return [*map(_as_json, steps)], [*map(_as_json, gradient)] if config.modifier_grad else []
