// The loader that gathers a tile of queries, in the first four warps of a block.
//
// On Hopper, TMA brings boxes of a query's packed heads if those fill whole groups of eight rows.
// Otherwise the threads copy single rows with `cp.async`.
#pragma once
#include "sparse/runs.cuh"

// Each warp takes kGatheredRows rows of a tile at a time.
constexpr int kGatheringWarps = 4;
constexpr int kGatheredRows = kTileQueries < 64 ? kTileQueries / kGatheringWarps : 16;
constexpr int kGatheringRounds = kTileQueries / (kGatheringWarps * kGatheredRows);
static_assert(kGatheredRows % 4 == 0 && kTileQueries % (kGatheringWarps * kGatheredRows) == 0);

constexpr int kBoxRows = Spec::kBoxRows;
// Q or dO, as [B, T * N, 1, size].
using GatherMap = Either<(kBoxRows > 0), OpaqueMap, TokenView<const u16>>;

// Starts the loads of a warp's rows from `first` on. Lane i names the i-th one, by its index among
// the batch entry's rows. A negative index gives zeros, or with TMA a box of such indices does.
template <typename Tile>
DEVICE void gather(Tile& tile, const OpaqueMap& map, int batch, int first, int index,
                   Barrier& done) {
  const int lane = lane_index(), in_box = lane % max(kBoxRows, 1);
  const u32 wanted = __ballot_sync(kWholeWarp, index >= 0) >> (lane - in_box) & (1 << kBoxRows) - 1;
  if (lane < kGatheredRows && in_box == max(__ffs(wanted) - 1, 0)) {
    tile.load(map, {batch, wanted ? index - in_box : -kBoxRows, 0}, done, 0, first + lane - in_box);
  }
}

template <typename Tile>
DEVICE void gather(Tile& tile, const TokenView<const u16>& array, int batch, int first, int index,
                   Barrier&) {
  const u32 part = lane_index() % 8, row = lane_index() / 8;
  const u16* const start = array.row({batch, 0, 0}) + 8 * part;
  const u32 origin = tile.eight(first + row, part);
  // Wholly unrolled, the loop's addresses would not fit the producer's registers.
#pragma unroll 2
  for (u32 i = 0; i < kGatheredRows; i += 4) {
    const int own = __shfl_sync(kWholeWarp, index, row + i);
    const u16* const from = start + static_cast<long long>(own) * array.size;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      start_copy((origin ^ i % 8 * 16) + i * kRowBytes + panel * Tile::kPanelBytes,
                 from + panel * kPanelColumns,
                 own >= 0 && panel * kPanelColumns + 8 * part < array.size);
    }
  }
}

// A gathering warp's rows of a stationary tile. They are looked up before the tile's slot is free.
class OwnRows {
 public:
  DEVICE OwnRows(const RunSchedule& s, const RunTask& task, int warp)
      : s_(s), task_(task), warp_(warp) {
#pragma unroll
    for (int i = 0; i < kGatheringRounds; ++i)
      places_[i] = s.place_of(run_of(task), task.first_row + row(i));
  }

  // Calls `copy(first, index)` with the arguments of `gather`.
  template <typename Copy>
  DEVICE void for_each(Copy copy) const {
#pragma unroll
    for (int i = 0; i < kGatheringRounds; ++i) {
      const auto own = GatheredRow::of(run_of(task_), task_.first_row + row(i), places_[i]);
      copy((warp_ + i * kGatheringWarps) * kGatheredRows, s_.in_batch(own));
    }
  }

  DEVICE void note(u32* places) const {
#pragma unroll
    for (int i = 0; i < kGatheringRounds; ++i) places[row(i)] = places_[i];
  }

 private:
  DEVICE int row(int i) const {
    return (warp_ + i * kGatheringWarps) * kGatheredRows + lane_index() % kGatheredRows;
  }

  const RunSchedule& s_;
  const RunTask& task_;
  const int warp_;
  u32 places_[kGatheringRounds];
};
