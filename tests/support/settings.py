"""The suite runs under JAX's strict promotion rules, which not all code is written for."""

import contextlib

import jax


@contextlib.contextmanager
def lenient():
    """JAX's default rules, for other libraries' code and users' modifiers. Also a decorator."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
