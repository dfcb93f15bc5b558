"""A selection under JAX's transformations, and on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha import _dispatch
from jax_cudnn_fmha._backends.blockwise import offer as blockwise
from jax_cudnn_fmha._core.token_lists import token_lists
from tests.ops.test_sharding import COPIES, TOKENS, sent
from tests.support.compare import check, draw, normal, random_mask
from tests.support.jaxprs import equations
from tests.support.meshes import make_mesh, place, sharded
from tests.support.selections import draw_indices, selecting
from tests.support.smooth import check_derivative, jvp_of_grad

T, S = 16, 200
# Blockwise gathers blocks of the first size, and runs masked tiles for the second.
BLOCK_SIZES = 2, 64


def problem(function, block_size, groups=2, b=2, n=4, k=2):
    """The arguments of `check`, by position and by name."""
    tokens = draw(b, T, S, n, k, d=8)
    indices = draw_indices((*tokens[0].shape[:-2], groups, 2), block_size, S)
    attention, given = selecting(indices, block_size, *tokens[:2], function)
    return tokens, given | {"attention": attention}


def with_indices(mask, change):
    return jax.tree.map(change, mask)


def mapping_all(*tokens, mask, **options):
    def attend(mask, *tokens):
        return fmha.dot_product_attention(*tokens, mask=mask, **options)

    return jax.vmap(attend)(mask, *tokens)


@pytest.mark.long("*64*")
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_vmap_with_mapped_indices(own, block_size):
    tokens, given = problem(mapping_all, block_size, b=(3, 2))
    check(*tokens, **given, implementation=own)


@pytest.mark.slow_on_cpu
@pytest.mark.long("*64*")
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_vmap_with_shared_indices_keys_and_bias(own, block_size):
    (query, key, value), given = problem(fmha.dot_product_attention, block_size)
    queries, bias = normal((3, *query.shape), np.float32), normal((2, 1, T, S), np.float32)
    selection = fmha.key_selection(given["indices"], block_size=block_size)

    @jax.jit
    def gradients(mask):
        def loss(queries, *shared):
            attend = functools.partial(fmha.dot_product_attention, mask=mask, implementation=own)
            return jnp.sin(jax.vmap(lambda query: attend(query, *shared))(queries)).sum()

        return jax.grad(loss, range(4))(queries, np.float32(key), np.float32(value), bias)

    for ours, expected in zip(gradients(selection), gradients(given["mask"]), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.slow_on_cpu
def test_beside_a_mask_mod_whose_arrays_are_mapped(own):
    kept = random_mask((3, T, S))

    def function(*tokens, mask, kept, **options):
        def attend(mask, kept, *tokens):
            options["mask_mod"] = lambda b, h, i, j: kept[i, j]
            return fmha.dot_product_attention(*tokens, mask=mask, **options)

        return jax.vmap(attend)(mask, kept, *tokens)

    tokens, given = problem(function, 64, b=(3, 2))
    # The oracle's form of the rule, in which the batch index counts both batch dimensions.
    given["mask_mod"] = lambda b, h, i, j: jnp.asarray(kept)[b // 2, i, j]
    check(*tokens, **given, kept=kept, implementation=own)


def layers(query, key, value, mask, **options):
    """Two scanned layers under jax.checkpoint, whose mean is the plain call's result."""

    @jax.checkpoint
    def layer(total, _):
        return total + fmha.dot_product_attention(query, key, value, mask=mask, **options) / 2, None

    return jax.lax.scan(layer, jnp.zeros_like(query), length=2)[0]


@pytest.mark.long
def test_scan_and_checkpoint(own):
    tokens, given = problem(layers, 64)
    check(*tokens, **given, implementation=own)


def test_a_differentiated_scan_sorts_the_lists_once_for_both_passes():
    query, key, value = draw(t=T, s=S, d=8)
    mask = fmha.key_selection(draw_indices((T, 2, 2), 64, S), block_size=64)

    def order(layer):
        def loss(x):
            return jax.lax.scan(lambda x, _: (layer(x), None), x, length=2)[0].sum()

        names = [x.primitive.name for x in equations(jax.grad(loss), query)]
        return [x for x in names if x in ("sort", "scan")]

    ours = order(lambda x: fmha.dot_product_attention(x, key, value, mask=mask))
    assert ours.count("sort") == 1
    # JAX moves what no layer changes out of the scan, though 0.12.2 does not.
    assert ours[0] == order(lambda x: x * jnp.sort(query))[0]


def test_new_indices_do_not_trace_again():
    tokens, traces = draw(t=T, s=S, d=8), []

    @jax.jit
    def attend(mask):
        traces.append(mask.block_size)
        return fmha.dot_product_attention(*tokens, mask=mask, implementation="xla")

    masks = (fmha.key_selection(draw_indices((T, 1, 2), 2, S, x), block_size=2) for x in (0, 1))
    first, second = map(attend, masks)
    assert traces == [2] and (first != second).any()


