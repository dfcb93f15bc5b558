"""The buffers of kernels/score/term_sums.cuh, and the gradients that follow from them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_fmha._backends.flash.codegen import terms
from jax_cudnn_fmha._backends.flash.features import scores
from jax_cudnn_fmha._backends.flash.specs import BackwardKernel
from jax_cudnn_fmha._core.modifiers.derivatives import pulled_back
from jax_cudnn_fmha._core.problem import Gradients, Operands, differentiated, with_primals
from jax_cudnn_fmha._core.sharing import summed
from jax_cudnn_fmha._runtime.launches import Launch, Plan, Pointer, indexed

_NAME = "term_sums"
# The block size of flash_clear.
_THREADS = 1024


def _loaded(kernel: BackwardKernel) -> list[Array]:
    """For each partial derivative, the term's values that it is taken by, laid out as its sums."""
    (b, _, _, n, *_), (queries, keys) = kernel.sizes, scores.reach(kernel)
    tokens = {"query": queries, "key": keys, "distance": queries + keys - 1}
    arrays = scores.term_arrays(kernel)

    def laid_out(term: int, entry: int | None, along: str | None) -> Array:
        if along is None:
            return arrays[term]
        array, entries = arrays[term], kernel.spec.scores.terms[term].entries
        by_token = array.reshape(*array.shape[:2], -1, entries)
        return jnp.broadcast_to(by_token[..., entry], (b, n, tokens[along]))

    return [laid_out(*partial) for partial in kernel.spec.scores.partials]


def buffers(kernel: BackwardKernel) -> dict[str, jax.ShapeDtypeStruct]:
    shapes = [x.shape for x in jax.eval_shape(lambda: _loaded(kernel))]
    b, _, s, n, *_ = kernel.sizes
    shapes += [(b, n, s)] * (kernel.spec.sums_bias + kernel.spec.sums_scale)
    return indexed(_NAME, [jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes])


def arguments(kernel: BackwardKernel, given: Mapping[str, Any]) -> list[Any]:
    def start(index: int, entry: int | None, _: Any) -> int:
        term = kernel.spec.scores.terms[index]
        origin = terms.origin(term.side, scores.reach(kernel))
        return origin * (term.entries if entry is None else 1)

    starts = [start(*partial) for partial in kernel.spec.scores.partials]
    starts += [0] * (kernel.spec.sums_bias + kernel.spec.sums_scale)
    return terms.arguments(_NAME, given, starts)


def clearing(name: str, sums: jax.ShapeDtypeStruct) -> Launch:
    blocks, rest = divmod(sums.size, _THREADS)
    arguments = {"sums": Pointer(name), "whole_blocks": blocks, "rest": rest}
    return Launch("flash_clear", blocks + 1, _THREADS, arguments)


def with_cleared(plan: Plan, sums: Mapping[str, jax.ShapeDtypeStruct]) -> Plan:
    steps = [*(clearing(*x) for x in sums.items()), *plan.launches]
    return plan._replace(outputs={**plan.outputs, **sums}, launches=steps)


def gradients(kernel: BackwardKernel, results: Mapping[str, Array], unit: Array) -> dict[str, Any]:
    """The fields of `Gradients` that this launch has summed. `unit` undoes the lift."""
    sums = [x * unit for name, x in results.items() if name.startswith(_NAME)]
    found = dict[str, Any]()
    if kernel.spec.sums_scale:
        found["scale"] = sums.pop().sum(axis=-1) * kernel.config.scale
    if kernel.spec.sums_bias:
        found["bias"] = _bias_gradient(kernel.operands, sums.pop())
    if kernel.config.capture_grads:
        found["captures"] = capture_gradients(kernel, sums)
    return found


def capture_gradients(kernel: BackwardKernel, sums: list[Array]) -> dict[int, Array]:
    config, operands = kernel.config, kernel.operands

    def loaded(captures: Any) -> list[Array]:
        primals = Gradients(*operands.qkv, captures=captures)
        return _loaded(kernel._replace(operands=with_primals(operands, primals)))

    _, pull_back = jax.vjp(loaded, differentiated(config, operands).captures)
    return pulled_back(config, pull_back, sums)


def _bias_gradient(operands: Operands, sums: Array) -> Array:
    """The gradient of a bias that is the same for all queries, from its sums [B, N, S]."""
    assert operands.bias is not None
    shared = [axis for axis in range(2) if operands.bias.shape[axis] == 1]
    sums = summed(sums, operands.bias_sharing).sum(shared, keepdims=True)
    return sums[:, :, None].astype(operands.bias.dtype)
