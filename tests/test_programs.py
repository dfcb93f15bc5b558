"""The example and the benchmark, run as a user would."""

import functools
import json
import re
from collections import Counter

import jax
import numpy as np
import pytest

import jax_cudnn_fmha as fmha
from benchmarks import timing, verdicts
from tests.support.processes import QUICK_ON_CPU, ROOT, python
from tests.support.settings import lenient

EXAMPLE = ROOT / "examples/train_gpt.py"


@pytest.mark.slow
def test_the_example_learns_as_it_does_on_stock_attention_and_on_a_mesh(tmp_path):
    def train(*options, devices=1):
        losses = tmp_path / "losses.json"
        options += (
            "--preset",
            "small",
            "--steps",
            20,
            "--losses",
            losses,
            "--data",
            ROOT / "README.md",
        )
        run = python(EXAMPLE, *options, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=devices)
        return run.stdout, json.loads(losses.read_text())

    report, ours = train()
    for expected in ("jax_cudnn_fmha on xla", "tokens/s", "sample:\n# jax_cu"):
        assert expected in report
    assert ours[-1] < 0.7 * ours[0]
    stock_report, stock = train("--attention", "jax")
    np.testing.assert_allclose(ours, stock, rtol=1e-3)
    # Only ours samples from a cache.
    assert report.split("sample:")[1] == stock_report.split("sample:")[1]
    np.testing.assert_allclose(ours, train("--mesh", "2,2,2", devices=8)[1], rtol=1e-3)


@pytest.mark.slow
def test_sharing_a_prompt_trains_as_repeating_it_does():
    script = ROOT / "examples/several_answers.py"
    report = python(script, "--steps", 12, **QUICK_ON_CPU).stdout
    first, last = map(float, re.findall(r"shared: +loss (\S+) -> (\S+),", report)[0])
    assert last < 0.9 * first and float(report.split()[-1]) < 1e-3


@pytest.mark.slow_on_cpu
@lenient()
def test_the_example_samples_the_same_tokens_from_a_cache(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    import gpt
    import sampling

    def on_cudnn(function, *arguments, **options):
        """In float16, where rounding hardly ever changes a token."""
        arrays = [x.astype(np.float16) for x in arguments[:3]]
        return function(*arrays, *arguments[3:], **options, implementation="cudnn").astype("f")

    def causal(query, key, value, _):
        return on_cudnn(fmha.dot_product_attention, query, key, value, is_causal=True)

    model = gpt.Gpt(gpt.Size(2, 2, 32, np.float32), causal)
    arguments = (
        model,
        jax.jit(model.init)(jax.random.key(0), np.zeros((1, 60), int)),
        b"\0def ",
        60,
        0,
    )
    with jax.default_matmul_precision("highest"):
        cached = sampling.with_cache(*arguments, functools.partial(on_cudnn, fmha.paged_attention))
        assert cached == sampling.without_cache(*arguments)
    assert len(cached) == 60 and len(set(cached)) > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "cause"), [("2,2", "three positive"), ("1,3,1", "must divide"), ("2,1,1", "needs 2")]
)
def test_the_example_refuses_an_unusable_mesh(mesh, cause):
    run = python(EXAMPLE, "--mesh", mesh, succeeds=False, JAX_PLATFORMS="cpu")
    assert cause in run.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("abc", "must hold more")])
def test_the_example_refuses_unusable_data(tmp_path, text, cause):
    if text:
        (tmp_path / "data").write_text(text)
    run = python(EXAMPLE, "--data", tmp_path / "data", succeeds=False, JAX_PLATFORMS="cpu")
    assert cause in run.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_benchmark_runs_and_compares(tmp_path):
    options = (
        "--workloads",
        "scanned",
        "band",
        "mask-packed",
        "draft4",
        "paged16-long",
        "--peers",
        "jax-xla",
        "--rounds",
        1,
    )
    python("-m", "benchmarks", *options, "--profile", "--json", tmp_path / "out", **QUICK_ON_CPU)
    rows = json.loads((tmp_path / "out").read_text())
    assert len(rows) == 5
    for results in (row["contenders"] for row in rows.values()):
        assert results["fmha"]["milliseconds"] > 0 and results["fmha"]["implementation"] == "xla"
        assert 0 < results["jax-xla"]["difference"] < verdicts.TOLERANCE


def test_slow_first_calls_do_not_shorten_a_contenders_samples(monkeypatch):
    clock, calls = [0.0], Counter()

    def contender(name, first_calls):
        calls[name] += 1
        clock[0] += 0.002 + first_calls * (calls[name] <= 3)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    times = timing.race({x: functools.partial(contender, x, x / 100) for x in (0, 1)}, rounds=5)
    assert calls[0] == calls[1] and times == pytest.approx({0: 2, 1: 2})


def test_the_time_to_start_a_sample_does_not_shorten_it(monkeypatch):
    clock, samples = [0.0], [0]

    def call():
        clock[0] += 0.0002
        samples[-1] += 1

    def wait(_):
        clock[0] += 0.0005
        samples.append(0)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing.jax, "block_until_ready", wait)
    timing.race({"short": call}, rounds=1)
    assert 36 <= samples[-2] <= 40


@pytest.mark.slow
def test_the_engine_gives_the_tokens_of_uncached_generation():
    report = python(
        ROOT / "examples/serve.py", "--steps", 20, "--requests", 7, **QUICK_ON_CPU
    ).stdout
    assert re.search(r"uncached: (\d{3}) of \1 tokens are the same", report)
    assert "generated tokens/s" in report


@pytest.mark.slow
def test_the_engine_counts_the_tokens_that_an_8_bit_cache_changes():
    options = "--steps", 5, "--requests", 3, "--cache", "float8_e4m3fn"
    report = python(ROOT / "examples/serve.py", *options, **QUICK_ON_CPU).stdout
    same, total = map(int, re.search(r"uncached: (\d+) of (\d+) tokens", report).groups())
    assert "cache:    float8_e4m3fn" in report and same > 0.9 * total
