"""A sequence that is sharded under plain `jit`: its values, and how even the work is."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import mask_mods
from jax_cudnn_fmha._core.problem import Config, Operands, SegmentIds, Sizes
from jax_cudnn_fmha._ops.sharding import dealing
from jax_cudnn_fmha._ops.sharding.positions import at_corner
from tests.api.test_random import Dice, attention_case, score_mod, window
from tests.ops.test_sharding import mapped, scanned
from tests.support.compare import EXACT_RATE, check, check_forward, draw, normal, random_mask
from tests.support.meshes import KINDS, make_mesh, place, sharded
from tests.support.predicates import drawn_predicate
from tests.support.smooth import check_derivative, jvp

SEQUENCE, WHOLE = P(None, "x"), P()


def documents(tokens, mean, seed=0, batch=1):
    starts = np.random.default_rng(seed).random((batch, tokens)) < 1 / mean
    return np.cumsum(starts, axis=1, dtype=np.int32)


def with_sequence_sharded(mesh, of_query, of_keys, function=fmha.dot_product_attention):
    """Lays out Q, K and V, and the rows of a bias or a mask like the query's tokens."""

    def by_rows(array, query):
        rows = dict(enumerate(of_query)).get(query.ndim - 3)
        is_split = array is not None and array.shape[-2] > 1
        return place(mesh, array, P(*[None] * (array.ndim - 2), rows)) if is_split else array

    def attention(query, key, value, bias=None, mask=None, **options):
        options |= {"bias": by_rows(bias, query), "mask": by_rows(mask, query)}
        return function(query, key, value, **options)

    def placed(*primals, **options):
        return sharded(mesh, [of_query, of_keys, of_keys, P()][: len(primals)], attention)(
            *primals, **options
        )

    return placed


def check_on(kind, sizes, specs, primals, **options):
    with jax.set_mesh(mesh := make_mesh(kind, **sizes)):
        attention = with_sequence_sharded(mesh, *specs)
        return check(*primals, attention=attention, **{"implementation": "xla"} | options)


def drawn_case(dice, shards):
    """Options as for one device, over a cache or over queries that so many shards divide."""
    is_cache = dice.sometimes()
    t = dice.pick(1, 3) if is_cache else shards * dice.pick(5, 16, 64, 128, 64 * shards + 7)
    t = t if t < 1100 else 1024
    s = shards * dice.pick(50, 64) if is_cache or dice.sometimes() else t
    k = dice.pick(1, 1, 2, 3, 4)
    batch, n = dice.pick((2,), (2,), (1,), (), (2, 2)), k * dice.pick(1, 1, 2, 3)
    if t > 256:
        batch, n = batch[:1], k * (1 + (k == 1) * dice.pick(0, 2))
    sizes, options = attention_case(dice, t, s=s, b=batch, n=n, k=k, d=16, dv=dice.pick(16, 64))
    if dice.sometimes():
        options["mask_mod"] = drawn_predicate(dice)
    if options["local_window_size"] and dice.sometimes():
        options["local_window_size"] = tuple(np.array(x or 0, np.int32) for x in window(dice))
    return is_cache, sizes, options


def drawn_specs(dice, mesh, is_cache, sizes):
    """The axis y takes the batch, the heads, the sequence too, or nothing."""
    *batch, t, s, n, k = *sizes["b"], *(sizes[x] for x in "tsnk")
    role = dice.pick("batch", "heads", "tokens", None)

    def spec(tokens, heads, is_split):
        fits = batch and batch[0] % mesh["y"] == 0
        first = ["y" if role == "batch" and fits and i == 0 else None for i in range(len(batch))]
        both = ("y", "x") if role == "tokens" and tokens % 8 == 0 else "x"
        by_head = "y" if role == "heads" and heads % mesh["y"] == 0 else None
        return P(*first, both if is_split else None, by_head)

    return spec(t, n, not is_cache), spec(s, k, is_cache or dice.pick(True, True, False))


def drawn_seeds(quick, slow):
    return [pytest.param(i, marks=[pytest.mark.slow] * (i >= quick)) for i in range(quick + slow)]


