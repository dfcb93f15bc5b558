"""The handlers at work on a GPU, and the compiled programs around them."""

import contextlib
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._runtime import extension
from tests.backends.cudnn.test_description import changed, forward_description
from tests.support.compare import draw, normal
from tests.support.jaxprs import compiled_step, shapes, training_step

pytestmark = pytest.mark.gpu


def as_bytes(results):
    return [np.asarray(result).tobytes() for result in results]


def test_the_plain_case_is_our_two_calls_and_nothing_else(fused):
    arrays = shapes(b=2, t=8192, n=32, k=8, d=128)
    hlo = compiled_step(arrays, is_causal=True, implementation=fused).as_text()
    targets = re.findall(r'custom_call_target="(\w+)"', hlo)
    assert targets == ["jax_cudnn_fmha_forward", "jax_cudnn_fmha_backward"]
    operations = set(re.findall(r"^ +(?:ROOT )?%\S+ = .*? ([a-z-]+)\(", hlo, re.MULTILINE))
    assert "custom-call" in operations
    assert operations <= {"parameter", "custom-call", "get-tuple-element", "tuple", "bitcast"}, hlo


def on_one_device(kind):
    mesh = jax.make_mesh((1, 1), ("data", "model"), (kind,) * 2)
    return NamedSharding(mesh, P("data", None, "model"))


def scanned(layer):
    return lambda x: jax.lax.scan(lambda x, _: (layer(x), None), x, length=4)[0]


def inside_shard_map(layer):
    mesh, spec = on_one_device(AxisType.Auto).mesh, on_one_device(AxisType.Auto).spec
    return jax.shard_map(scanned(layer), mesh=mesh, in_specs=spec, out_specs=spec)


# A stack of layers, the mesh of its input, and how often its program may hold the forward kernel.
STACKS = {
    "scan": (scanned, None, 1),
    "nested scans": (lambda layer: scanned(scanned(layer)), None, 1),
    "scan of vmap": (lambda layer: scanned(jax.vmap(layer)), None, 1),
    "vmap of scan": (lambda layer: jax.vmap(scanned(layer)), None, 1),
    "scan of checkpoint": (lambda layer: scanned(jax.checkpoint(layer)), None, 2),
    "explicit axes": (scanned, AxisType.Explicit, 1),
    "auto axes": (scanned, AxisType.Auto, 1),
    "shard_map": (inside_shard_map, AxisType.Auto, 1),
}


@pytest.mark.parametrize("name", STACKS)
def test_stacked_layers_run_each_pass_once(fused, name):
    stack, axis_type, forward_calls = STACKS[name]

    def layer(x):
        return x + fmha.dot_product_attention(x, x, x, is_causal=True, implementation=fused)

    sharding = axis_type and on_one_device(axis_type)
    # Long enough that flash's backward pass is one call.
    x = jax.ShapeDtypeStruct((2, 2048, 4, 128), jnp.bfloat16, sharding=sharding)
    step = jax.jit(jax.value_and_grad(lambda x: stack(layer)(x).astype(jnp.float32).sum()))
    with jax.set_mesh(sharding.mesh) if sharding else contextlib.nullcontext():
        hlo = step.lower(x).compile().as_text()
    calls = Counter(re.findall(r'custom_call_target="jax_cudnn_fmha_(\w+)"', hlo))
    assert calls == {"forward": forward_calls, "backward": 1}


def test_equal_layers_share_their_plans():
    def loss(x):
        for _ in range(32):
            x = fmha.dot_product_attention(x, x, x, scale=0.0123, implementation="cudnn")
        return x.astype(jnp.float32).sum()

    before = extension.native.plan_cache_info()[2]
    jax.jit(jax.grad(loss))(draw()[0]).block_until_ready()
    assert extension.native.plan_cache_info()[2] - before == 2


def in_command_buffers(step, arrays, dump):
    """Compiles the step, and makes sure that a command buffer holds each of our calls."""
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(dump)}
    captured = step.lower(arrays, arrays[0]).compile(options)
    [thunks] = (path.read_text() for path in dump.glob("*after_thunk_passes.txt"))
    # The dump indents what a command buffer holds.
    outermost = re.findall(r"^\d+: (\w+)", thunks, re.MULTILINE)
    assert "kCommandBuffer" in outermost, thunks
    assert "kCustomCall" not in outermost, thunks
    return captured


