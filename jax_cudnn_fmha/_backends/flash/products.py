"""Writes Hopper's products for kernels/ptx/wgmma.cuh. Their PTX names every register."""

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


def _products(width: int) -> Iterable[str]:
    """d = a b, or d += a b, with a in shared memory and with a in four registers."""
    count = width // 2
    b, transpose_b, *a = (f"%{count + i}" for i in range(1, 7))
    shared = {
        "count": count,
        "width": width,
        "registers": ", ".join(f"%{i}" for i in range(count)),
        "results": ", ".join(f'"+f"(d[{i}])' for i in range(count)),
    }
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


def products(widths: Iterable[int]) -> list[str]:
    return [function for width in sorted(set(widths)) for function in _products(width)]
