// Merges the results of a unit whose keys were cut among several blocks. A warp takes one row.
#pragma once

#include "cache_rows.cuh"
#include "softmax.cuh"

constexpr int kMergeWarps = 4;

// Attention over some of a row's keys. Each block has two places for `most_rows` of these: for the
// unit that it goes on with, and for the one that it only starts.
struct alignas(16) PartialRow {
  float out[kValueSize];
  float lse, offset;
};

struct Results {
  int size;
  Variant::Element* out;  // [B, T, N, size]
  float *lse, *offset;    // [B, N, T]
  PartialRow* partials;

  DEVICE PartialRow& partial(const Work& work, int block, bool is_start, int row) const {
    return partials[(2 * block + is_start) * work.most_rows + row];
  }
};

struct MergeArguments {
  Work work;
  Results results;
};

using MergeManyArguments = MergeArguments;

// Latency bounds it, so it loads kAtOnce parts before it reads any.
template <int kAtOnce>
DEVICE void merge(const Work& work, const Results& results) {
  constexpr int kFours = ceil_div(kValueSize, 128);
  const int blocks_per_unit = ceil_div(work.most_rows, kMergeWarps);
  const int block = blockIdx.x / blocks_per_unit, team = block / work.team_size;
  const int row = blockIdx.x % blocks_per_unit * kMergeWarps + threadIdx.x / 32;
  const int followers = __ldg(&work.cuts[team].followers),
            index = __ldg(&work.cuts[team + 1].bundle);
  if (followers == 0 || row >= work.most_rows) return;
  const Bundle bundle = work.bundles[index];

  float4 sums[kFours] = {};
  float peak = kLowest, total = 0;
#pragma unroll 1
  for (int first = 0; first <= followers; first += kAtOnce) {
    float4 outs[kAtOnce][kFours] = {};
    float2 stats[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      stats[i] = {-infinity(), 0};
      if (first + i > followers) continue;
      const PartialRow& part =
          results.partial(work, block + (first + i) * work.team_size, first + i == 0, row);
      stats[i] = __ldg(reinterpret_cast<const float2*>(&part.lse));
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        const int four = min(32 * j + lane_index(), kValueSize / 4 - 1);
        outs[i][j] = __ldg(reinterpret_cast<const float4*>(part.out) + four);
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto [lse, offset] = stats[i];
      const float higher = lse == -infinity() ? peak : fmaxf(peak, offset);
      const float decay = fast_exp2((peak - higher) * kLog2E);
      const float weight = lse == -infinity() ? 0 : fast_exp2((offset - higher + lse) * kLog2E);
      peak = higher, total = total * decay + weight;
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        const float4 x = outs[i][j], sum = sums[j];
        sums[j] = {sum.x * decay + weight * x.x, sum.y * decay + weight * x.y,
                   sum.z * decay + weight * x.z, sum.w * decay + weight * x.w};
      }
    }
  }

  // Only now, so that the loads above need not wait. Such a row's parts held anything.
  const Row own(work, bundle, block, row);
  if (!own.exists) return;
  const float factor = total == 0 ? 0 : 1 / total;
  auto* const out = reinterpret_cast<uint2*>(results.out + own.in_tokens(work) * results.size);
#pragma unroll
  for (int j = 0; j < kFours; ++j) {
    const int four = 32 * j + lane_index();
    if (4 * four >= results.size) continue;
    out[four] = {pack(sums[j].x * factor, sums[j].y * factor),
                 pack(sums[j].z * factor, sums[j].w * factor)};
  }
  if (lane_index() != 0) return;
  results.lse[own.in_stats(work)] = __logf(total);
  results.offset[own.in_stats(work)] = total == 0 ? 0 : peak;
}

extern "C" __global__ void __launch_bounds__(32 * kMergeWarps) flash_merge(const MergeArguments a) {
  merge<2>(a.work, a.results);
}

// Its registers leave room for few blocks, so it suits units of few rows.
extern "C" __global__ void __launch_bounds__(32 * kMergeWarps)
    flash_merge_many(const MergeManyArguments a) {
  merge<kValueSize <= 128 ? 18 : 9>(a.work, a.results);
}
