// Asynchronous products of a warpgroup: 64 rows, by 16 along the shared axis.
#pragma once

#include "ptx/fragments.cuh"

// An operand in shared memory. A transposed one has the shared axis as its rows.
template <bool kTransposed>
struct Operand {
  // They add up to the descriptor's low word: the address, and the distance between panels, in
  // units of 16 bytes.
  u32 base, constant;
  // The distance from eight rows to the next, and the 128-byte swizzle.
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
// serialises the products, and says so with warning C7510.
template <typename T, int kCount, typename... Others>
DEVICE void pin(T (&registers)[kCount], Others&... others) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_register(registers[i]);
  if constexpr (sizeof...(others) > 0) pin(others...);
}

// The products themselves, `mma(d, a, b, add)`, list each register of d. So products.py writes them
// for the widths that a variant needs.
