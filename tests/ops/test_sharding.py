"""Batch and head sharding on eight CPU devices: the values, and the collectives that XLA adds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import _dispatch, mask_mods
from jax_cudnn_fmha._core.problem import Config, Cotangents, Dropout, Operands
from jax_cudnn_fmha._ops import primitives
from tests.support.compare import (
    EXACT_RATE,
    as_tuple,
    check,
    check_function,
    draw,
    drawn_dropout_mask,
    normal,
    random_mask,
    split_options,
)
from tests.support.meshes import CUDNN_ON_CPU, KINDS, collectives, make_mesh, place, sharded
from tests.support.modifiers import all_indices
from tests.support.oracle import kept_by

T = 24
TOKENS, COPIES = P("data", None, "model"), P("data")


def arrays(b=4, n=8, k=None, **sizes):
    return draw(b=b, t=T, n=n, k=k, d=8, **sizes)


def implementation_for(kind):
    return CUDNN_ON_CPU if kind == "explicit" else "xla"


def sent(mesh, primals, specs, function=fmha.dot_product_attention, **options):
    """The collectives of both passes, when each gradient is laid out like its primal."""
    run_time, static = split_options(options)
    primals = jax.device_put(list(primals), [NamedSharding(mesh, spec) for spec in specs])

    def step(primals, run_time):
        attention = functools.partial(function, **run_time, **static)
        results, pull_back = jax.vjp(attention, *primals)
        return as_tuple(results)[0], *pull_back(results)

    layout = tuple(x.sharding for x in (primals[0], *primals))
    return collectives(jax.jit(step, out_shardings=layout).lower(primals, run_time).compile())


def check_sharded(kind, primals, specs, sums=False, sizes=(), **options):
    mesh = make_mesh(kind, **dict(sizes))
    options["implementation"] = implementation_for(kind)
    with jax.set_mesh(mesh):
        check(*primals, attention=sharded(mesh, specs), **options)
        assert set(sent(mesh, primals, specs, **options)) == ({"all-reduce"} if sums else set())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("n", "k", "kv_spec"),
    [(8, 8, TOKENS), (8, 4, TOKENS), (8, 2, COPIES), (8, 1, COPIES), (12, 3, COPIES)],
    ids=["MHA", "GQA", "fewer than devices", "MQA", "groups across devices"],
)
def test_heads(kind, n, k, kv_spec):
    specs = TOKENS, kv_spec, kv_spec
    check_sharded(kind, arrays(n=n, k=k), specs, sums=kv_spec == COPIES, is_causal=True)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_key_heads_split_over_part_of_the_query_heads_axes(kind):
    specs = P(None, None, ("data", "model")), *[P(None, None, "data")] * 2
    check_sharded(kind, arrays(n=24, k=6), specs, sums=True)


OPTIONS = {
    "lengths and ids": {
        "query_seq_lengths": np.int32([T, 3, 0, 17]),
        "segment_ids": np.int32(np.arange(T) // np.array([[5], [7], [30], [9]])),
        "return_residual": True,
    },
    "masks": {
        "mask": random_mask((4, 1, T, T)),
        "dropout_mask": random_mask((8, T, T)),
        "dropout_rate": EXACT_RATE,
    },
    "dropout": {"dropout_rng": np.uint32([0, 1]), "dropout_rate": EXACT_RATE},
}


@pytest.mark.crossed
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(kind, name):
    check_sharded(kind, arrays(k=4), [TOKENS] * 3, **OPTIONS[name])


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((4, 8, T, T), P("data", "model")),
        ((1, 8, T, T), P(None, "model")),
        ((4, 1, 1, T), P("data")),
        ((T, T), P()),
        ((1, 8, T, 1), P(None, "model")),
    ],
    ids=str,
)
def test_a_bias_gradient_is_summed_over_the_devices_that_share_the_bias(kind, shape, spec):
    primals, specs = [*arrays(), normal(shape)], [*[TOKENS] * 3, spec]
    check_sharded(kind, primals, specs, sums=shape[:2] != (4, 8), return_residual=True)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    "specs",
    [
        [P("data", "model")] * 3,
        [P(None, None, "data", "model")] * 3,
        [P(), TOKENS, P("model", "data")],
        [P("model", None, "data"), TOKENS, COPIES],
    ],
    ids=["sequence", "head size", "only the keys", "crossed"],
)
def test_any_other_layout_gives_the_same_values(kind, specs):
    with jax.set_mesh(mesh := make_mesh(kind)):
        options = {"is_causal": True, "implementation": implementation_for(kind)}
        check(*arrays(k=4), attention=sharded(mesh, specs), **options)


def test_layouts_that_only_xla_makes():
    """Unevenly split examples, a part of an axis, and a cotangent laid out unlike the query."""
    mesh = make_mesh("auto", data=2, model=3)

    def attention(query, key, value, **options):
        key = place(mesh, key.reshape(3, T, -1), P(None, None, "model")).reshape(key.shape)
        out = fmha.dot_product_attention(place(mesh, query, TOKENS), key, value, **options)
        return place(mesh, out, P(None, ("model", "data")))

    with jax.set_mesh(mesh):
        check(*arrays(b=3, n=6, k=3), attention=attention, is_causal=True, implementation="xla")


def scanned(*xs, **options):
    body = jax.checkpoint(lambda _, x: (None, fmha.dot_product_attention(*x, **options)))
    return jax.lax.scan(body, None, xs)[1]


def mapped(*xs, **options):
    return jax.vmap(functools.partial(fmha.dot_product_attention, **options))(*xs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (scanned, P(None, *TOKENS)),
        (mapped, P(None, *TOKENS)),
        (mapped, P("data", None, None, "model")),
    ],
    ids=["scan and checkpoint", "vmap", "vmap over the sharded axis"],
)
def test_transformations(kind, function, spec):
    primals, options = arrays(b=(2, 2)), {"implementation": implementation_for(kind)}
    with jax.set_mesh(mesh := make_mesh(kind)):
        check(*primals, attention=sharded(mesh, [spec] * 3, function), **options)
        assert not sent(mesh, primals, [spec] * 3, function, **options)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_vmap_over_a_sharded_axis_with_shared_keys_and_bias(kind):
    query, key, value = arrays(b=(2, 3))
    attention = jax.vmap(
        functools.partial(fmha.dot_product_attention, implementation=implementation_for(kind)),
        (0, None, None, None),
    )
    specs = P("data", None, None, "model"), *[P(None, None, "model")] * 2, P("model")
    primals = query, key[0], value[0], normal((8, T, T))

    def plain_form(query, key, value, bias):
        return query, jnp.stack([key] * 2), jnp.stack([value] * 2), bias

    with jax.set_mesh(mesh := make_mesh(kind)):
        check_function(sharded(mesh, specs, attention), primals, {}, plain_form=plain_form)
        assert set(sent(mesh, primals, specs, attention)) == {"all-reduce"}


def manual(axes, specs, out_spec):
    def attention(*xs, dropout_rng=None, **options):
        def shard(xs, rng):
            return fmha.dot_product_attention(*xs, dropout_rng=rng, **options)

        mapped = jax.shard_map(shard, in_specs=(specs, P()), out_specs=out_spec, axis_names=axes)
        return mapped(xs, dropout_rng)

    return attention


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("explicit", manual({"data", "model"}, (TOKENS, COPIES, COPIES, P()), TOKENS)),
        ("explicit", manual({"data"}, (COPIES, COPIES, COPIES, P()), COPIES)),
        ("mixed", manual({"data"}, (COPIES, COPIES, COPIES, P()), COPIES)),
    ],
    ids=["all axes", "beside an explicit axis", "beside an auto axis"],
)
def test_inside_shard_map(kind, function):
    primals, specs = [*arrays(k=1), normal((T, T))], (TOKENS, COPIES, COPIES, P())
    options = {"is_causal": True, "implementation": implementation_for(kind)}
    with jax.set_mesh(mesh := make_mesh(kind)):
        check(*primals, attention=sharded(mesh, specs, function), **options)
        # Before 0.11, JAX itself gathers what a partial shard_map saves for the backward pass.
        if kind == "explicit" and jax.__version_info__ >= (0, 11):
            assert set(sent(mesh, primals, specs, function, **options)) == {"all-reduce"}


@pytest.mark.parametrize("kind", [*KINDS, "shard_map"])
def test_each_shard_draws_its_own_dropout_mask(kind):
    function = fmha.dot_product_attention
    if kind == "shard_map":
        kind, function = "explicit", manual({"data", "model"}, TOKENS, TOKENS)
    options = {"dropout_rate": 0.5, "implementation": implementation_for(kind)}
    with jax.set_mesh(mesh := make_mesh(kind)):
        attention = functools.partial(sharded(mesh, [TOKENS] * 3, function), **options)
        mask = drawn_dropout_mask(attention, arrays(b=2, n=4), {"dropout_rng": jax.random.key(0)})
    assert len({head.tobytes() for head in mask.reshape(8, -1)}) == 8


def test_dropout_is_split_alike_when_the_backward_pass_finds_another_layout():
    mesh = make_mesh("auto")
    dropped = functools.partial(fmha.dot_product_attention, implementation="xla")

    @jax.custom_vjp
    def attention(query, key, value, rng):
        return sharded(mesh, [TOKENS] * 3, dropped)(query, key, value, dropout_rng=rng, **rate)

    def backward(saved, d_out):
        *primals, rng = saved
        other = sharded(mesh, [P("model")] * 3, dropped)
        return *jax.vjp(lambda *xs: other(*xs, dropout_rng=rng, **rate), *primals)[1](d_out), None

    rate = {"dropout_rate": EXACT_RATE}
    attention.defvjp(lambda *xs: (attention(*xs), xs), backward)
    with jax.set_mesh(mesh):
        check(
            *arrays(),
            attention=lambda *xs, dropout_rng, **_: attention(*xs, dropout_rng),
            **OPTIONS["dropout"],
        )


def test_our_own_dropout_mask_does_not_depend_on_the_split():
    mesh, primals = make_mesh("auto"), arrays(dtype=np.float32)
    attention = functools.partial(
        fmha.dot_product_attention, **OPTIONS["dropout"], implementation="xla"
    )
    out, pull_back = jax.vjp(attention, *jax.device_put(primals, NamedSharding(mesh, TOKENS)))
    np.testing.assert_allclose(out, attention(*primals), atol=1e-5)
    whole = jax.jit(lambda f, x: f(x))(*jax.device_get((pull_back, out)))
    np.testing.assert_allclose(np.float32(pull_back(out)), np.float32(whole), atol=1e-4)


def test_dropout_that_cudnn_drew_on_another_split_gives_nan_gradients():
    config = Config(0.1, dropout_rate=0.5, implementation="cudnn")
    operands = Operands(*map(jnp.asarray, arrays(b=2)), dropout=Dropout(seed=jnp.uint32([[0, 1]])))
    outputs = primitives.forward(config, operands)
    whole = operands, outputs, Cotangents(outputs.out)
    first = jax.tree.map(lambda x: x[:1], whole)
    assert np.isfinite(np.float32(primitives.backward(config, *whole).value)).all()
    assert np.isnan(np.float32(primitives.backward(config, *first).value)).all()


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_an_eager_call_needs_no_mesh_context_and_keeps_the_layout(kind):
    layout = NamedSharding(make_mesh(kind), TOKENS)
    attention = functools.partial(fmha.dot_product_attention, implementation="xla")
    primals = arrays(dtype=np.float32)
    out = attention(*jax.device_put(primals, layout))
    assert out.sharding.is_equivalent_to(layout, 4)
    np.testing.assert_allclose(out, attention(*primals), atol=1e-5)


def test_asking_for_cudnn_raises_its_own_error_under_auto_axes():
    primals = jax.device_put(arrays(dtype=np.float32), NamedSharding(make_mesh("auto"), TOKENS))
    with pytest.raises(fmha.UnsupportedError):
        fmha.dot_product_attention(*primals, implementation="cudnn")


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_programs_can_be_exported(kind):
    mesh, primals = make_mesh(kind), arrays(dtype=np.float32)
    layout = NamedSharding(AbstractMesh((2, 4), mesh.axis_names, mesh.axis_types), TOKENS)
    attention = jax.jit(functools.partial(fmha.dot_product_attention, implementation="xla"))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout) for x in primals]
    exported = jax.export.export(attention, platforms=["cpu"])(*shapes)
    loaded = jax.export.deserialize(exported.serialize())
    out = loaded.call(*jax.device_put(primals, NamedSharding(mesh, TOKENS)))
    np.testing.assert_allclose(out, attention(*primals), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_score_modifier_sees_global_indices_and_learned_arrays_get_whole_gradients(kind):
    def score_mod(table):
        return lambda s, b, h, q, kv: jnp.tanh(s * jnp.float32(1 + b)) + table[h, abs(q - kv)]

    learned = {"learned": normal((8, T), np.float32), "sinks": normal((8,), np.float32)}
    options = {"logits_soft_cap": 3.0, "implementation": implementation_for(kind)}
    with jax.set_mesh(mesh := make_mesh(kind)):
        attention = sharded(mesh, [TOKENS] * 3)
        check(*arrays(k=4), attention=attention, score_mod=score_mod, **learned, **options)
        fixed = {"score_mod": all_indices, "sinks": learned["sinks"]}
        assert not sent(mesh, arrays(k=4), [TOKENS] * 3, **fixed, **options)


def test_inside_shard_map_a_modifier_may_close_over_sharded_arrays():
    def modifier(factors):
        return lambda s, b, h, q, kv: jax.nn.relu(s * factors[h]) + jnp.where(q > kv, factors[h], 0)

    def attention(*xs, score_mod, sinks):
        def shard(xs, factors, sinks):
            options = {"score_mod": modifier(factors), "sinks": sinks, "implementation": "xla"}
            return fmha.dot_product_attention(*xs, **options)

        heads = jax.sharding.reshard((score_mod.__closure__[0].cell_contents, sinks), P("model"))
        return jax.shard_map(shard, out_specs=TOKENS)(xs, *heads)

    learned = {"learned": normal((8,), np.float32), "sinks": normal((8,), np.float32, seed=1)}
    with jax.set_mesh(mesh := make_mesh()):
        check(
            *arrays(),
            attention=sharded(mesh, [TOKENS] * 3, attention),
            score_mod=modifier,
            **learned,
        )


def masked_by(form, mesh, ids):
    """Makes the mask inside the program, from ids that are split as the batch is."""

    def attention(*xs, mask, **options):
        own = place(mesh, jnp.asarray(ids), P("data"))
        predicate = mask_mods.all_of(mask_mods.shared_prefix(own), lambda b, h, q, kv: kv != h + 1)
        array = place(mesh, jnp.asarray(mask), P("data", "model"))
        given = {
            "mask_mod": lambda: {"mask_mod": predicate},
            "predicate": lambda: {"mask": fmha.block_mask(predicate, shape=mask.shape)},
            "array": lambda: {"mask": fmha.block_mask(array)},
            "blocks": lambda: {"mask": fmha.block_mask(array[..., ::2], block_size=(1, 2))},
        }
        return fmha.dot_product_attention(*xs, **given[form](), **options)

    return attention


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((kind, form) for kind in ("auto", "explicit") for form in ("mask_mod", "array")),
        ("mixed", "predicate"),
        ("explicit", "blocks"),
    ],
)
def test_masks_are_examined_where_they_lie(kind, form):
    ids = np.arange(T) // np.array([[5], [7], [30], [9]])
    mask = kept_by(mask_mods.shared_prefix(ids), (4, 8, T, T)) & ~np.eye(8, T, 1, bool)[:, None]
    options = {"mask": mask[..., np.arange(T) & -2] if form == "blocks" else mask}
    options["implementation"] = implementation_for(kind)
    with jax.set_mesh(mesh := make_mesh(kind)):
        function = masked_by(form, mesh, ids)
        check(*arrays(k=4), attention=sharded(mesh, [TOKENS] * 3, function), **options)
        if form == "array":
            assert not sent(mesh, arrays(k=4), [TOKENS] * 3, function, **options)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_device_examines_only_its_own_examples_and_heads(kind, monkeypatch):
    seen, examine = set(), _dispatch.examine

    def recording(platform, config, source, size):
        seen.add(source.along_heads(jnp.shape))
        return examine(platform, config, source, size)

    monkeypatch.setattr(_dispatch, "examine", recording)
    options = {"mask_mod": lambda b, h, q, kv: q + b >= kv + h, "implementation": "xla"}
    with jax.set_mesh(mesh := make_mesh(kind)):
        assert not sent(mesh, arrays(), [TOKENS] * 3, **options)
    assert seen == {(2, 2)}


def test_inside_shard_map_a_predicate_may_close_over_sharded_arrays():
    lengths = np.int32([3, 0, 9, T])

    def attention(*xs, mask):
        def shard(xs, lengths):
            options = {"mask_mod": mask_mods.prefix_lm(lengths), "implementation": "xla"}
            causal = fmha.block_mask(lambda b, h, q, kv: q + 2 >= kv, shape=(T, T))
            return fmha.dot_product_attention(*xs, mask=causal, **options)

        return jax.shard_map(shard, out_specs=TOKENS)(xs, jax.sharding.reshard(lengths, P("data")))

    mask = kept_by(mask_mods.prefix_lm(lengths), (4, 1, T, T)) & np.tri(T, k=2, dtype=bool)
    with jax.set_mesh(mesh := make_mesh()):
        check(*arrays(), attention=sharded(mesh, [TOKENS] * 3, attention), mask=mask)
