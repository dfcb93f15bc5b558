"""Selections and latents under context parallelism, on ranks that vmap emulates and on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.support import smooth
from tests.support.compare import check, draw, normal
from tests.support.latents import check_latent
from tests.support.meshes import make_mesh, place, sharded
from tests.support.selections import draw_indices, selecting

RANKS, T = 4, 96
CAUSAL = {"is_causal": True}


def order_of(token_order):
    """The position in the sequence of each token, as the ranks hold them one after another."""
    chunks = np.arange(T).reshape(2 * RANKS, -1)
    pairs = np.stack([chunks[:RANKS], chunks[: RANKS - 1 : -1]], axis=1)
    return (pairs if token_order == "balanced" else chunks).ravel()


def on_ranks(query, key, value, mask=None, token_order="natural", segment_ids=None, **options):
    """Takes and gives whole sequences in natural order."""
    order = order_of(token_order)

    def attend(query, key, value, mask, segment_ids):
        own = {"mask": mask, "segment_ids": segment_ids, "token_order": token_order}
        return fmha.context_parallel_attention(query, key, value, axis_name="rank", **own | options)

    shards = jax.tree.map(
        lambda x: jnp.stack(jnp.split(x[:, order], RANKS, axis=1)),
        (query, key, value, mask, segment_ids),
    )
    results = jax.vmap(attend, axis_name="rank")(*shards)
    return jax.tree.map(lambda x: jnp.concatenate([*x], axis=1)[:, np.argsort(order)], results)


def check_selection(groups, count, block_size, attention=on_ranks, **options):
    tokens = draw(t=T, n=12, k=4, d=16)
    indices = draw_indices((2, T, groups, count), block_size, T)
    attention, given = selecting(indices, block_size, *tokens[:2], attention)
    check(*tokens, attention=attention, **given, **options)


CASES = {
    "full": (1, 3, 1, {"return_residual": True}),
    "causal": (3, 4, 5, CAUSAL | {"sinks": normal((12,), np.float32)}),
    "blocks": (4, 1, 64, CAUSAL | {"key_value_seq_lengths": np.int32([70, 96])}),
    "window": (2, 9, 2, {"local_window_size": (30, 4), "query_seq_lengths": np.int32([96, 50])}),
    "modifiers": (
        12,
        4,
        7,
        {
            "mask_mod": lambda b, h, q, kv: (h + q + kv) % 3 != 0,
            "score_mod": lambda x, b, h, q, kv: x + (q - kv).astype(x.dtype) / 64,
            "segment_ids": np.int32([np.arange(T) // 50, np.arange(T) // 70]),
        },
    ),
}


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    ("strategy", "token_order"), [("ring", "balanced"), ("all_to_all", "balanced")]
)
def test_causal(own, strategy, token_order):
    *sizes, options = CASES["causal"]
    check_selection(
        *sizes, **options, strategy=strategy, token_order=token_order, implementation=own
    )


@pytest.mark.long
@pytest.mark.parametrize("token_order", ["natural", "balanced"])
@pytest.mark.parametrize("strategy", ["all_gather", "all_to_all"])
@pytest.mark.parametrize("name", CASES)
def test_every_schedule(own, name, strategy, token_order):
    *sizes, options = CASES[name]
    check_selection(
        *sizes, **options, strategy=strategy, token_order=token_order, implementation=own
    )


@pytest.mark.long
def test_on_cudnn():
    *sizes, options = CASES["causal"]
    check_selection(*sizes, **options, implementation="cudnn")


LATENTS = {
    "ring": CAUSAL,
    "all_gather": CAUSAL | {"strategy": "all_gather", "accurate_grad": True},
    "all_to_all": {"strategy": "all_to_all"},
    "window": {"local_window_size": (30, 4), "token_order": "balanced"},
    "chosen": CAUSAL | {"indices": draw_indices((2, T, 1, 9), 1, T)},
}


@pytest.mark.slow_on_cpu
@pytest.mark.long("*all_*", "*window", "*chosen")
@pytest.mark.parametrize("name", LATENTS)
def test_latents(own, name):
    query, key, _ = draw(t=T, k=4 if name == "all_to_all" else 1, d=24)
    check_latent(query, key, 16, attention=on_ranks, **LATENTS[name], implementation=own)


@pytest.mark.long
def test_forward_mode(own):
    tokens = draw(t=T, d=16, dtype=np.float32)
    function, given = selecting(draw_indices((2, T, 2, 4), 3, T), 3, *tokens[:2], on_ranks)
    smooth.check_derivative(
        smooth.jvp, *tokens, function=function, **given, **CAUSAL, implementation=own
    )


@pytest.mark.slow_on_cpu
@pytest.mark.long("jit-auto")
@pytest.mark.parametrize(
    ("how", "kind"), [("shard_map", "explicit"), ("jit", "explicit"), ("jit", "auto")]
)
def test_chosen_latents_on_a_mesh(how, kind):
    mesh, spec = make_mesh(kind), P("data", "model")

    def attention(query, key, mask, **options):
        function = functools.partial(fmha.dot_product_attention, **options)
        if how == "shard_map":
            function = functools.partial(
                fmha.context_parallel_attention, axis_name="model", **options
            )

        def attend(query, key, mask):
            return function(query, key, mask=mask)

        attend = jax.shard_map(attend, in_specs=spec, out_specs=spec) if how != "jit" else attend
        mask = jax.tree.map(lambda x: place(mesh, x, spec), mask)
        return sharded(mesh, [spec] * 2, lambda *x: attend(*x, mask))(query, key)

    query, key, _ = draw(t=T, n=2, k=1, d=24)
    with jax.set_mesh(mesh):
        check_latent(query, key, 16, attention=attention, **LATENTS["chosen"], implementation="xla")


def test_explains_chosen_latents():
    query, key, _ = draw(t=8, k=1, d=24)
    options = {"mask": fmha.key_selection(np.zeros((8, 1, 2), np.int32)), "value_size": 16}
    options |= {"of": fmha.context_parallel_attention, "axis_name": "model"}
    with jax.set_mesh(make_mesh()):
        report = fmha.explain(query, key, None, **options, implementation="xla")
    assert "slice_values" in dict(report.backward.adapters)
