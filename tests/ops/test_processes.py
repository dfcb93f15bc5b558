"""Stored programs in another process, fused if there is a GPU, and meshes across two."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.conftest import ON_GPU
from tests.support.processes import python


@pytest.fixture(params=["flash", "cudnn"] if ON_GPU else ["xla"])
def _each_implementation(request, monkeypatch):
    monkeypatch.setenv("KERNELS", request.param)


PRELUDE = """
import os, sys, pathlib, jax, numpy as np, jax_cudnn_fmha as fmha
from tests.support.compare import draw
from tests.support.jaxprs import training_step
# With one tile of keys, flash's sums too have only one order.
folder, arrays = pathlib.Path(sys.argv[1]), draw(t=200, s=100, k=2, d=128)
kernels = os.environ["KERNELS"]
step = training_step(is_causal=True, deterministic_grad=kernels == "cudnn", implementation=kernels)
def save(name, results):
    np.save(folder / name, np.concatenate([np.float32(x).ravel() for x in results]))
"""


def assert_same(folder):
    first = np.load(folder / "first.npy")
    assert np.isfinite(first).all() and first.any()
    np.testing.assert_array_equal(np.load(folder / "second.npy"), first)


@pytest.mark.usefixtures("_each_implementation")
def test_a_second_process_hits_the_compilation_cache(tmp_path):
    code = """
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
save(sys.argv[2], step(arrays, arrays[0]))
print(sum("cache_hits" in e for e in events), sum("cache_misses" in e for e in events))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    runs = [python("-c", PRELUDE + code, tmp_path, name, **cache) for name in ("first", "second")]
    assert [run.stdout.split() for run in runs] == [["0", "1"], ["1", "0"]]
    assert_same(tmp_path)


@pytest.mark.usefixtures("_each_implementation")
def test_an_exported_program_runs_in_a_fresh_process(tmp_path):
    export = """
targets = "jax_cudnn_fmha_forward", "jax_cudnn_fmha_backward"
exported = jax.export.export(step, disabled_checks=fmha.EXPORT_CHECKS)(arrays, arrays[0])
(folder / "program").write_bytes(exported.serialize())
save("first", step(arrays, arrays[0]))
print(all(target in exported.mlir_module() for target in targets))
"""
    load = """
exported = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
save("second", exported.call(arrays, arrays[0]))
"""
    assert python("-c", PRELUDE + export, tmp_path).stdout.strip() == str(ON_GPU)
    python("-c", PRELUDE + load, tmp_path)
    assert_same(tmp_path)


SHARDED = """
import sys, jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
import jax_cudnn_fmha as fmha
from tests.support.compare import draw
arrays, spec = draw(t=32, k=2, d=8, dtype="f"), P("data", None, "model")
"""


@pytest.mark.slow
@pytest.mark.parametrize("setting", [False, True])
def test_sharded_programs_hit_the_cache_and_auto_axes_need_a_setting(tmp_path, setting):
    code = """
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
kinds = AxisType.Explicit, AxisType.Manual, AxisType.Auto, AxisType.Auto
for kind, scale in zip(kinds, (1, 1, 1, float(sys.argv[1]))):
    manual = kind == AxisType.Manual
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto if manual else kind,) * 2)
    attention = lambda *xs: fmha.dot_product_attention(*xs, scale=scale)
    if manual:
        attention = jax.shard_map(attention, mesh=mesh, in_specs=spec, out_specs=spec)
    jax.jit(attention).lower(*jax.device_put(arrays, NamedSharding(mesh, spec))).compile()
    print(sum("cache_hits" in event for event in events))
    events.clear()
"""
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": 4,
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": setting,
    }
    first, second = (python("-c", SHARDED + code, n, **environment).stdout.split() for n in (2, 3))
    assert first == ["0"] * 4
    # The last program differs from a cached one only in its scale.
    assert second == ["1", "1", "1" if setting else "0", "0"]


@pytest.mark.slow
def test_a_mesh_that_spans_two_processes():
    code = """
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
sequence = P(None, ("data", "model"))
plain = lambda *xs: fmha.dot_product_attention(*xs, is_causal=True)
ring = lambda *xs: fmha.context_parallel_attention(*xs, axis_name=sequence[1], is_causal=True)
ring = jax.shard_map(ring, mesh=mesh, in_specs=sequence, out_specs=sequence)

def step(attention):
    def both_passes(*xs):
        out, pull_back = jax.vjp(attention, *xs)
        return out, *pull_back(out)
    return jax.jit(both_passes)

stock = lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True)
expected, compared = jax.device_get(step(stock)(*arrays)), 0
for attention, layout in (plain, spec), (ring, sequence):
    layout = NamedSharding(mesh, layout)
    inputs = [jax.make_array_from_callback(x.shape, layout, x.__getitem__) for x in arrays]
    compiled = step(attention).lower(*inputs).compile()
    assert "all-gather" not in compiled.as_text()
    for actual, wanted in zip(compiled(*inputs), expected, strict=True):
        for shard in actual.addressable_shards:
            np.testing.assert_allclose(shard.data, wanted[shard.index], atol=1e-4)
            compared += 1
print("compared", compared, "of", jax.device_count())
"""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())

    def process(index):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 2, "no_proxy": "127.0.0.1"}
        return python("-c", SHARDED + code, address, index, **settings).stdout

    with ThreadPoolExecutor(2) as pool:
        assert all("compared 16 of 4" in report for report in pool.map(process, range(2)))
