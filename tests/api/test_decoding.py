"""A few queries over a dense cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.cudnn.adapters.split_kv import split_count
from tests.support.caches import NEWEST, check_decoding
from tests.support.compare import check, draw, normal
from tests.support.jaxprs import shapes

LENGTHS = {"key_value_seq_lengths": np.int32([777, 0, 2, 1100])}
RAGGED = LENGTHS | {"query_seq_lengths": np.int32([3, 2, 4, 0])}
CASES = {
    "a draft": ({}, NEWEST),
    "one query": ({"t": 1}, NEWEST | LENGTHS),
    "one query, no groups": ({"t": 1, "n": 2, "s": 1777}, LENGTHS),
    "one query, a window": ({"t": 1}, NEWEST | LENGTHS | {"local_window_size": (300, 0)}),
    "sixteen": ({"t": 16, "k": 1, "dtype": jnp.float16}, NEWEST | LENGTHS),
    "both lengths": ({"d": 192, "dv": 128}, NEWEST | RAGGED),
    "a window": ({}, NEWEST | RAGGED | {"local_window_size": (500, 0)}),
    "a window narrower than the queries": ({}, NEWEST | LENGTHS | {"local_window_size": 1}),
    "top left": ({"d": 20}, RAGGED | {"local_window_size": (1, 400), "scale": -0.1}),
    "cap and sinks": ({}, NEWEST | LENGTHS | {"logits_soft_cap": 2, "sinks": normal((8,), "f")}),
    "the most queries for the extension": ({"t": 32}, NEWEST | RAGGED | {"local_window_size": 40}),
    "around a tile": ({}, NEWEST | {"key_value_seq_lengths": np.int32([131, 132, 100, 260])}),
    "one piece": ({"b": 66, "t": 2, "s": 256, "d": 8}, NEWEST | {"local_window_size": 200}),
    "many rows without a band": ({"t": 65}, LENGTHS),
    "a chunk": ({"t": 40}, NEWEST | LENGTHS),
    "a chunk in a wide window": ({"t": 40}, NEWEST | LENGTHS | {"local_window_size": 750}),
    "a chunk in a narrow window": ({"t": 40}, NEWEST | LENGTHS | {"local_window_size": 9}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.sanitized] * (x == "a window")) for x in CASES]
)
def test_agrees_with_the_oracle(case):
    sizes, options = CASES[case]
    check_decoding(*draw(**{"b": 4, "t": 4, "s": 1100, "n": 8, "k": 2} | sizes), **options)


def test_it_is_still_differentiable():
    options = NEWEST | {"key_value_seq_lengths": np.int32([300, 2]), "return_residual": True}
    check(*draw(t=4, s=333, k=2), **options, implementation="cudnn")


def test_a_visible_nan_shows():
    query, key, value = draw(b=2, t=4, s=512, k=2)
    key[0, 100], value[1, 510] = np.nan, np.nan
    out = np.float32(fmha.dot_product_attention(query, key, value, **NEWEST))
    assert np.isnan(out[0]).all() and np.isnan(out[1, 2:]).all()


@pytest.mark.parametrize("tasks", [1, 8, 24, 100, 256, 5000])
@pytest.mark.parametrize("processors", [108, 132])
def test_the_pieces_fill_the_gpu(tasks, processors):
    started = tasks * split_count(tasks, 131072, processors, uneven=False)
    assert started / (started + -started % processors) > 0.9


def test_examples_of_uneven_length_are_cut_finer():
    assert split_count(256, 8192, 132, uneven=True) > split_count(256, 8192, 132, uneven=False)


@pytest.mark.gpu
@pytest.mark.parametrize("t", [1, 4])
def test_the_cache_is_not_copied(t):
    def step(arrays, lengths):
        return fmha.dot_product_attention(*arrays, key_value_seq_lengths=lengths, **NEWEST)

    arrays = shapes(b=64, t=t, s=16384, n=32, k=8, d=128)
    compiled = jax.jit(step).lower(arrays, jax.ShapeDtypeStruct((64,), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < arrays[1].size * 2 / 50


@pytest.mark.gpu
def test_split_kv_gives_the_same_in_and_out_of_a_command_buffer():
    """Only outside one do the kernels around cuDNN's use programmatic dependent launch."""

    def step(arrays, lengths):
        options = NEWEST | {"key_value_seq_lengths": lengths, "implementation": "cudnn"}
        return fmha.dot_product_attention(*arrays, **options)

    lowered = jax.jit(step).lower(shapes(b=2, t=4, s=1024, k=2), np.int32([0, 0]))
    direct = lowered.compile({"xla_gpu_enable_command_buffer": ""})
    captured = lowered.compile({"xla_gpu_graph_min_graph_size": 1})
    caches = [jax.device_put(draw(b=2, t=4, s=1024, k=2, seed=seed)) for seed in range(5)]
    for index, arrays in enumerate(caches * 4):
        lengths = np.int32([1024 - index, 50 * index])
        actual, expected = (np.float32(run(arrays, lengths)) for run in (direct, captured))
        assert np.isfinite(actual).all() and (actual == expected).all()


@pytest.mark.gpu
@pytest.mark.large
def test_the_far_end_of_a_cache_of_over_2_to_the_31_elements():
    query, key, value = draw(b=1, t=4, s=4096, n=8, k=8, d=128)
    copies = 2**31 // key.size + 2
    lengths = np.where(np.arange(copies) == copies - 1, 4000, 0)

    @jax.jit
    def last_example(*arrays):
        large = (jnp.broadcast_to(x, (copies, *x.shape[1:])) for x in arrays)
        options = NEWEST | {"key_value_seq_lengths": lengths, "implementation": "cudnn"}
        return fmha.dot_product_attention(*large, **options)[-1:]

    expected = fmha.dot_product_attention(
        query, key[:, :4000], value[:, :4000], **NEWEST, implementation="xla"
    )
    actual = last_example(query, key, value)
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=2e-3)
