"""Modifiers, `all_to_all` and forward mode under context parallelism."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from benchmarks.ranks import on_emulated_ranks
from jax_cudnn_fmha import mask_mods
from jax_cudnn_fmha._backends.blockwise import passes as blockwise
from tests.context.test_context_parallel import (
    CAUSAL,
    DROPOUT,
    LENGTHS,
    PACKED,
    SEQUENCE,
    check_emulated,
    compiled,
)
from tests.support import smooth
from tests.support.compare import draw, normal
from tests.support.meshes import collectives, make_mesh
from tests.support.modifiers import LEARNED, all_indices
from tests.support.smooth import check_derivative

KEPT = np.random.default_rng(0).random((4, 256)) < 0.8


def mask_mod(batch, head, q_index, kv_index):
    return (q_index // 50 != kv_index // 70 + batch) & jax.numpy.asarray(KEPT)[head, kv_index]


SCHEDULES = {
    "ring": {},
    "causal ring": CAUSAL | PACKED,
    "all_gather": {"strategy": "all_gather"},
    "causal all_gather": CAUSAL | {"strategy": "all_gather"},
    "window": LENGTHS | {"local_window_size": (70, 9)},
    "all_to_all": CAUSAL | PACKED | LENGTHS | {"strategy": "all_to_all"},
}


def on_devices(query, key, value, *, segment_ids=None, **options):
    def shard(*xs):
        return fmha.context_parallel_attention(
            *xs[:3], segment_ids=xs[3], axis_name="context", **options
        )

    specs = *[SEQUENCE] * 3, None if segment_ids is None else SEQUENCE
    results = jax.shard_map(shard, in_specs=specs, out_specs=SEQUENCE)(
        query, key, value, segment_ids
    )
    return jax.lax.with_sharding_constraint(results, P())


def check_on_devices(derivative, t=256, **options):
    options |= {"sinks": normal((4,), "f"), "return_residual": True, "implementation": "xla"}
    with jax.set_mesh(make_mesh("auto", context=4)):
        check_derivative(derivative, *draw(t=t, d=8, dtype="f"), function=on_devices, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_modifiers_get_the_indices_of_the_whole_sequence(name):
    learned = LEARNED["a table by distance"]
    check_on_devices(smooth.vjp, **SCHEDULES[name], **learned, mask_mod=mask_mod)


@pytest.mark.slow_on_cpu
def test_modifiers_on_shards_of_an_odd_size():
    learned = LEARNED["a gate by query"]
    check_on_devices(smooth.vjp, t=4 * 9, **CAUSAL, **learned, mask_mod=mask_mod)


@pytest.mark.long("xla-causal ring", "xla-window")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal ring", "window", "all_to_all"])
def test_on_the_fused_backends(name, implementation):
    options = {"mask_mod": mask_mod, "score_mod": all_indices, "implementation": implementation}
    check_emulated({"k": 4}, SCHEDULES[name] | options)


@pytest.mark.long("causal ring-grad_of_jvp")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "derivative"),
    [
        *((name, smooth.jvp) for name in SCHEDULES),
        ("causal ring", smooth.jvp_of_grad),
        ("causal ring", smooth.grad_of_jvp),
        ("window", smooth.gradient_penalty),
        ("all_gather", smooth.grad_of_jvp),
        ("all_to_all", smooth.gradient_penalty),
    ],
)
def test_other_derivatives(name, derivative):
    check_on_devices(derivative, **SCHEDULES[name], **LEARNED["slopes"])


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [smooth.jvp_of_grad, smooth.gradient_penalty])
def test_second_derivatives_through_a_ring_that_mixes_dtypes(derivative):
    with jax.set_mesh(make_mesh("auto", context=3)):
        check_derivative(derivative, *draw(t=48, d=8), function=on_devices, implementation="xla")


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [smooth.jvp, smooth.vjp])
def test_derivatives_outside_a_vmap(derivative):
    def mapped(*tokens, **options):
        return jax.vmap(functools.partial(on_devices, **options))(*(x[None] for x in tokens))[0]

    with jax.set_mesh(make_mesh("auto", context=2)):
        tokens = draw(t=32, d=8, dtype="f")
        check_derivative(derivative, *tokens, function=mapped, **CAUSAL, implementation="xla")


def test_tiles_that_a_mask_mod_hides_are_skipped(monkeypatch):
    tiles, real = [], blockwise._softmax_step

    def counting(peak, scores):
        jax.debug.callback(lambda: tiles.append(1))
        return real(peak, scores)

    monkeypatch.setattr(blockwise, "_softmax_step", counting)
    jax.clear_caches()
    with jax.set_mesh(make_mesh("auto", context=2)):
        options = {"mask_mod": mask_mods.chunked(512), "implementation": "xla"}
        attention = jax.jit(functools.partial(on_devices, **options))
        attention(*draw(b=1, t=2048, n=1, d=8)).block_until_ready()
    jax.effects_barrier()
    jax.clear_caches()
    # Each of the four chunks has 2 x 2 tiles, among 8 x 8.
    assert 4 * 3 <= len(tiles) <= 4 * 4


def test_all_to_all_sends_nothing_else():
    assert set(collectives(compiled(2, 256, strategy="all_to_all", **CAUSAL))) == {"all-to-all"}


def test_all_to_all_drops_other_weights_on_each_device():
    check_emulated({"t": 64}, DROPOUT | {"strategy": "all_to_all", "implementation": "xla"}, 2)
    query, key, value = (np.repeat(x, 2, axis=2) for x in draw(n=1))
    out = on_emulated_ranks(2)(
        query, key, value, **DROPOUT, strategy="all_to_all", implementation="xla"
    )
    assert (out[:, :, 0] != out[:, :, 1]).any()


@pytest.mark.parametrize(("n", "k"), [(6, 6), (4, 2)])
def test_all_to_all_names_the_heads_that_do_not_divide(n, k):
    with pytest.raises(ValueError, match=f"4 must divide both the {n} query heads and the {k} key"):
        on_emulated_ranks(4)(*draw(n=n, k=k), strategy="all_to_all")
