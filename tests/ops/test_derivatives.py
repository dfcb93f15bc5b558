"""Forward mode, and the compositions of the two modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from tests.conftest import TOO_WIDE, routed_for
from tests.ops.test_sharding import TOKENS, place
from tests.support import smooth
from tests.support.compare import attention_with, draw, normal, random_mask
from tests.support.jaxprs import equations, shapes, total_bytes
from tests.support.meshes import KINDS, collectives, make_mesh
from tests.support.modifiers import LEARNED
from tests.support.predicates import COMPILED
from tests.support.settings import lenient
from tests.support.smooth import check_derivative, jvp, jvp_of_grad

T, S = 40, 56
SECOND = [jvp_of_grad, smooth.grad_of_jvp, smooth.gradient_penalty, smooth.jvp_of_jvp]
DRAWN = {"dropout_rate": 0.25, "dropout_rng": np.uint32([0, 1])}
# Between them they have every option, and rows without keys.
OPTIONS = {
    "masks": {
        "is_causal": True,
        "query_seq_lengths": np.int32([T, 17]),
        "key_value_seq_lengths": np.int32([S, 30]),
        "mask": random_mask((2, 1, T, S)),
        "logits_soft_cap": 2.0,
        "bias": np.where(random_mask((4, T, S), seed=1), normal((4, T, S), "f"), -np.inf),
        "sinks": np.float32([0, 1, -np.inf, -2]),
        "return_residual": True,
    },
    "modifiers": {
        "segment_ids": (np.arange(T) // 15 - 1, np.arange(S) // 30 - 1),
        "local_window_size": (20, None),
        "causal_alignment": "bottom_right",
        "mask_mod": COMPILED["a table"],
        "bias": normal((4, T, 1), "f"),
        "return_residual": True,
        **LEARNED["a factor by distance"],
        **DRAWN,
    },
}


def arrays(dtype=np.float32, **sizes):
    return draw(**{"t": T, "s": S, "k": 2, "d": 16, "dtype": dtype} | sizes)


def name_of(function):
    return function.__name__


def test_the_oracle_for_derivatives_agrees_with_the_other():
    options = OPTIONS["masks"].copy()
    primals = dict(zip(smooth.DIFFERENTIATED, [*arrays(), options.pop("bias")], strict=False))
    cotangents = normal((2, T, 4, 16), "f"), normal((2, T, 4), "f")
    with smooth.on_the_cpu():
        function = functools.partial(smooth.attention, options=options)
        results, gradients = smooth.vjp(
            function, primals | {"sinks": options["sinks"]}, 0, cotangents
        )
    actual = *results, *(gradients[name] for name in (*primals, "sinks"))
    exact = smooth.oracle.attention([*primals.values()], cotangents, options)
    assert max(smooth.relative_errors(actual, exact)) < 1e-5


@pytest.mark.emulated
@pytest.mark.filterwarnings("ignore:.*cuDNN has no kernel for tangents")
def test_jvp_in_16_bits(implementation):
    check_derivative(jvp, *arrays(jnp.bfloat16), **OPTIONS["masks"], implementation=implementation)


@pytest.mark.crossed
@pytest.mark.filterwarnings("ignore:.*no tangent of an array that score_mod reads")
@pytest.mark.parametrize(
    "derivative", [jvp, *(pytest.param(x, marks=pytest.mark.slow) for x in SECOND)], ids=name_of
)
@pytest.mark.parametrize("name", OPTIONS)
def test_with_every_option(own, derivative, name):
    # What a bias that is constant along the keys gets is zero, and rounding noise in the oracle.
    check_derivative(derivative, *arrays(), **OPTIONS[name], floor=0.05, implementation=own)


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:.*cuDNN has no kernel for tangents")
def test_a_second_derivative_over_several_strips_in_16_bits(implementation):
    tokens = draw(b=1, t=600, n=1, d=16)
    check_derivative(jvp_of_grad, *tokens, is_causal=True, implementation=implementation)


@TOO_WIDE("*-256-256")
@pytest.mark.emulated("True-64-64")
@pytest.mark.flash
@pytest.mark.sanitized
@pytest.mark.parametrize(("d", "dv"), [(16, 40), (64, 64), (128, 128), (256, 256)])
@pytest.mark.parametrize("with_options", [False, True])
def test_the_tangent_kernel_on_each_kind_of_tile(d, dv, with_options):
    options = {"is_causal": True, "causal_alignment": "bottom_right", "return_residual": True}
    if with_options:
        options |= {"segment_ids": (np.arange(331) // 150 - 1, np.arange(403) // 150 - 1)}
        options |= {"bias": normal((4, 331, 403)), "logits_soft_cap": 5.0, **DRAWN}
    tokens = arrays(jnp.bfloat16, t=331, s=403, d=d, dv=dv)
    check_derivative(jvp, *tokens, **options, implementation="flash")


def linearized(f, x, direction, cotangents):
    results, linear = jax.linearize(f, x)
    return results, linear(direction), jax.linear_transpose(linear, x)(cotangents)


def transposed_vjp(f, x, direction, cotangents):
    return jax.linear_transpose(jax.vjp(f, x)[1], cotangents)((direction,))


def _of_the_key(f, x, cotangents):
    return lambda key: (f(x | {"key": key})[0] * cotangents[0]).sum()


def jacobians(f, x, _, cotangents):
    return jax.jacfwd(f)(x), jax.hessian(_of_the_key(f, x, cotangents))(x["key"])


def third_order(f, x, direction, cotangents):
    def along(function):
        return lambda key: (jax.grad(function)(key) * direction["key"]).sum()

    return jax.grad(along(along(_of_the_key(f, x, cotangents))))(x["key"])


def reverse_jacobians(f, x, _, cotangents):
    return jax.jacrev(jax.jacrev(_of_the_key(f, x, cotangents)))(x["key"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "derivative",
    [linearized, transposed_vjp, jacobians, third_order, reverse_jacobians],
    ids=name_of,
)
def test_other_transformations(derivative):
    options = {"is_causal": True, "bias": normal((5, 6), "f"), **LEARNED["slopes"]}
    check_derivative(derivative, *arrays(t=5, s=6, d=4), **options, implementation="xla")


def outside_vmap(derivative):
    def mapped(f, x, direction, cotangents):
        def twice(x):
            queries = jnp.stack([x["query"], 2 * x["query"]])
            results = jax.vmap(lambda query: f(x | {"query": query}))(queries)
            return jax.tree.map(lambda y: y.sum(axis=0), results)

        return derivative(twice, x, direction, cotangents)

    return mapped


def inside_vmap(derivative):
    def mapped(f, x, direction, cotangents):
        def one(query):
            return derivative(f, x | {"query": query}, direction, cotangents)

        return jax.vmap(one)(jnp.stack([x["query"], 2 * x["query"]]))

    return mapped


def outside_scan(derivative):
    def scanned(f, x, direction, cotangents):
        def layers(x):
            @jax.checkpoint
            def layer(query, _):
                return query + f(x | {"query": query})[0], None

            return (jax.lax.scan(layer, x["query"], length=2)[0],)

        return derivative(layers, x, direction, cotangents)

    return scanned


@pytest.mark.crossed
@pytest.mark.slow
@pytest.mark.parametrize("wrap", [outside_vmap, inside_vmap, outside_scan], ids=name_of)
@pytest.mark.parametrize("derivative", [jvp, *SECOND[:3]], ids=name_of)
def test_under_vmap_and_scan(derivative, wrap):
    options = {"is_causal": True, "bias": normal((T, S), "f"), "sinks": normal((4,), "f")}
    options |= LEARNED["slopes"]
    check_derivative(wrap(derivative), *arrays(), **options, implementation="xla")


@pytest.mark.slow
def test_gradients_of_a_shared_array_beside_a_mapped_one_under_two_vmaps():
    def derivative(f, x, *_):
        def loss(learned, query):
            def one(factor):
                return (f(x | {"query": query, "learned": (learned, factor)})[0] ** 2).sum()

            return jax.vmap(one)(jnp.float32([1, 2, 3])).sum()

        return jax.vmap(jax.grad(loss), (None, 0))(x["learned"], jnp.stack([x["query"]] * 2))

    def score_mod(learned):
        return lambda score, b, h, q, kv: score * learned[0][h] * learned[1]

    options = {"score_mod": score_mod, "learned": normal((4,), "f")}
    check_derivative(derivative, *arrays(), **options, implementation="xla")


def on_mesh(mesh):
    def attention(*tokens, **options):
        query, *rest = tokens
        placed = place(mesh, query, TOKENS), *(place(mesh, x, P("data")) for x in rest)
        results = fmha.dot_product_attention(*placed, **options)
        return jax.tree.map(lambda x: place(mesh, x, P()), results)

    return attention


@pytest.mark.crossed
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("derivative", [jvp, *SECOND[:3]], ids=name_of)
def test_sharded_with_fewer_key_heads_than_devices(derivative, kind):
    options = OPTIONS["masks"] | LEARNED["slopes"] | DRAWN | {"implementation": "xla"}
    with jax.set_mesh(mesh := make_mesh(kind)):
        check_derivative(derivative, *arrays(), function=on_mesh(mesh), **options)


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jvp, *SECOND[:3]], ids=name_of)
def test_inside_shard_map(derivative):
    def attention(*tokens, bias, **options):
        specs = *[TOKENS] * 3, P()
        function = jax.shard_map(attention_with("xla", **options), in_specs=specs, out_specs=TOKENS)
        return jax.sharding.reshard(function(*jax.sharding.reshard((*tokens, bias), specs)), P())

    with jax.set_mesh(make_mesh()):
        options = {"bias": normal((T, S), "f"), "is_causal": True}
        check_derivative(derivative, *arrays(k=4), function=attention, **options)


def compiled(derivative, primals):
    def step(x):
        return derivative(lambda x: (attention_with("xla")(*x),), x, x, (x[0],))

    return jax.jit(step).lower(primals).compile()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("derivative", [jvp, *SECOND[:2]], ids=name_of)
def test_sharded_derivatives_send_nothing(derivative, kind):
    with jax.set_mesh(mesh := make_mesh(kind)):
        layout = jax.NamedSharding(mesh, TOKENS)
        primals = [x.update(sharding=layout) for x in shapes(b=2, t=600, d=8)]
        assert not collectives(compiled(derivative, primals))


def thrice_in_reverse(f, x, _, cotangents):
    def once(f):
        return lambda x: (jax.vjp(f, x)[1](cotangents)[0][0],)

    return once(once(once(f)))(x)


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jvp, *SECOND, thrice_in_reverse], ids=name_of)
def test_memory_is_linear(derivative):
    short, long = (total_bytes(compiled(derivative, shapes(t=t, n=1))) for t in (2**15, 2**17))
    assert long < 4.2 * short


@pytest.mark.parametrize("derivative", [jvp, smooth.gradient_penalty], ids=name_of)
def test_nan_that_a_modifier_computes_at_hidden_positions_reaches_nothing(derivative):
    def modifier(distance_of):
        return lambda w: lenient()(lambda s, b, h, q, kv: s * jnp.sqrt(w[h] * distance_of(q - kv)))

    def attention(*tokens, score_mod, **options):
        spoiled = modifier(lambda distance: distance + 0.5)(score_mod.learned)
        return fmha.dot_product_attention(*tokens, score_mod=spoiled, **options)

    def clean(learned):
        score_mod = modifier(lambda distance: abs(distance) + 0.5)(learned)
        score_mod.learned = learned
        return score_mod

    options = {"score_mod": clean, "learned": np.float32([1, 2, 3, 4]) / 40, "is_causal": True}
    check_derivative(derivative, *arrays(), function=attention, **options, implementation="xla")


def primitives_of(function, *arguments):
    names = [x.primitive.name for x in equations(function, *arguments)]
    return sorted(name.removeprefix("fmha_") for name in names if name.startswith("fmha_"))


def test_reverse_mode_runs_two_passes_and_keeps_only_what_they_need():
    tokens, sinks = jax.device_put(arrays(jnp.bfloat16)), jnp.zeros(4)

    def function(*tokens):
        return fmha.dot_product_attention(*tokens, sinks=sinks, return_residual=True)

    step = jax.grad(lambda *xs: function(*xs)[0].astype("f").sum(), (0, 1, 2))
    assert primitives_of(step, *tokens) == ["backward", "forward"]
    kept = {id(x): x.nbytes for x in jax.tree.leaves(jax.vjp(function, *tokens)[1])}
    # The output with its remainder, and three floats for each row.
    needed = *tokens, sinks, tokens[0], tokens[0].astype("i1"), *[np.zeros((2, 4, T), "f")] * 3
    assert sum(kept.values()) == sum(x.nbytes for x in needed)


def test_a_flow_models_step_needs_no_higher_derivative():
    def loss(x):
        out, tangent = jax.jvp(attention_with("xla"), x, x)
        return ((out - jax.lax.stop_gradient(tangent)) ** 2).sum()

    def derivative(f, x, direction, _):
        def loss(x):
            (out,), (tangent,) = jax.jvp(f, (x,), (direction,))
            return ((out - jax.lax.stop_gradient(tangent)) ** 2).sum()

        return jax.grad(loss)(x)

    found = primitives_of(jax.grad(loss), tuple(arrays()))
    assert found.count("forward") == found.count("backward") == 1 and "derivative" not in found
    check_derivative(derivative, *arrays(), implementation="xla")


@pytest.mark.parametrize("derivative", [jvp, smooth.gradient_penalty], ids=name_of)
def test_a_mask_that_cudnn_drew_has_only_reverse_mode(derivative):
    x = draw()
    with routed_for(90), pytest.raises(fmha.UnsupportedError, match="Leave implementation unset"):
        jax.jit(
            lambda x: derivative(lambda x: (attention_with("cudnn", **DRAWN)(*x),), x, x, x[:1])
        )(tuple(x))


def test_fp8_derivatives_pass_through_the_rounding():
    tokens = [(np.round(np.float32(x) * 2) / 2).astype(x.dtype) for x in draw(t=T, d=16)]
    for derivative in jvp, jvp_of_grad:
        check_derivative(derivative, *tokens, function=fmha.fp8_attention, implementation="xla")


@pytest.mark.parametrize("derivative", [jvp, smooth.gradient_penalty], ids=name_of)
def test_empty_arrays(derivative):
    check_derivative(derivative, *arrays(b=0), implementation="xla")
