// The schedule of the kernels that go by keys, and the loader that gathers their queries.
//
// _core/token_lists.py lists the queries that chose each block of keys. Each entry of a list stands
// for kPackedHeads rows, one for each query head that shares its keys and its choice. A run is a
// range of a list's rows that all chose one block. schedule/runs.py cuts the lists into runs.
#pragma once
#include "common/operands.cuh"
#include "scheduler/schedule.cuh"

constexpr int kBlockSize = Spec::kBlockSize, kChosen = Spec::kChosen;
constexpr int kPackedHeads = Spec::kPackedHeads;
// A tile's queries and keys, and the tiles of keys in a block.
constexpr int kTileQueries = kIsKeyStationary ? kColumns : kRows;
constexpr int kTileKeys = kIsKeyStationary ? kRows : kColumns;
constexpr int kKeyTiles = ceil_div(kBlockSize, kTileKeys);

struct Run {
  // With queries as rows. Its columns end with the block, or earlier with the keys' length.
  Band band;
  int batch, key_head, first_key;
  int block_id;  // The segment id that all of the block's keys have, or one that no query has.
  int list, first_token, first_head;
  int first_row, end_row;  // The first run that has no rows ends the schedule.
  int first_partial;       // Where the list's entries start in sparse/partials.cuh.
};

struct GatheredRow {
  int token;  // It is negative past the end of the run.
  int head;
  u32 partial;
};

// A gathered tile of queries that meets its block's keys, or a tile of keys that meets a run.
struct RunTask {
  Corner corner;  // Of the first key.
  int steps;      // A negative number ends the block.
  int run, first_row;
};

// Of its base, only the counter is in use.
struct RunSchedule : Schedule {
  const Run* runs;
  const u32* lists;
  // [B, queries] and [B, keys], with kHasIds. Padding is -1 in the first and -2 in the second.
  const int *query_ids, *key_ids;
  int tasks, list_length, place_mask, query_heads, queries, keys;

  DEVICE GatheredRow look_up(const Run& run, int row) const {
    if (row >= run.end_row) return {-1};
    const u32 entry = u32(row) / kPackedHeads, member = u32(row) % kPackedHeads;
    const u32 place = __ldg(lists + u64(u32(run.list)) * u32(list_length) + entry) & place_mask;
    return {run.first_token + int(place / kChosen), run.first_head + int(member),
            (run.first_partial + place) * kPackedHeads + member};
  }

  // A row's index among its batch entry's [T * N], or -1.
  DEVICE int in_batch(GatheredRow row) const {
    return row.token < 0 ? -1 : row.token * query_heads + row.head;
  }

  DEVICE int query_id(int batch_index, int token) const {
    return kHasIds ? __ldg(query_ids + u64(batch_index) * queries + max(token, 0)) : 0;
  }

  DEVICE int key_id(int batch_index, int key) const {
    return kHasIds ? __ldg(key_ids + u64(batch_index) * keys + key) : 0;
  }

  // A tile may reach past its block, into keys that nobody chose.
  DEVICE bool is_padding(const Run& run, int key) const {
    return key >= run.band.columns || key_id(run.batch, key) < 0;
  }

  DEVICE bool may_have_padding(const Run& run, int first_key) const {
    return first_key + kTileKeys > run.band.columns || (kHasIds && run.block_id < 0);
  }
};

// The first four warps of a block gather. Each takes kGatheredRows rows of a tile at a time.
constexpr int kGatheringWarps = 4;
constexpr int kGatheredRows = kTileQueries < 64 ? kTileQueries / kGatheringWarps : 16;
static_assert(kGatheredRows % 4 == 0 && kTileQueries % (kGatheringWarps * kGatheredRows) == 0);

// Starts the copies of a warp's rows from `first` on. Lane i names the i-th one, by its index among
// the batch entry's rows. A negative index gives zeros.
template <typename Tile>
DEVICE void gather(Tile& tile, const TokenView<const u16>& array, int batch, int first, int index) {
  const u32 part = lane_index() % 8;
  const u16* const start = array.row({batch, 0, 0}) + 8 * part;
#pragma unroll
  for (int i = 0; i < kGatheredRows; i += 4) {
    const int row = i + lane_index() / 8, own = __shfl_sync(kWholeWarp, index, row);
    const u16* const from = start + static_cast<long long>(own) * array.size;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      start_copy(tile.eight(first + row, part) + panel * Tile::kPanelBytes,
                 from + panel * kPanelColumns,
                 own >= 0 && panel * kPanelColumns + 8 * part < array.size);
    }
  }
}

// Calls `copy(first, index)` with the arguments of `gather`, for a warp's rows of a task's tile.
template <typename Copy>
DEVICE void for_own_rows(const RunSchedule& s, const RunTask& task, int warp, Copy copy) {
#pragma unroll 1
  for (int first = warp * kGatheredRows; first < kTileQueries && warp < kGatheringWarps;
       first += kGatheringWarps * kGatheredRows) {
    const int row = task.first_row + first + lane_index() % kGatheredRows;
    copy(first, s.in_batch(s.look_up(s.runs[task.run], row)));
  }
}

// Calls `visit(task)` for the tasks of the schedule's index-th piece. Returns false if the schedule
// has ended. A piece is a run, and where keys are stationary, one tile of its block.
template <typename Visit>
DEVICE bool visit_piece(const RunSchedule& s, u32 index, Visit visit) {
  constexpr u32 kPieces = kIsKeyStationary ? kKeyTiles : 1;
  if (index >= s.tasks) return false;
  const Run& run = s.runs[index / kPieces];
  const int rows = run.end_row - run.first_row;
  const Corner corner = {run.batch, run.first_key + int(index % kPieces) * kTileKeys, run.key_head};
  RunTask task = {corner, kIsKeyStationary ? ceil_div(rows, kColumns) : kKeyTiles,
                  int(index / kPieces), run.first_row};
  if (rows == 0) return false;
  if constexpr (kIsKeyStationary) {
    if (corner.token < run.band.columns) visit(task);
  } else {
#pragma unroll 1
    for (; task.first_row < run.end_row; task.first_row += kRows) visit(task);
  }
  return true;
}
