"""Switches JAX's promotion rules around a function: ours must hold under the strict ones."""

import contextlib

import jax


@contextlib.contextmanager
def _rules(rank, dtype):
    with jax.numpy_rank_promotion(rank), jax.numpy_dtype_promotion(dtype):
        yield


def lenient(function):
    """For another library's code, or a model that stands for a user's."""
    return _rules("allow", "standard")(function)


def strict(function):
    """For our own code, where such code calls it."""
    return _rules("raise", "strict")(function)
