// Asynchronous products of a warpgroup: 64 rows, by 16 along the shared axis.
//
// Each warp holds 16 rows of the accumulator. Packed in pairs, its registers are in the order in
// which the next product takes its left operand.
#pragma once

#include "ptx/basics.cuh"

// A thread holds entries of two rows. These place entry i among the 16 rows of its warp.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }

// An operand in shared memory. A transposed one has the shared axis as its rows.
template <bool kTransposed>
struct Operand {
  // The descriptor's low word: the address, and the distance between panels, in units of 16 bytes.
  u32 word;

  DEVICE Operand(u32 address, u32 offset, u32 panel_bytes)
      : word(address / 16 + (offset / 16 + (panel_bytes / 16 << 16))) {}

  // The high word says that eight rows take 1024 bytes, under the 128-byte swizzle. Joining the two
  // only here keeps the compiler from holding 64-bit descriptors across a loop, which would spill.
  DEVICE u64 descriptor() const {
    u64 whole;
    asm volatile("mov.b64 %0, {%1, 0x40000040};" : "=l"(whole) : "r"(word));
    return whole;
  }
};

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kStillRunning) : "memory");
}

DEVICE void pin_register(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
DEVICE void pin_register(u32& x) { asm volatile("" : "+r"(x) : : "memory"); }

// Keeps the compiler from moving uses of these registers across a fence or a wait. Otherwise ptxas
// serialises the products, and says so with warning C7510.
template <typename T, int kCount, typename... Others>
DEVICE void pin(T (&registers)[kCount], Others&... others) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_register(registers[i]);
  if constexpr (sizeof...(others) > 0) pin(others...);
}

#define FMHA_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FMHA_16(d, i) FMHA_4(d, i), FMHA_4(d, i + 4), FMHA_4(d, i + 8), FMHA_4(d, i + 12)
#define FMHA_32(d, i) FMHA_16(d, i), FMHA_16(d, i + 16)
#define FMHA_FIRST_32                                                                    \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18," \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
// clang-format off
#define FMHA_FIRST_64 FMHA_FIRST_32                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48," \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FMHA_MMA(add, shape, operands)             \
  "{ .reg .pred add; setp.ne.b32 add, " add ", 0;" \
  "wgmma.mma_async.sync.aligned." shape ".f32." FMHA_ELEMENT "." FMHA_ELEMENT " " operands "; }"
// clang-format on

// d = a b, or d += a b, over 64 columns.
template <bool kTransposeA, bool kTransposeB>
DEVICE void mma(float (&d)[32], Operand<kTransposeA> a, Operand<kTransposeB> b, bool add) {
  asm volatile(FMHA_MMA("%34", "m64n64k16", "{" FMHA_FIRST_32 "}, %32, %33, add, 1, 1, %35, %36")
               : FMHA_32(d, 0)
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}), "n"(int{kTransposeA}),
                 "n"(int{kTransposeB}));
}

// The same with a in four registers.
template <bool kTransposeB>
DEVICE void mma(float (&d)[32], const u32* a, Operand<kTransposeB> b, bool add) {
  asm volatile(
      FMHA_MMA("%37", "m64n64k16", "{" FMHA_FIRST_32 "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38")
      : FMHA_32(d, 0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{add}),
        "n"(int{kTransposeB}));
}

// And over 128 columns.
template <bool kTransposeB>
DEVICE void mma(float (&d)[64], const u32* a, Operand<kTransposeB> b, bool add) {
  asm volatile(FMHA_MMA("%69", "m64n128k16",
                        "{" FMHA_FIRST_64 "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70")
               : FMHA_32(d, 0), FMHA_32(d, 32)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{add}),
                 "n"(int{kTransposeB}));
}
