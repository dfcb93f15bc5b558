"""Stored programs run in another process: through cuDNN on a GPU, and blockwise elsewhere."""

import numpy as np

from tests.conftest import ON_GPU
from tests.support.processes import python

PRELUDE = f"""
import sys, pathlib, jax, numpy as np
from tests.support.compare import draw
from tests.support.jaxprs import training_step
folder, arrays = pathlib.Path(sys.argv[1]), draw(t=200, k=2)
step = training_step(
    is_causal=True, deterministic_grad=True, implementation={"cudnn" if ON_GPU else "xla"!r}
)
def save(name, results):
    np.save(folder / name, np.concatenate([np.float32(x).ravel() for x in results]))
"""


def assert_same(folder):
    first = np.load(folder / "first.npy")
    assert np.isfinite(first).all() and first.any()
    np.testing.assert_array_equal(np.load(folder / "second.npy"), first)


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


def test_an_exported_program_runs_in_a_fresh_process(tmp_path):
    export = """
targets = "jax_cudnn_fmha_forward", "jax_cudnn_fmha_backward"
checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
exported = jax.export.export(step, disabled_checks=checks)(arrays, arrays[0])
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
