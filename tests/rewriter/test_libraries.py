"""The rewriter on other libraries' attention, unmodified."""

import functools
import os

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.support.compare import draw, normal
from tests.support.fusion import check_fused
from tests.support.processes import ROOT, python
from tests.support.settings import lenient

pytestmark = pytest.mark.usefixtures("full_precision")

T = 20
X, KEY = normal((2, T, 32), np.float32), jax.random.key(0)
# Padding on the left, so that some causal rows see nothing.
REAL = np.arange(T) >= np.array([[0], [6]])
RATES = pytest.mark.parametrize("rate", [0.0, 0.1])


def expected(rate, *others):
    return [*others, *["dropout"] * bool(rate)]


@pytest.mark.slow
@RATES
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
def test_linen(rate, dtype):
    module = nn.MultiHeadDotProductAttention(4, dtype=dtype, dropout_rate=rate, deterministic=False)

    def apply(params, x, real, module=module):
        mask = nn.combine_masks(nn.make_causal_mask(real), nn.make_attention_mask(real, real))
        return module.apply(params, x, mask=mask, rngs={"dropout": KEY})

    options = {"recognised": expected(rate, "causal", "mask")}
    if dtype == jnp.bfloat16:
        exact = functools.partial(apply, module=module.clone(dtype=jnp.float32))
        options |= {"implementation": "cudnn", "exact": exact}
    check_fused(apply, jax.jit(lenient()(module.init))(KEY, X), X, REAL, **options)


def test_nnx_with_its_defaults():
    module = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    check_fused(lambda module, x: module(x), module, X, recognised=[])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("k", "is_causal", "with_rule"), [(4, False, False), (2, False, True), (4, True, True)]
)
def test_jax_nn_without_mask_or_bias(k, is_causal, with_rule):
    """From jax 0.12 on, the softmax has a derivative rule by default, and transposes inside it."""
    primals = draw(t=T, k=k, d=8, dtype=np.float32)
    recognised = ["grouped heads"] * (k == 2) + ["causal"] * is_causal
    function = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
    with jax.softmax_custom_jvp(with_rule):
        check_fused(lambda xs: function(*xs), primals, recognised=recognised)


@pytest.mark.sampled(2)
@RATES
def test_nnx(rate):
    options = {"num_kv_heads": 2, "dropout_rate": rate, "decode": False, "deterministic": False}
    module = nnx.MultiHeadAttention(4, 32, **options, keep_rngs=False, rngs=nnx.Rngs(0))
    structure, params = nnx.split(module)

    def apply(params, x):
        return nnx.merge(structure, params)(x, is_causal=True, rngs=nnx.Rngs(1))

    check_fused(apply, params, X, recognised=expected(rate, "causal", "grouped heads"))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("k", "options", "recognised"),
    [
        (4, {}, []),
        (1, {"is_causal": True, "local_window_size": (3, 0)}, ["window (3, 0)", "grouped heads"]),
        (
            2,
            {"is_causal": True, "key_value_seq_lengths": [9, 0], "query_seq_lengths": [T, 5]},
            ["causal", "mask", "grouped heads"],
        ),
    ],
    ids=["plain", "window", "lengths"],
)
def test_jax_nn(k, options, recognised):
    lengths = {name: np.int32(x) for name, x in options.items() if isinstance(x, list)}

    def apply(primals, lengths):
        return jax.nn.dot_product_attention(*primals, **options | lengths)

    primals = [*draw(t=T, k=k, d=8, dtype=np.float32), normal((1, 4, T, T), np.float32)]
    check_fused(apply, primals, lengths, recognised=["bias", *recognised])


@pytest.mark.sampled(2)
@RATES
def test_equinox(rate):
    params, rest = eqx.partition(
        eqx.nn.MultiheadAttention(4, 32, dropout_p=rate, key=KEY), eqx.is_array
    )

    def apply(params, x):
        module, mask = eqx.combine(params, rest), jnp.tril(jnp.ones((T, T), bool))
        return jax.vmap(lambda x, key: module(x, x, x, mask, key=key))(x, jax.random.split(KEY))

    check_fused(apply, params, X, recognised=expected(rate, "causal"))


@pytest.mark.slow
@RATES
def test_keras(rate):
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    layer = keras.layers.MultiHeadAttention(4, 8, dropout=rate, seed=0, flash_attention=False)
    lenient()(layer.build)(X.shape, X.shape)
    state = [variable.value for variable in layer.non_trainable_variables]

    def apply(params, x, real):
        options = {"attention_mask": real[:, None, :], "use_causal_mask": True, "training": True}
        return layer.stateless_call(params, state, x, x, **options)[0]

    params = [variable.value for variable in layer.trainable_variables]
    check_fused(apply, params, X, REAL, recognised=expected(rate, "causal", "mask"))


@pytest.mark.crossed
@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["GPT2", "Bert"])
def test_transformers(name, train):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, f"Flax{name}Model"):
        pytest.skip("needs transformers 4")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
    config = getattr(transformers, f"{name}Config")(
        **sizes, max_position_embeddings=32, intermediate_size=32, initializer_range=0.3
    )
    model = lenient()(getattr(transformers, f"Flax{name}Model"))(config)

    def apply(params, tokens, real):
        return model(tokens, real, params=params, train=train, dropout_rng=KEY).last_hidden_state

    tokens = np.random.default_rng(0).integers(50, size=REAL.shape)
    # Beside dropout, a row without keys needs the keys outside the band.
    recognised = ["mask", "dropout"] if train else ["mask", *["causal"] * (name == "GPT2")]
    check_fused(
        apply, model.params, tokens, np.int32(REAL), sites=2, recognised=recognised, tolerance=1e-3
    )


@pytest.mark.slow
def test_the_example_gives_gpt2_the_same_perplexity_and_text():
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, "FlaxGPT2Model"):
        pytest.skip("needs transformers 4")
    rules = {"JAX_NUMPY_RANK_PROMOTION": "allow", "JAX_NUMPY_DTYPE_PROMOTION": "standard"}
    script = ROOT / "examples/fuse_gpt2.py"
    report = python(script, "--tokens", 6, JAX_PLATFORMS="cpu", **rules).stdout
    assert "12 fused, 0 skipped" in report
    before, after = (line.split(maxsplit=3)[2:] for line in report.splitlines()[-2:])
    assert before[1] == after[1] and 5 < float(before[0]) < 100
    assert float(after[0]) == pytest.approx(float(before[0]), rel=1e-3)
