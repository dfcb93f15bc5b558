"""Exports the programs of tests/data/programs-v* and their results. It needs Hopper.

    PYTHONPATH=<a built checkout of a release> python export_programs.py VERSION FOLDER [NAME...]

Together those of a version hold every field of that description. Each takes one integer, draws its
own inputs from it, and returns a sample of each result, which keeps the data small.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_fmha as fmha

ARGUMENT = np.int32(300)
TARGETS = [f"jax_cudnn_fmha_{name}" for name in ("forward", "backward", "with_bounds")]


def normal(seed, *shape, dtype=jnp.bfloat16):
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def tokens(seed, b=2, t=200, s=None, n=4, k=2, d=64, dtype=jnp.bfloat16):
    shapes = (b, t, n, d), (b, s or t, k, d), (b, s or t, k, d)
    return [normal(seed + i, *shape, dtype=dtype) for i, shape in enumerate(shapes)]


def train(*primals, implementation="cudnn", **options):
    def attention(*arrays):
        return fmha.dot_product_attention(*arrays, implementation=implementation, **options)

    out, pull_back = jax.vjp(attention, *primals)
    return out, *pull_back(primals[0])


def every_step(score, batch, head, q_index, kv_index):
    distance, size = jnp.abs(q_index - kv_index).astype(jnp.float32), jnp.abs(score) + 1
    smooth = jnp.log(size) + jnp.sqrt(size) + jax.lax.rsqrt(size) + jnp.exp(-size) + size**0.3
    steps = jnp.floor(distance / 7) - jnp.ceil(distance / 9) + jax.lax.rem(distance, 3.0)
    near = (distance <= 50) | (q_index == 2 * kv_index) | (kv_index >= 190) | (kv_index < 3)
    return jnp.where(near, score, jnp.minimum(smooth / size, 2)) + steps * (head + batch) / 16


def band(seed):
    return train(
        *tokens(seed, s=300, dtype=jnp.float16),
        local_window_size=(70, 9),
        causal_alignment="bottom_right",
        query_seq_lengths=jnp.array([200, 77]),
        key_value_seq_lengths=jnp.array([290, 130]),
        deterministic_grad=True,
    )


def packed(seed):
    ids = jnp.where(jnp.arange(200) < 190, jnp.arange(200) // (seed // 4), -1)
    return train(*tokens(seed), is_causal=True, segment_ids=ids)


def drawn_dropout(seed):
    return train(*tokens(seed), dropout_rate=0.25, dropout_rng=jax.random.key(seed))


def own_bias_gradient(seed):
    mask, kept = (normal(seed + i, 200, 200) > -1 for i in (4, 5))
    bias = normal(seed + 3, 1, 4, 200, 200)
    return train(*tokens(seed), bias, mask=mask, dropout_rate=0.125, dropout_mask=kept)


def cudnn_bias_gradient(seed):
    return train(*tokens(seed), normal(seed + 3, 2, 4, 200, 200), deterministic_grad=True)


def score_programs(seed):
    return train(*tokens(seed), logits_soft_cap=20.0, score_mod=every_step)


def dense_cache(seed):
    return fmha.dot_product_attention(
        *tokens(seed, t=2, s=1000),
        key_value_seq_lengths=jnp.array([1000, 333]),
        logits_soft_cap=5.0,
        return_residual=True,
        implementation="cudnn",
    )


def paged_cache(seed):
    pools = (normal(seed + i, 128, 16, 2, 64) for i in (1, 2))
    table, lengths = jnp.arange(128)[::-1].reshape(2, 64), jnp.array([1000, 700])
    return fmha.paged_attention(
        normal(seed, 2, 40, 4, 64),
        *pools,
        table,
        lengths,
        local_window_size=500,
        return_residual=True,
        implementation="cudnn",
    )


def fp8(seed):
    return [fmha.fp8_attention(*tokens(seed, t=256, d=128), is_causal=True, implementation="cudnn")]


def run_time_window(seed):
    distance = jnp.arange(2048)[:, None] - jnp.arange(2048)
    return train(*tokens(seed, t=2048, n=16), mask=(distance >= 0) & (distance < seed))


ON_FLASH = {"implementation": "flash"}


def lengths_and_ids(seed):
    ids = jnp.where(jnp.arange(200) < 190, jnp.arange(200) // (seed // 4), -1)
    options = {"segment_ids": ids, "key_value_seq_lengths": jnp.array([200, 77]), **ON_FLASH}
    return train(*tokens(seed, dtype=jnp.float16), is_causal=True, **options)


def summed_queries(seed):
    return train(*tokens(seed, t=1024), accurate_grad=True, **ON_FLASH)


def bias_and_dropout(seed):
    bias, dropout = normal(seed + 3, 4, 200, 200, dtype=jnp.float32), jax.random.key(seed)
    return train(*tokens(seed), bias, dropout_rate=0.25, dropout_rng=dropout, **ON_FLASH)


def masks_in_forward_mode(seed):
    masks = {"mask": normal(seed + 3, 200, 200) > -1, "mask_mod": lambda b, h, i, j: j < i + seed}
    attention = functools.partial(fmha.dot_product_attention, **masks, **ON_FLASH)
    primals = tokens(seed, dtype=jnp.float32)
    return jax.jvp(attention, primals, primals)


def small_pages(seed):
    pools = (normal(seed + i, 128, 16, 2, 128) for i in (1, 2))
    table, lengths = jnp.arange(128)[::-1].reshape(2, 64), jnp.array([1000, 700])
    query = normal(seed, 2, 3, 4, 128)
    return fmha.paged_attention(query, *pools, table, lengths, return_residual=True, **ON_FLASH)


def wide_values(seed):
    return [fmha.dot_product_attention(*tokens(seed, t=2, s=1000, d=640), **ON_FLASH)]


def eight_bits(seed):
    bias = normal(seed + 3, 200, 200).astype(jnp.float8_e4m3fn)
    return [
        fmha.dot_product_attention(*tokens(seed), bias, **ON_FLASH),
        fmha.fp8_attention(*tokens(seed, t=256, d=128), is_causal=True, **ON_FLASH),
    ]


# By the version of the description.
PROGRAMS = {
    1: (
        band,
        packed,
        drawn_dropout,
        own_bias_gradient,
        cudnn_bias_gradient,
        score_programs,
        dense_cache,
        paged_cache,
        fp8,
        run_time_window,
    ),
    2: (
        lengths_and_ids,
        summed_queries,
        bias_and_dropout,
        masks_in_forward_mode,
        small_pages,
        wide_values,
        eight_bits,
    ),
}


def export(program, folder):
    def sampled(seed):
        # A large prime step reaches every axis.
        places = np.arange(512) * 1000003
        return jnp.stack([jnp.float32(x).ravel()[places % x.size] for x in program(seed)])

    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    exported = jax.export.export(jax.jit(sampled), disabled_checks=checks)(ARGUMENT)
    (folder / f"{program.__name__}.jax").write_bytes(exported.serialize())
    np.save(folder / f"{program.__name__}.npy", exported.call(ARGUMENT))


if __name__ == "__main__":
    # Source locations would name this machine's folders.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    version, folder, *names = sys.argv[1:]
    for program in PROGRAMS[int(version)]:
        if program.__name__ in names or not names:
            export(program, Path(folder))
