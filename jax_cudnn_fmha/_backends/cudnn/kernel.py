"""One bare cuDNN call for each pass. It guards against nothing: the adapters above it do."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.cudnn.description import describe
from jax_cudnn_fmha._backends.cudnn.runtime import Cudnn, Plan
from jax_cudnn_fmha._problem import Backend, Config, Cotangents, Gradients, Operands, Outputs


def _inputs(operands: Operands) -> dict[str, Array]:
    assert operands.mask is None, "an adapter turns the mask into a bias"
    b, t, _, n, *_ = operands.sizes
    offset = operands.row_offset
    named = {
        "q": operands.query,
        "k": operands.key,
        "v": operands.value,
        "bias": operands.bias,
        "row_offset": None if offset is None else jnp.broadcast_to(offset, (b, n, t)),
        "q_lengths": operands.q_lengths,
        "kv_lengths": operands.kv_lengths,
    }
    return {name: array for name, array in named.items() if array is not None}


def backend(cudnn: Cudnn, on_plan: Callable[[Plan], None]) -> Backend:
    def call(
        pass_name: str,
        config: Config,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, jax.ShapeDtypeStruct],
    ) -> Sequence[Array]:
        description = describe(pass_name, config, inputs, outputs)
        on_plan(cudnn.plan(description))
        return cudnn.run(pass_name, description, list(inputs.values()), list(outputs.values()))

    def forward(config: Config, operands: Operands) -> Outputs:
        b, t, _, n, _, _, e = operands.sizes
        shapes = {
            "o": jax.ShapeDtypeStruct((b, t, n, e), operands.query.dtype),
            "stats": jax.ShapeDtypeStruct((b, n, t), jnp.float32),
        }
        return Outputs(*call("forward", config, _inputs(operands), shapes))

    def backward(
        config: Config, operands: Operands, outputs: Outputs, cotangents: Cotangents
    ) -> Gradients:
        assert cotangents.lse is None, "an adapter folds in the logsumexp's cotangent"
        inputs = _inputs(operands) | {"o": outputs.out, "stats": outputs.lse, "do": cotangents.out}
        primals = ["q", "k", "v", *["bias"] * config.bias_grad]
        # cuDNN writes every gradient in the query's dtype, the bias's too.
        dtype = operands.query.dtype
        shapes = {f"d{name}": jax.ShapeDtypeStruct(inputs[name].shape, dtype) for name in primals}
        gradients = zip(primals, call("backward", config, inputs, shapes), strict=True)
        return Gradients(*(gradient.astype(inputs[name].dtype) for name, gradient in gradients))

    return Backend(forward, backward)
