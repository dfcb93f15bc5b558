"""The extension's reading of graph descriptions, and its plan cache."""

import json
import subprocess

import jax
import jax.numpy as jnp
import pytest

from jax_cudnn_fmha import UnsupportedError
from jax_cudnn_fmha._backends.cudnn.description import describe
from jax_cudnn_fmha._backends.cudnn.problem import Config
from tests.conftest import ON_GPU
from tests.support.jaxprs import shapes
from tests.support.processes import ROOT, compile_cpp

native = pytest.importorskip("jax_cudnn_fmha._native")


def forward_description(**sizes):
    query, key, value = shapes(**sizes)
    b, t, n, _ = query.shape
    outputs = {"o": query, "stats": jax.ShapeDtypeStruct((b, n, t), jnp.float32)}
    return describe("forward", Config(0.125, right=0), {"q": query, "k": key, "v": value}, outputs)


def bias_gradient_description():
    query, key, value = shapes(b=3, k=2)
    bias = jax.ShapeDtypeStruct((1, 4, 128, 128), query.dtype)
    stats = jax.ShapeDtypeStruct((3, 4, 128, 4), jnp.float32)
    inputs = {"q": query, "k": key, "v": value, "do": query, "bias": bias, "row_stats": stats}
    return describe("backward", Config(0.125, bias_parts=(1, 4)), inputs, {"dbias": bias})


def changed(tensor=None, of=forward_description, **changes):
    description = json.loads(of())
    tensors = {x["name"]: x for x in description["inputs"] + description["outputs"]}
    (tensors[tensor] if tensor else description).update(changes)
    return json.dumps(description)


@pytest.fixture
def judge(support_check):
    """Has real cuDNN look at a description: on the GPU, or without a device."""
    if ON_GPU:
        return lambda description: native.plan(description, 0)
    if support_check is None:
        pytest.skip("needs a GPU or --cudnn-wheels")
    return lambda description: support_check(description, 90)


ONE = {"op": "constant", "args": [], "result": "one", "value": 1}
MALFORMED = [
    ("", "not JSON"),
    (forward_description()[:-9], "not JSON"),
    ("[" * 100000, "nested too deeply"),
    ("[]", "must be an object"),
    ("{}", "'version' is missing"),
    (changed(version=3), "version 3 is unknown"),
    (changed(version="1"), "'version'"),
    (changed(**{"pass": "sideways"}), "unknown pass 'sideways'"),
    (changed(scale=None), "'scale' is missing"),
    (changed(left_bound=2**32 + 1), "'left_bound' is out of range"),
    (changed(right_bound=0.5), "'right_bound' is out of range"),
    (changed(colour="red"), "unknown field 'colour'"),
    (changed(fill_gaps=True), "needs ragged outputs"),
    (changed(score_program=[ONE | {"value": "one"}]), "must be a number"),
    (changed(score_program=[ONE | {"value": 2**31, "dtype": "int32"}]), "must fit its dtype"),
    (changed(score_program=[], gradient_program=[]), "needs the backward pass"),
    (changed(soft_cap=50), "need 'pieces'"),
    (changed(pieces=2, page_size=16, soft_cap=0), "'soft_cap' must be positive"),
    (changed(inputs=[]), "'q' is missing"),
    (changed(inputs=[3]), "a tensor must be an object"),
    (changed(score_program=[{"op": "add"}]), "'args' is missing"),
    (changed("q", dtype="int4"), "unknown dtype 'int4'"),
    (changed("q", dims=[1, 4, 128]), "four dims"),
    (changed("q", dims=[1, 0, 128, 64]), "positive"),
    (changed("q", strides=[1, -64, 256, 1]), "negative"),
    (changed("q", strides=[1, 2**62, 2**62, 1]), "too large"),
    (changed("v", name="k"), "'k' appears twice"),
    (changed("v", dims=[1, 4, 64, 64]), "dims of 'v'"),
    (changed("stats", dims=[1, 4, 64, 1]), "dims of 'stats'"),
]


