"""Sharded inputs give the single-device values. Runs on four CPU devices, in its own process."""

from tests.support.processes import python

CODE = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
import jax_cudnn_fmha as fmha
from tests.support.compare import draw, normal

arrays, bias, spec = draw(t=40, d=8, dtype="f"), normal((40, 40), "f"), P("data", None, "heads")

def attention(*xs):
    return fmha.dot_product_attention(*xs, is_causal=True)

def gradients(function, *xs):
    return jax.jit(jax.grad(lambda *xs: (function(*xs) ** 2).sum(), range(4)))(*xs, bias)

expected = jax.device_get(gradients(attention, *arrays))
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2, 2), ("data", "heads"), (kind, kind))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(arrays, NamedSharding(mesh, spec))
        manual = jax.shard_map(attention, in_specs=(spec, spec, spec, P()), out_specs=spec)
        for function in attention, manual:
            for actual, wanted in zip(gradients(function, *sharded), expected, strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)

def dropped(x):
    return fmha.dot_product_attention(x, x, x, dropout_rate=0.5, dropout_rng=jax.random.key(0))

with jax.set_mesh(mesh):
    equal_shards = jax.device_put(np.ones((2, 40, 2, 1), "f"), NamedSharding(mesh, spec))
    out = jax.jit(jax.shard_map(dropped, in_specs=spec, out_specs=spec))(equal_shards)
print(len({np.asarray(shard.data).tobytes() for shard in out.addressable_shards}))
"""


def test_values_under_meshes_and_distinct_dropout_in_each_shard():
    assert python("-c", CODE, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4).stdout.strip() == "4"
