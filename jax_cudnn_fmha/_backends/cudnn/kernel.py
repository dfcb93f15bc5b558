"""One bare cuDNN call for each pass. It guards against nothing: the adapters above it do."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.cudnn.description import TOKEN_MAJOR, describe
from jax_cudnn_fmha._backends.cudnn.runtime import Cudnn, Plan
from jax_cudnn_fmha._problem import (
    UNBOUNDED,
    Backend,
    Config,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    Spans,
)


def _ragged_inputs(operands: Operands, spans: Spans) -> dict[str, Array]:
    """Offsets count elements, and end with the size of the whole array."""
    b, t, s, n, k, d, e = operands.sizes
    # Unlike a concatenation, padding lets XLA make all of these in one kernel.
    queries = jnp.pad(spans.q_starts, (0, 1), constant_values=b * t)
    keys = jnp.pad(spans.kv_starts, (0, 1), constant_values=b * s)
    inputs = {
        "q_lengths": spans.q_lengths,
        "kv_lengths": spans.kv_lengths,
        "q_offsets": queries * (n * d),
        "k_offsets": keys * (k * d),
        "v_offsets": keys * (k * e),
        "o_offsets": queries * (n * e),
        "stats_offsets": queries * n,
    }
    return {name: array.astype(jnp.int32) for name, array in inputs.items()}


def _scale_inputs(operands: Operands, reads: str, writes: str) -> dict[str, Array]:
    """For the 8-bit tensors that the kernel reads, and those that it writes."""
    if (scales := operands.scales) is None:
        return {}
    inverses = {f"descale_{name}": 1 / scales[name] for name in reads.split()}
    return inverses | {f"scale_{name}": scales[name] for name in writes.split()}


def _peak_shapes(operands: Operands, names: str) -> dict[str, jax.ShapeDtypeStruct]:
    names = "" if operands.scales is None else names
    return {f"amax_{name}": jax.ShapeDtypeStruct((), jnp.float32) for name in names.split()}


def _inputs(operands: Operands) -> dict[str, Array]:
    assert operands.mask is None and operands.q_segments is None, "adapters replace these"
    b, t, _, n, *_ = operands.sizes
    offset, seed = operands.row_offset, operands.dropout_seed
    named = {
        "q": operands.query,
        "k": operands.key,
        "v": operands.value,
        "bias": operands.bias,
        "row_offset": None if offset is None else jnp.broadcast_to(offset, (b, n, t)),
        "q_lengths": operands.q_lengths,
        "kv_lengths": operands.kv_lengths,
        "first_keys": operands.first_keys,
        "dropout_mask": operands.dropout_mask,
        "dropout_seed": seed,
        "dropout_offset": None if seed is None else jnp.zeros_like(seed),
    }
    inputs = {name: array for name, array in named.items() if array is not None}
    if operands.page_table is not None:
        table = operands.page_table[:, None]
        return inputs | {"k": operands.key[0], "v": operands.value[0], "page_table": table}
    return inputs if operands.spans is None else inputs | _ragged_inputs(operands, operands.spans)


def _program_inputs(pass_name: str, config: Config, operands: Operands) -> dict[str, Array]:
    """Only those that the pass reads."""
    if config.program is None or operands.score_inputs is None:
        return {}
    read = config.program.reads(with_gradient=pass_name == "backward" and config.modifier_grad)
    inputs, (_, t, s, n, *_) = dict(operands.score_inputs), operands.sizes
    if (spans := operands.spans) is not None:
        # The kernel counts from each span's corner, and a modifier from the row's.
        example = jnp.minimum(spans.q_starts // t, operands.sizes.b - 1)
        inputs = {name: x[example] if len(x) > 1 else x for name, x in inputs.items()}
        for name, first in ("q_index", spans.q_starts % t), ("kv_index", spans.kv_starts % s):
            inputs[name] = jnp.broadcast_to(first[:, None, None, None], (len(first), n, 1, 1))
    return {name: array for name, array in inputs.items() if name in read}


def _stats_layout(operands: Operands, stats: Array) -> Array:
    """Between [B, N, T] and cuDNN's layout, which for spans is [B, T, N]."""
    return stats if operands.spans is None else stats.swapaxes(1, 2)


def _in_memory(config: Config, name: str, array: Array) -> Array:
    """To and from the order that the description gives. XLA cancels this against the adapter's."""
    return array.swapaxes(0, 2) if config.heads_outermost and name in TOKEN_MAJOR else array


def backend(cudnn: Cudnn, on_plan: Callable[[Plan], None]) -> Backend:
    def call(
        pass_name: str,
        config: Config,
        operands: Operands,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, jax.ShapeDtypeStruct],
    ) -> Sequence[Array]:
        inputs = {**inputs, **_program_inputs(pass_name, config, operands)}
        arrays = [_in_memory(config, *named) for named in inputs.items()]
        handler, bounds = pass_name, operands.bounds
        if bounds is not None:
            # The description's own band is a stand-in, whose plan is built now: the likeliest one.
            handler, config = "with_bounds", config.replace(right=0)
            exclusive = bounds + jnp.array([1, 0], jnp.int32)
            arrays.append(jnp.where(bounds == UNBOUNDED, -1, exclusive))
        description = describe(pass_name, config, inputs, outputs)
        on_plan(cudnn.plan(description))
        shapes = [
            jax.eval_shape(functools.partial(_in_memory, config, name), x)
            for name, x in outputs.items()
        ]
        results = zip(outputs, cudnn.run(handler, description, arrays, shapes), strict=True)
        return [_in_memory(config, *named) for named in results]

    def forward(config: Config, operands: Operands) -> Outputs:
        b, t, _, n, _, _, e = operands.sizes
        shapes = {
            "o": jax.ShapeDtypeStruct((b, t, n, e), operands.query.dtype),
            "stats": jax.ShapeDtypeStruct(
                (b, n, t) if operands.spans is None else (b, t, n), jnp.float32
            ),
        }
        inputs = _inputs(operands) | _scale_inputs(operands, "q k v s", "s o")
        shapes |= _peak_shapes(operands, "s o")
        out, stats, *_ = call("forward", config, operands, inputs, shapes)
        return Outputs(out, _stats_layout(operands, stats))

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        assert cotangents.lse is None, "an adapter folds in the logsumexp's cotangent"
        stats = _stats_layout(operands, outputs.lse)
        inputs = _inputs(operands) | {"o": outputs.out, "stats": stats, "do": cotangents.out}
        inputs |= _scale_inputs(operands, "q k v s o do dp", "s dp dq dk dv")
        primals = ["q", "k", "v", *["bias"] * config.bias_grad]
        # cuDNN writes every gradient in the cotangent's dtype, the bias's too.
        dtype = cotangents.out.dtype
        shapes = {f"d{name}": jax.ShapeDtypeStruct(inputs[name].shape, dtype) for name in primals}
        shapes |= _peak_shapes(operands, "dq dk dv dp")
        results = dict(zip(shapes, call("backward", config, operands, inputs, shapes), strict=True))
        d_bias = results["dbias"].astype(inputs["bias"].dtype) if config.bias_grad else None
        peaks = {name[5:]: x for name, x in results.items() if name.startswith("amax_")}
        return Gradients(results["dq"], results["dk"], results["dv"], d_bias, peaks=peaks or None)

    return Backend(forward, backward)
