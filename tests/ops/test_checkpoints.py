"""A policy that names the residuals keeps `jax.checkpoint` from running the forward pass again."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha.flax import attention_fn
from tests.context.test_context_parallel import on_devices
from tests.support.compare import attention_with, check_function, draw, normal
from tests.support.jaxprs import equations
from tests.support.meshes import make_mesh
from tests.support.settings import lenient

NAME = "fmha_residuals"
save_only_these_names = jax.checkpoint_policies.save_only_these_names
POLICIES = {
    "saved": save_only_these_names(NAME),
    "offloaded": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[NAME],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}
CALLS = {
    "options": functools.partial(
        fmha.dot_product_attention,
        sinks=np.zeros(4, "f"),
        accurate_grad=True,
        dropout_rate=0.5,
        dropout_rng=np.uint32([0, 1]),
    ),
    "vmap": jax.vmap(fmha.dot_product_attention),
    "flax": attention_fn,
    "rewriter": fmha.fuse_attention(
        lenient()(functools.partial(jax.nn.dot_product_attention, is_causal=True)), strict=True
    ),
}


def forward_passes(function, policy):
    checkpointed = function if policy is None else jax.checkpoint(function, policy=policy)
    step = jax.value_and_grad(lambda *xs: checkpointed(*xs).astype(jnp.float32).sum(), (0, 1, 2))
    return sum(x.primitive.name == "fmha_forward" for x in equations(step, *draw()))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", CALLS)
def test_the_forward_pass_runs_once(name, policy):
    assert forward_passes(CALLS[name], POLICIES[policy]) == 1


def test_a_call_can_have_a_name_of_its_own():
    function = attention_with(None, checkpoint_name="global layers")
    assert forward_passes(function, save_only_these_names("global layers")) == 1
    assert forward_passes(function, POLICIES["saved"]) == 2
    with pytest.raises(TypeError, match="checkpoint_name must be a string; got 3"):
        fmha.dot_product_attention(*draw(), checkpoint_name=3)


@pytest.mark.parametrize("strategy", ["ring", "all_gather", "all_to_all"])
def test_context_parallelism(strategy):
    function = functools.partial(on_devices(), is_causal=True, strategy=strategy)
    with jax.set_mesh(make_mesh(context=2)):
        once = forward_passes(function, None)
        assert forward_passes(function, POLICIES["saved"]) == once
        assert forward_passes(function, save_only_these_names()) == 2 * once


@pytest.mark.parametrize("policy", ["saved", pytest.param("offloaded", marks=pytest.mark.gpu)])
def test_the_gradients_are_right(implementation, policy):
    options = {"is_causal": True, "return_residual": True}
    function = jax.checkpoint(attention_with(implementation, **options), policy=POLICIES[policy])
    check_function(function, [*draw(k=2), normal((4, 64, 64))], options)
