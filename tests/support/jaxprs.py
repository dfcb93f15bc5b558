"""Looks into traced and compiled programs."""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

import jax_cudnn_fmha as fmha

# On Hopper, the default is often flash.
explain_cudnn = functools.partial(fmha.explain, implementation="cudnn")


def equations(function, *args):
    """Every equation that the function traces to, nested ones included."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(function)(*args).jaxpr))


def shapes(b=1, t=128, s=None, n=4, k=None, d=64, dv=None, dtype=jnp.bfloat16):
    """Query, key and value without data."""
    s, k = s or t, k or n
    sizes = (b, t, n, d), (b, s, k, d), (b, s, k, dv or d)
    return [jax.ShapeDtypeStruct(size, dtype) for size in sizes]


def training_step(**static):
    """A jitted function of (primals, output cotangent, **arrays): the output and all gradients."""

    @jax.jit
    def step(primals, d_out, **arrays):
        def attention(*xs):
            return fmha.dot_product_attention(*xs, **arrays, **static)

        out, pull_back = jax.vjp(attention, *primals)
        return out, *pull_back(d_out)

    return step


def compiled_step(primals, arrays=None, **static):
    return training_step(**static).lower(primals, primals[0], **arrays or {}).compile()


def total_bytes(compiled):
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
