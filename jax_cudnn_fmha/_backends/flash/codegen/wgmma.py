"""Writes Hopper's MMAs for kernels/ptx/wgmma.cuh. Their PTX names every register."""

from collections.abc import Iterable

_FUNCTION = """\
template <{flags}>
DEVICE void mma(float (&d)[{count}], {left} a, Operand<kTransposeB> b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k16.f32." FMHA_ELEMENT "." FMHA_ELEMENT
               " {{{registers}}}, {operands}; }}"
               : {results}
               : "r"(int{{add}}), "l"(b.descriptor()), "n"(int{{kTransposeB}}), {inputs});
}}"""

_IN_E4M3 = """\
DEVICE void mma_e4m3(float (&d)[{count}], const u32* a, Operand<false> b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3"
               " {{{registers}}}, {operands}; }}"
               : {results}
               : "r"(int{{add}}), "l"(b.descriptor()), {inputs});
}}"""


def _accumulator(width: int) -> dict[str, object]:
    count = width // 2
    return {
        "count": count,
        "width": width,
        "registers": ", ".join(f"%{i}" for i in range(count)),
        "results": ", ".join(f'"+f"(d[{i}])' for i in range(count)),
    }


def mma_in_e4m3(width: int) -> str:
    """The e4m3 MMA, with A in four registers. It has k = 32."""
    b, *a = (f"%{width // 2 + i}" for i in range(1, 6))
    return _IN_E4M3.format(
        operands=f"{{{', '.join(a)}}}, {b}, add, 1, 1",
        inputs=", ".join(f'"r"(a[{i}])' for i in range(4)),
        **_accumulator(width),
    )


def _mmas(width: int) -> Iterable[str]:
    """d = a b, or d += a b, with a in shared memory and with a in four registers."""
    b, transpose_b, *a = (f"%{width // 2 + i}" for i in range(1, 7))
    shared = _accumulator(width)
    yield _FUNCTION.format(
        flags="bool kTransposeA, bool kTransposeB",
        left="Operand<kTransposeA>",
        operands=f"{a[0]}, {b}, add, 1, 1, {a[1]}, {transpose_b}",
        inputs='"l"(a.descriptor()), "n"(int{kTransposeA})',
        **shared,
    )
    yield _FUNCTION.format(
        flags="bool kTransposeB",
        left="const u32*",
        operands=f"{{{', '.join(a)}}}, {b}, add, 1, 1, {transpose_b}",
        inputs=", ".join(f'"r"(a[{i}])' for i in range(4)),
        **shared,
    )


def mmas(widths: Iterable[int]) -> list[str]:
    return [function for width in sorted(set(widths)) for function in _mmas(width)]
