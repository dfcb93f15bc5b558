"""A loaded program must not wait for other streams. On several GPUs, that can be a deadlock."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from jax_cudnn_fmha._runtime import extension
from tests.backends.cudnn.test_description import forward_description
from tests.support.compare import draw, normal
from tests.support.jaxprs import training_step
from tests.support.other_stream import OtherStream
from tests.support.processes import python

pytestmark = pytest.mark.gpu

T = 2048
IDS = np.arange(T, dtype=np.int32) // 300
WINDOW = np.tri(T, dtype=bool) & ~np.tri(T, k=-300, dtype=bool)


def training(implementation, *bias, d=128, **arrays):
    step = training_step(is_causal=not arrays, implementation=implementation)
    return lambda xs, arrays: step(xs, xs[0], **arrays), [*draw(t=T, n=16, d=d), *bias], arrays


def decoding():
    attention = functools.partial(fmha.dot_product_attention, implementation="cudnn")
    lengths = {"key_value_seq_lengths": np.int32([T, 700])}
    return lambda xs, arrays: [attention(*xs, **arrays)], draw(t=2, s=T), lengths


CASES = {
    "flash": lambda: training("flash"),
    "flash with ids": lambda: training("flash", d=256, segment_ids=IDS),
    "cudnn": lambda: training("cudnn"),
    "window": lambda: training("cudnn", mask=WINDOW),
    "segments": lambda: training("cudnn", segment_ids=IDS),
    "bias": lambda: training("cudnn", normal((T, T)), d=64),
    "decode": decoding,
}


def loaded(name):
    """The first run of a program's attention, which lies in a branch that its first call skips."""
    function, *arguments = CASES[name]()

    @jax.jit
    def program(go, *arguments):
        def total(*arguments):
            return sum(x.astype(jnp.float32).sum() for x in function(*arguments))

        return jax.lax.cond(go, total, lambda *_: jnp.float32(0), *arguments)

    no, yes, *arguments = jax.device_put([np.False_, np.True_, *arguments])
    program(no, *arguments).block_until_ready()
    return lambda: program(yes, *arguments).block_until_ready()


def waits(name):
    return OtherStream().holds_up(loaded(name))


def waits_after_eviction():
    run, capacity = loaded("cudnn"), extension.native.plan_cache_info()[1]
    descriptions = [forward_description(b=batch) for batch in range(1, capacity + 2)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda description: extension.native.plan(description, 0), descriptions))
    gc.collect()
    return OtherStream().holds_up(run)


def in_a_fresh_process(call):
    """There, no earlier test has loaded the kernels."""
    return python("-c", f"from {__name__} import *; print({call})").stdout.strip()


@pytest.mark.parametrize("name", CASES)
def test_a_first_run_waits_for_no_other_stream(name):
    assert in_a_fresh_process(f"waits({name!r})") == "False"


@pytest.mark.slow
def test_nor_does_a_program_whose_plans_the_cache_has_dropped():
    assert in_a_fresh_process("waits_after_eviction()") == "False"


def test_a_wait_would_show():
    other = OtherStream()
    assert other.holds_up(lambda: other.call("cuCtxSynchronize"), patience=1)