@pytest.mark.parametrize(("description", "cause"), MALFORMED, ids=[c for _, c in MALFORMED])
def test_a_malformed_description_is_refused_by_name(description, cause):
    with pytest.raises(ValueError, match=cause):
        native.plan(description, 0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"outputs": []}, "output 'o' is missing"),
        ({"pass": "backward"}, "input '.*' is missing"),
        ({"score_program": [{"op": "fly", "args": [], "result": "x"}]}, "unknown operation 'fly'"),
        ({"score_program": [{"op": "add", "args": ["score", "y"], "result": "x"}]}, "'y' is miss"),
        (
            {"score_program": [ONE, {"op": "sub", "args": ["one", "score"], "result": "x"}]},
            "first argument",
        ),
        ({"right_bound": -1}, "Right bound"),
        ({"pieces": 2}, "needs 'page_table' or 'page_size'"),
        ({"pieces": 0, "page_size": 16}, "'pieces' is out of range"),
        ({"pieces": 2, "page_size": 0}, "page size that divides 128"),
        ({"pieces": 2, "page_size": 16, "left_bound": 0}, "holds its diagonal"),
        ({"pieces": 2, "page_size": 16, "score_program": []}, "without a 'score_program'"),
        ({"pieces": 2, "page_size": 16, "outputs": []}, "the outputs 'o' and 'stats'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_graph_is_refused_by_name(judge, changes, cause):
    with pytest.raises((ValueError, native.Refusal, UnsupportedError), match=cause):
        judge(changed(**changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pass": "forward"}, "needs a backward pass"),
        ({"score_program": []}, "without a 'score_program'"),
        ({"outputs": []}, "the one output 'dbias'"),
        ({"dropout_rate": 0.5}, "'dropout_mask' and 'dropout_rate'"),
        ({"left_bound": -(2**31)}, "holds its diagonal"),
        ({"tensor": "do", "name": "o"}, "needs 'do'"),
        ({"tensor": "q", "dtype": "float32"}, "needs 16 bits"),
        ({"tensor": "k", "strides": [8, 8, 8, 1]}, "cannot take this 'k'"),
        ({"tensor": "bias", "dtype": "float16"}, "cannot take this 'bias'"),
        ({"tensor": "row_stats", "dims": [3, 4, 128, 1]}, "dims of 'row_stats'"),
        ({"tensor": "dbias", "dims": [4, 4, 128, 128]}, "dims of 'bias' and 'dbias'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_bias_gradient_is_refused_by_name(judge, changes, cause):
    with pytest.raises((ValueError, UnsupportedError), match=cause):
        judge(changed(of=bias_gradient_description, **changes))


def test_the_kernel_for_a_bias_gradient_is_refused_off_hopper(support_check):
    if support_check is None:
        pytest.skip("needs --cudnn-wheels on a machine without a GPU")
    with pytest.raises(UnsupportedError, match="needs a Hopper GPU"):
        support_check(bias_gradient_description(), 100)


def test_stored_version_1_descriptions_keep_loading(judge):
    stored = (ROOT / "tests/data/descriptions-v1.jsonl").read_text().splitlines()
    assert len([judge(description) for description in stored]) == 18


def test_a_sound_description_gets_a_hopper_engine(support_check):
    if support_check is None:
        pytest.skip("needs --cudnn-wheels on a machine without a GPU")
    assert support_check(forward_description(), 90) == {"9.19": 2, "9.27": 9}


def test_the_cache_builds_once_and_drops_the_least_recently_used(tmp_path):
    source = """
#include <cassert>
#include <thread>
#include <vector>
#include "common/lru_cache.h"
int main() {
  fmha::LruCache<int> cache(3);
  auto get = [&](int key) { return cache.GetOrBuild(std::to_string(key), [=] { return key; }); };
  std::vector<std::thread> threads;
  for (int i = 0; i < 8; ++i) threads.emplace_back([&] { assert(*get(-1) == -1); });
  for (auto& thread : threads) thread.join();
  assert(cache.builds() == 1);
  auto held = get(0);
  for (int key = 1; key < 1000; ++key) assert(*get(key) == key && *get(-1) == -1);
  assert(cache.size() == 3 && cache.builds() == 1001 && *held == 0 && held.use_count() == 1);
}
"""
    compile_cpp(source, tmp_path / "cache", "-pthread", f"-I{ROOT / 'ffi'}")
    subprocess.run(tmp_path / "cache", check=True)
