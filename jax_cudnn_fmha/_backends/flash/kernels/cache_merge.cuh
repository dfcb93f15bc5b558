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

extern "C" __global__ void __launch_bounds__(32 * kMergeWarps) flash_merge(const MergeArguments a) {
  const Work& work = a.work;
  const int blocks_per_unit = ceil_div(work.most_rows, kMergeWarps);
  const int block = blockIdx.x / blocks_per_unit, team = block / work.team_size;
  const int row = blockIdx.x % blocks_per_unit * kMergeWarps + threadIdx.x / 32;
  const int followers = work.cuts[team].followers, bundle = work.cuts[team + 1].bundle;
  if (followers == 0 || row >= work.most_rows) return;
  const auto part = [&](int i) -> const PartialRow& {
    return a.results.partial(work, block + i * work.team_size, i == 0, row);
  };
  const Row own(work, work.bundles[bundle], block, row);
  if (!own.exists) return;

  float peak = -infinity();
  for (int i = lane_index(); i <= followers; i += 32) {
    const float lse = part(i).lse, offset = part(i).offset;
    if (lse != -infinity()) peak = fmaxf(peak, offset);
  }
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, bit));

  constexpr int kFours = ceil_div(kValueSize, 128);
  float4 sums[kFours] = {};
  float total = 0;
#pragma unroll 8
  for (int i = 0; i <= followers; ++i) {
    const float lse = part(i).lse, offset = part(i).offset;
    const float weight = lse == -infinity() ? 0 : fast_exp2((offset - peak + lse) * kLog2E);
    total += weight;
#pragma unroll
    for (int j = 0; j < kFours; ++j) {
      const int four = min(32 * j + lane_index(), kValueSize / 4 - 1);
      const float4 x = reinterpret_cast<const float4*>(part(i).out)[four];
      sums[j].x += weight * x.x, sums[j].y += weight * x.y;
      sums[j].z += weight * x.z, sums[j].w += weight * x.w;
    }
  }

  const float factor = total == 0 ? 0 : 1 / total;
  auto* const out = reinterpret_cast<uint2*>(a.results.out + own.in_tokens(work) * a.results.size);
#pragma unroll
  for (int j = 0; j < kFours; ++j) {
    const int four = 32 * j + lane_index();
    if (4 * four >= a.results.size) continue;
    out[four] = {pack(sums[j].x * factor, sums[j].y * factor),
                 pack(sums[j].z * factor, sums[j].w * factor)};
  }
  if (lane_index() != 0) return;
  a.results.lse[own.in_stats(work)] = __logf(total);
  a.results.offset[own.in_stats(work)] = total == 0 ? 0 : peak;
}
