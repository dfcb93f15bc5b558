"""One bare call of the extension. It guards against nothing: the adapters above it do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_fmha._backends.cudnn.description import describe
from jax_cudnn_fmha._backends.cudnn.library import Cudnn, Plan
from jax_cudnn_fmha._backends.cudnn.problem import Config, Operands, Varlen
from jax_cudnn_fmha._core.problem import Backend, Cotangents, Gradients, Outputs


def _ragged_inputs(operands: Operands, varlen: Varlen) -> dict[str, Array]:
    """The varlen lengths and offsets. Offsets count elements, and end with the array's size."""
    b, t, s, n, k, d, e = operands.sizes
    # Unlike a concatenation, padding lets XLA make all the offsets in one kernel.
    queries = jnp.pad(varlen.q_starts, (0, 1), constant_values=b * t)
    keys = jnp.pad(varlen.kv_starts, (0, 1), constant_values=b * s)
    inputs = {
        "q_lengths": varlen.q_lengths,
        "kv_lengths": varlen.kv_lengths,
        "q_offsets": queries * (n * d),
        "k_offsets": keys * (k * d),
        "v_offsets": keys * (k * e),
        "o_offsets": queries * (n * e),
        "stats_offsets": queries * n,
    }
    return {name: array.astype(jnp.int32) for name, array in inputs.items()}


def _given_inputs(operands: Operands) -> dict[str, Array]:
    assert operands.segment_ids is None, "an adapter replaces segment ids"
    b, t, _, n, *_ = operands.sizes
    offset, seed = operands.row_offset, operands.dropout_seed
    named = {
        "q": operands.query,
        "k": operands.key,
        "v": operands.value,
        "bias": operands.bias,
        "mask": operands.mask,
        "row_offset": None if offset is None else jnp.broadcast_to(offset, (b, n, t)),
        "q_lengths": operands.lengths and operands.lengths.query,
        "kv_lengths": operands.lengths and operands.lengths.key,
        "first_keys": operands.first_keys,
        "dropout_mask": operands.dropout_mask,
        "dropout_seed": seed,
        "dropout_offset": None if seed is None else jnp.zeros_like(seed),
    }
    return {name: array for name, array in named.items() if array is not None}


def _inputs(operands: Operands) -> dict[str, Array]:
    assert operands.mask is None, "an adapter replaces the mask"
    inputs = _given_inputs(operands)
    if operands.paging is not None:
        table = operands.paging.table[:, None]
        return inputs | {"k": operands.key[0], "v": operands.value[0], "page_table": table}
    return inputs if operands.varlen is None else inputs | _ragged_inputs(operands, operands.varlen)


def _bias_gradient_inputs(
    operands: Operands, outputs: Outputs, cotangents: Cotangents
) -> dict[str, Array]:
    assert outputs.offset is not None
    d_out, out = cotangents.out.astype(jnp.float32), outputs.out.astype(jnp.float32)
    delta = (d_out * out).sum(axis=-1).swapaxes(1, 2)
    # XLA would fuse the sum into the stacking, where it is several times slower.
    delta = lax.optimization_barrier(delta if cotangents.lse is None else delta - cotangents.lse)
    row_stats = jnp.stack([outputs.lse, outputs.offset, delta, jnp.zeros_like(delta)], axis=-1)
    return _given_inputs(operands) | {"do": cotangents.out, "row_stats": row_stats}


def _program_inputs(pass_name: str, config: Config, operands: Operands) -> dict[str, Array]:
    """The arrays that the pass's score program reads."""
    if config.program is None or operands.score_inputs is None:
        return {}
    read = config.program.reads(with_gradient=pass_name == "backward" and config.modifier_grad)
    inputs, (_, t, s, n, *_) = dict(operands.score_inputs), operands.sizes
    if (varlen := operands.varlen) is not None:
        # The kernel counts from each segment's corner, and a modifier from the row's.
        example = jnp.minimum(varlen.q_starts // t, operands.sizes.b - 1)
        inputs = {name: x[example] if len(x) > 1 else x for name, x in inputs.items()}
        for name, first in ("q_index", varlen.q_starts % t), ("kv_index", varlen.kv_starts % s):
            inputs[name] = jnp.broadcast_to(first[:, None, None, None], (len(first), n, 1, 1))
    return {name: array for name, array in inputs.items() if name in read}


def _stats_layout(operands: Operands, stats: Array) -> Array:
    """Swaps the logsumexp between [B, N, T] and cuDNN's layout, which for varlen is [B, T, N]."""
    return stats if operands.varlen is None else stats.swapaxes(1, 2)


def backend(cudnn: Cudnn, on_plan: Callable[[Plan], None]) -> Backend:
    def call(
        pass_name: str,
        config: Config,
        operands: Operands,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, jax.ShapeDtypeStruct],
    ) -> Sequence[Array]:
        inputs = {**inputs, **_program_inputs(pass_name, config, operands)}
        description = describe(pass_name, config, inputs, outputs)
        plan = cudnn.plan(description)
        if not config.bias_parts:
            on_plan(plan)
        return cudnn.run(pass_name, description, [*inputs.values()], [*outputs.values()])

    def forward(config: Config, operands: Operands) -> Outputs:
        b, t, _, n, _, _, e = operands.sizes
        stats_shape = (b, n, t) if operands.varlen is None else (b, t, n)
        shapes = {
            "o": jax.ShapeDtypeStruct((b, t, n, e), operands.query.dtype),
            "stats": jax.ShapeDtypeStruct(stats_shape, jnp.float32),
        }
        out, stats = call("forward", config, operands, _inputs(operands), shapes)
        return Outputs(out, _stats_layout(operands, stats))

    def only_bias_gradient(config: Config, operands: Operands, *rest: Any) -> Gradients:
        assert operands.bias is not None and config.bias_parts is not None
        shape = (*config.bias_parts, *operands.bias.shape[2:])
        dtype = operands.bias.dtype if shape == operands.bias.shape else jnp.float32
        inputs = _bias_gradient_inputs(operands, *rest)
        result = {"dbias": jax.ShapeDtypeStruct(shape, dtype)}
        (d_bias,) = call("backward", config, operands, inputs, result)
        blank: Gradients = jax.tree.map(jnp.zeros_like, Gradients(*operands.qkv))
        return blank._replace(bias=d_bias)

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        if config.bias_parts:
            return only_bias_gradient(config, operands, outputs, cotangents)
        assert cotangents.lse is None, "an adapter folds in the logsumexp's cotangent"
        stats = _stats_layout(operands, outputs.lse)
        inputs = _inputs(operands) | {"o": outputs.out, "stats": stats, "do": cotangents.out}
        primals = ["q", "k", "v", *["bias"] * config.bias_grad]
        # cuDNN writes every gradient in the query's dtype, the bias's too.
        dtype = operands.query.dtype
        shapes = {f"d{name}": jax.ShapeDtypeStruct(inputs[name].shape, dtype) for name in primals}
        gradients = zip(primals, call("backward", config, operands, inputs, shapes), strict=True)
        widened: list[Any] = [gradient.astype(inputs[name].dtype) for name, gradient in gradients]
        return Gradients(*widened)

    return Backend(forward, backward)