@pytest.mark.long("[23]?")
@pytest.mark.parametrize("seed", drawn_seeds(4, 36))
def test_drawn_options_and_meshes(seed):
    dice = Dice(f"sharded {seed}")
    shards = dice.pick(2, 4, 8)
    mesh = {"y": 8 // shards, "x": shards}
    is_cache, sizes, options = drawn_case(dice, shards)
    specs, kind = drawn_specs(dice, mesh, is_cache, sizes), dice.pick(*KINDS)
    print(kind, mesh, specs, sizes, [*options])
    check_on(kind, mesh, specs, draw(**sizes), more_grids=True, **options)


# Three heads cannot be traded among four devices, so these are dealt. A shard ends within a tile.
T = 4 * 272
IDS = np.where(np.arange(T) % 500 < 480, documents(T, 150, batch=2), -1)
DEALT = {
    "causal": {"is_causal": True, "return_residual": True},
    "documents": {"segment_ids": IDS, "sinks": normal((3,), np.float32)},
    "lengths": {
        "is_causal": True,
        "causal_alignment": "bottom_right",
        "query_seq_lengths": np.int32([700, 5]),
        "key_value_seq_lengths": np.int32([650, T]),
    },
    "a traced window": {"local_window_size": (np.int32(300), np.int32(7))},
    "dropout": {"is_causal": True, "dropout_rng": np.uint32([0, 1]), "dropout_rate": EXACT_RATE},
    "an array": {"mask": np.tri(T, k=40, dtype=bool) & random_mask((2, 1, T, T))},
    "modifiers": {"score_mod": score_mod, "mask_mod": mask_mods.prefix_lm(np.int32([9, 600]))},
    "a bias by key": {"is_causal": True, "bias": normal((2, 1, 1, T))},
    "accurate_grad": {"is_causal": True, "accurate_grad": True},
}


def dealt_primals(name):
    return draw(t=T, n=3, k=1, d=16, dv=128 if name == "dropout" else 16)


@pytest.mark.slow_on_cpu("[!c]*")
@pytest.mark.parametrize("name", DEALT)
def test_dealt_queries(name, deals):
    kind = [*KINDS][len(name) % 3]
    check_on(kind, {"y": 2, "x": 4}, [P("y", "x")] * 2, dealt_primals(name), **DEALT[name])
    assert len(deals) >= 2


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("specs", [(SEQUENCE, SEQUENCE), (WHOLE, SEQUENCE)], ids=["rows", "keys"])
def test_learned_arrays_get_whole_gradients(kind, specs):
    def looked_up(table):
        return lambda s, b, h, q, kv: s + table[h, abs(q - kv) // 4]

    learned = {"learned": normal((3, 12), np.float32), "sinks": normal((3,), np.float32)}
    primals = *draw(t=48, n=3, d=8), normal((3, 48, 48))
    check_on(kind, {"x": 4}, specs, primals, score_mod=looked_up, is_causal=True, **learned)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sink_counts_once_over_a_sharded_cache(kind):
    primals = draw(t=1, s=64, d=8)
    options = {"sinks": np.float32([4, 3, 5, -np.inf]), "return_residual": True}
    with jax.set_mesh(mesh := make_mesh(kind, y=2, x=4)):
        attention = with_sequence_sharded(mesh, P(None, None, "y"), P(None, "x", "y"))
        results = jax.jit(functools.partial(attention, **options, implementation="xla"))(*primals)
    check_forward(jax.device_get(results), primals, options)


@pytest.mark.parametrize(
    ("kind", "tokens", "heads"),
    [("auto", 32, 4), ("explicit", 48, 3), pytest.param("mixed", 1024, 1, marks=pytest.mark.slow)],
    ids=["heads", "queries", "dealt"],
)
def test_forward_mode(kind, tokens, heads):
    options = {"is_causal": True, "learned_scale": np.float32(0.3), "implementation": "xla"}
    with jax.set_mesh(mesh := make_mesh(kind, y=2, x=4)):
        function = with_sequence_sharded(mesh, P("y", "x"), P("y", "x"))
        check_derivative(jvp, *draw(t=tokens, n=heads, d=8), function=function, **options)


@pytest.mark.parametrize("specs", [(SEQUENCE, SEQUENCE), (WHOLE, SEQUENCE)], ids=["rows", "keys"])
def test_the_largest_logits_and_a_learned_scale_count_over_all_devices(specs):
    def results(attention):
        def loss(scale):
            options = {"scale": scale, "return_max_logits": True, "implementation": "xla"}
            out, largest = attention(*draw(t=32, n=3, d=8, dtype=np.float32), **options)
            return (out**2).sum(), largest

        return jax.jit(jax.grad(loss, has_aux=True))(0.4)

    whole = results(fmha.dot_product_attention)
    with jax.set_mesh(mesh := make_mesh("auto", x=4)):
        split = results(with_sequence_sharded(mesh, *specs))
    for actual, exact in zip(split, whole, strict=True):
        np.testing.assert_allclose(actual, exact, rtol=1e-5)


@pytest.mark.parametrize("tokens", [2048, 2500, 8192])
@pytest.mark.parametrize("mean", [300, 1500, 6000, None], ids=lambda x: f"documents of {x}")
def test_the_busiest_of_8_devices_is_within_10_percent_of_the_mean(tokens, mean):
    """Counts the tiles of 128 x 128 in which the dealt queries see a key."""
    whole, config = 8 * tokens, Config(1.0, right=0)
    sizes = Sizes(1, whole, whole, 1, 1, 1, 1)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None), axis_name="x")
    def dealt_positions(own_ids, ids):
        first = jax.lax.axis_index("x") * tokens
        query, key = jnp.float32(first + 1 + jnp.arange(tokens)), jnp.zeros((1, whole, 1, 1))
        operands = Operands(
            query.reshape(1, -1, 1, 1), key, key, segment_ids=SegmentIds(own_ids, ids)
        )
        problem = at_corner(config, operands, sizes, first, jnp.int32(0))
        return dealing.deal_out(*problem, ("x",), False)[1][1].query.ravel() - 1

    for seed in range(10 if mean else 1):
        ids = documents(whole, mean or math.inf, seed)
        positions = np.int32(dealt_positions(ids.reshape(8, 1, tokens), ids)).reshape(8, -1, 128)
        assert sorted(positions[positions >= 0]) == [*range(whole)]
        first_keys = np.searchsorted(ids[0], ids[0, positions[..., 0]])
        tiles = positions.max(axis=-1) // 128 - first_keys // 128 + 1
        work = np.where(positions[..., 0] >= 0, tiles, 0).sum(axis=1)
        assert work.max() <= 1.1 * work.mean()


