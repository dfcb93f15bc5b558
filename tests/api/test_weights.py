"""`return_weights`: the softmax weights of each entry of a selection."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._backends.blockwise import chosen
from jax_cudnn_fmha.flax import make_attention_fn
from tests.api.test_selection import hiding_options, scoring_options
from tests.support.compare import draw, normal
from tests.support.jaxprs import equations
from tests.support.meshes import make_mesh, place
from tests.support.selections import draw_indices
from tests.support.weights import check_weights

T, S = 20, 200


def problem(groups=2, count=5, block_size=3, **sizes):
    tokens = draw(**{"t": T, "s": S, "k": 2, "d": 16} | sizes)
    return *tokens, draw_indices((2, T, groups, count), block_size, S), block_size


@pytest.mark.emulated("*tokens", slow=True)
@pytest.mark.long("*blocks")
@pytest.mark.parametrize("choice", ["tokens", "blocks"])
def test_of_latents_beside_sinks(implementation, choice):
    sizes = {"tokens": (1, 80, 1), "blocks": (4, 2, 64)}[choice]
    query, key, _, *selection = problem(*sizes, k=1)
    options = {"value_size": 8, "sinks": normal((4,), np.float32) + 3}
    check_weights(query, key, None, *selection, **options, implementation=implementation)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("options", [hiding_options, scoring_options])
def test_beside_other_options(own, options):
    given = options(T, S)
    if "learned" in given:
        table = given.pop("learned")
        given["score_mod"] = given["score_mod"](jnp.asarray(table))
    check_weights(*problem(), **given, implementation=own)


@pytest.mark.long
def test_large_logits_still_sum_to_one(own):
    query, key, value, indices, size = problem(groups=4)
    mask = fmha.key_selection(np.abs(indices % 60), block_size=size)
    options = {"scale": 1e6 / 3, "return_weights": True, "implementation": own}
    _, weights = fmha.dot_product_attention(query, key, value, mask=mask, **options)
    np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)


def in_layers(query, key, value, **options):
    """Takes the results from the last of two scanned and checkpointed layers under a gradient."""

    def loss(query):
        @jax.checkpoint
        def layer(total, _):
            out, weights = fmha.dot_product_attention(query, key, value, **options)
            return total + out.astype(jnp.float32).sum() * weights.max(), (out, weights)

        total, results = jax.lax.scan(layer, jnp.float32(0), length=2)
        return total, [x[-1] for x in results]

    return jax.grad(loss, has_aux=True)(query)[1]


@pytest.mark.slow_on_cpu
def test_under_grad_checkpoint_and_scan(own):
    weights = check_weights(*problem(), attention=in_layers, implementation=own)
    sums = weights.sum(axis=-1)
    # A logsumexp over P after its rounding would be off by more.
    np.testing.assert_allclose(sums[sums > 0], 2, rtol=1e-4)


def test_have_no_gradient_and_run_no_backward_pass():
    *tokens, indices, _ = problem(dtype=np.float32)

    def loss(tokens):
        mask = fmha.key_selection(indices)
        return (fmha.dot_product_attention(*tokens, mask=mask, return_weights=True)[1] ** 2).sum()

    assert "fmha_backward" not in {x.primitive.name for x in equations(jax.grad(loss), tokens)}
    assert not any(x.any() for x in jax.jit(jax.grad(loss))(tokens))
    assert jax.jit(lambda x: jax.jvp(loss, (x,), (x,))[1])(tokens) == 0


@pytest.mark.slow_on_cpu
def test_under_vmap_and_in_chunks_of_rows(monkeypatch):
    def mapped(*tokens, mask, sinks, **options):
        def attend(query, mask, sinks):
            return fmha.dot_product_attention(query, *tokens[1:], mask=mask, sinks=sinks, **options)

        both = jax.tree.map(lambda x: jnp.stack([x[::-1], x]), (tokens[0], mask, sinks))
        return [x[1] for x in jax.vmap(attend)(*both)]

    monkeypatch.setattr(chosen, "tile_rows", lambda *_: 8)
    check_weights(*problem(), attention=mapped, sinks=normal((4,), np.float32))


HEADS, SEQUENCE = P("data", None, "model"), P("data", "model")
# The query heads, the groups and how the tokens arrive, with four devices along "model".
SHARDED = {
    "one group": (8, 1, HEADS),
    "a group for each device": (8, 4, HEADS),
    "groups across devices": (12, 3, HEADS),
    "a sequence": (2, 2, SEQUENCE),
    "a sequence traded for heads": (4, 2, SEQUENCE),
}


@pytest.mark.slow_on_cpu
@pytest.mark.long("*each*", "one*explicit", "*across*auto", "*sequence-auto", "*traded*")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", SHARDED)
def test_sharded_latents(kind, name):
    mesh, (n, groups, spec) = make_mesh(kind), SHARDED[name]

    def attention(query, key, value, **options):
        key = place(mesh, key, P(*spec[:2]))
        results = fmha.dot_product_attention(place(mesh, query, spec), key, value, **options)
        return [place(mesh, x, P()) for x in results]

    query, key, _, *selection = problem(groups, n=n, k=1)
    options = {"is_causal": True, "causal_alignment": "bottom_right", "value_size": 8}
    options["implementation"] = "xla"
    with jax.set_mesh(mesh):
        check_weights(query, key, None, *selection, attention=attention, **options)


@pytest.mark.parametrize(("s", "count"), [(5, 0), (0, 3), (5, 3)])
def test_come_last_with_the_shape_of_the_indices(s, count):
    mask = fmha.key_selection(np.zeros((6, 2, count), np.int32))
    options = {"return_residual": True, "return_max_logits": True, "return_weights": True}
    attend = functools.partial(fmha.dot_product_attention, **options, implementation="xla")
    *others, weights = jax.jit(attend)(*draw(t=6, s=s, d=8), mask=mask)
    assert [x.shape for x in others] == [(2, 6, 4, 8), (2, 6, 4), (2, 4)]
    expected = np.broadcast_to([2.0 * (s > 0), 0, 0][:count], (2, 6, 2, count))
    np.testing.assert_allclose(weights, np.float32(expected), rtol=1e-6, strict=True)


def test_mistakes():
    for mask in None, np.ones((6, 6), bool):
        with pytest.raises(TypeError, match="for return_weights, mask must be a KeySelection"):
            fmha.dot_product_attention(*draw(t=6, d=8), mask=mask, return_weights=True)
    with pytest.raises(ValueError, match="return_weights cannot be bound"):
        make_attention_fn(return_weights=True)