@pytest.fixture
def sees_lists(monkeypatch):
    """Has every pass get NaN queries, unless its token lists are None or those of its own part."""
    seen, offer = [], blockwise.offer

    def checking(call):
        def checked(run, config, operands, *rest):
            seen.append(lists := operands.selection.lists)
            is_right = lists is None or (lists == token_lists(operands)).all()
            query = jnp.where(is_right, operands.query, jnp.nan)
            return run(config, operands._replace(query=query), *rest)

        own = offer(call)
        passes = (functools.partial(checked, run) for run in own.backend)
        return own._replace(backend=type(own.backend)(*passes))

    monkeypatch.setattr(blockwise, "offer", checking)
    monkeypatch.setattr(_dispatch, "_candidates", lambda _: [])
    jax.clear_caches()
    yield seen
    jax.clear_caches()


def on_mesh(mesh, specs, index_spec):
    def attention(*tokens, mask, **options):
        mask = with_indices(mask, lambda x: place(mesh, x, index_spec))
        return fmha.dot_product_attention(*tokens, mask=mask, **options)

    return sharded(mesh, specs, attention) if specs else attention


# The query heads, the groups and how the indices arrive, with four devices along the heads.
GROUPS = {
    "one for each head": (8, 8, TOKENS),
    "one for each device": (8, 4, TOKENS),
    "fewer than devices": (8, 2, COPIES),
    "across devices": (12, 3, P()),
}


@pytest.mark.slow_on_cpu("*auto", "*device-*", "*fewer*")
@pytest.mark.long("*each head*", "*device-explicit", "*fewer*auto", "*across*auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", GROUPS)
def test_sharded_batch_and_heads(kind, name, sees_lists):
    mesh, (n, groups, spec) = make_mesh(kind), GROUPS[name]
    tokens, given = problem(on_mesh(mesh, [TOKENS] * 3, spec), 64, groups, n=n, k=4)
    attention, _ = selecting(given["indices"], 64, *tokens[:2], on_mesh(mesh, None, spec))
    with jax.set_mesh(mesh):
        check(*tokens, **given)
        assert not sent(mesh, tokens, [TOKENS] * 3, attention, indices=given["indices"])
    assert sees_lists and all(x is not None for x in sees_lists)


@pytest.mark.slow_on_cpu
@pytest.mark.long("2-2-auto", "64-2-explicit", "64-4-explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(("block_size", "n"), [(2, 2), (64, 2), (64, 4)])
def test_a_sharded_sequence(kind, block_size, n, sees_lists):
    """With four heads, the devices trade tokens for heads."""
    mesh, spec = make_mesh(kind), P("data", "model")
    tokens, given = problem(on_mesh(mesh, [spec] * 3, spec), block_size, n=n)
    with jax.set_mesh(mesh):
        check(*tokens, **given, is_causal=True, causal_alignment="bottom_right")


@pytest.mark.slow_on_cpu
def test_second_derivatives_on_a_mesh():
    """XLA partitions these by itself."""
    mesh, tokens = make_mesh("auto"), draw(2, T, S, 8, 4, d=8, dtype=np.float32)
    indices, attention = draw_indices((2, T, 4, 2), 64, S), on_mesh(mesh, [TOKENS] * 3, TOKENS)
    function, given = selecting(indices, 64, *tokens[:2], attention)
    with jax.set_mesh(mesh):
        check_derivative(jvp_of_grad, *tokens, function=function, **given, implementation="xla")


@pytest.mark.long
def test_keys_that_arrive_sharded(sees_lists):
    mesh = make_mesh()
    specs = COPIES, *[P("data", "model")] * 2
    tokens, given = problem(on_mesh(mesh, specs, P("data", None, None, "model")), 2, n=2)
    given["indices"] = np.tile(given["indices"], 40)
    with jax.set_mesh(mesh):
        check(*tokens, **given)


@pytest.mark.slow_on_cpu
@pytest.mark.long("2")
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_shard_map(block_size, sees_lists):
    mesh = make_mesh()

    def function(*tokens, mask):
        attend = jax.shard_map(
            lambda mask, *tokens: fmha.dot_product_attention(*tokens, mask=mask), out_specs=TOKENS
        )
        return attend(with_indices(mask, lambda x: place(mesh, x, TOKENS)), *tokens)

    tokens, given = problem(sharded(mesh, [TOKENS] * 3, function), block_size, 4, n=8, k=4)
    with jax.set_mesh(mesh):
        check(*tokens, **given)
