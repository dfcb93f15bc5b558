// The interface of ptx/wgmma.cuh for the portable kernels, built from `ldmatrix` and `mma.sync`.
// Each warp multiplies its own 16 rows, synchronously.
#pragma once

#include "ptx/fragments.cuh"

template <bool kTransposed>
struct Operand {
  // Their sum is the operand's address before the swizzle. The offset is known at compile time.
  u32 address, offset;
  u32 panel_bytes, group_bytes;

  // Loads the 16 x 16 entries from a row and a column on, as a left or a right operand's fragment.
  template <bool kIsLeft>
  DEVICE void load(u32 (&x)[4], u32 row, u32 column) const {
    constexpr bool kGoesDown = kIsLeft != kTransposed;
    const u32 lane = lane_index(), own_row = kGoesDown ? lane % 16 : lane / 16 * 8 + lane % 8;
    const u32 part = kGoesDown ? lane / 16 : lane / 8 % 2;
    const u32 origin = address + (own_row * kRowBytes + part * 16) ^ lane % 8 * 16;
    const u32 step = offset + row * kRowBytes + column / kPanelColumns * panel_bytes +
                     column % kPanelColumns * 2;
    const u32 place = (origin ^ step % kRowBytes) + step / kRowBytes * kRowBytes;
    kTransposed ? load_transposed_matrices(place, x) : load_matrices(place, x);
  }
};

// d = a b, or d += a b, for some strips of 16 rows. Each a is in four registers. Shared memory's
// bandwidth bounds these GEMMs, so the strips share one load of b.
template <int kCount, int kStrips, bool kTransposed>
DEVICE void mma_strips(float* const (&d)[kStrips], const u32* const (&a)[kStrips],
                       Operand<kTransposed> b, bool add) {
#pragma unroll
  for (int j = 0; j < kCount / 8; ++j) {
    u32 x[4];
    b.template load<false>(x, kTransposed ? 0 : 16 * j, kTransposed ? 16 * j : 0);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const u32 *const left = a[i / 2], *const right = x + i % 2 * 2;
      auto& sums = *reinterpret_cast<float (*)[4]>(d[i / 2] + 8 * j + i % 2 * 4);
      if (!add) sums[0] = sums[1] = sums[2] = sums[3] = 0;
      warp_mma(sums, {left[0], left[2]}, {left[1], left[3]}, {right[0], right[1]});
    }
  }
}

template <int kCount, bool kTransposed>
DEVICE void mma(float (&d)[kCount], const u32* a, Operand<kTransposed> b, bool add) {
  mma_strips<kCount, 1>({d}, {a}, b, add);
}

// The MMA whose left operand, a warpgroup's 64 rows, is in shared memory too.
template <int kCount, bool kTransposed>
DEVICE void mma(float (&d)[kCount], Operand<false> a, Operand<kTransposed> b, bool add) {
  u32 own[4];
  a.address += threadIdx.x / 32 % 4 * kWarpRows * kRowBytes;
  a.load<true>(own, 0, 0);
  mma(d, own, b, add);
}

// `mma.sync` is synchronous, so WGMMA's fences and waits have nothing to do.
DEVICE void mma_fence() {}
DEVICE void mma_commit() {}

template <int>
DEVICE void mma_wait() {}

template <typename... Registers>
DEVICE void pin(Registers&...) {}
