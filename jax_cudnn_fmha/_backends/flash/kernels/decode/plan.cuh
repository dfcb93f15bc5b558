// The plan kernel: it lays out the work tiles and splits of decode/work.cuh from the run-time
// lengths. One block does it all.
#pragma once
#include "decode/work.cuh"
#include "ptx/basics.cuh"
#include "scheduler/band.cuh"

constexpr int kPlanThreads = 256;
// What it costs to start and end a work tile, in steps.
constexpr int kOverheadSteps = 1;

struct PlanArguments {
  const Band* bands;  // [sequences]
  // `first_tokens` is null without ragged (varlen) queries, and `tile_counts` without a mask.
  const int *first_tokens, *tile_counts;
  WorkTile* work_tiles;
  Split* splits;                   // [split_count + 1]
  u64 *first_work_tiles, *places;  // Prefix sums: by sequence, and of steps by work tile.
  int sequences, tokens, key_heads, group;
  int split_count, blocks_per_split, tile_rows, tile_columns;
  int merge_steps;  // What a merge costs, in steps.
  // Whether a row may see any key from the band's first on, as in a tree of draft tokens.
  int is_draft;
};

// Writes the exclusive prefix sums of `value(i)`, and returns the total.
template <typename Value>
DEVICE u64 prefix_sums(u64* sums, int count, Value value) {
  __shared__ u64 of_warps[kPlanThreads / 32];
  u64 total = 0;
  for (int i = threadIdx.x; i - int(threadIdx.x) < count; i += kPlanThreads) {
    const u64 own = i < count ? value(i) : 0;
    u64 sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u64 before = __shfl_up_sync(kWholeWarp, sum, distance);
      if (lane_index() >= distance) sum += before;
    }
    if (lane_index() == 31) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    sum += total - own;
#pragma unroll
    for (int warp = 0; warp < kPlanThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) sum += of_warps[warp];
      total += of_warps[warp];
    }
    if (i < count) sums[i] = sum;
    __syncthreads();
  }
  return total;
}

DEVICE int tokens_of(const PlanArguments& a, int sequence) {
  return a.first_tokens ? a.bands[sequence].rows : a.tokens;
}

DEVICE int row_tiles_of(const PlanArguments& a, int sequence) {
  return (u32(tokens_of(a, sequence)) * a.group + a.tile_rows - 1) / a.tile_rows;
}

DEVICE int work_tiles_of(const PlanArguments& a, int sequence) {
  return row_tiles_of(a, sequence) * a.key_heads / a.blocks_per_split;
}

DEVICE int sequence_of(const PlanArguments& a, int work_tile) {
  if (!a.first_tokens) return work_tile / work_tiles_of(a, 0);
  int low = 0;
  for (int high = a.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (a.first_work_tiles[middle] <= work_tile ? low : high) = middle;
  }
  return low;
}

DEVICE WorkTile work_tile_at(const PlanArguments& a, int index) {
  const int sequence = sequence_of(a, index), row_tiles = row_tiles_of(a, sequence);
  const int own =
      index - (a.first_tokens ? a.first_work_tiles[sequence] : sequence * work_tiles_of(a, 0));
  const Band band = a.bands[sequence];
  const int first_token = a.first_tokens ? a.first_tokens[sequence] : 0;
  WorkTile work_tile = {
      band, sequence, first_token, tokens_of(a, sequence), own * a.blocks_per_split, row_tiles};

  // The work tile's tiles of rows. If it goes on to the next key head, it counts as having all.
  int first = work_tile.first_packed_tile % row_tiles, end = first + a.blocks_per_split;
  if (end > row_tiles) first = 0, end = row_tiles;
  const int top = u32(first) * a.tile_rows / a.group;
  const int bottom = min(int((u32(end) * a.tile_rows - 1) / a.group), band.rows - 1);
  const int first_key = max((a.is_draft ? 0 : top) + band.low, 0);
  const int last_key = min(bottom + band.high, band.columns - 1);
  if (top > bottom || first_key > last_key) return work_tile;
  work_tile.first_tile = a.tile_counts ? 0 : first_key / a.tile_columns;
  work_tile.steps = a.tile_counts ? a.tile_counts[sequence]
                                  : last_key / a.tile_columns + 1 - work_tile.first_tile;
  return work_tile;
}

extern "C" __global__ void __launch_bounds__(kPlanThreads) flash_plan(const PlanArguments a) {
  const auto of_sequence = [&](int i) { return work_tiles_of(a, i); };
  const int count = a.first_tokens ? prefix_sums(a.first_work_tiles, a.sequences, of_sequence)
                                   : a.sequences * work_tiles_of(a, 0);
  for (int split = threadIdx.x; split <= a.split_count; split += kPlanThreads)
    a.splits[split] = {count};
  const u64 length = prefix_sums(a.places, count, [&](int i) {
    return kOverheadSteps + (a.work_tiles[i] = work_tile_at(a, i)).steps;
  });
  // The steps of a split. It exceeds the overhead, so that no two splits start at the same step.
  const u64 part = max((length + a.split_count - 1) / a.split_count, u64{kOverheadSteps + 1});

  // If each work tile can have a split to itself, slightly uneven work may cost less than a merge.
  const int own = threadIdx.x;
  const bool is_long =
      own < count && kOverheadSteps + a.work_tiles[own].steps > part + a.merge_steps;
  if (!__syncthreads_or(is_long) && count <= min(a.split_count, kPlanThreads)) {
    if (own < count) a.splits[own].work_tile = own;
    return;
  }
  for (int i = threadIdx.x; i < count; i += kPlanThreads) {
    const u64 first_step = a.places[i] + kOverheadSteps, end = first_step + a.work_tiles[i].steps;
    int split = (a.places[i] + part - 1) / part, later_splits = 0;
    for (; split * part < end; ++split) {
      const int step = max(split * part, first_step) - first_step;
      a.splits[split].work_tile = i, a.splits[split].step = step;
      later_splits += step > 0;
    }
    if (later_splits > 0) a.splits[split - later_splits - 1].later_splits = later_splits;
  }
}
