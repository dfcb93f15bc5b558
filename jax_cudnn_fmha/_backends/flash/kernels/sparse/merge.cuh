// The kernel after the sparse forward one: it merges each row's partial results, in a fixed order.
//
// A warp takes 16 rows of one list's chunk, in the layout of an accumulator. Memory bounds it.
#pragma once
#include "common/softmax.cuh"
#include "epilogue/store.cuh"
#include "sparse/partials.cuh"
#include "sparse/runs.cuh"

struct SparseMergeArguments {
  Partials partials;
  const int* indices;  // [B, T, G, kChosen]
  TokenView<u16> out;
  Remainders remainders;
  float *lse, *offset;  // [B, N, T]
  // A section is one chunk of queries with one set of packed heads: [B, N / kPackedHeads, chunks].
  int first_section, chunks, chunk_tokens, groups;
  int section_blocks;  // The thread blocks for each.
};

constexpr int kMergingWarps = 4;

// One of a thread's two rows.
class MergedRow {
 public:
  Corner at;  // A row that does not exist lies past the last token.
  float row_max = kLowest, total = 0;

  DEVICE MergedRow(const SparseMergeArguments& a, int half) : partials_(a.partials) {
    const u32 own = blockIdx.x / a.section_blocks, section = a.first_section + own;
    const u32 warp = blockIdx.x % a.section_blocks * kMergingWarps + threadIdx.x / 32;
    const u32 row = warp * kWarpRows + lane_row(half), token = row / kPackedHeads;
    const u32 head = section / a.chunks * kPackedHeads + row % kPackedHeads;
    at = {int(head / a.out.heads), int(section % a.chunks * a.chunk_tokens + token),
          int(head % a.out.heads)};
    if (token >= a.chunk_tokens) at.token = a.out.tokens;
    const u64 query = u64(at.batch) * a.out.tokens + at.token;
    const int group = at.head / (a.out.heads / a.groups);
    indices_ = at.token < a.out.tokens ? a.indices + (query * a.groups + group) * kChosen : nullptr;
    first_ = (own * a.chunk_tokens + token) * kChosen * kPackedHeads + row % kPackedHeads;
#pragma unroll 4
    for (int slot = lane_index() % 4; slot < kChosen; slot += 4) {
      const float2 stats = stats_of(slot);
      if (stats.y != 0) row_max = fmaxf(row_max, stats.x);
    }
    row_max = quad_max(row_max);
  }

  // The sum of P in a slot's block, beside the row's largest logit.
  DEVICE float weight(int slot) const {
    const float2 stats = stats_of(slot);
    return stats.y == 0 ? 0 : stats.y * fast_exp2((stats.x - row_max) * kLog2E);
  }

  DEVICE PartialWords load(int slot, float weight) const {
    return partials_.load(first_ + slot * kPackedHeads, weight != 0);
  }

 private:
  // Nothing has written the slot of an entry that names no block.
  DEVICE float2 stats_of(int slot) const {
    const bool is_chosen = indices_ && __ldg(indices_ + slot) >= 0;
    return is_chosen ? __ldg(partials_.stats + first_ + slot * kPackedHeads) : float2{};
  }

  const Partials& partials_;
  const int* indices_;
  u32 first_;
};

extern "C" __global__ void __launch_bounds__(32 * kMergingWarps)
    flash_sparse_merge(const __grid_constant__ SparseMergeArguments a) {
  MergedRow rows[] = {{a, 0}, {a, 1}};
  float out[kValueSize / 2] = {};
#pragma unroll 1
  for (int slot = 0; slot < kChosen; ++slot) {
    const float weights[] = {rows[0].weight(slot), rows[1].weight(slot)};
    const PartialWords words[] = {rows[0].load(slot, weights[0]), rows[1].load(slot, weights[1])};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      words[half].add_to(out, half, weights[half]);
      rows[half].total += weights[half];
    }
  }
  RowFactors factors;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const MergedRow& row = rows[half];
    factors.values[half] = 1 / row.total, factors.is_live[half] = row.total != 0;
    if (lane_column() != 0 || row.at.token >= a.out.tokens) continue;
    const u64 place = u64(row.at.batch * a.out.heads + row.at.head) * a.out.tokens + row.at.token;
    a.lse[place] = __logf(row.total), a.offset[place] = row.total == 0 ? 0 : row.row_max;
  }
  const auto corner_of = [&](int row) { return row < 8 ? rows[0].at : rows[1].at; };
  store_rows(out, factors, a.out, corner_of);
  if (kKeepsRemainder) a.remainders.store(out, factors, corner_of, 0);
}
