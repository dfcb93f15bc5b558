"""Context parallelism on CPU devices, and on ranks that vmap emulates, which can run on a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from benchmarks.ranks import on_emulated_ranks
from jax_cudnn_fmha._backends.blockwise import passes as blockwise
from jax_cudnn_fmha._core.visibility import indices, visible
from tests.api.test_packing import ids
from tests.support.branches import watching_branches
from tests.support.compare import EXACT_RATE, check, draw
from tests.support.jaxprs import shapes, total_bytes
from tests.support.meshes import CUDNN_ON_CPU, collectives, make_mesh

CAUSAL = {"is_causal": True}
LENGTHS = {"query_seq_lengths": np.int32([200, 256]), "key_value_seq_lengths": np.int32([70, 0])}
PACKED = {"segment_ids": ids([(0, 50), (1, 150), (2, 40), (-1, 16)], [(3, 64), (-1, 70), (4, 122)])}
DROPOUT = {"dropout_rng": np.uint32([0, 1]), "dropout_rate": EXACT_RATE}
SEQUENCE = P(None, "context")

CASES = {
    "full": ({}, {}),
    "full, dropout, odd shards": ({"t": 4 * 33, "dv": 16}, DROPOUT),
    "causal": ({}, CAUSAL),
    "causal, odd shards": ({"t": 4 * 33}, CAUSAL),
    "causal, lengths": ({}, CAUSAL | LENGTHS),
    "causal, packed": ({}, CAUSAL | PACKED),
    "causal, dropout": ({}, CAUSAL | DROPOUT),
    "cross, lengths": ({"s": 4 * 25}, LENGTHS),
}
WINDOWS = {
    "short": ({}, CAUSAL | {"local_window_size": 20}),
    "one shard, packed": ({}, CAUSAL | PACKED | {"local_window_size": 64}),
    "two-sided, lengths": ({}, LENGTHS | {"local_window_size": (70, 1)}),
    "open on the left": ({}, {"local_window_size": (None, 65)}),
    "dropout": ({}, DROPOUT | {"local_window_size": (3, 9)}),
}


def check_emulated(sizes, options, ranks=4):
    check(
        *draw(**{"t": 256, "k": 2, "d": 32} | sizes),
        attention=on_emulated_ranks(ranks),
        **{"return_residual": True, "implementation": "cudnn"} | options,
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
@pytest.mark.parametrize("name", CASES)
def test_four_ranks(name, strategy):
    sizes, options = CASES[name]
    check_emulated(sizes, options | {"strategy": strategy})


@pytest.mark.slow
@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name):
    check_emulated(*WINDOWS[name])


@pytest.mark.parametrize(("ranks", "t"), [(1, 40), (2, 2), (3, 96)])
def test_other_numbers_of_ranks(ranks, t):
    check_emulated({"t": t, "dtype": jnp.float16}, CAUSAL | {"return_residual": False}, ranks)


@pytest.mark.slow_on_cpu
def test_documents_across_shard_borders_stay_on_the_ragged_layout():
    with watching_branches() as taken:
        check_emulated({}, CAUSAL | PACKED)
    assert set(taken) == {"ragged"}


def on_devices(tokens=SEQUENCE, **shard_map):
    def attention(query, key, value, segment_ids=None, **options):
        def shard(*xs):
            return fmha.context_parallel_attention(
                *xs[:3], segment_ids=xs[3], axis_name="context", **options
            )

        specs = (*[tokens] * 3, None if segment_ids is None else P(*tokens[:2]))
        placed = query, key, value, segment_ids
        if "axis_names" not in shard_map:
            placed = jax.sharding.reshard(placed, specs)
        out = jax.shard_map(shard, in_specs=specs, out_specs=tokens, **shard_map)(*placed)
        return jax.sharding.reshard(out, P())

    return attention


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [CAUSAL | LENGTHS, CAUSAL | {"strategy": "all_gather"}, {"local_window_size": (40, 3)}],
    ids=["ring", "all_gather", "window"],
)
def test_on_eight_devices(options):
    with jax.set_mesh(make_mesh(context=8)):
        check(*draw(t=256, k=2, d=8), attention=on_devices(), **options, implementation="xla")


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_beside_batch_and_head_sharding(check_vma):
    attention = on_devices(P("data", "context", "model"), check_vma=check_vma)
    options = CAUSAL | PACKED | {"implementation": CUDNN_ON_CPU}
    with jax.set_mesh(make_mesh(data=2, context=2, model=2)):
        check(*draw(t=256, k=2, d=16), attention=attention, **options)


@pytest.mark.slow
def test_with_checkpoint_and_an_explicit_head_axis():
    def attention(*xs, **options):
        xs = jax.sharding.reshard(xs, P(None, "context", "model"))
        return jax.checkpoint(functools.partial(on_devices(axis_names={"context"}), **options))(*xs)

    with jax.set_mesh(make_mesh(context=4, model=2)):
        check(*draw(t=64, k=2, d=8), attention=attention, **CAUSAL, implementation="xla")


def training_step(devices, t, **options):
    """Both passes on shards, with no other traffic."""
    mesh = make_mesh(context=devices)

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=SEQUENCE, out_specs=SEQUENCE)
    def step(*primals):
        attention = functools.partial(
            fmha.context_parallel_attention, axis_name="context", implementation="xla", **options
        )
        out, pull_back = jax.vjp(attention, *primals)
        return out, *pull_back(out)

    layout = NamedSharding(mesh, SEQUENCE)
    arrays = [x.update(sharding=layout) for x in shapes(t=t, n=4, k=2, dtype=jnp.float32)]
    return step, arrays


def compiled(devices, t, **options):
    step, arrays = training_step(devices, t, **options)
    return step.lower(*arrays).compile()


@pytest.mark.slow
def test_the_ring_only_permutes_and_its_memory_falls_with_the_devices():
    """Two devices are no measure: they run no loop, and so hold none of its buffers."""
    four, eight = (compiled(devices, 2**16, **CAUSAL) for devices in (4, 8))
    assert set(collectives(eight)) == {"collective-permute"}
    print(f"{total_bytes(four) / 1e6:.0f} MB on 4 devices, {total_bytes(eight) / 1e6:.0f} MB on 8")
    assert total_bytes(eight) < 1.05 * total_bytes(four) / 2


def test_gathering_sends_keys_and_values_and_scatters_their_gradients():
    sent = collectives(compiled(8, 256, strategy="all_gather"))
    assert set(sent) == {"all-gather", "reduce-scatter"}


def test_a_window_moves_only_the_keys_in_reach():
    hlo = compiled(8, 8 * 64, local_window_size=(64 + 5, 0)).as_text()
    moved = re.findall(r"\[1,(\d+),2,64\]\S* collective-permute\(", hlo)
    assert set(moved) == {"64", "5"}


@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
def test_causal_work_is_balanced(monkeypatch, strategy):
    t, work, real = 256, np.zeros(8), blockwise._forward

    def count(rank, scores):
        work[int(rank)] += int(scores)

    def counting(platform, config, operands):
        seen = visible(config, operands, indices(operands.sizes.t), indices(operands.sizes.s))
        jax.debug.callback(count, jax.lax.axis_index("context"), seen.sum())
        return real(platform, config, operands)

    monkeypatch.setattr(blockwise, "_forward", counting)
    jax.clear_caches()
    with jax.set_mesh(make_mesh(context=8)):
        options = CAUSAL | {"strategy": strategy, "implementation": "xla"}
        jax.jit(functools.partial(on_devices(), **options))(
            *draw(b=1, t=t, d=8)
        ).block_until_ready()
    jax.effects_barrier()
    jax.clear_caches()
    assert work.sum() == t * (t + 1) // 2
    assert work.max() <= 1.1 * work.mean()


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ({}, {"strategy": "star"}, ValueError, "strategy must be one of 'ring', 'all_gather'"),
        ({"s": 32}, CAUSAL, ValueError, "as many queries as keys; got 16 queries and 8 keys"),
        ({}, {"token_order": "striped"}, ValueError, "token_order must be one of 'natural'"),
        ({"t": 60}, {"token_order": "balanced"}, ValueError, "even in number; got 15 queries"),
        ({"s": 12}, {"token_order": "balanced"}, ValueError, "got 16 queries and 3 keys"),
        ({}, {"mask": np.ones((1, 1), bool)}, TypeError, "mask must be a KeySelection"),
    ],
)
def test_refusals(sizes, options, error, message):
    with pytest.raises(error, match=message):
        on_emulated_ranks(4)(*draw(**sizes), **options)


def test_outside_shard_map_it_says_where_it_belongs():
    with pytest.raises(ValueError, match=r"enclosing jax\.shard_map.*got 'context'"):
        fmha.context_parallel_attention(*draw(), axis_name="context")
