"""`python -m jax_cudnn_fmha --verify` must find what is wrong, and only that."""

import re

import jax
import numpy as np
import pytest

from jax_cudnn_fmha import __main__ as command
from jax_cudnn_fmha._backends.cudnn import library
from jax_cudnn_fmha._runtime import nvrtc
from jax_cudnn_fmha._verify import checks, devices
from jax_cudnn_fmha._verify.cases import all_cases, tokens
from tests.conftest import IS_PORTABLE, ON_GPU, REAL_FIND, finding
from tests.support import double

CASES = {case.name: case._replace(primals=tokens(40, 40)) for case in all_cases()}


@pytest.fixture
def verify(monkeypatch, capsys):
    """Gives the exit status and the report, for some cases on one device."""

    def run(*names):
        monkeypatch.setattr(command, "all_cases", lambda: [CASES[name] for name in names])
        monkeypatch.setattr(command, "_report_cudnn", lambda: True)
        monkeypatch.setattr(jax, "local_device_count", lambda: 1)
        return command.main(["--verify"]), capsys.readouterr().out

    return run


def with_results(change):
    """The cuDNN at hand, but for what happens to the results of its backward pass."""
    right = library.find("cuda")

    def run(handler, *arguments):
        results = right.run(handler, *arguments)
        return change(results) if handler == "backward" else results

    return finding(lambda _: right._replace(run=run))


def test_right_kernels_pass(verify):
    status, report = verify("plain", "dropout_rng")
    assert status == 0 and "All agree." in report
    assert re.search(r"\| plain .*\| \d\.\de-03 +\|\n", report)


@pytest.mark.parametrize("entry", [3, np.nan])
def test_one_wrong_entry_of_a_gradient_fails(verify, entry):
    with with_results(lambda x: [x[0].at[0, 7, 1, 5].set(entry), *x[1:]]):
        status, report = verify("plain")
    assert status == 1 and "WRONG" in report and "plain, cudnn: the error is" in report


def test_two_dropout_masks_fail(verify):
    with with_results(lambda x: [*x[:2], x[2][:, ::-1]]):
        assert verify("dropout_rng")[0] == 1


@pytest.mark.skipif(ON_GPU, reason="a failed launch would spoil the process")
def test_an_error_is_reported_and_the_rest_runs(verify, monkeypatch):
    monkeypatch.setattr(double, "_interpret", lambda *_: 1 / 0)
    status, report = verify("plain", "accurate_grad")
    assert status == 1 and "ERROR" in report and "| accurate_grad" in report


@pytest.mark.gpu
def test_a_fault_in_the_portable_kernels_fails_their_column_alone(verify, monkeypatch):
    headers, line = nvrtc._headers, "if (!is_full) hide(scores, view.kept(pipe_index, step));"

    def with_fault(folder):
        sources = headers(folder)
        assert line in sources["sm80/attention.cuh"]
        return sources | {"sm80/attention.cuh": sources["sm80/attention.cuh"].replace(line, "")}

    monkeypatch.setattr(nvrtc, "_headers", with_fault)
    monkeypatch.setattr(nvrtc, "cubin", nvrtc.cubin.__wrapped__)
    status, report = verify("ALiBi")
    assert status == 1 and "FAILED in 1 place" in report
    assert f"ALiBi, {'flash' if IS_PORTABLE else 'portable'}: the error is" in report


@pytest.mark.slow
@pytest.mark.parametrize("name", devices.STEPS)
def test_several_devices(name):
    found = jax.devices("cpu")[:2]
    with finding(REAL_FIND), jax.default_device(found[0]):
        assert 0 < devices.error_of(name, found) < checks.tolerance(devices.plain_case(found))