def in_a_partial_shard_map(*xs, **options):
    attention = functools.partial(fmha.dot_product_attention, **options)
    return jax.shard_map(attention, in_specs=P("y"), out_specs=P("y"), axis_names={"y"})(*xs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "function"),
    [("auto", scanned), ("mixed", mapped), ("explicit", in_a_partial_shard_map)],
    ids=["scan and checkpoint", "vmap", "shard_map"],
)
def test_dealt_queries_under_transformations(kind, function, deals):
    specs = [P(None, "y", "x") if function is scanned else P("y", None, "x")] * 3
    with jax.set_mesh(mesh := make_mesh(kind, y=2, x=2)):
        options = {"attention": sharded(mesh, specs, function), "implementation": "xla"}
        check(*draw(b=(2, 2), t=256, n=1, d=8), is_causal=True, **options)
    assert deals


@pytest.mark.slow
def test_an_exported_program_deals_too_and_so_does_an_eager_call(deals):
    layout = NamedSharding(make_mesh("explicit", x=2), SEQUENCE)
    primals, options = draw(b=1, t=256, n=1, d=8), {"is_causal": True, "implementation": "xla"}
    attention = functools.partial(fmha.dot_product_attention, **options)
    placed = jax.device_put(primals, layout)
    stored = jax.export.export(jax.jit(attention))(*placed).serialize()
    for out in jax.export.deserialize(stored).call(*placed), attention(*placed):
        assert out.sharding.is_equivalent_to(layout, 4)
        check_forward([jax.device_get(out)], primals, options)
    assert len(deals) == 2


@pytest.mark.parametrize("specs", [(SEQUENCE, SEQUENCE), (WHOLE, SEQUENCE)], ids=["rows", "keys"])
def test_8_bits_round_as_on_one_device(specs):
    attention = functools.partial(fmha.fp8_attention, is_causal=True, implementation="xla")
    primals = draw(t=32, n=3, d=16)
    with jax.set_mesh(mesh := make_mesh("auto", x=4)):
        split = jax.jit(sharded(mesh, [specs[0], specs[1], specs[1]], attention))(*primals)
    np.testing.assert_allclose(np.float32(split), np.float32(attention(*primals)), atol=0.02)
