"""`value=None` with `value_size` in `dot_product_attention`."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._api import attention as api
from tests.support.caches import in_layout
from tests.support.compare import check_forward, draw, normal
from tests.support.latents import check_latent, latent
from tests.support.meshes import make_mesh, sharded
from tests.support.selections import draw_indices

SIZES = {"t": 21, "s": 150, "k": 1, "d": 24}


def sliced(query, key, size=16, **options):
    return fmha.dot_product_attention(query, key, key[..., :size], **options)


def assert_same(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), actual, expected)


@pytest.mark.slow_on_cpu("*dense*")
@pytest.mark.emulated("*tokens", slow=True)
@pytest.mark.parametrize("choice", ["dense", "tokens"])
def test_in_training(implementation, choice):
    indices = draw_indices((2, 21, 1, 5), 1, 150) if choice == "tokens" else None
    options = {"key_value_seq_lengths": np.int32([150, 99]), "sinks": normal((4,), np.float32)}
    check_latent(*draw(**SIZES)[:2], 16, indices, **options, implementation=implementation)


OTHERS = {
    "whole keys": ({"k": 2}, 24, {"is_causal": True}),
    "odd sizes": ({"d": 21}, 13, {"return_residual": True}),
    "one query": ({"t": 1, "d": 64}, 32, {}),
    "a bias": ({}, 8, {"bias": normal((4, 21, 150))}),
}


@pytest.mark.long
@pytest.mark.parametrize("name", OTHERS)
def test_other_sizes_and_options(implementation, name):
    sizes, value_size, options = OTHERS[name]
    check_latent(*draw(**SIZES | sizes)[:2], value_size, **options, implementation=implementation)


@pytest.mark.long
def test_under_a_selection_of_blocks(implementation):
    query, key, _ = draw(t=70, s=200, k=2, d=32)
    indices = draw_indices((2, 70, 2, 2), 64, 200)
    check_latent(query, key, 16, indices, 64, implementation=implementation)


@pytest.mark.slow_on_cpu
@pytest.mark.long("*jvp_of_grad")
@pytest.mark.parametrize("derivative", ["jvp", "jvp_of_grad"])
def test_other_derivatives(own, derivative):
    tokens = tuple(draw(**SIZES, dtype=np.float32)[:2])

    def of(function):
        function = functools.partial(function, implementation=own)
        if derivative == "jvp_of_grad":
            inner = function
            function = jax.grad(lambda *x: (inner(*x) ** 2).sum() / 8, (0, 1))
        return jax.jit(lambda *x: jax.jvp(function, x, (x[0][::-1], x[1][::-1])))(*tokens)

    assert_same(of(latent(fmha.dot_product_attention, 16)), of(sliced))


@pytest.mark.slow_on_cpu
def test_examples_share_latents_in_another_layout(own):
    query, key, _ = draw(**SIZES | {"k": 2}, dtype=np.float32)

    def of(function):
        def loss(queries, key):
            attend = functools.partial(function, kv_layout="SKBD", implementation=own)
            return (jax.vmap(attend, (0, None))(queries, key) ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(np.stack([query, -query]), in_layout(key, "SKBD"))

    assert_same(of(latent(fmha.dot_product_attention, 16)), of(sliced))


@pytest.mark.emulated("*-1")
@pytest.mark.long("*-40")
@pytest.mark.parametrize("t", [1, 40])
def test_over_a_cache_in_8_bits(own, t):
    query, key, _ = draw(t=t, s=150, k=1, d=48)
    stored, scale = np.int8(np.float32(key) * 20), np.float32(2.0 ** -(4 + np.arange(150) % 2))
    scale = np.broadcast_to(scale[:, None], (2, 150, 1))
    options = {"key_scale": scale, "value_size": 32, "implementation": own}
    out = fmha.dot_product_attention(query, stored, None, **options)
    true = stored * scale[..., None]
    check_forward([out], [query, true, true[..., :32]], {})


SEQUENCE = P("data", "model")
# The queries and keys, how the queries arrive, and options. The latents arrive split by tokens.
SHARDED = {
    "dealt": (1024, 1024, SEQUENCE, {"is_causal": True, "mask_mod": lambda *x: x[3] % 9 != 3}),
    "merged": (1, 256, P("data"), {}),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_sequence(kind, name):
    mesh, (t, s, spec, options) = make_mesh(kind), SHARDED[name]
    tokens, attention = draw(t=t, s=s, n=2, k=1, d=16)[:2], sharded(mesh, [spec, SEQUENCE])
    with jax.set_mesh(mesh):
        check_latent(*tokens, 8, attention=attention, **options, implementation="xla")


def test_a_scale_gets_its_gradient():
    query, key, _ = draw(**SIZES, dtype=np.float32)
    attend = latent(fmha.dot_product_attention, 16)
    actual = jax.jit(jax.grad(lambda x: attend(query, key, key_scale=x).sum()))(np.float32(0.5))
    expected = jax.jit(jax.grad(lambda x: sliced(query, key * x).sum()))(np.float32(0.5))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_only_the_decode_kernel_reads_latents_in_place(hopper):
    query, key, _ = draw(t=1, s=4096, n=16, k=1, d=576)
    report = fmha.explain(query, key, None, value_size=512, gpu="sm90")
    assert "for KV caches" in report.forward.reason and not report.forward.adapters
    assert [name for name, _ in report.backward.adapters] == ["slice_values"]


def test_keys_passed_twice_beside_a_selection_are_latents():
    query, key, _ = draw(**SIZES)
    mask = fmha.key_selection(np.zeros((21, 1, 2), np.int32))

    def is_latent(value, mask):
        given = {"query": query, "key": key, "value": value, "mask": mask}
        return api.reduce_arguments(api.DEFAULTS | given).operands.is_latent

    assert is_latent(key, mask) and not is_latent(key.copy(), mask) and not is_latent(key, None)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({}, TypeError, "value must be an array, or None together with value_size"),
        ({"value_size": 25}, ValueError, "from 1 to the keys' size, 24; got 25"),
        ({"value_size": 0}, ValueError, "from 1 to the keys' size"),
        ({"value_size": 8.0}, TypeError, "value_size must be an integer"),
        ({"value_size": 8, "value": normal((2, 150, 1, 8))}, ValueError, "pass value=None"),
        ({"value_size": 8, "value_scale": 2.0}, ValueError, "key_scale serves the values too"),
    ],
)
def test_mistakes(given, error, message):
    with pytest.raises(error, match=message):
        fmha.dot_product_attention(*draw(**SIZES)[:2], **{"value": None} | given)
