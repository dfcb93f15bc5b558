"""On H100s under XLA's default flags, the ring's transfers run beside its kernels."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.support.jaxprs import shapes
from tests.support.transfers import hidden_and_sent, transfers

pytestmark = pytest.mark.slow

SEQUENCE = P(None, "context")
# The bytes of one token's query, and of its key and value, for 32/8 heads of 128.
QUERY, KEY_VALUE = 32 * 128 * 2, 2 * 8 * 128 * 2


def training_step(devices, tokens, packed=False, **options):
    mesh, t = Mesh(devices, ("context",)), len(devices) * tokens

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=SEQUENCE, out_specs=SEQUENCE)
    def step(primals, ids):
        attention = functools.partial(
            fmha.context_parallel_attention, axis_name="context", segment_ids=ids, **options
        )
        # As in a scanned model, the backward pass can reuse no transfer of the forward pass.
        out, pull_back = jax.lax.optimization_barrier(jax.vjp(attention, *primals))
        return pull_back(out)

    ids = jax.ShapeDtypeStruct((1, t), jnp.int32) if packed else None
    arrays = shapes(t=t, n=32, k=8, d=128), ids
    return step.lower(
        *jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, SEQUENCE)), arrays)
    )


def ring_bytes(devices, tokens):
    """Each pass moves the keys to every other device, and float32 gradients go once round."""
    return tokens * KEY_VALUE * (2 * (devices - 1) + 2 * (devices if devices > 2 else 1))


@pytest.mark.crossed
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "token_order": "balanced"}], ids=["full", "causal"]
)
@pytest.mark.parametrize(("devices", "tokens"), [(2, 2048), (3, 8192), (4, 8192), (8, 32768)])
def test_every_transfer_of_the_ring_runs_beside_a_kernel(
    absent_gpus, devices, tokens, options, packed
):
    hlo = absent_gpus.hlo(training_step, devices, tokens, packed, **options)
    permutes = [x for x in transfers(hlo) if x.kind == "collective-permute"]
    assert all(x.kernels for x in permutes), permutes
    assert sum(x.bytes for x in permutes) == ring_bytes(devices, tokens)
    hidden, sent = hidden_and_sent(hlo)
    assert hidden >= 0.99 * sent


@pytest.mark.long("8192")
@pytest.mark.parametrize("tokens", [2048, 8192, 32768])
def test_in_natural_order_only_the_exchange_for_balance_shows(absent_gpus, tokens):
    hidden, sent = hidden_and_sent(absent_gpus.hlo(training_step, 4, tokens, is_causal=True))
    print(f"{tokens} tokens a device: {hidden >> 20} of {sent >> 20} MiB hidden")
    # The query, keys, values and output each move once, and so does each one's gradient.
    assert sent == ring_bytes(4, tokens) + 2 * tokens * (2 * QUERY + KEY_VALUE)
    assert hidden >= ring_bytes(4, tokens)
