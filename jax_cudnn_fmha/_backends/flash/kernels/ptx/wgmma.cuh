// WGMMA, Hopper's asynchronous MMA by a warpgroup: 64 rows, by 16 along the contracted axis.
#pragma once

#include "ptx/fragments.cuh"

// An MMA operand in shared memory. A transposed one has the contracted axis as its rows.
template <bool kTransposed>
struct Operand {
  // Their sum is the matrix descriptor's low word: the address, and the distance between panels,
  // in units of 16 bytes.
  u32 base, constant;
  // The descriptor's high word: the distance between groups of 8 rows, and the 128-byte swizzle.
  u32 high;

  DEVICE Operand(u32 address, u32 offset, u32 panel_bytes, u32 group_bytes)
      : base(address / 16),
        constant(offset / 16 + (panel_bytes / 16 << 16)),
        high(group_bytes / 16 | 1 << 30) {}

  // Joining the parts only here keeps the compiler from holding every descriptor of a loop in
  // registers.
  DEVICE u64 descriptor() const {
    u64 whole;
    asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
                 : "=l"(whole)
                 : "r"(base), "r"(constant), "r"(high));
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
// serialises the MMAs, and says so with warning C7510.
template <typename T, int kCount, typename... Others>
DEVICE void pin(T (&registers)[kCount], Others&... others) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_register(registers[i]);
  if constexpr (sizeof...(others) > 0) pin(others...);
}

// The instruction itself, `mma(d, a, b, add)`, lists each register of d. So codegen/wgmma.py writes
// it for the widths that a kernel needs.
