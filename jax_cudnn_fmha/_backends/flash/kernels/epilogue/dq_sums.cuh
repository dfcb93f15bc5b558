// The layout of dQ's float32 sums in global memory, to which key-stationary blocks add.
#pragma once
#include "passes/row_stats.cuh"

constexpr bool kSumsDq = Spec::kSumsDq;

// Eight warps share a tile of dQ. Each has a Share of 16 queries and kShareColumns columns.
constexpr int kSummingWarps = 8, kShareColumns = Spec::kShareColumns;
static_assert(!kSumsDq || (kConsumerWarps == kSummingWarps &&
                           kQueries * kHeadSize <= 2 * kWarpgroupRows * kShareColumns));

struct Share {
  static constexpr int kRowWarps = ceil_div(kQueries + !kQueries, kWarpRows);
  int row, column;

  DEVICE explicit Share(u32 warp)
      : row(warp % kRowWarps * kWarpRows), column(warp / kRowWarps * kShareColumns) {}
};

// One warp's share, in the order of its accumulator registers.
struct WarpSums {
  float4 entries[kShareColumns / 8][32];

  // Portable warps add one register at a time, so their layout keeps a register's lanes together.
  DEVICE float* at(int i) { return reinterpret_cast<float*>(entries) + 32 * i + lane_index(); }

  DEVICE void write(const float (&x)[kShareColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kShareColumns / 8; ++i) {
      entries[i][lane_index()] = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
    }
  }

  DEVICE void read(float (&x)[kShareColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kShareColumns / 8; ++i) {
      const float4 four = kIsPortable
                              ? float4{*at(4 * i), *at(4 * i + 1), *at(4 * i + 2), *at(4 * i + 3)}
                              : entries[i][lane_index()];
      x[4 * i] = four.x, x[4 * i + 1] = four.y, x[4 * i + 2] = four.z, x[4 * i + 3] = four.w;
    }
  }
};

struct QuerySums {
  WarpSums warps[kSummingWarps];

  // One block of flash_prepare zeroes the tile.
  DEVICE void clear() {
#pragma unroll
    for (int first = 0; first < kSummingWarps; first += kQueries / kWarpRows) {
      warps[first + threadIdx.x / 32].write({});
    }
  }
};
