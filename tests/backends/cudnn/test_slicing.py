"""Problems that run in slices, made small by lowering the limits."""

import jax
import numpy as np
import pytest

from jax_cudnn_fmha._backends.cudnn.adapters import slicing
from tests.support.compare import check, draw, normal, random_mask
from tests.support.jaxprs import explain_cudnn, shapes


@pytest.mark.crossed
@pytest.mark.slow
@pytest.mark.parametrize(("n", "k"), [(5, 5), (6, 3), (8, 2), (3, 1)])
@pytest.mark.parametrize("bias_shape", [(1, 1), (5, 1), (1, None)], ids=str)
def test_slices_add_up_to_the_whole(monkeypatch, n, k, bias_shape):
    monkeypatch.setattr(slicing, "MAX_GRID", 2)
    arrays = *draw(b=5, t=24, n=n, k=k, d=8), normal((bias_shape[0], bias_shape[1] or n, 24, 24))
    options = {
        "mask": random_mask((5, 1, 24, 24)),
        "key_value_seq_lengths": np.int32([24, 3, 0, 17, 9]),
        "return_residual": True,
        # Only then does the bias gradient come from the slices too.
        "deterministic_grad": n != 5,
        "implementation": "cudnn",
    }
    jax.clear_caches()
    explanation = explain_cudnn(*arrays, **options)
    for route in (explanation.forward, explanation.backward):
        assert {"slice_heads", "slice_batch"} <= dict(route.adapters).keys()
    check(*arrays, **options)


def test_only_large_workspaces_are_sliced():
    def sliced(arrays, **options):
        return "slice_heads" in dict(explain_cudnn(*arrays, **options).backward.adapters)

    llama = shapes(b=2, t=8192, n=32, k=8, d=128)
    assert not sliced(llama, is_causal=True)
    assert sliced(llama, is_causal=True, deterministic_grad=True)
    bias = jax.ShapeDtypeStruct((1, 16, 2048, 2048), llama[0].dtype)
    assert not sliced(shapes(b=8, t=2048, n=16, d=128), bias=bias)
    assert sliced(shapes(b=32, t=2048, n=16, d=128), bias=bias)
    assert not sliced(shapes(b=32, t=2048, n=16, d=64), bias=bias)


def test_a_head_too_long_for_a_deterministic_workspace_goes_blockwise():
    explanation = explain_cudnn(*shapes(t=131072, n=1), deterministic_grad=True)
    assert (explanation.forward.implementation, explanation.backward.implementation) == (
        "cudnn",
        "xla",
    )
    assert "workspace" in explanation.backward.reason
