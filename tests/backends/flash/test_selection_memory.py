"""The memory of training under a selection, in programs compiled for an absent H100."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import SingleDeviceSharding

import jax_cudnn_fmha as fmha
from tests.support.absent_gpus import compiled, topology
from tests.support.jaxprs import total_bytes

pytestmark = pytest.mark.slow


def _gigabytes(t, k, d, count=0, block_size=1, value_size=None):
    """Of a causal call with 64 heads. It is dense without a `count`."""
    sharding = SingleDeviceSharding(topology(1)[0])

    def step(query, key, value, d_out, indices):
        mask = fmha.key_selection(indices, block_size=block_size) if count else None

        def attention(*arrays):
            return fmha.dot_product_attention(
                *arrays, mask=mask, is_causal=True, value_size=value_size
            )

        out, pull_back = jax.vjp(attention, query, key, value)
        return out, pull_back(d_out)

    def array(heads, size, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct((1, t, heads, size), dtype, sharding=sharding)

    value, d_out = None if value_size else array(k, d), array(64, value_size or d)
    arrays = array(64, d), array(k, d), value, d_out, array(k, count, jnp.int32)
    return total_bytes(compiled(jax.jit(step).lower(*arrays))) / 1e9


def test_chosen_blocks_need_no_more_memory_than_dense_attention(absent_gpus):
    sparse, dense = (absent_gpus.call(_gigabytes, 131072, 4, 128, x, 128) for x in (16, 0))
    print(f"{sparse:.1f} GB against {dense:.1f} GB")
    assert sparse <= dense


def test_chosen_latents_need_linear_memory(absent_gpus):
    long, short = (absent_gpus.call(_gigabytes, t, 1, 576, 2048, 1, 512) for t in (131072, 13107))
    print(f"{long:.1f} GB against {short:.2f} GB")
    assert long <= 11 * short