def test_command_buffers_replay_the_calls_on_new_inputs(tmp_path):
    step = training_step(is_causal=True, deterministic_grad=True, implementation="cudnn")
    inputs = [draw(t=256, k=2, seed=seed) for seed in range(4)]
    captured = in_command_buffers(step, inputs[0], tmp_path)
    for arrays in inputs * 2:
        assert as_bytes(captured(arrays, arrays[0])) == as_bytes(step(arrays, arrays[0]))


def assert_same_but_for_dq(actual, expected):
    """Flash sums dQ in the order in which its blocks arrive."""
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        tolerance = {"rtol": 2**-7, "atol": 1e-5} if index == 1 else {"rtol": 0}
        np.testing.assert_allclose(*map(np.float32, pair), **tolerance, equal_nan=False)


def test_command_buffers_replay_flash_on_new_inputs(tmp_path):
    step = training_step(is_causal=True, implementation="flash")
    # More tiles than SMs, so that each replay must reset the counter.
    inputs = [draw(t=1300, n=8, d=128, seed=seed) for seed in range(3)]
    captured = in_command_buffers(step, inputs[0], tmp_path)
    for arrays in inputs * 2:
        assert_same_but_for_dq(captured(arrays, arrays[0]), step(arrays, arrays[0]))


def test_eight_threads_agree_with_one_on_flash():
    def work(index):
        arrays = draw(t=1300 + index // 2, n=8, k=2, d=128, dtype=jnp.float16, seed=index)
        step = training_step(is_causal=True, implementation="flash")
        return [step(arrays, arrays[0]) for _ in range(5)]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    for index, results in enumerate(together):
        for pair in zip(results, work(index), strict=True):
            assert_same_but_for_dq(*pair)


def test_command_buffers_replay_the_bias_gradient_on_new_inputs(tmp_path):
    step = training_step(is_causal=True, implementation="cudnn")
    inputs = [[*draw(t=256, seed=seed), normal((4, 256, 256), seed=seed)] for seed in range(4)]
    inputs = jax.device_put(inputs)
    captured = in_command_buffers(step, inputs[0], tmp_path)
    assert "only_dbias" in captured.as_text()
    for arrays in inputs * 2:
        assert as_bytes(captured(arrays, arrays[0])[-1:]) == as_bytes(step(arrays, arrays[0])[-1:])


def test_eight_threads_agree_with_one():
    def work(index):
        # Pairs of threads race to build the same plan.
        arrays = draw(t=130 + index // 2, k=2, seed=index)
        step = training_step(is_causal=True, deterministic_grad=True, implementation="cudnn")
        return [as_bytes(step(arrays, arrays[0])) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    assert together == [work(index) for index in range(8)]


@pytest.mark.slow
def test_a_thousand_shapes_leave_the_plan_cache_bounded():
    step, arrays = training_step(deterministic_grad=True, implementation="cudnn"), draw()
    before = as_bytes(step(arrays, arrays[0]))
    descriptions = [forward_description(b=batch) for batch in range(1, 1001)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda description: extension.native.plan(description, 0), descriptions))
    size, capacity, builds = extension.native.plan_cache_info()
    assert size == capacity < 1000 <= builds
    # The cache has dropped this program's plans, but the program holds on to them.
    assert as_bytes(step(arrays, arrays[0])) == before
    assert extension.native.plan_cache_info()[2] == builds


@pytest.mark.parametrize(
    ("description", "call", "cause"),
    [
        ("{", {}, "not JSON"),
        (changed(version=7), {}, "version 7 is unknown"),
        (forward_description(), {"target": "backward"}, "of the other pass"),
        (forward_description(), {"inputs": 2}, "not the described ones"),
        (forward_description(), {"target": "with_bounds"}, "two bounds as int32"),
        (forward_description(t=256), {}, "'q' 131072 bytes, but its buffer holds 65536"),
    ],
    ids=["not JSON", "version", "pass", "count", "bounds", "size"],
)
def test_the_handlers_refuse_a_bad_call_and_carry_on(description, call, cause):
    arrays = draw(b=1, t=128)
    results = [shapes()[0], *(jax.ShapeDtypeStruct((size,), "f") for size in (512, 2**16))]
    handler = jax.ffi.ffi_call(extension.CALL_TARGETS[call.get("target", "forward")], results)
    with pytest.raises(Exception, match=f"jax_cudnn_fmha: .*{cause}"):
        jax.block_until_ready(handler(*arrays[: call.get("inputs")], description=description))
    assert np.isfinite(np.float32(fmha.dot_product_attention(*arrays))).all()
