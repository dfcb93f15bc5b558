// A matrix of 16-bit elements in shared memory, as TMA and the tensor cores both take it.
#pragma once

#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int kWarpRows = 16, kWarpgroupRows = 64, kPanelColumns = 64;

// It lies in panels of 64 columns. The swizzle permutes the 16-byte parts of each row.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelColumns, kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  char panels[kPanels][kPanelBytes];

  // The map's box must be one panel.
  DEVICE void load(const TensorMap& map, Corner at, Barrier& done) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) tma_load(address(i, 0), map, at, i * kPanelColumns, done);
  }

  // The k-th 16 columns, from a row on.
  DEVICE Operand<false> columns(int k, int row = 0) const {
    return {address(0, row), u32(k / 4 * kPanelBytes + k % 4 * 32), 16};
  }

  // The k-th 16 rows, from a panel on.
  DEVICE Operand<true> rows(int k, int panel = 0) const {
    return {address(panel, 0), u32(k * 16 * kRowBytes), kPanelBytes};
  }

  // As many columns of a warp's 16 rows as fit these registers of a left operand.
  template <int kCount>
  DEVICE void read(int row, u32 (&x)[kCount]) const {
#pragma unroll
    for (int k = 0; k < kCount / 4; ++k) load_matrices(lane_address(row, k), x + 4 * k);
  }

  // Ends with the fence that a product or a bulk store needs.
  DEVICE void write(int row, const u32 (&x)[kColumns / 4]) {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) store_matrices(lane_address(row, k), x + 4 * k);
    fence_async_proxy();
    __syncwarp();
  }

  // Sends a warp's rows through the tile to global memory. `at` is where the tile's first row goes,
  // and the map's box must be a panel's 16 rows.
  DEVICE void store(int row, const u32 (&x)[kColumns / 4], const TensorMap& map, Corner at) {
    write(row, x);
    if (lane_index() != 0) return;
    at.token += row;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) tma_store(address(i, row), map, at, i * kPanelColumns);
    commit_stores();
  }

 private:
  DEVICE u32 address(int panel, int row) const {
    return shared_address(this) + panel * kPanelBytes + row * kRowBytes;
  }

  DEVICE u32 lane_address(int row, int k) const {
    const int lane = lane_index(), part = 2 * (k % 4) + lane / 16;
    return address(k / 4, row + lane % 16) + (part ^ lane % 8) * 16;
  }
};

// Rounds an accumulator into a left operand.
template <int kCount>
DEVICE void pack(u32 (&pairs)[kCount], const float (&x)[2 * kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pairs[i] = pack(x[2 * i], x[2 * i + 1]);
}
