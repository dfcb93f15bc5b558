"""NVRTC, and the cache of its results."""

import pytest

from jax_cudnn_fmha import UnsupportedError
from jax_cudnn_fmha._runtime import extension, kernel_cache, nvrtc
from tests.support.processes import ROOT, python

SPIN = nvrtc.Program('#include "spin.cuh"', ROOT / "tests/support")


@pytest.fixture
def compiles(compiler, monkeypatch, tmp_path):
    """Whether a new process would run the compiler for a program."""
    real, expected = nvrtc.compile_with_log, nvrtc.compile_with_log(SPIN, compiler)[0]
    monkeypatch.setenv("JAX_CUDNN_FMHA_CACHE", str(tmp_path / "cache"))

    def compiles(program=SPIN, gpu=compiler):
        calls = []
        monkeypatch.setattr(nvrtc, "compile_with_log", lambda *x: calls.append(x) or real(*x))
        nvrtc._headers.cache_clear()
        cubin = nvrtc.cubin.__wrapped__(program, gpu)
        assert cubin == expected or (program, gpu) != (SPIN, compiler)
        return bool(calls)

    return compiles


def test_a_program_is_compiled_once(compiles):
    assert [compiles(), compiles()] == [True, False]
    assert len([*kernel_cache.folder().iterdir()]) == 1


def test_sources_options_and_the_compiler_all_count(compiles, compiler, monkeypatch, tmp_path):
    header, copy = tmp_path / "spin.cuh", SPIN._replace(folder=tmp_path)
    header.write_text((SPIN.folder / header.name).read_text())
    assert compiles() and not compiles(copy)
    header.write_text(header.read_text() + "// A comment.")
    assert compiles(copy)
    assert compiles(SPIN._replace(source=SPIN.source + "\n"))
    assert compiles(gpu=compiler._replace(sm=80))
    monkeypatch.setattr(nvrtc, "version", lambda _: (99, 0))
    assert compiles()


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda x: x[:-9], lambda x: x[:-1] + bytes([x[-1] ^ 1])],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(compiles, damage):
    compiles()
    [entry] = kernel_cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_folder_that_cannot_be_made_only_costs_a_compile(compiles):
    kernel_cache.folder().write_text("a file")
    assert [compiles(), compiles()] == [True, True]


def test_a_full_disk_leaves_nothing_behind(compiles, monkeypatch):
    def write_half(path, data):
        with open(path, "wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", write_half)
    assert compiles()
    assert not [*kernel_cache.folder().iterdir()]


def test_the_cache_lies_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_CUDNN_FMHA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "chosen"))
    assert kernel_cache.folder() == tmp_path / "chosen/jax_cudnn_fmha"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert kernel_cache.folder() == tmp_path / ".cache/jax_cudnn_fmha"


def test_a_failed_compile_shows_its_log(compiler):
    with pytest.raises(RuntimeError, match=r'(?s)NVRTC cannot compile.*"nonsense" is undefined'):
        nvrtc.cubin(SPIN._replace(source="nonsense x;"), compiler)


def test_an_unknown_gpu_is_refused_in_nvrtcs_words(compiler):
    with pytest.raises(UnsupportedError, match=r"^NVRTC \S+ cannot compile for SM990 \(nvrtc: err"):
        nvrtc.require(compiler._replace(sm=990))


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("nvrtc: error: failed to open libnvrtc-builtins.so.13.0.", "lacks its builtins library"),
        ("", "does not work"),
    ],
    ids=["no builtins", "no log"],
)
def test_a_broken_installation_is_not_blamed_on_the_gpu(compiler, monkeypatch, log, cause):
    def fail(*_):
        raise RuntimeError(f"NVRTC cannot compile a kernel (NVRTC_ERROR_INTERNAL_ERROR):\n{log}")

    monkeypatch.setattr(extension.native, "compile", fail)
    monkeypatch.setattr(nvrtc, "_failure", nvrtc._failure.__wrapped__)
    with pytest.raises(UnsupportedError, match=rf"^NVRTC \S+ {cause} ") as refusal:
        nvrtc.require(compiler)
    assert (log or "NVRTC_ERROR_INTERNAL_ERROR") in str(refusal.value)
    assert "SM" not in str(refusal.value)


@pytest.mark.gpu
def test_a_second_process_compiles_nothing(tmp_path):
    code = """
from jax_cudnn_fmha._runtime import nvrtc
from tests.support.compare import check, draw
real, calls = nvrtc.compile_with_log, []
nvrtc.compile_with_log = lambda *x: calls.append(x) or real(*x)
check(*draw(t=1024, n=1, d=128), implementation="flash")
check(*draw(b=1, t=2048, n=2, k=1, d=128), is_causal=True, implementation="flash")
print(len(calls))
"""
    runs = [python("-c", code, JAX_CUDNN_FMHA_CACHE=tmp_path) for _ in range(2)]
    assert [run.stdout.strip() for run in runs] == ["2", "0"]


@pytest.mark.gpu
def test_child_processes_inherit_nothing_from_the_extension():
    code = """
import subprocess, jax
from tests.support.compare import check, draw
jax.devices()
before = subprocess.check_output("/usr/bin/env")
check(*draw(), implementation="cudnn")
assert subprocess.check_output("/usr/bin/env") == before
"""
    python("-c", code)
