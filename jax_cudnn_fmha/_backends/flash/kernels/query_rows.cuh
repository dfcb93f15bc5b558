// The kernels before and after the backward one, and the workspace that they share with it.
//
// A block of each takes one tile of queries of one head. Both are bound by memory.
#pragma once

#include "pipeline.cuh"
#include "tile.cuh"

constexpr int kQueries = Variant::kQueries, kHeadSize = Variant::kHeadSize;
static_assert(kQueries == kWarpgroupRows && kHeadSize == 2 * kPanelColumns);

// Both workspaces are [B, N, tiles of queries].
struct RowStats {
  float lse[kQueries];    // In base 2. It is +inf, which leaves no weight, past the last query.
  float delta[kQueries];  // The row's sum of dO * O, less the logsumexp's cotangent.
};

// A consumer warp's share of dQ, 16 rows of a panel, in the order of its registers.
struct WarpSums {
  float4 entries[kPanelColumns / 8][32];
};

struct QuerySums {
  WarpSums warps[kConsumerWarps];
};

// A thread moves 16 bytes of a row at a time.
constexpr int kRowThreads = 32 * kConsumerWarps, kRowParts = kHeadSize / 8;
constexpr int kRowsAtOnce = kRowThreads / kRowParts, kPasses = kQueries / kRowsAtOnce;

// Neighbouring blocks take neighbouring heads, which lie side by side in memory.
struct BlockRows {
  int tokens, heads, tiles;

  DEVICE u32 head() const { return blockIdx.x % heads; }
  DEVICE u32 tile() const { return blockIdx.x / heads % tiles; }
  DEVICE u32 batch() const { return blockIdx.x / heads / tiles; }
  DEVICE u32 in_workspace() const { return (batch() * heads + head()) * tiles + tile(); }

  DEVICE static int row(int pass) { return pass * kRowsAtOnce + threadIdx.x / kRowParts; }
  DEVICE static int part() { return threadIdx.x % kRowParts; }
  DEVICE int token(int pass) const { return tile() * kQueries + row(pass); }
  DEVICE bool exists(int pass) const { return token(pass) < tokens; }

  // In [B, T, N, D], and in [B, N, T].
  DEVICE u64 in_tokens(int pass) const {
    return ((u64{batch()} * tokens + token(pass)) * heads + head()) * kRowParts + part();
  }
  DEVICE u64 in_stats(int pass) const {
    return u64{batch() * heads + head()} * tokens + token(pass);
  }
};

struct PrepareArguments {
  const uint4 *out, *d_out;
  const float *lse, *d_lse;
  RowStats* stats;
  QuerySums* sums;
  BlockRows rows;
  int has_d_lse;
};

DEVICE float dot(u32 first, u32 second) {
  const float2 x = unpack(first), y = unpack(second);
  return x.x * y.x + x.y * y.y;
}

// Writes the rows' statistics, and clears the sums of dQ.
extern "C" __global__ void __launch_bounds__(kRowThreads) flash_prepare(const PrepareArguments a) {
  const BlockRows& rows = a.rows;
  uint4 out[kPasses] = {}, d_out[kPasses] = {};
  float lse[kPasses], d_lse[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    lse[pass] = infinity();
    if (!rows.exists(pass)) continue;
    out[pass] = a.out[rows.in_tokens(pass)];
    d_out[pass] = a.d_out[rows.in_tokens(pass)];
    lse[pass] = a.lse[rows.in_stats(pass)];
    if (a.has_d_lse) d_lse[pass] = a.d_lse[rows.in_stats(pass)];
  }

#pragma unroll
  for (auto& entries : a.sums[rows.in_workspace()].warps[threadIdx.x / 32].entries) {
    entries[lane_index()] = {};
  }

  RowStats& stats = a.stats[rows.in_workspace()];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const uint4 x = out[pass], y = d_out[pass];
    float sum = dot(x.x, y.x) + dot(x.y, y.y) + dot(x.z, y.z) + dot(x.w, y.w);
#pragma unroll
    for (int other = 1; other < kRowParts; other *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, other);
    }
    if (rows.part() != 0) continue;
    const bool has_keys = lse[pass] != -infinity();
    stats.lse[rows.row(pass)] = has_keys ? lse[pass] * kLog2E : infinity();
    stats.delta[rows.row(pass)] = has_keys ? sum - d_lse[pass] : 0;
  }
}

struct FinishArguments {
  const QuerySums* sums;
  uint4* d_query;
  BlockRows rows;
  float scale;
};

// Scales and rounds dQ, and brings it from the order of the registers into rows.
extern "C" __global__ void __launch_bounds__(kRowThreads) flash_finish(const FinishArguments a) {
  // The padding spreads a warp's eight rows over the banks.
  __shared__ __align__(16) u32 pairs[kQueries][kHeadSize / 2 + 4];
  const BlockRows& rows = a.rows;
  const int warp = threadIdx.x / 32, row = warp % 4 * kWarpRows;
  const WarpSums& sums = a.sums[rows.in_workspace()].warps[warp];
#pragma unroll
  for (int i = 0; i < kPanelColumns / 8; ++i) {
    const float4 x = sums.entries[i][lane_index()];
    const int pair = (warp / 4 * kPanelColumns + 8 * i + lane_column()) / 2;
    pairs[row + lane_row(0)][pair] = pack(x.x * a.scale, x.y * a.scale);
    pairs[row + lane_row(1)][pair] = pack(x.z * a.scale, x.w * a.scale);
  }
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const uint4* const parts = reinterpret_cast<const uint4*>(pairs[rows.row(pass)]);
    if (rows.exists(pass)) a.d_query[rows.in_tokens(pass)] = parts[rows.part()];
  }
}
